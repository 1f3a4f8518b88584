//! What the operator's flags and its cluster contribute to every service.

use serde_json::Value;

/// How messages name [`Settings::pod_template`].
pub const DEFAULT_TEMPLATE: &str =
    "the operator's default podTemplate (runtime.podTemplate in the chart)";

#[derive(Default)]
pub struct Settings {
    pub runtime_image: String,
    pub runtime_cuda_image: String,
    /// Beneath each service's own. Null if there is none.
    pub pod_template: Value,
    /// The group that may write a `cacheClaim`. None where the cluster assigns one.
    pub fs_group: Option<i64>,
    /// A page with a section for each alert.
    pub runbook_url: String,
}
