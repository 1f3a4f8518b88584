//! `--api-key`, `X-Request-Id`, and what the log may tell.

use crate::support::{KEY, Server, Wire, eventually, inferrum};

#[test]
fn the_key_guards_every_route_but_four() {
    let server = Server::tiny(&[&format!("--api-key={KEY}\n")]);
    let status = |line, value: &str| {
        let header =
            if value.is_empty() { String::new() } else { format!("authorization: {value}\r\n") };
        server.connect().exchange(line, &header, r#"{"prompt": "Hi", "max_tokens": 1}"#).status
    };
    for line in ["GET /health", "GET /livez", "GET /version", "GET /openapi.json", "GET /metrics"] {
        assert_eq!(status(line, ""), 200, "{line}");
    }
    for (line, with_key) in [
        ("POST /v1/completions", 200),
        ("POST /v1/chat/completions", 400),
        ("GET /v1/completions", 405),
        ("POST /tokenize", 200),
        ("POST /detokenize", 400),
        ("GET /v1/models", 200),
        ("POST /v1/models", 405),
        ("GET /perf_metrics", 200),
        ("GET /iteration_stats", 200),
        ("GET /unknown", 404),
    ] {
        for wrong in
            ["", KEY, "Bearer", "Bearer open", &format!("Bearer {KEY}x"), &format!("Basic {KEY}")]
        {
            assert_eq!(status(line, wrong), 401, "{line} {wrong}");
        }
        assert_eq!(status(line, &format!("bearer {KEY}")), with_key, "{line}");
    }
    assert_eq!(server.metric("inferrum_requests_total", &["completions", "rejected"]), 13.0);
}

#[test]
fn the_request_id_is_echoed_and_logged_and_keys_and_prompts_are_not() {
    let server = Server::tiny(&[&format!("--api-key={KEY}")]);
    for (line, key, body) in [
        ("GET /health", KEY, ""),
        ("POST /v1/completions", "a-secret-mistake", "{}"),
        ("POST /v1/completions", KEY, r#"{"prompt": "Hi", "top_p": "a-secret-value"}"#),
        ("POST /v1/completions", KEY, r#"{"prompt": "a-secret-prompt"}"#),
    ] {
        let headers = format!("authorization: Bearer {key}\r\nx-request-id: trace-7\r\n");
        let head = server.connect().exchange(line, &headers, body).head;
        assert!(
            head.contains("x-request-id: trace-7\r\n") && head.matches("x-request-id").count() == 1
        );
    }
    eventually("all three are logged", || server.log().matches("trace-7").count() == 3);
    let help = inferrum().args(["serve", "--help"]).env("INFERRUM_API_KEY", KEY).output().unwrap();
    for text in [server.log(), server.get("/metrics").1, String::from_utf8(help.stdout).unwrap()] {
        assert!(!text.contains(KEY) && !text.contains("a-secret"), "{text}");
    }
}

#[test]
fn no_log_level_shows_a_prompt() {
    let mut serve = crate::support::inferrum();
    serve.arg("serve").arg(crate::support::testdata("tiny-llama")).env("RUST_LOG", "trace,mio=off");
    let server = Server::spawn(&mut serve);
    server.wait_until_ready();
    server.reply("/v1/completions", &serde_json::json!({"prompt": "QZX~QZX", "max_tokens": 1}));
    eventually("it is logged", || server.log().contains("request ended"));
    assert!(!server.log().contains(['~']) && !server.log().contains("QZX"), "{}", server.log());
}
