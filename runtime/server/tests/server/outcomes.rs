//! One refusal can be told from another, in the metrics and in the log.

use serde_json::json;

use crate::support::{COMPLETIONS, KEY, Server, Wire, eventually, with};

#[test]
fn each_request_has_its_status_in_a_metric_and_its_reason_in_the_log() {
    let key = format!("--api-key={KEY}");
    let limits = ["--max-num-seqs=1", "--max-queued-requests=1"];
    let server = Server::tiny(&[&key, limits[0], limits[1]]);
    let assert_told = |status: u16, fields: &str| {
        let line = format!(r#"route="completions" status={status} {fields}"#);
        eventually(&line, || server.log().contains(&line));
        let labels = ["completions", &format!("code=\"{status}\"")];
        let logged = server.log().matches(&format!("status={status}")).count();
        assert_eq!(server.metric("inferrum_responses_total", &labels), logged as f64);
    };
    let request = json!({"prompt": [1, 2, 3], "max_tokens": 2, "ignore_eos": true});
    let refused =
        |reason: &str, prompt| format!(r#"outcome="rejected" reason="{reason}" prompt={prompt}"#);

    server.reply(COMPLETIONS, &request);
    assert_told(200, r#"outcome="success" prompt=3 cached=0 generated=2"#);
    server.connect().exchange("POST /v1/completions", "", "{}");
    assert_told(401, &refused("invalid_api_key", 0));
    server.get(COMPLETIONS);
    assert_told(405, &refused("wrong_method", 0));
    for (change, status, reason, prompt) in [
        (json!({"top_p": 7}), 400, "invalid_request", 0),
        (json!({"max_tokens": 1_000_000}), 400, "context_length_exceeded", 3),
        (json!({"model": "other"}), 404, "model_not_found", 0),
    ] {
        assert_eq!(server.post(COMPLETIONS, &with(&request, change)).0, status);
        assert_told(status, &refused(reason, prompt));
    }

    let running = server.send_and_hold(COMPLETIONS, &Server::endless());
    server.wait_for_requests(1, 0);
    let _waiting = server.send_and_hold(COMPLETIONS, &Server::endless());
    server.wait_for_requests(1, 1);
    assert_eq!(server.post(COMPLETIONS, &request).0, 429);
    assert_told(429, &refused("max_queued_requests", 3));
    drop(running);
    assert_told(499, r#"outcome="aborted" reason="client_left""#);

    server.terminate();
    eventually("it drains", || server.get("/health").0 == 503);
    assert_eq!(server.post(COMPLETIONS, &request).0, 503);
    assert_told(503, &refused("draining", 0));
}
