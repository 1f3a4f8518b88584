//! Reads the selectors of the cluster's Prometheus, PrometheusAgent and ThanosRuler objects.
//!
//! They are few and rarely change, and their kinds may be missing or forbidden, so they are polled.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::api::{DynamicObject, ListParams};
use kube::core::Selector;
use kube::{Api, Client, ResourceExt};
use serde::Deserialize;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::apply::Error;
use crate::render::monitoring_resource;
use crate::selection::{Discovery, Filter, Scraper};

const PERIOD: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(2);

/// In the order of their names, or why they cannot be known.
pub type Scrapers = Result<Arc<[Scraper]>, String>;

/// Never returns.
pub async fn follow(client: &Client, scrapers: &watch::Sender<Scrapers>) {
    let mut last = scrapers.borrow().clone();
    loop {
        sleep(PERIOD).await;
        // After a passing failure, what was known is better than nothing.
        let Some(found) = poll(client).await else { continue };
        // An API server that is starting may refuse, or lack a kind, for a moment.
        if found.is_ok() || found == last {
            scrapers.send_if_modified(|known| std::mem::replace(known, found.clone()) != found);
        }
        last = found;
    }
}

/// Tries a few times, so that a slow API server at start does not make conditions flap.
pub async fn first(client: &Client) -> Scrapers {
    for _ in 0..3 {
        if let Some(found) = poll(client).await {
            return found;
        }
        sleep(RETRY).await;
    }
    Err("the operator cannot list Prometheus objects; its log has the error".to_owned())
}

async fn poll(client: &Client) -> Option<Scrapers> {
    match timeout(PERIOD, list(client)).await.map_err(Error::from).flatten() {
        Ok(scrapers) if scrapers.iter().any(|it| it.monitors.is_some()) => {
            Some(Ok(scrapers.into()))
        }
        // VictoriaMetrics' operator and Grafana Alloy read ServiceMonitors too.
        Ok(_) => {
            Some(Err("the cluster has no Prometheus object, and other scrapers cannot be seen"
                .to_owned()))
        }
        Err(Error::Kube(kube::Error::Api(refusal))) if refusal.is_forbidden() => {
            Some(Err(refusal.message))
        }
        Err(error) => {
            tracing::warn!(%error, "cannot list Prometheus objects");
            None
        }
    }
}

struct ScraperKind {
    version: &'static str,
    kind: &'static str,
    plural: &'static str,
    scrapes: bool,
    evaluates_rules: bool,
}

const KINDS: [ScraperKind; 3] = [
    ScraperKind {
        version: "v1",
        kind: "Prometheus",
        plural: "prometheuses",
        scrapes: true,
        evaluates_rules: true,
    },
    ScraperKind {
        version: "v1alpha1",
        kind: "PrometheusAgent",
        plural: "prometheusagents",
        scrapes: true,
        evaluates_rules: false,
    },
    ScraperKind {
        version: "v1",
        kind: "ThanosRuler",
        plural: "thanosrulers",
        scrapes: false,
        evaluates_rules: true,
    },
];

async fn list(client: &Client) -> Result<Vec<Scraper>, Error> {
    let mut scrapers = Vec::new();
    for kind in &KINDS {
        let resource = monitoring_resource(kind.version, kind.kind, kind.plural);
        let api = Api::<DynamicObject>::all_with(client.clone(), &resource);
        let mut objects = match api.list(&ListParams::default().match_any()).await {
            Err(kube::Error::Api(refusal)) if refusal.code == 404 => continue,
            listed => listed?.items,
        };
        objects.sort_by_key(|object| (object.namespace(), object.name_any()));
        for object in &objects {
            scrapers.push(scraper(client, kind, object).await?);
        }
    }
    Ok(scrapers)
}

async fn scraper(
    client: &Client,
    kind: &ScraperKind,
    object: &DynamicObject,
) -> kube::Result<Scraper> {
    let namespace = object.namespace().unwrap_or_default();
    let spec = &object.data["spec"];
    let mut scraper = Scraper {
        name: format!("{} {namespace}/{}", kind.kind, object.name_any()),
        is_sharded: spec["shards"].as_i64().is_some_and(|shards| shards > 1),
        is_scaled_to_zero: spec["replicas"] == 0,
        ..Scraper::default()
    };
    if kind.scrapes {
        scraper.monitors = Some(filter(client, object, "serviceMonitor").await?);
        scraper.discovery = spec["apiserverConfig"].is_null().then(|| Discovery {
            namespace,
            account: spec["serviceAccountName"].as_str().unwrap_or("default").to_owned(),
            uses_endpoint_slices: spec["serviceDiscoveryRole"] == "EndpointSlice",
        });
    }
    if kind.evaluates_rules {
        scraper.rules = Some(filter(client, object, "rule").await?);
    }
    Ok(scraper)
}

async fn filter(
    client: &Client,
    scraper: &DynamicObject,
    field: &'static str,
) -> kube::Result<Filter> {
    // One that is malformed counts as unset: prometheus-operator selects nothing by it either.
    let selector = |name: &str| {
        let selector =
            Option::<LabelSelector>::deserialize(&scraper.data["spec"][format!("{field}{name}")]);
        Selector::try_from(selector.ok()??).ok()
    };
    let namespaces = selector("NamespaceSelector");
    let admitted = match &namespaces {
        None => Some(BTreeSet::from_iter(scraper.namespace())),
        Some(selector) if selector.selects_all() => None,
        Some(selector) => {
            let params = ListParams::default().labels_from(selector).match_any();
            match Api::<Namespace>::all(client.clone()).list_metadata(&params).await {
                Err(kube::Error::Api(refusal)) if refusal.code == 400 => Some(BTreeSet::new()),
                listed => Some(listed?.iter().map(ResourceExt::name_any).collect()),
            }
        }
    };
    Ok(Filter { field, objects: selector("Selector"), namespaces, admitted })
}
