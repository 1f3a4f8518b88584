//! Reasoning, tool calls and enforced formats, through HTTP.

use std::thread;

use serde_json::{Value, json};

use crate::support::{
    BackEnd, CHAT, COMPLETIONS, Server, mixture_of_experts, scripted_model, small_model, with,
};

fn question() -> Value {
    let tool = |name| {
        let parameters = json!({
            "type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"],
            "additionalProperties": false,
        });
        json!({"type": "function", "function": {"name": name, "parameters": parameters}})
    };
    json!({
        "messages": [{"role": "user", "content": "Go"}], "tools": [tool("f"), tool("g")],
        "temperature": 0, "presence_penalty": 2, "max_tokens": 100,
    })
}

/// The choice without its calls' ids, once it is clear that a stream adds up to the same.
fn answer(server: &Server, request: &Value) -> (Value, Value) {
    let mut whole = server.reply(CHAT, request)["choices"][0].take();
    for call in whole["message"]
        .get_mut("tool_calls")
        .into_iter()
        .flat_map(|calls| calls.as_array_mut().unwrap())
    {
        assert!(
            call["id"].is_string() && call["type"] == "function" && call.get("index").is_none()
        );
        *call = call["function"].take();
    }

    let (mut message, mut reason) = (json!({"content": null}), Value::Null);
    let mut calls: Vec<Value> = Vec::new();
    let append =
        |to: &mut Value, more: &str| *to = [to.as_str().unwrap_or(""), more].concat().into();
    for chunk in server.stream(CHAT, request) {
        assert!(reason.is_null(), "a chunk follows the last");
        let delta = &chunk["choices"][0]["delta"];
        reason = chunk["choices"][0]["finish_reason"].clone();
        for field in ["role", "content", "reasoning", "reasoning_content"] {
            let text = delta[field].as_str().filter(|text| !text.is_empty());
            text.into_iter().for_each(|text| append(&mut message[field], text));
        }
        for call in delta["tool_calls"].as_array().into_iter().flatten() {
            let index = call["index"].as_u64().unwrap() as usize;
            let starts =
                [&call["id"], &call["type"], &call["function"]["name"]].map(Value::is_string);
            assert_eq!(starts, [index == calls.len(); 3], "{call}");
            calls.extend(starts[0].then(|| json!({"name": call["function"]["name"]})));
            append(&mut calls[index]["arguments"], call["function"]["arguments"].as_str().unwrap());
        }
    }
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    assert_eq!((&message, &reason), (&whole["message"], &whole["finish_reason"]));
    (message, reason)
}

fn assistant(reasoning: &str, rest: Value) -> Value {
    with(
        &json!({"role": "assistant", "reasoning": reasoning, "reasoning_content": reasoning}),
        rest,
    )
}

const ANALYSIS: [&str; 8] = [
    "<|channel|>",
    "analysis",
    "<|message|>",
    "Hm.",
    "<|end|>",
    "<|start|>",
    "assistant",
    "<|channel|>",
];

on_both_back_ends!(
    harmony_goes_on_past_the_end_of_its_analysis_and_is_counted_like_any_other_reply
);
fn harmony_goes_on_past_the_end_of_its_analysis_and_is_counted_like_any_other_reply(
    back_end: BackEnd,
) {
    let script =
        [&ANALYSIS[..], &["final", "<|message|>", "Hello", " there", "<|return|>"]].concat();
    let server = &back_end.start(scripted_model("harmony", &script).path(), &[]);
    let request = with(&question(), json!({"tools": null}));
    let wanted = assistant("Hm.", json!({"content": "Hello there"}));
    assert_eq!(answer(server, &request), (wanted, json!("stop")));
    for (name, labels, wanted) in [
        ("inferrum_prompt_tokenizations_total", &[][..], 2),
        ("inferrum_requests_total", &["chat", "success"], 2),
        ("vllm:request_success_total", &["stop"], 2),
        ("vllm:time_to_first_token_seconds_count", &[], 2),
        ("vllm:generation_tokens_total", &[], 2 * script.len()),
    ] {
        assert_eq!(server.metric(name, labels), wanted as f64, "{name}");
    }
    let records = server.perf_records();
    let is_timed =
        |record: &Value| record["perf_metrics"]["timing_metrics"]["last_token_time"].is_f64();
    assert!(records.len() == 2 && records.iter().all(is_timed));

    let effort = json!({"reasoning_effort": "high", "return_token_ids": true, "max_tokens": 1});
    let tokens = server.reply(CHAT, &with(&request, effort))["prompt_token_ids"].take();
    let prompt = server.reply("/detokenize", &json!({"tokens": tokens}));
    assert!(prompt["prompt"].as_str().unwrap().contains("Reasoning: high"), "{prompt}");
}

#[test]
fn a_harmony_message_to_a_function_is_a_tool_call() {
    let call = [
        "commentary to=functions.g ",
        "<|constrain|>",
        "json",
        "<|message|>",
        "{\"a\":",
        " 2}",
        "<|call|>",
    ];
    let server =
        Server::start(scripted_model("harmony", &[&ANALYSIS[..], &call].concat()).path(), &[]);
    let calls = json!({"content": null, "tool_calls": [{"name": "g", "arguments": "{\"a\": 2}"}]});
    assert_eq!(answer(&server, &question()), (assistant("Hm.", calls), json!("tool_calls")));
    assert_eq!(server.metric("vllm:request_success_total", &["stop"]), 2.0);
}

#[test]
fn hermes_calls_follow_the_reasoning_and_can_be_limited_or_cut_short() {
    let script = [
        "<think>",
        "Hm.",
        "</think>",
        "<tool_call>",
        r#"{"name": "f", "arguments": {"a""#,
        ": 1}}",
        "</tool_call>",
        "\n\n",
        "<tool_call>",
        r#"{"name": "g", "arguments": {}}"#,
        "</tool_call>",
        "<|im_end|>",
    ];
    let server = Server::start(scripted_model("hermes", &script).path(), &[]);
    let (f, g) =
        (json!({"name": "f", "arguments": "{\"a\": 1}"}), json!({"name": "g", "arguments": "{}"}));
    for (changes, calls, reason) in [
        (json!({}), json!([f, g]), "tool_calls"),
        (json!({"parallel_tool_calls": false}), json!([f]), "tool_calls"),
        (json!({"max_tokens": 5}), json!([{"name": "f", "arguments": "{\"a\""}]), "length"),
    ] {
        let wanted = assistant("Hm.", json!({"content": null, "tool_calls": calls}));
        assert_eq!(answer(&server, &with(&question(), changes)), (wanted, json!(reason)));
    }
}

#[test]
fn a_model_that_would_rather_chat_is_made_to_call_in_every_format() {
    for family in ["hermes", "llama3", "mistral", "granite", "harmony"] {
        let server = Server::start(scripted_model(family, &["No.", "Never."]).path(), &[]);
        let named = json!({"type": "function", "function": {"name": "g"}});
        for (choice, names) in [(named, &["g"][..]), (json!("required"), &["f", "g"])] {
            let changes = json!({
                "tool_choice": choice, "parallel_tool_calls": false, "max_tokens": 20_000,
                "temperature": 1, "seed": 1, "frequency_penalty": 2,
            });
            let (message, reason) = answer(&server, &with(&question(), changes));
            let call = &message["tool_calls"][0];
            let arguments: Value =
                serde_json::from_str(call["arguments"].as_str().unwrap()).unwrap();
            assert!(
                reason == "tool_calls" && names.iter().any(|name| call["name"] == *name),
                "{message}"
            );
            assert!([json!({"a": 1}), json!({"a": 2})].contains(&arguments), "{family}: {message}");
        }
    }
}

fn structured(seed: u32) -> Value {
    let schema = json!({
        "type": "object", "required": ["ok", "code"], "additionalProperties": false,
        "properties": {"ok": {"type": "boolean"}, "code": {"type": "string", "pattern": "^[a-z]{20}$"}},
    });
    json!({
        "prompt": "Hi", "messages": [{"role": "user", "content": "Hi"}], "n": 3, "seed": seed,
        "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}},
        // Random weights would fill the reply with the whitespace that JSON allows.
        "max_tokens": 120, "logit_bias": {"197": -100, "198": -100, "201": -100, "220": -100},
    })
}

fn check_structured(reply: &Value) {
    let text = |choice: &Value| {
        assert_eq!(choice["finish_reason"], "stop", "{reply}");
        let text = choice["text"].as_str().or(choice["message"]["content"].as_str()).unwrap();
        let value: Value = serde_json::from_str(text).unwrap();
        let code = value["code"].as_str().unwrap();
        assert!(
            value["ok"].is_boolean()
                && code.len() == 20
                && code.bytes().all(|byte| byte.is_ascii_lowercase())
        );
        code.to_owned()
    };
    let codes: Vec<_> = reply["choices"].as_array().unwrap().iter().map(text).collect();
    assert!(codes.len() == 3 && codes[0] != codes[1] && codes[1] != codes[2], "{codes:?}");
}

on_both_back_ends!(random_weights_keep_to_a_schema_beside_a_free_request);
fn random_weights_keep_to_a_schema_beside_a_free_request(back_end: BackEnd) {
    let server = &back_end.start(small_model().path(), &[]);
    check_structured(&server.reply(CHAT, &structured(1)));
    let _free = server.send_and_hold(COMPLETIONS, &Server::endless());
    server.wait_for_requests(1, 0);
    check_structured(&server.reply(COMPLETIONS, &structured(2)));
    for (field, value) in [("min_tokens", json!(1)), ("ignore_eos", json!(true))] {
        let (status, reply) = server.post(CHAT, &with(&structured(1), json!({field: value})));
        assert_eq!((status, &reply["error"]["param"]), (400, &json!(field)));
    }
}

#[test]
fn a_schema_gives_the_same_answers_through_preemptions_on_ranks_in_lockstep() {
    let flags = ["--attention-dp=2", "--kv-cache-memory-bytes=128KiB"];
    let server = &Server::start(mixture_of_experts().path(), &flags);
    let answer = |seed| {
        let reply = server.reply(COMPLETIONS, &structured(seed));
        check_structured(&reply);
        reply["choices"].clone()
    };
    let seeds = [1, 2, 3, 4];
    let together = thread::scope(|scope| {
        seeds.map(|seed| scope.spawn(move || answer(seed))).map(|one| one.join().unwrap())
    });
    assert!(server.metric("vllm:num_preemptions_total", &[]) > 0.0);
    assert_eq!(together, seeds.map(answer));
}
