//! What the operator does to a prefill pool's objects. No pod here gets to run.

use serde_json::{Value, json};

use crate::support::{Namespace, SETTLED, eventually, within};

const POOL: &str = "chat-prefill-31e06f7d89";

fn replicas(ns: &Namespace) -> [Value; 2] {
    ["chat", POOL].map(|name| ns.get(&format!("deployment/{name}"))["spec"]["replicas"].clone())
}

fn templates(ns: &Namespace) -> [Value; 2] {
    ["chat", POOL].map(|name| ns.get(&format!("deployment/{name}"))["spec"]["template"].clone())
}

#[test]
fn the_pool_is_scaled_changed_and_pruned_apart_from_the_serving_pods() {
    let ns = Namespace::portable();
    let unschedulable = json!({"spec": {"nodeSelector": {"no": "such"}}});
    ns.apply("chat", json!({"podTemplate": unschedulable, "prefill": {}}));
    eventually(|| replicas(&ns), [1, 1]);
    let first = templates(&ns);
    let count = |kind: &str| ns.kubectl(&format!("get {kind} --output name")).lines().count();

    ns.patch("infs/chat", json!({"spec": {"prefill": {"replicas": 3}}}));
    eventually(|| replicas(&ns), [1, 3]);
    eventually(|| ns.kubectl("get pdb -o jsonpath={..status.expectedPods}"), "3");
    let scale = || ns.get("infs/chat --subresource scale")["status"].clone();
    eventually(|| scale()["replicas"].clone(), 1);
    let selected = format!("pods --selector {}", scale()["selector"].as_str().unwrap());
    assert_eq!([count(&selected), count("pods")], [1, 4]);

    ns.kubectl("scale infs/chat --replicas 0");
    ns.await_condition("chat", SETTLED);
    assert_eq!(replicas(&ns), [0, 0]);
    assert_eq!(templates(&ns), first);

    ns.patch("infs/chat", json!({"spec": {"prefill": {"engine": {"maxNumSeqs": 4}}}}));
    ns.await_condition("chat", SETTLED);
    let [serving, pool] = templates(&ns);
    assert!(serving == first[0] && pool != first[1]);

    ns.kubectl("scale infs/chat --replicas 1");
    eventually(|| [count("pods"), count("pdb")], [4, 1]);
    ns.patch("infs/chat", json!({"spec": {"prefill": null}}));
    let left = || ns.managed_objects().into_iter().filter(|it| it.contains("prefill")).collect();
    eventually::<Vec<_>, _>(left, [""; 0]);
    assert!(!templates(&ns)[0].to_string().contains("prefill"));
    ns.kubectl("scale infs/chat --replicas 0");
    eventually(|| count("controllerrevisions"), 1);
}

#[test]
fn drift_in_the_pool_is_repaired() {
    let ns = Namespace::portable();
    ns.apply("chat", json!({"replicas": 0, "prefill": {}}));
    ns.await_condition("chat", SETTLED);
    for (kind, patch) in [
        ("deployment", json!({"spec": {"template": {"spec": {"enableServiceLinks": true}}}})),
        ("service", json!({"spec": {"selector": {"serving.inferrum.dev/role": "serve"}}})),
    ] {
        let object = format!("{kind}/{POOL}");
        let spec = || ns.get(&object)["spec"].clone();
        let before = spec();
        ns.patch(&object, patch);
        within(15, || eventually(spec, before));
        ns.kubectl(&format!("delete {object}"));
        within(15, || eventually(|| ns.get(&object).is_object(), true));
    }
}

#[test]
fn a_pool_that_cannot_be_made_stalls_by_name() {
    let ns = Namespace::portable();
    ns.apply("chat", json!({"replicas": 0}));
    ns.await_condition("chat", SETTLED);
    let without_pool = templates(&ns);

    let gpu = json!({"limits": {"nvidia.com/gpu": 1}});
    ns.apply("chat", json!({"replicas": 0, "prefill": {"resources": gpu}}));
    let message = ns.await_condition("chat", "Stalled=True/InvalidSpec");
    assert!(message.contains("pool would run on CUDA"), "{message}");
    assert_eq!(templates(&ns), without_pool);

    ns.kubectl(&format!("create service clusterip {POOL} --tcp 8000"));
    ns.apply("chat", json!({"replicas": 0, "prefill": {}}));
    let message = ns.await_condition("chat", "Stalled=True/NameConflict");
    assert!(message.contains(&format!("Service {POOL}")), "{message}");
    assert_eq!(templates(&ns), without_pool, "no pod is pointed at their Service");
    ns.kubectl(&format!("delete service/{POOL}"));
    ns.await_condition("chat", SETTLED);

    let misspelt = json!({"spec": {"nodeSelecter": {"a": "b"}}});
    ns.apply("chat", json!({"replicas": 0, "prefill": {"podTemplate": misspelt}}));
    let message = ns.await_condition("chat", "Stalled=True/InvalidSpec");
    assert!(message.starts_with("prefill pool: ") && message.contains("nodeSelecter"), "{message}");
}
