//! Real models behind real Services.

use serde_json::{Value, json};

use crate::support::{Namespace, Prometheus, chat_stream, curl, eventually};

/// Asks a question whose answer shows that the real weights were loaded. Returns the usage.
pub fn assert_answers(url: &str, model: &str) -> Value {
    let messages = json!([{"role": "user", "content": "What is the capital of France?"}]);
    let request = json!({"model": model, "messages": messages, "temperature": 0, "max_tokens": 16});
    let chunks = chat_stream(url, request);
    let pieces: Vec<_> = chunks
        .iter()
        .filter_map(|chunk| chunk["choices"][0]["delta"]["content"].as_str())
        .collect();
    assert!(pieces.len() > 2 && pieces.concat().contains("Paris"), "{pieces:?}");
    chunks.last().unwrap()["usage"].clone()
}

#[test]
fn a_model_on_a_claim_is_served_scraped_and_cleaned_up() {
    let ns = Namespace::new("claim");
    ns.kubectl("apply --filename examples/pvc.yaml");
    ns.patch("infs/chat", json!({"spec": {"monitoring": {"interval": "1s"}}}));
    ns.await_condition("chat", "Ready=True/Serving");
    ns.await_condition("chat", "MetricsExported=True/Selected");
    let prometheus = Prometheus::start(ns.name, "chat");

    let table = ns.kubectl("get infs --output wide");
    let rows: Vec<Vec<_>> = table.lines().map(|row| row.split_whitespace().collect()).collect();
    assert_eq!(
        rows[0].join(" "),
        "NAME READY REASON DESIRED SERVING METRICS URL MODEL IMAGE UPGRADE AGE"
    );
    assert_eq!(
        rows[1][..10].join(" "),
        "chat True Serving 1 1 Selected http://chat.claim.svc:8000 \
         pvc://models/SmolLM2-135M-Instruct localhost/inferrum:dev false"
    );

    let usage = assert_answers(&ns.url("chat"), "chat");
    let labels = r#"{inferenceservice="chat", role="serve", model_name="chat"}"#;
    for (family, expected) in [
        ("request_success_total", &json!(1)),
        ("time_to_first_token_seconds_count", &json!(1)),
        ("prompt_tokens_total", &usage["prompt_tokens"]),
        ("generation_tokens_total", &usage["completion_tokens"]),
    ] {
        let query = format!("sum(vllm:{family}{labels})");
        eventually(|| prometheus.value(&query), Ok(expected.as_f64().unwrap()));
    }

    let address = ns.get("service/chat")["spec"]["clusterIPs"][1].as_str().unwrap().to_owned();
    assert!(address.contains(':'), "the Service has an IPv6 address too");
    let url = format!("http://[{address}]:8000");
    eventually(|| curl(&["--connect-timeout", "2", &format!("{url}/health")]).is_ok(), true);
    assert_answers(&url, "chat");

    assert_eq!(ns.managed_objects().len(), 8, "{:?}", ns.managed_objects());
    ns.kubectl("delete infs/chat");
    eventually(|| ns.managed_objects(), [""; 0]);
}
