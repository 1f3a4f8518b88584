use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct Alerts {
    /// Defaults to true.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub enabled: Option<bool>,

    /// Labels for every alert, such as `team` or `severity`, by which Alertmanager routes it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "alert_labels_schema")]
    pub labels: Option<BTreeMap<String, String>>,

    /// When the alerts fire.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub thresholds: Option<Thresholds>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Thresholds {
    /// How long the service may have no ready pod. Defaults to 180.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 86400))]
    pub no_ready_pod_seconds: Option<i32>,

    /// The share of requests that may get a 429 or a 503. Defaults to 10.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 100))]
    pub shed_percent: Option<f64>,

    /// The share of the requests that ran which may end in an error. Defaults to 5.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 100))]
    pub error_percent: Option<f64>,

    /// The requests that may keep waiting in one pod. Defaults to 32.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 16_777_216))]
    pub queued_requests: Option<i32>,

    /// The share of a pod's KV cache that requests may hold. Defaults to 90.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 100))]
    pub kv_cache_percent: Option<f64>,

    /// The highest 95th percentile of the time to the first token. Defaults to 5.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 2560))]
    pub first_token_seconds: Option<f64>,
}

fn alert_labels_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({
        "type": "object",
        "maxProperties": 32,
        "additionalProperties": {"type": "string", "maxLength": 253},
        "x-kubernetes-validations": [{
            "rule": "self.all(key, key.matches('^[[:alpha:]][[:word:]]{0,62}$'))",
            "message": "keys must be Prometheus label names: letters, digits and underscores",
        }],
    })
}
