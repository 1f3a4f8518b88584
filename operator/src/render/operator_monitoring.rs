//! The operator's own ServiceMonitor and PrometheusRule. They belong to the Service in front of its
//! pods, so they outlast those pods and are deleted with the release.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::ObjectMeta;
use serde_json::json;

use super::object::{Id, Kind, Object};
use super::rule::Severity::{Critical, Warning};
use super::rule::{self, Alert, View};
use super::settings::Settings;
use crate::names::{Labels, MANAGED_BY_LABEL, MANAGER, METRICS_PATH};

pub fn operator_monitor(service: &ObjectMeta) -> Option<Object> {
    let spec = json!({
        "selector": {"matchLabels": service.labels},
        // A condition's `namespace` label is its service's, not the operator's.
        "endpoints": [{"port": "health", "path": METRICS_PATH, "honorLabels": true}],
    });
    Some(owned_by(service, Kind::ServiceMonitor)?.with("spec", spec))
}

/// Without `has_alerts`, the rule is empty.
pub fn operator_rule(
    service: &ObjectMeta,
    settings: &Settings,
    has_alerts: bool,
    view: View,
) -> Option<Object> {
    let object = owned_by(service, Kind::PrometheusRule)?;
    let (namespace, name) = (&object.namespace, &object.id.name);
    let own_labels = Labels::from([("namespace".to_owned(), namespace.clone())]);
    let any_service = "{{ $labels.namespace }}/{{ $labels.inferenceservice }}";
    let url = &settings.runbook_url;
    let rules = [
        operator_down(namespace, name, view).rule(&format!("{namespace}/{name}"), &own_labels, url),
        metrics_not_exported(name).rule(any_service, &Labels::new(), url),
    ];
    Some(object.with("spec", rule::spec(if has_alerts { &rules } else { &[] })))
}

fn operator_down(namespace: &str, name: &str, view: View) -> Alert {
    let own = format!(r#"namespace="{namespace}",service="{name}""#);
    Alert {
        name: "InferrumOperatorDown",
        severity: Critical,
        expr: match view {
            View::AllTargets => {
                format!("(sum(inferrum_operator_leader{{{own}}}) or vector(0)) == 0")
            }
            // The leader may be another shard's target.
            View::OneShard => format!("sum(up{{{own}}}) == 0"),
        },
        for_seconds: 180,
        summary: "is down: changes and scaling wait, and running pods go on serving".to_owned(),
        description: "{{ $value }} replicas of the operator are working.",
    }
}

/// It is not in each service's own rule, since a Prometheus that misses a service's monitor mostly
/// misses its rule too.
fn metrics_not_exported(name: &str) -> Alert {
    let service = "namespace, inferenceservice";
    let not_exported = format!(
        r#"inferrum_operator_service_condition{{service="{name}",condition="MetricsExported",status="False"}}"#
    );
    let ready = format!(r#"inferrum_operator_service_replicas{{service="{name}",state="ready"}}"#);
    Alert {
        name: "InferrumMetricsNotExported",
        severity: Warning,
        expr: format!(
            "max by ({service}, reason) ({not_exported}) \
             * on ({service}) group_left () max by ({service}) ({ready}) > 0"
        ),
        for_seconds: 300,
        summary: "serves, but its metrics reach no Prometheus, so its alerts cannot fire"
            .to_owned(),
        description: "The reason is {{ $labels.reason }}. {{ $value }} pods are ready.",
    }
}

fn owned_by(service: &ObjectMeta, kind: Kind) -> Option<Object> {
    let name = service.name.clone()?;
    let controller = OwnerReference {
        api_version: "v1".to_owned(),
        kind: "Service".to_owned(),
        name: name.clone(),
        uid: service.uid.clone()?,
        controller: Some(true),
        block_owner_deletion: None,
    };
    let labels = Labels::from([(MANAGED_BY_LABEL.to_owned(), MANAGER.to_owned())]);
    Some(
        Object::new(Id { kind, name }, service.namespace.as_deref()?, controller).labelled(&labels),
    )
}
