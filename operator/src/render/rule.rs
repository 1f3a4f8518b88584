//! From alerts to the spec of a PrometheusRule.

use serde_json::{Value, json};

use crate::names::Labels;

/// What the server that evaluates a rule can see.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum View {
    AllTargets,
    /// It is one shard of a Prometheus. That it lacks a series says nothing.
    OneShard,
}

#[derive(Clone, Copy)]
pub enum Severity {
    Warning,
    Critical,
}

pub struct Alert {
    pub name: &'static str,
    pub severity: Severity,
    pub expr: String,
    pub for_seconds: i32,
    /// The rest of a sentence about the alert's subject.
    pub summary: String,
    /// A Go template, with the alert's value.
    pub description: &'static str,
}

impl Alert {
    /// `labels` may replace the severity.
    pub fn rule(&self, subject: &str, labels: &Labels, runbook_url: &str) -> Value {
        let severity = match self.severity {
            Severity::Warning => "warning",
            Severity::Critical => "critical",
        };
        let mut all_labels = json!({"severity": severity});
        for (key, value) in labels {
            all_labels[key] = literal(value).into();
        }
        json!({
            "alert": self.name,
            "expr": self.expr,
            "for": format!("{}s", self.for_seconds),
            "labels": all_labels,
            "annotations": {
                "summary": format!("{subject} {}", self.summary),
                "description": self.description,
                "runbook_url": format!("{}#{}", literal(runbook_url), self.name.to_lowercase()),
            },
        })
    }
}

/// The group stays when it has no rule: an apply that takes out the last group leaves `groups`
/// null, which is refused.
pub fn spec(rules: &[Value]) -> Value {
    json!({"groups": [{"name": "inferrum", "rules": rules}]})
}

/// Prometheus expands labels and annotations as Go templates.
fn literal(text: &str) -> String {
    text.replace('{', r#"{{ "{" }}"#)
}
