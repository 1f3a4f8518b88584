//! Prometheus's relabelings, as far as the request metrics are sure to survive them.

use kube::KubeSchema;
use kube::core::Rule;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The series that the alerts, the counts of requests and autoscalers rest on.
const SERIES: [&str; 18] = [
    "inferrum_model_info",
    "inferrum_rank_requests",
    "inferrum_ready",
    "inferrum_remote_prefills_total",
    "inferrum_requests_total",
    "inferrum_responses_total",
    "vllm:e2e_request_latency_seconds_bucket",
    "vllm:generation_tokens_total",
    "vllm:inter_token_latency_seconds_bucket",
    "vllm:kv_cache_usage_perc",
    "vllm:num_requests_running",
    "vllm:num_requests_waiting",
    "vllm:prompt_tokens_total",
    "vllm:request_queue_time_seconds_bucket",
    "vllm:request_success_total",
    "vllm:time_to_first_token_seconds_bucket",
    "vllm:time_to_first_token_seconds_count",
    "vllm:time_to_first_token_seconds_sum",
];

/// The labels that lead Prometheus to a pod, and those that tell one series from another.
const LABELS: [&str; 19] = [
    "__address__",
    "__meta_kubernetes_pod_label_serving_inferrum_dev_role",
    "__metrics_path__",
    "__name__",
    "__scheme__",
    "code",
    "finished_reason",
    "inferenceservice",
    "key",
    "kind",
    "le",
    "mode",
    "namespace",
    "outcome",
    "pod",
    "rank",
    "revision",
    "role",
    "route",
];

#[derive(KubeSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
#[x_kube(
    validation = regex_compiles(),
    validation = replace_spares_our_labels(),
    validation = labeldrop_spares_our_labels(),
    validation = labelmap_copies_only_discovered_labels(),
    validation = filters_spare_our_series()
)]
pub struct Relabeling {
    /// Defaults to replace.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub action: Option<RelabelAction>,

    /// The labels whose values, joined, are matched. For keep and drop, only `__name__`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(
        length(max = 8),
        inner(length(max = 256), regex(pattern = "^[a-zA-Z_][a-zA-Z0-9_]*$"))
    )]
    pub source_labels: Option<Vec<String>>,

    /// What joins them. Defaults to a semicolon.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub separator: Option<String>,

    /// Defaults to `(.*)`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 512))]
    pub regex: Option<String>,

    /// The label that replace writes.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 50), regex(pattern = "^[a-zA-Z_][a-zA-Z0-9_]*$"))]
    pub target_label: Option<String>,

    /// Defaults to `$1`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    pub replacement: Option<String>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum RelabelAction {
    Replace,
    Keep,
    Drop,
    LabelDrop,
    LabelMap,
}

pub fn no_target_is_dropped() -> Rule {
    Rule::new("self.all(rule, !has(rule.action) || !(rule.action in ['keep', 'drop']))")
        .message("keep and drop could leave a pod unscraped; in metricRelabelings they drop series")
}

/// prometheus-operator leaves out a whole monitor for one bad expression. The rule holds unless
/// `matches` fails, and the API server then reports that error.
fn regex_compiles() -> Rule {
    Rule::new("!has(self.regex) || type(''.matches(self.regex)) == bool")
        .message("regex must be a regular expression")
}

fn replace_spares_our_labels() -> Rule {
    Rule::new(format!(
        "has(self.action) && self.action != 'replace' || has(self.targetLabel) \
         && (self.targetLabel.startsWith('__tmp') || !self.targetLabel.matches('^(__.*|{})$'))",
        LABELS.join("|")
    ))
    .message("replace needs a targetLabel that the request metrics do not already have")
}

fn labeldrop_spares_our_labels() -> Rule {
    let only_regex = "!has(self.sourceLabels) && !has(self.separator) && !has(self.targetLabel) \
                      && !has(self.replacement)";
    rule_for("labeldrop", &format!("{only_regex} && !{}", matches_any(&LABELS)))
        .message("labeldrop takes only a regex, which must spare the labels of the request metrics")
}

fn labelmap_copies_only_discovered_labels() -> Rule {
    let condition = "self.regex.startsWith('__meta_') && (!has(self.replacement) \
                     || self.replacement.matches('^([a-z][a-z0-9_]*_)?[$]([1]|[{]1[}])$'))";
    rule_for("labelmap", condition)
        .message("labelmap needs a regex that starts with __meta_, and at most a prefix before $1")
}

fn filters_spare_our_series() -> Rule {
    let keeps_all = SERIES.map(|name| format!("'{name}'.matches('^(?:' + self.regex + ')$')"));
    Rule::new(format!(
        "!has(self.action) || !(self.action in ['keep', 'drop']) \
         || has(self.regex) && has(self.sourceLabels) && self.sourceLabels == ['__name__'] \
         && (self.action == 'drop' ? !{} : {})",
        matches_any(&SERIES),
        keeps_all.join(" && ")
    ))
    .message("keep and drop must select by __name__ alone, and spare the request metrics")
}

/// A rule for one action, which must have a regex.
fn rule_for(action: &str, condition: &str) -> Rule {
    Rule::new(format!(
        "!has(self.action) || self.action != '{action}' || has(self.regex) && {condition}"
    ))
}

/// The names are the lines of one text, since CEL cannot estimate the cost of a loop over a list.
fn matches_any(names: &[&str]) -> String {
    format!("'{}'.matches('(?m)^(?:' + self.regex + ')$')", names.join("\\n"))
}
