//! Reverts a `kubectl rollout undo`. An apply would leave in place what only the earlier template has.

use std::sync::Arc;

use k8s_openapi::api::apps::v1::Deployment;
use serde_json::Value;

use crate::drift;
use crate::pod::{Pod, RESTARTED_AT_ANNOTATION, restarted_at, template_of};
use crate::render::revision::template_hash;

/// The template that the Deployment had before the undo. None if there was no undo.
pub fn restored_template(wanted: &Value, live: &Deployment, pods: &[Arc<Pod>]) -> Option<Value> {
    let wanted_hash = template_hash(wanted);
    let running = live.spec.as_ref()?.template.metadata.as_ref();
    if template_of(running).starts_with(wanted_hash) || !drift::shares_hash(&live.metadata) {
        return None;
    }
    // Without the time of the last `kubectl rollout restart`, the pods would be replaced. The undo
    // may have brought back an earlier time, so the pods' own comes first.
    let of_pods = pods.iter().filter_map(|pod| pod.template.strip_prefix(wanted_hash)).max();
    let restarted_at = of_pods.unwrap_or(restarted_at(running));

    let mut template = wanted.clone();
    if !restarted_at.is_empty() {
        template["metadata"]["annotations"][RESTARTED_AT_ANNOTATION] = restarted_at.into();
    }
    Some(template)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::names::TEMPLATE_ANNOTATION;

    fn template(hash: &str, restarted_at: Option<&str>) -> Value {
        let mut annotations = json!({TEMPLATE_ANNOTATION: hash});
        if let Some(time) = restarted_at {
            annotations[RESTARTED_AT_ANNOTATION] = time.into();
        }
        json!({"metadata": {"annotations": annotations}})
    }

    /// For a Deployment whose hash `manager` has written, and a spec that wants the hash `new`.
    fn restored(manager: &str, live: Value, pod_templates: &[&str]) -> Option<Value> {
        let annotations = json!({format!("f:{TEMPLATE_ANNOTATION}"): {}});
        let fields =
            json!({"f:spec": {"f:template": {"f:metadata": {"f:annotations": annotations}}}});
        let live = json!({
            "metadata": {"managedFields": [{"manager": manager, "fieldsV1": fields}]},
            "spec": {"selector": {}, "template": live},
        });
        let pod =
            |template: &&str| Arc::new(Pod { template: template.to_string(), ..Pod::default() });
        let pods: Vec<_> = pod_templates.iter().map(pod).collect();
        restored_template(&template("new", None), &serde_json::from_value(live).unwrap(), &pods)
    }

    #[test]
    fn reverting_an_undo_keeps_the_time_of_the_last_restart() {
        for (live, pods, expected) in [
            (None, &["old", "new"][..], None),
            (Some("1"), &[], Some("1")),
            (None, &["old", "new1", "new2"], Some("2")),
            (Some("1"), &["old1", "new2"], Some("2")),
        ] {
            let found = restored("kubectl", template("old", live), pods);
            assert_eq!(found, Some(template("new", expected)), "{live:?} {pods:?}");
        }
    }

    #[test]
    fn neither_a_shared_hash_of_the_wanted_value_nor_a_new_spec_is_an_undo() {
        assert_eq!(restored("kubectl", template("new", Some("1")), &[]), None);
        assert_eq!(restored(crate::names::MANAGER, template("old", None), &[]), None);
    }
}
