//! Whether a Prometheus selects an object, and the labels that would make one.

use std::collections::BTreeSet;

use kube::core::{Expression, Selector, SelectorExt};

use crate::names::Labels;

/// On a monitor or a rule: the labels that the operator added for a Prometheus, as JSON.
pub const ADOPTED_ANNOTATION: &str = "serving.inferrum.dev/adopted-labels";
const NAMED_MISSES: usize = 3;

/// A Prometheus, a PrometheusAgent or a ThanosRuler.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scraper {
    /// Like `Prometheus monitoring/main`.
    pub name: String,
    /// None for a ruler, which scrapes nothing.
    pub monitors: Option<Filter>,
    /// None for an agent, which evaluates no rules.
    pub rules: Option<Filter>,
    /// Each shard has some of the targets, and evaluates every rule over those.
    pub is_sharded: bool,
    pub is_scaled_to_zero: bool,
    /// None if it finds its targets with credentials of its own.
    pub discovery: Option<Discovery>,
}

/// How a scraper finds a monitor's pods.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Discovery {
    /// The namespace and the name of its ServiceAccount.
    pub namespace: String,
    pub account: String,
    pub uses_endpoint_slices: bool,
}

/// A scraper that may come to select an object.
#[derive(Clone, Copy)]
pub struct Prospect<'a> {
    pub name: &'a str,
    pub filter: &'a Filter,
    /// Whether labels may be added for its sake.
    pub may_adopt: bool,
}

/// A scraper's two selectors for one kind of object.
#[derive(Clone, Debug, PartialEq)]
pub struct Filter {
    /// How both fields' names begin: `serviceMonitor` or `rule`.
    pub field: &'static str,
    /// Unset selects nothing.
    pub objects: Option<Selector>,
    /// Unset admits only the scraper's own namespace.
    pub namespaces: Option<Selector>,
    /// The namespaces that it admits. None for all.
    pub admitted: Option<BTreeSet<String>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Selection {
    /// By the scraper of this name.
    Selected(String),
    /// The message names the selectors that miss.
    Missed(String),
    /// A scraper selects the monitor, and the message says what keeps it from the pods.
    Blocked(String),
    /// The message says why the scrapers cannot be read.
    Unknown(String),
}

/// The object to be selected.
pub struct Candidate<'a> {
    pub namespace: &'a str,
    pub labels: Labels,
    /// Those that were added before. None if none may be added.
    pub adopted: Option<Labels>,
}

impl Candidate<'_> {
    /// Returns the labels to add, and how the object then stands.
    pub fn place(&self, prospects: &[Prospect]) -> (Labels, Selection) {
        let admitting = || prospects.iter().filter(|it| it.filter.admits(self.namespace));
        let with = |added: Labels| {
            let labels = added.clone().into_iter().chain(self.labels.clone()).collect();
            let selector = admitting().find(|it| it.filter.selects(&labels))?;
            Some((added, Selection::Selected(selector.name.to_owned())))
        };
        // For each scraper that more labels could win, those labels.
        let options: Vec<Labels> = admitting()
            .filter(|it| it.may_adopt && self.adopted.is_some())
            .filter_map(|it| it.filter.missing(&self.labels))
            .collect();
        // Labels stay while they are what a scraper selects by, so that a second scraper's
        // arrival never takes the object from the first.
        let as_before = self.adopted.clone().filter(|adopted| options.contains(adopted));
        let mut in_order = as_before.into_iter().chain([Labels::new()]).chain(options);
        in_order
            .find_map(with)
            .unwrap_or_else(|| (Labels::new(), Selection::Missed(self.misses(prospects))))
    }

    fn misses(&self, prospects: &[Prospect]) -> String {
        let mut prospects = prospects.to_vec();
        // Those that admit the namespace are the nearest misses.
        prospects.sort_by_key(|it| !it.filter.admits(self.namespace));
        let misses = prospects.iter().take(NAMED_MISSES).map(|Prospect { name, filter, .. }| {
            let (field, namespace) = (filter.field, self.namespace);
            match (filter.admits(namespace), &filter.namespaces, &filter.objects) {
                (false, Some(selector), _) => format!(
                    "{name} has the {field}NamespaceSelector `{selector}`, which misses the namespace {namespace}"
                ),
                (false, None, _) => {
                    format!("{name} has no {field}NamespaceSelector, so it looks only in its own namespace")
                }
                (true, _, Some(selector)) => format!("{name} has the {field}Selector `{selector}`"),
                (true, _, None) => format!("{name} has no {field}Selector, so it selects none"),
            }
        });
        let misses = misses.collect::<Vec<_>>().join("; ");
        if misses.is_empty() { "the cluster has no Prometheus object".to_owned() } else { misses }
    }
}

pub fn monitor_prospects(scrapers: &[Scraper]) -> Vec<Prospect<'_>> {
    scrapers.iter().filter_map(|it| it.prospect(it.monitors.as_ref(), true)).collect()
}

/// Labels are added only for a scraper that selects the monitor, since any other might find the
/// metrics absent for ever. A ruler counts as it is, since it queries the others. If only agents
/// select the monitor, there is no telling where they send the metrics, so every Prometheus counts.
pub fn rule_prospects<'a>(
    scrapers: &'a [Scraper],
    namespace: &str,
    monitor: &Labels,
) -> Vec<Prospect<'a>> {
    let has_metrics = |it: &Scraper| it.rules.is_some() && it.selects_monitor(namespace, monitor);
    let is_known = scrapers.iter().any(has_metrics);
    let counted =
        scrapers.iter().filter(|it| has_metrics(it) || it.monitors.is_none() || !is_known);
    counted.filter_map(|it| it.prospect(it.rules.as_ref(), has_metrics(it))).collect()
}

impl Scraper {
    pub fn selects_monitor(&self, namespace: &str, labels: &Labels) -> bool {
        self.monitors.as_ref().is_some_and(|it| it.admits(namespace) && it.selects(labels))
    }

    pub fn selects_rule(&self, namespace: &str, labels: &Labels) -> bool {
        self.rules.as_ref().is_some_and(|it| it.admits(namespace) && it.selects(labels))
    }

    /// Whether the label could change what it selects.
    pub fn looks_at(&self, label: &str) -> bool {
        let selectors = self.monitors.iter().chain(&self.rules).flat_map(|it| it.objects.clone());
        selectors.flatten().any(|expression| match expression {
            Expression::Equal(key, _)
            | Expression::NotEqual(key, _)
            | Expression::In(key, _)
            | Expression::NotIn(key, _)
            | Expression::Exists(key)
            | Expression::DoesNotExist(key) => key == label,
        })
    }

    fn prospect<'a>(&'a self, filter: Option<&'a Filter>, may_adopt: bool) -> Option<Prospect<'a>> {
        Some(Prospect { name: &self.name, filter: filter?, may_adopt })
    }
}

impl Filter {
    fn admits(&self, namespace: &str) -> bool {
        self.admitted.as_ref().is_none_or(|admitted| admitted.contains(namespace))
    }

    fn selects(&self, labels: &Labels) -> bool {
        self.objects.as_ref().is_some_and(|selector| selector.matches(labels))
    }

    /// The labels that its selector asks for and `labels` lacks.
    fn missing(&self, labels: &Labels) -> Option<Labels> {
        let wanted = self.objects.clone()?.into_iter().filter_map(|expression| match expression {
            Expression::Equal(key, value) => Some((key, value)),
            Expression::In(key, values) => Some((key, values.into_iter().next()?)),
            Expression::Exists(key) => Some((key, "true".to_owned())),
            _ => None,
        });
        let mut missing = Labels::new();
        for (key, value) in wanted.filter(|(key, _)| !labels.contains_key(key)) {
            missing.entry(key).or_insert(value);
        }
        Some(missing)
    }
}

#[cfg(test)]
mod tests;
