//! What the operator does to objects. These services have no pods, which keeps the tests quick.

use serde_json::{Value, json};

use super::tiny;
use crate::support::{Namespace, SETTLED, eventually, within};

#[test]
fn drift_is_repaired_and_other_owners_fields_are_kept() {
    let ns = Namespace::portable();
    ns.apply("chat", json!({"replicas": 0}));
    ns.await_condition("chat", SETTLED);
    ns.kubectl("label deployment/chat team=search");

    let rule = ns.kubectl("get prometheusrules --output name");
    let label = "app.kubernetes.io/managed-by";
    let widened = json!({"port": "http", "path": "/metrics", "interval": "1h"});
    for (object, patch) in [
        ("deployment/chat", json!({"spec": {"replicas": 1}})),
        ("deployment/chat", json!({"spec": {"template": {"spec": {"enableServiceLinks": true}}}})),
        ("deployment/chat", json!({"metadata": {"labels": {label: null}}})),
        (
            "service/chat",
            json!({"spec": {"ports": [{"name": "http", "port": 9, "targetPort": 9}]}}),
        ),
        (
            "deployment/chat",
            json!({"spec": {"template": {"spec": {"automountServiceAccountToken": null}}}}),
        ),
        ("servicemonitor/chat", json!({"spec": {"selector": {"matchLabels": {"extra": "label"}}}})),
        (
            "servicemonitor/chat",
            json!({"spec": {"namespaceSelector": {"matchNames": ["a"]}, "sampleLimit": 1}}),
        ),
        (
            "servicemonitor/chat",
            json!({"metadata": {"ownerReferences": null}, "spec": {"endpoints": [widened]}}),
        ),
        (&rule, json!({"spec": {"groups": [{"name": "theirs", "interval": "24h"}]}})),
        ("deployment/chat", json!({"spec": {"paused": true}})),
        ("service/chat", json!({"spec": {"selector": {"extra": "label"}}})),
        ("servicemonitor/chat", json!({"spec": {"endpoints": [widened]}})),
    ] {
        let contents = || {
            let live = ns.get(object);
            ["/metadata/labels", "/metadata/ownerReferences", "/spec"]
                .map(|part| live.pointer(part).cloned())
        };
        let before = contents();
        ns.patch(object, patch);
        within(15, || eventually(contents, before));
    }
    assert_eq!(ns.get("deployment/chat")["metadata"]["labels"]["team"], "search");

    let selector = format!("--selector {label}=inferrum-operator");
    let deleted = ns.kubectl(&format!(
        "delete deploy,svc,servicemonitors,prometheusrules,controllerrevisions {selector} -o name"
    ));
    assert_eq!(deleted.lines().count(), 6);
    for object in deleted.lines() {
        within(15, || eventually(|| ns.get(object).is_object(), true));
    }
}

#[test]
fn a_field_removed_from_the_spec_is_removed_from_its_object() {
    let ns = Namespace::portable();
    let release = || ns.get("servicemonitor/chat")["metadata"]["labels"]["release"].clone();
    ns.apply("chat", json!({"replicas": 0, "monitoring": {"labels": {"release": "prom"}}}));
    eventually(release, "prom");
    ns.apply("chat", json!({"replicas": 0}));
    eventually(release, Value::Null);

    let count = |kind: &str| ns.kubectl(&format!("get {kind} --output name")).lines().count();
    eventually(|| count("prometheusrules"), 1);
    ns.apply(
        "chat",
        json!({"replicas": 0, "image": "other:1", "monitoring": {"alerts": {"enabled": false}}}),
    );
    ns.await_condition("chat", SETTLED);
    eventually(|| [count("prometheusrules"), count("controllerrevisions")], [0, 1]);
}

#[test]
fn someone_elses_object_is_reported_and_left_alone() {
    let ns = Namespace::portable();
    ns.kubectl("create deployment chat --image theirs:1 --replicas 0");
    eventually(|| ns.get("deployment/chat")["status"]["observedGeneration"].clone(), 1);
    let theirs = ns.get("deployment/chat");

    ns.apply("chat", json!({"replicas": 0}));
    let message = ns.await_condition("chat", "Stalled=True/NameConflict");
    assert!(message.contains("Deployment chat"), "{message}");
    let after = ns.get("deployment/chat");
    assert_eq!(after["spec"], theirs["spec"]);
    assert_eq!(after["metadata"]["ownerReferences"], Value::Null);

    ns.kubectl("delete deployment/chat");
    ns.await_condition("chat", SETTLED);
}

#[test]
fn a_spec_that_kubernetes_refuses_stalls_with_its_message() {
    let ns = Namespace::portable();
    let resources = json!({"requests": {"cpu": 2}, "limits": {"cpu": 1}});
    ns.apply("chat", json!({"replicas": 0, "resources": resources}));
    let message = ns.await_condition("chat", "Stalled=True/InvalidSpec");
    assert!(message.contains("less than or equal to cpu limit"), "{message}");
    ns.apply("chat", json!({"replicas": 0}));
    ns.await_condition("chat", SETTLED);
}

#[test]
fn any_valid_name_works() {
    let ns = Namespace::portable();
    let long = "x".repeat(253);
    let names = ["chat", "chat-metrics", "llama-3.1-8b", "7b", &long];
    for name in names {
        ns.apply(name, json!({"replicas": 0}));
    }
    for name in names {
        ns.await_condition(name, SETTLED);
        ns.await_condition(name, "MetricsExported=Unknown/NoReadyPods");
    }
    assert_eq!(ns.kubectl("get services --output name").lines().count(), 2 * names.len());

    ns.apply(&long, tiny(json!({})));
    ns.await_condition(&long, "MetricsExported=True/Selected");
    ns.await_event(&long, "Serving", "1 of 1");
}

#[test]
fn a_rollout_undo_is_reverted_whole_and_reported() {
    let ns = Namespace::portable();
    let selecting =
        |selector| json!({"replicas": 0, "podTemplate": {"spec": {"nodeSelector": selector}}});
    ns.apply("chat", selecting(json!({"old": "a"})));
    ns.await_condition("chat", SETTLED);
    // Its annotation must survive, or the pods would be replaced.
    ns.kubectl("rollout restart deployment/chat");
    ns.kubectl("rollout status deployment/chat");
    ns.apply("chat", selecting(json!({"new": "b"})));
    ns.await_condition("chat", SETTLED);
    let template = || ns.get("deployment/chat")["spec"]["template"].take();
    let before = template();
    assert!(!ns.kubectl("get events").contains("ChangeReverted"));

    ns.kubectl("rollout undo deployment/chat");
    ns.await_event("chat", "ChangeReverted", "change the InferenceService instead");
    eventually(template, before);
}

#[test]
fn labels_and_service_settings_reach_the_objects_and_change_no_pod() {
    let ns = Namespace::portable();
    ns.apply("chat", json!({"replicas": 0}));
    ns.await_condition("chat", SETTLED);
    let template = || ns.get("deployment/chat")["spec"]["template"].take();
    let before = template();

    ns.kubectl("label infs/chat team=search");
    let labelled = || {
        let kinds = "deployments,services,servicemonitors,prometheusrules,controllerrevisions";
        ns.kubectl(&format!("get {kinds} --selector team=search --output name")).lines().count()
    };
    eventually(labelled, 6);
    ns.kubectl("label infs/chat team-");
    eventually(labelled, 0);

    let exposed = || {
        let service = ns.get("service/chat");
        [service["spec"]["type"].clone(), service["metadata"]["annotations"]["a/b"].clone()]
    };
    ns.apply(
        "chat",
        json!({"replicas": 0, "service": {"type": "NodePort", "annotations": {"a/b": "c"}}}),
    );
    eventually(exposed, ["NodePort", "c"]);
    ns.apply("chat", json!({"replicas": 0}));
    eventually(exposed, [json!("ClusterIP"), Value::Null]);
    ns.await_condition("chat", SETTLED);
    assert_eq!(template(), before);
}
