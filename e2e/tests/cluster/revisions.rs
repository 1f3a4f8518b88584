//! A service stays at the commit that it first served, while the hub's branch moves on.

use serde_json::{Value, json};

use crate::sources::{HUB_MODEL, start_hub};
use crate::support::{NODE_IP, Namespace, SERVING, eventually, get};

#[test]
fn later_pods_serve_the_first_commit_and_one_that_cannot_is_reported() {
    let ns = Namespace::new("revisions");
    let [old, new] = ["a", "b"].map(|digit| digit.repeat(40));
    let hub_at = |main: &str| {
        start_hub("moving", "tiny", &["--host", NODE_IP, "--port", "8094", "--main", main])
    };
    let hub = hub_at(&old);
    ns.kubectl(&format!(
        "create secret generic hub --from-literal HF_TOKEN=sesame --from-literal HF_ENDPOINT=http://{NODE_IP}:8094"
    ));
    let model = json!({"uri": format!("hf://{HUB_MODEL}"), "secretRef": {"name": "hub"}});
    // Like a template from before commits were pinned, this one reads no ConfigMap.
    let runtime =
        json!({"name": "runtime", "env": [{"name": "INFERRUM_REVISION", "value": "main"}]});
    ns.apply("chat", json!({"model": model}));
    ns.apply(
        "unpinned",
        json!({"model": model, "podTemplate": {"spec": {"containers": [runtime]}}}),
    );
    let assert_serves = |commit: &str| {
        ns.await_condition("chat", SERVING);
        assert_eq!(ns.get("infs/chat")["status"]["modelRevision"], commit);
        for pod in ns.pods("chat") {
            let metrics =
                get(&format!("http://{}:8000/metrics", pod["status"]["podIP"].as_str().unwrap()));
            assert!(metrics.contains(&format!("inferrum_model_info{{revision=\"{commit}\"}} 1")));
        }
    };
    assert_serves(&old);
    ns.await_event("chat", "ModelRevision", &old);
    ns.await_condition("unpinned", SERVING);
    let first = ns.pod_names("chat").remove(0);

    drop(hub);
    let _hub = hub_at(&new);
    let pins = || ns.get("configmap/chat-model-31e06f7d89")["data"].take();
    let recorded = pins();
    ns.kubectl("delete configmap/chat-model-31e06f7d89");
    eventually(pins, recorded);
    ns.kubectl("scale infs --all --replicas 2");
    assert_serves(&old);
    assert!(ns.pod_names("chat").contains(&first));
    let message = ns.await_condition("unpinned", "Stalled=True/MixedModelRevisions");
    assert!(message.contains(&format!("{new}, not {old}")), "{message}");
    ns.kubectl("delete infs/unpinned");

    let change = |spec: Value| ns.patch("infs/chat", json!({"spec": spec}));
    change(json!({"replicas": 1, "engine": {"maxNumSeqs": 8}}));
    assert_serves(&old);
    change(json!({"model": {"uri": format!("hf://{HUB_MODEL}@{new}")}}));
    assert_serves(&new);
    change(json!({"model": model}));
    assert_serves(&old);
}

#[test]
fn a_service_whose_commit_cannot_be_recorded_is_ready_and_says_so() {
    let ns = Namespace::new("unrecorded");
    let _hub = start_hub("unrecorded", "tiny", &["--host", NODE_IP, "--port", "8099"]);
    ns.kubectl(&format!(
        "create secret generic hub --from-literal HF_TOKEN=sesame --from-literal HF_ENDPOINT=http://{NODE_IP}:8099"
    ));
    ns.kubectl("create quota none --hard configmaps=0");
    let model = json!({"uri": format!("hf://{HUB_MODEL}"), "secretRef": {"name": "hub"}});
    ns.apply("chat", json!({"model": model}));
    let is_unrecorded = || ns.await_condition("chat", SERVING).contains("commit is not recorded");
    eventually(is_unrecorded, true);

    ns.kubectl("delete quota/none");
    eventually(is_unrecorded, false);
    assert!(ns.get("configmap/chat-model-31e06f7d89").is_object());
}
