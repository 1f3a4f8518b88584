//! `--api-key`, `--api-key-dir`, `X-Request-Id`, and what the log may tell.

use std::fs;

use serde_json::{Value, json};

use crate::support::{KEY, Server, Wire, eventually, failure, inferrum, testdata};

fn ask(server: &Server, key: &str, request: &Value) -> (u16, Value) {
    let header = format!("authorization: Bearer {key}\r\n");
    let answer = server.connect().exchange("POST /v1/completions", &header, &request.to_string());
    (answer.status, serde_json::from_str(&answer.body).unwrap())
}

fn admits(server: &Server, key: &str) -> bool {
    ask(server, key, &json!({"prompt": "Hi", "max_tokens": 1})).0 == 200
}

#[test]
fn the_keys_of_a_folder_come_and_go_while_the_server_runs() {
    let folder = tempfile::tempdir().unwrap();
    let server = Server::tiny(&[&format!("--api-key-dir={}", folder.path().display())]);
    let accepted = |name| server.metric("inferrum_key_accepted", &[&format!("key=\"{name}\"")]);
    assert!(!admits(&server, "") && !admits(&server, "first-secret"));
    assert!(server.log().contains("holds no key"));

    for (name, text) in [
        ("old", "first-secret\n"),
        ("from-windows", "\u{feff}second-secret\r\n"),
        ("blank", " \n"),
        ("two-lines", "third-secret\nfourth-secret"),
        (".hidden", "fifth-secret"),
    ] {
        fs::write(folder.path().join(name), text).unwrap();
    }
    eventually("both are read", || {
        admits(&server, "first-secret") && admits(&server, "second-secret")
    });
    assert!(["", "third-secret", "fifth-secret"].iter().all(|key| !admits(&server, key)));
    eventually("the others are named", || {
        ["blank of", "two-lines of"].iter().all(|name| server.log().contains(name))
    });

    fs::remove_file(folder.path().join("old")).unwrap();
    eventually("it is refused", || !admits(&server, "first-secret"));
    eventually("it shows", || ["old", "from-windows"].map(accepted) == [0.0, 1.0]);
    assert!(server.metric("inferrum_key_tokens_total", &["\"old\"", "generation"]) > 0.0);

    folder.close().unwrap();
    eventually("it is logged", || server.log().contains("the keys stay as they were"));
    assert!(!admits(&server, "") && !admits(&server, "first-secret"));
    assert!(!(server.log() + &server.get("/metrics").1).contains("-secret"));
}

#[test]
fn usage_is_counted_by_the_name_of_the_key() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("search"), "s").unwrap();
    fs::write(folder.path().join("ads"), "a").unwrap();
    let flag = format!("--api-key-dir={}", folder.path().display());
    let server = Server::tiny(&[&flag, "--api-key=one", "--api-key=two"]);
    let counted = |name: &str| {
        ["prompt", "cached", "generation"].map(|kind| {
            json!(server.metric("inferrum_key_tokens_total", &[&format!("key=\"{name}\""), kind])
                as u64)
        })
    };
    let request = json!({"prompt": [vec![7; 40], vec![8; 20]], "n": 3, "max_tokens": 4});
    for (key, name) in [("two", ""), ("s", "search")] {
        let usage = ask(&server, key, &request).1["usage"].take();
        let cached = &usage["prompt_tokens_details"]["cached_tokens"];
        assert_eq!(
            counted(name).each_ref(),
            [&usage["prompt_tokens"], cached, &usage["completion_tokens"]]
        );
    }
    assert_eq!(counted("search")[..2], [60, 48]);
    assert_eq!(counted("ads"), [0; 3]);
    eventually("it is logged", || server.log().contains(r#"key="search""#));
}

#[test]
fn a_folder_of_keys_that_is_missing_stops_the_start() {
    let mut serve = inferrum();
    serve.arg("serve").arg(testdata("tiny-llama")).args(["--port=0", "--api-key-dir=/no/such"]);
    assert!(failure(&mut serve).contains("--api-key-dir: cannot read /no/such"));
}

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
