//! What a person sees, from `kubectl get infs` and `describe` alone, when a service cannot start.

use serde_json::{Value, json};

use super::tiny;
use crate::serving::assert_answers;
use crate::support::{Namespace, PortForward, SERVING, SETTLED, eventually};

/// Each case is a service's name and spec, its condition, and a part of that condition's message.
pub fn assert_reported(ns: &Namespace, cases: &[(&str, Value, &str, &str)]) {
    cases.iter().for_each(|(name, spec, ..)| ns.apply(name, spec.clone()));
    for (name, _, condition, cause) in cases {
        let message = ns.await_condition(name, condition);
        assert!(message.contains(cause), "{name}: {message}");
        let (_, reason) = condition.split_once('/').unwrap();
        ns.await_event(name, reason, cause);
        assert!(ns.kubectl(&format!("get infs/{name}")).contains(reason));
    }
}

#[test]
fn what_a_pod_waits_for_is_named_and_mends_when_it_comes() {
    let ns = Namespace::portable();
    let volumes = json!([{"name": "ca", "secret": {"secretName": "ca"}}]);
    let mounting = json!({"name": "runtime", "volumeMounts": [{"name": "ca", "mountPath": "/ca"}]});
    let mounting = json!({"spec": {"volumes": volumes, "containers": [mounting]}});
    assert_reported(
        &ns,
        &[
            (
                "gpus",
                tiny(json!({"resources": {"limits": {"nvidia.com/gpu": 64}}})),
                "Reconciling=True/Unschedulable",
                "Insufficient nvidia.com/gpu",
            ),
            (
                "image",
                tiny(json!({"image": "localhost/absent:1"})),
                "Reconciling=True/ImagePullFailed",
                "localhost/absent:1",
            ),
            (
                "typo",
                tiny(json!({"image": "localhost/Absent:1"})),
                "Stalled=True/InvalidImageName",
                "lowercase",
            ),
            (
                "secret",
                tiny(json!({"model": {"secretRef": {"name": "hub"}}})),
                "Reconciling=True/SecretMissing",
                "\"hub\"",
            ),
            (
                "volume",
                tiny(json!({"podTemplate": mounting})),
                "Reconciling=True/SecretMissing",
                "\"ca\"",
            ),
        ],
    );
    ns.kubectl("create secret generic hub");
    ns.await_condition("secret", SERVING);

    ns.patch("infs/gpus", json!({"spec": {"rollout": {"progressDeadlineSeconds": 1}}}));
    let message = ns.await_condition("gpus", "Stalled=True/ProgressDeadlineExceeded");
    assert!(message.contains("Insufficient nvidia.com/gpu"), "{message}");
}

#[test]
fn a_bad_pod_template_stalls_its_own_service_by_name() {
    let ns = Namespace::portable();
    let pod = |spec: Value| json!({"replicas": 0, "podTemplate": {"spec": spec}});
    let runtime =
        |field: &str, value: Value| pod(json!({"containers": [{"name": "runtime", field: value}]}));
    let invalid = "Stalled=True/InvalidSpec";
    assert_reported(
        &ns,
        &[
            ("misspelt", pod(json!({"nodeSelectr": {}})), invalid, "podTemplate.spec.nodeSelectr"),
            ("mistyped", pod(json!({"priority": "high"})), invalid, "podTemplate.spec.priority"),
            (
                "number",
                runtime("env", json!([{"name": "A", "value": 1}])),
                invalid,
                "env[name=\"A\"].value",
            ),
            (
                "quantity",
                runtime("resources", json!({"limits": {"memory": "4GB"}})),
                invalid,
                "memory",
            ),
            (
                "stranger",
                pod(json!({"containers": [{"name": "runtme"}]})),
                invalid,
                "containers[1].image",
            ),
            ("port", runtime("args", json!(["--port=1"])), invalid, "may not set command or args"),
        ],
    );
    assert!(ns.get("servicemonitor/misspelt").is_object());
    ns.apply("misspelt", pod(json!({"nodeSelector": {"a": "b"}})));
    ns.await_condition("misspelt", SETTLED);
}

#[test]
fn a_broken_spec_leaves_the_old_pod_serving() {
    let ns = Namespace::portable();
    let sound = ns.example("chat.yaml");
    ns.apply("chat", sound.clone());
    ns.await_condition("chat", SERVING);
    let pods = ns.pod_names("chat");

    let mut broken = tiny(json!({}));
    broken["model"]["uri"] = json!("pvc://models/misspelt");
    ns.apply("chat", broken);
    assert!(ns.await_condition("chat", "Stalled=True/ModelNotFound").contains("misspelt"));
    let ready = ns.kubectl(
        "get endpointslices --selector kubernetes.io/service-name=chat \
         --output jsonpath={.items[0].endpoints[?(@.conditions.ready==true)].targetRef.name}",
    );
    assert_eq!(ready, pods[0]);
    assert_answers(&PortForward::to(&ns, &pods[0]).url, "chat");

    ns.apply("chat", sound);
    ns.await_condition("chat", SERVING);
    assert_eq!(ns.pod_names("chat"), pods);
}

#[test]
fn an_invalid_pod_template_does_not_freeze_scaling() {
    let ns = Namespace::portable();
    ns.apply("chat", tiny(json!({})));
    ns.await_condition("chat", SERVING);
    let pod = ns.pod_names("chat").remove(0);
    let counts = || {
        let budgets = ns.kubectl("get poddisruptionbudgets --output name").lines().count();
        (ns.get("infs/chat")["status"]["readyReplicas"].take(), budgets)
    };

    // The API server finds the first mistake, and the operator the second.
    let mistakes = [
        json!({"nodeSelectr": {}}),
        json!({"nodeSelectr": null, "containers": [{"name": "runtme"}]}),
    ];
    for (mistake, replicas) in mistakes.into_iter().zip([2, 1]) {
        ns.patch("infs/chat", json!({"spec": {"podTemplate": {"spec": mistake}}}));
        ns.kubectl(&format!("scale infs/chat --replicas {replicas}"));
        ns.await_condition("chat", "Stalled=True/InvalidSpec");
        eventually(counts, (json!(replicas), 1));
        assert!(replicas == 1 || ns.pod_names("chat").contains(&pod));
    }
    let pods = ns.pod_names("chat");
    ns.patch("infs/chat", json!({"spec": {"podTemplate": {"spec": {"containers": null}}}}));
    ns.await_condition("chat", SERVING);
    assert_eq!(ns.pod_names("chat"), pods);
    assert!(!ns.kubectl("get events").contains("ChangeReverted"));
}
