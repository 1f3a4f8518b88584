//! Several choices and prompts in one request, and prompts that are echoed.

use serde_json::{Value, json};

use crate::support::{BackEnd, CHAT, COMPLETIONS, POISON, Server, eventually, small_model, with};

fn choices(server: &Server, request: &Value) -> Vec<Value> {
    server.reply(COMPLETIONS, request)["choices"].as_array().unwrap().clone()
}

#[test]
fn each_choice_is_what_its_prompt_and_seed_give_alone() {
    let server = Server::tiny(&[]);
    let request = json!({"seed": 3, "max_tokens": 12, "ignore_eos": true, "return_token_ids": true, "logprobs": 1});
    let all = choices(&server, &with(&request, json!({"prompt": ["Hello", [7, 8]], "n": 2})));
    let one = |changes| choices(&server, &with(&request, changes));
    assert_eq!(all[..2], one(json!({"prompt": "Hello", "n": 3}))[..2]);
    assert_eq!(all[2], with(&one(json!({"prompt": [7, 8]}))[0], json!({"index": 2})));
    assert_ne!(all[0]["token_ids"], all[1]["token_ids"]);
    assert_ne!(all[1]["token_ids"], one(json!({"prompt": "Hello", "seed": 4}))[0]["token_ids"]);
    let unseeded = one(json!({"prompt": ["Hello", "Hello"], "seed": null}));
    assert_ne!(unseeded[0]["token_ids"], unseeded[1]["token_ids"]);
}

on_both_back_ends!(choices_share_their_prompt_and_count_as_one_http_request);
fn choices_share_their_prompt_and_count_as_one_http_request(back_end: BackEnd) {
    let server = &back_end.start(small_model().path(), &[]);
    let request = json!({
        "messages": [{"role": "user", "content": "x".repeat(40)}], "n": 3, "max_tokens": 4,
        "ignore_eos": true, "top_k": 100, "stream_options": {"include_usage": true},
    });
    let mut chunks: Vec<_> = server.stream(CHAT, &request).collect();
    let usage = chunks.pop().unwrap()["usage"].take();
    let prompt = usage["prompt_tokens"].as_f64().unwrap();
    assert_eq!(usage["completion_tokens"], 12);
    for index in 0..3 {
        assert_eq!(chunks[index]["choices"][0]["index"], index);
        let own = chunks
            .iter()
            .map(|chunk| &chunk["choices"][0])
            .filter(|choice| choice["index"] == index);
        let marks =
            own.map(|choice| (choice["delta"]["role"].as_str(), choice["finish_reason"].as_str()));
        assert!(marks.eq([
            (Some("assistant"), None),
            (None, None),
            (None, None),
            (None, None),
            (None, Some("length"))
        ]));
    }
    for (name, labels, wanted) in [
        ("inferrum_requests_total", &["chat", "success"][..], 1.0),
        ("inferrum_prompt_tokenizations_total", &[], 1.0),
        ("vllm:request_success_total", &["length"], 3.0),
        ("vllm:prompt_tokens_total", &[], 3.0 * prompt),
        ("vllm:prefix_cache_hits_total", &[], 2.0 * ((prompt - 1.0) / 16.0).floor() * 16.0),
        ("vllm:request_max_num_generation_tokens_sum", &[], 4.0),
    ] {
        assert_eq!(server.metric(name, labels), wanted, "{name}");
    }
    assert_eq!(server.perf_records().len(), 1);
}

#[test]
fn one_choice_that_fails_or_a_client_that_leaves_ends_them_all() {
    let server =
        Server::start(small_model().path(), &["--max-num-seqs=2", "--max-queued-requests=3"]);
    let outcomes = || {
        ["error", "aborted"]
            .map(|outcome| server.metric("inferrum_requests_total", &["completions", outcome]))
    };
    let failing = with(&Server::endless(), json!({"prompt": [[1], [POISON], [2]]}));
    assert_eq!(server.post(COMPLETIONS, &failing).0, 500);
    eventually("it is counted", || outcomes() == [1.0, 0.0]);

    // More choices than the queue has places get in only when it is empty.
    let many = with(&Server::endless(), json!({"n": 5}));
    let leaver = server.send_and_hold(COMPLETIONS, &many);
    server.wait_for_requests(2, 3);
    assert_eq!(server.post(COMPLETIONS, &many).0, 429);
    drop(leaver);
    eventually("it is counted", || outcomes() == [1.0, 1.0]);
    server.wait_for_requests(0, 0);
}

#[test]
fn an_echo_has_the_prompt_with_the_logprobs_that_generating_it_had() {
    let server = Server::tiny(&["--max-num-seqs=3"]);
    let request = json!({
        "prompt": "Héllo</s> there, world", "seed": 1, "max_tokens": 30, "ignore_eos": true, "logprobs": 2,
        "return_token_ids": true,
    });
    let plain = choices(&server, &request).remove(0);
    let logprobs = &plain["logprobs"];
    let token = logprobs["tokens"][0].as_str().unwrap();
    assert_eq!(logprobs["token_logprobs"][0], logprobs["top_logprobs"][0][token]);
    let echoing = with(&request, json!({"echo": true}));
    let echoed = choices(&server, &echoing).remove(0);
    let list = |choice: &Value, pointer: &str| {
        choice.pointer(pointer).unwrap().as_array().unwrap().clone()
    };
    let length = list(&plain, "/prompt_token_ids").len();
    assert_eq!(
        echoed["text"],
        ["Héllo</s> there, world", plain["text"].as_str().unwrap()].concat()
    );
    let offsets = list(&echoed, "/logprobs/text_offset");
    assert_eq!(offsets[..9], [0, 0, 1, 2, 2, 3, 4, 5, 9]);
    assert_eq!(offsets[length], 22);
    let streamed: Vec<_> = server.stream(COMPLETIONS, &echoing).collect();
    let streamed = streamed.iter().flat_map(|chunk| list(chunk, "/choices/0/logprobs/text_offset"));
    assert_eq!(streamed.collect::<Vec<_>>(), offsets);

    // The cache holds all of it by now, and must not stand in for the logits.
    let tokens = [list(&plain, "/prompt_token_ids"), list(&plain, "/token_ids")].concat();
    let before = server.metric("vllm:generation_tokens_total", &[]);
    let reply =
        server.reply(COMPLETIONS, &with(&echoing, json!({"prompt": tokens, "max_tokens": 0})));
    let scored = &reply["choices"][0];
    for field in ["/logprobs/tokens", "/logprobs/token_logprobs", "/logprobs/top_logprobs"] {
        assert_eq!(list(scored, field), list(&echoed, field), "{field}");
        assert_eq!(list(scored, field)[length..], list(&plain, field), "{field}");
    }
    assert!(
        scored["logprobs"]["token_logprobs"][0].is_null()
            && scored["logprobs"]["top_logprobs"][0].is_null()
    );
    assert_eq!(
        (&scored["finish_reason"], &reply["usage"]["completion_tokens"]),
        (&json!("length"), &json!(0))
    );
    assert_eq!(server.metric("vllm:generation_tokens_total", &[]), before);

    let bare = choices(&server, &json!({"prompt": ["", "Hi"], "echo": true, "max_tokens": 0}));
    assert_eq!([&bare[0]["text"], &bare[1]["text"]], ["", "Hi"]);
}
