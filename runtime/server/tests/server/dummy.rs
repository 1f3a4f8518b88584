//! `--load-format dummy`: random weights, from nothing but a config.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{
    CHAT, COMPLETIONS, FAMILIES, QUANTIZED, Server, eventually, failure, inferrum, testdata, with,
};

const DUMMY: &str = "--load-format=dummy";

fn only_config_of(model: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::copy(testdata(model).join("config.json"), folder.path().join("config.json")).unwrap();
    folder
}

fn greedy(prompt: impl Into<Value>) -> Value {
    json!({
        "prompt": prompt.into(), "max_tokens": 6, "temperature": 0, "ignore_eos": true, "logprobs": 2,
    })
}

fn choice(server: &Server, request: &Value) -> Value {
    server.reply(COMPLETIONS, request)["choices"][0].take()
}

#[test]
fn every_family_and_format_serves_token_ids_from_its_config_alone() {
    let families = FAMILIES.map(|name| format!("families/{name}"));
    for family in families.into_iter().chain(QUANTIZED.map(|name| format!("quantized/{name}"))) {
        let model = only_config_of(&family);
        let server = Server::start(model.path(), &[DUMMY]);
        let request = greedy([1, 2, 3]);
        let whole = choice(&server, &request);
        let ids = whole["token_ids"].as_array().unwrap();
        let names: Vec<_> = ids.iter().map(|id| format!("token_id:{id}")).collect();
        assert_eq!((ids.len(), &whole["text"]), (6, &json!("")), "{family}");
        assert_eq!(whole["logprobs"]["tokens"], json!(names), "{family}");

        let chunks = server.stream(COMPLETIONS, &request);
        let streamed = chunks.map(|mut chunk| chunk["choices"][0]["token_ids"][0].take());
        assert_eq!(&streamed.collect::<Vec<_>>(), ids, "{family}");
        let other = choice(&server, &greedy([4, 5, 6]));
        assert_ne!(other["logprobs"], whole["logprobs"], "{family} ignores its prompt");
    }
}

#[test]
fn without_a_tokenizer_whatever_needs_text_is_refused_by_name() {
    let model = only_config_of("tiny-llama");
    let server = Server::start(model.path(), &[DUMMY]);
    let messages = json!({"messages": [{"role": "user", "content": "Hi"}]});
    let ids_with = |fields| with(&greedy([1, 2]), fields);
    for (route, request, param) in [
        (COMPLETIONS, greedy("Hi"), "prompt"),
        (COMPLETIONS, greedy(json!([[1], "Hi"])), "prompt"),
        (COMPLETIONS, ids_with(json!({"stop": ["x"]})), "stop"),
        (
            COMPLETIONS,
            ids_with(json!({"response_format": {"type": "json_object"}})),
            "response_format",
        ),
        (CHAT, messages, "messages"),
        ("/tokenize", json!({"prompt": "Hi"}), "prompt"),
        ("/detokenize", json!({"tokens": [1]}), "tokens"),
    ] {
        let (status, reply) = server.post(route, &request);
        assert_eq!((status, &reply["error"]["param"]), (400, &json!(param)), "{request}");
        assert!(reply["error"]["message"].as_str().unwrap().contains("no tokenizer.json"));
    }
    let harmless = json!({"stop": [], "response_format": {"type": "text"}, "echo": true});
    let scored = choice(&server, &ids_with(harmless));
    assert_eq!(scored["logprobs"]["token_logprobs"].as_array().unwrap().len(), 2 + 6);
}

#[test]
fn a_tokenizer_is_used_and_a_checkpoint_is_not_and_the_log_says_so() {
    let (dummy, real) = (Server::tiny(&[DUMMY]), Server::tiny(&["--load-format=auto"]));
    let request = greedy("Hi");
    let answer = choice(&dummy, &request);
    assert_ne!(answer["text"], "");
    assert_ne!(answer["logprobs"], choice(&real, &request)["logprobs"]);
    eventually("the warning is logged", || dummy.log().contains("the answers meaningless"));
    assert!(!real.log().contains("meaningless"));
}

#[test]
fn a_config_alone_is_refused_without_the_flag() {
    let model = only_config_of("tiny-llama");
    let error = failure(inferrum().args(["serve", "--port=0"]).arg(model.path()));
    assert!(error.contains("model.safetensors"), "{error}");
}

#[test]
fn a_prefill_pool_with_dummy_weights_serves_only_servers_that_have_them_too() {
    let pool = Server::tiny(&[DUMMY, "--role=prefill"]);
    let url = format!("--prefill-url=http://{}", pool.address);
    let request = greedy(Vec::from_iter((0..400).map(|index| index % 250)));
    for (format, outcome) in [(DUMMY, "success"), ("--load-format=auto", "fallback")] {
        let answer = choice(&Server::tiny(&[format]), &request);
        let server = Server::tiny(&[format, &url]);
        assert_eq!(choice(&server, &request), answer, "{format}");
        assert_eq!(server.metric("inferrum_remote_prefills_total", &[outcome]), 1.0, "{format}");
    }
}
