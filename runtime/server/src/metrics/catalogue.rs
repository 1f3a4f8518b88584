//! Makes the families that metrics.yaml lists, with every series at zero.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use prometheus::core::{MetricVec, MetricVecBuilder};
use prometheus::{GaugeVec, Histogram, HistogramOpts, HistogramVec, IntCounterVec, Opts, Registry};
use serde::Deserialize;
use serde_json::{Map, Value};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Family {
    name: String,
    r#type: String,
    help: String,
    #[serde(default)]
    labels: Map<String, Value>,
    #[serde(default)]
    buckets: Vec<f64>,
}

/// A label with the served name, or with one listed value, is constant. Callers give the others, in
/// the list's order.
pub struct Catalogue<'a> {
    /// Those that nobody has asked for yet.
    unused: Vec<Family>,
    model_name: &'a str,
    ranks: usize,
    registry: Registry,
}

impl<'a> Catalogue<'a> {
    pub fn new(model_name: &'a str, ranks: usize) -> Result<Self> {
        let unused = serde_yaml::from_str(include_str!("../../metrics.yaml"))?;
        Ok(Self { unused, model_name, ranks, registry: Registry::new() })
    }

    pub fn gauges(&mut self, name: &str) -> Result<GaugeVec> {
        self.register(name, "gauge", |options, labels, _| GaugeVec::new(options, labels))
    }

    pub fn counters(&mut self, name: &str) -> Result<IntCounterVec> {
        self.register(name, "counter", |options, labels, _| IntCounterVec::new(options, labels))
    }

    pub fn histogram(&mut self, name: &str) -> Result<Histogram> {
        only(self.register(name, "histogram", |options, labels, buckets| {
            HistogramVec::new(HistogramOpts::from(options).buckets(buckets), labels)
        }))
    }

    /// Fails if a family is listed that nothing would update.
    pub fn finish(self) -> Result<Registry> {
        let unused: Vec<_> = self.unused.iter().map(|family| &family.name).collect();
        ensure!(unused.is_empty(), "metrics.yaml lists {unused:?}, which nothing exports");
        Ok(self.registry)
    }

    fn register<T: MetricVecBuilder + 'static>(
        &mut self,
        name: &str,
        kind: &str,
        make: impl FnOnce(Opts, &[&str], Vec<f64>) -> prometheus::Result<MetricVec<T>>,
    ) -> Result<MetricVec<T>> {
        let index = self.unused.iter().position(|one| one.name == name && one.r#type == kind);
        let index = index.with_context(|| format!("metrics.yaml lacks the {kind} {name}"))?;
        let Family { help, labels, buckets, .. } = self.unused.swap_remove(index);

        let mut constant = HashMap::new();
        let mut variable = Vec::new();
        let mut series = vec![Vec::new()];
        for (label, values) in &labels {
            let mut values = Vec::<String>::deserialize(values)?;
            if label == "model_name" || label == "model" {
                constant.insert(label.clone(), self.model_name.to_owned());
                continue;
            } else if label == "rank" {
                values = (0..self.ranks).map(|rank| rank.to_string()).collect();
            } else if let [value] = &values[..] {
                constant.insert(label.clone(), value.clone());
                continue;
            }
            variable.push(label.as_str());
            let longer = |before: Vec<String>| {
                values.iter().map(move |value| [before.clone(), vec![value.clone()]].concat())
            };
            series = series.into_iter().flat_map(longer).collect();
        }

        let family = make(Opts::new(name, help).const_labels(constant), &variable, buckets)?;
        for values in &series {
            family.get_metric_with_label_values(values)?;
        }
        self.registry.register(Box::new(family.clone()))?;
        Ok(family)
    }
}

/// The series of a family that has just one.
pub fn only<T: MetricVecBuilder>(family: Result<MetricVec<T>>) -> Result<T::M> {
    Ok(family?.get_metric_with_label_values::<&str>(&[])?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_list_and_the_code_cannot_differ() {
        let mut catalogue = Catalogue::new("m", 1).unwrap();
        assert!(catalogue.counters("inferrum_unheard_of_total").is_err());
        assert!(catalogue.gauges("inferrum_requests_total").is_err());
        let unused = catalogue.finish().unwrap_err().to_string();
        assert!(unused.contains("inferrum_requests_total"), "{unused}");
    }
}
