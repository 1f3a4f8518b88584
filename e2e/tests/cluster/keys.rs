//! API keys that change under load.

use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use serde_json::json;

use crate::prefill::{FALLBACKS, REMOTE, counted, long_prompt};
use crate::support::{Namespace, SERVING, assert_none_failed, curl, during, eventually, get, tiny};

#[test]
fn keys_are_rotated_with_no_restart_no_failed_request_and_no_lost_transfer() {
    let ns = Namespace::new("keys");
    ns.kubectl("create secret generic keys --from-literal app-1=first-secret");
    ns.kubectl("create secret generic single --from-literal key=single-secret");
    let single = json!({"name": "single", "key": "key"});
    ns.apply(
        "chat",
        tiny(json!({"replicas": 2, "prefill": {}, "apiKeysSecretRef": {"name": "keys"}})),
    );
    ns.apply(
        "both",
        tiny(json!({"apiKeySecretRef": single, "apiKeysSecretRef": {"name": "keys"}})),
    );
    ns.await_condition("chat", SERVING);
    ns.await_condition("both", SERVING);
    let ask = |url: &str, key: &str| {
        let request = json!({"prompt": long_prompt(), "max_tokens": 2}).to_string();
        curl(&["--oauth2-bearer", key, "--data", &request, &format!("{url}/v1/completions")])
            .map(drop)
    };
    let both = ns.url("both");
    assert_eq!(
        ["single-secret", "first-secret", "other"].map(|key| ask(&both, key).is_ok()),
        [true, true, false]
    );
    ns.kubectl("delete infs/both");

    let url = ns.url("chat");
    let address_of = |pod: &str| {
        format!(
            "http://{}:8000",
            ns.get(&format!("pod/{pod}"))["status"]["podIP"].as_str().unwrap()
        )
    };
    let (serving, pool) =
        (ns.role_pod_names("chat", "serve"), ns.role_pod_names("chat", "prefill"));
    let addresses: Vec<_> = serving.iter().map(|pod| address_of(pod)).collect();
    let total = |series| addresses.iter().map(|pod| counted(pod, series)).sum::<f64>();
    for pod in &addresses {
        eventually(|| ask(pod, "first-secret").is_ok() && counted(pod, REMOTE) > 0.0, true);
    }
    let (remote, fallbacks) = (total(REMOTE), total(FALLBACKS));

    // The kubelet updates a pod's Secret within a minute or two, or at once when the pod changes.
    let await_keys = |pods: &[String], key: &str, accepted: u8| {
        let line = format!("inferrum_key_accepted{{key=\"{key}\"}} {accepted}");
        for pod in pods {
            ns.kubectl(&format!("annotate pod/{pod} {key}={accepted} --overwrite"));
            let metrics = format!("{}/metrics", address_of(pod));
            eventually(|| get(&metrics).contains(&line), true);
        }
    };
    let key = Mutex::new("first-secret");
    let rotate = || {
        ns.patch("secret/keys", json!({"stringData": {"app-2": "second-secret"}}));
        await_keys(&serving, "app-2", 1);
        *key.lock().unwrap() = "second-secret";
        await_keys(&pool, "app-2", 1);
        ns.patch("secret/keys", json!({"data": {"app-1": null}}));
        await_keys(&pool, "app-1", 0);
        await_keys(&serving, "app-1", 0);
        eventually(|| total(REMOTE) - remote >= 200.0, true);
    };
    let results = during(rotate, |going| {
        let ask = || {
            thread::sleep(Duration::from_millis(20));
            let key = *key.lock().unwrap();
            ask(&url, key)
        };
        std::iter::from_fn(|| going().then(ask)).collect::<Vec<_>>()
    });
    assert_none_failed(&results);
    assert_eq!([total(REMOTE) - remote, total(FALLBACKS)], [results.len() as f64, fallbacks]);
    assert!(ask(&url, "first-secret").unwrap_err().contains("401"));
    assert!(total(r#"inferrum_key_tokens_total{key="app-2",kind="generation"}"#) > 0.0);
    assert_eq!(ns.role_pod_names("chat", "serve"), serving);
    assert!(
        ns.pods("chat")
            .iter()
            .all(|pod| pod["status"]["containerStatuses"][0]["restartCount"] == 0)
    );
    assert!(
        !ns.kubectl("logs --selector serving.inferrum.dev/service=chat --tail -1")
            .contains("-secret")
    );
}

#[test]
fn the_value_of_a_secret_reaches_no_status_event_or_log() {
    let ns = Namespace::new("secrets");
    ns.kubectl("create secret generic text --from-literal key=sk-4711471");
    ns.kubectl("create secret generic number --from-literal key=4711471");
    for name in ["text", "number"] {
        let from = json!({"secretKeyRef": {"name": name, "key": "key"}});
        let runtime = json!({"name": "runtime", "env": [{"name": "INFERRUM_MAX_MODEL_LEN", "valueFrom": from}]});
        ns.apply(name, tiny(json!({"podTemplate": {"spec": {"containers": [runtime]}}})));
        assert!(
            ns.await_condition(name, "Stalled=True/InvalidArguments")
                .contains("INFERRUM_MAX_MODEL_LEN")
        );
    }
    let told = ns.kubectl("get infs,events,pods --output yaml")
        + &ns.kubectl("logs --selector serving.inferrum.dev/role");
    assert!(!told.contains("4711471"), "{told}");
}
