//! Scaling by hand and by an autoscaler.

use serde_json::json;

use super::tiny;
use crate::support::{Namespace, eventually};

#[test]
fn the_scale_subresource_scales_without_replacing_pods() {
    let ns = Namespace::portable();
    // A Service of this name would hand the runtime an INFERRUM_PORT, were service links on.
    ns.apply("inferrum", tiny(json!({"replicas": 0})));
    ns.await_condition("inferrum", "Ready=True/ScaledToZero");

    for (replicas, condition) in [(2, "Ready=True/Serving"), (0, "Ready=True/ScaledToZero")] {
        ns.kubectl(&format!("scale infs/inferrum --replicas {replicas}"));
        ns.await_condition("inferrum", condition);
        let scale = ns.get("infs/inferrum --subresource scale");
        assert_eq!(scale["status"]["replicas"], replicas);
        let pods = format!("get pods -o name -l {}", scale["status"]["selector"].as_str().unwrap());
        eventually(|| ns.kubectl(&pods).lines().count(), replicas);
    }
    ns.await_condition("inferrum", "MetricsExported=Unknown/NoReadyPods");
    assert_eq!(ns.kubectl("get replicasets --output name").lines().count(), 1);
}

#[test]
fn an_autoscaler_is_never_reverted_and_a_budget_comes_and_goes() {
    let ns = Namespace::portable();
    ns.apply("chat", tiny(json!({})));
    ns.await_condition("chat", "Ready=True/Serving");
    let first = ns.pod_names("chat");
    let budgets =
        || ns.kubectl("get poddisruptionbudgets -o jsonpath={..status.disruptionsAllowed}");
    assert_eq!(budgets(), "");

    ns.kubectl("apply --filename examples/hpa.yaml");
    eventually(|| ns.get("infs/chat")["status"]["readyReplicas"].clone(), 2);
    eventually(budgets, "1");
    // As a sync from Git would.
    ns.apply("chat", tiny(json!({"monitoring": {"interval": "30s"}})));
    assert_eq!(ns.await_condition("chat", "Ready=True/Serving"), "2 of 2 pods are ready");
    assert!(ns.pod_names("chat").contains(&first[0]));

    ns.kubectl("delete hpa/chat");
    ns.kubectl("scale infs/chat --replicas 1");
    eventually(budgets, "");
}
