//! Biases, penalties and `min_tokens`, on both back ends.

use serde_json::{Value, json};

use crate::support::{BackEnd, COMPLETIONS, Server, edit_json, scripted_model, small_model, with};

/// Left alone it says `<a>` for ever, with a logit of 8.7, and every other token has 0.
fn stuck_model() -> tempfile::TempDir {
    scripted_model("hermes", &["<a>"])
}

/// `!` and `"` are the tokens 0 and 1.
fn text(server: &Server, changes: Value) -> String {
    let request = with(&json!({"prompt": "x", "temperature": 0, "max_tokens": 8}), changes);
    server.reply(COMPLETIONS, &request)["choices"][0]["text"].as_str().unwrap().replace("<a>", "a")
}

on_both_back_ends!(each_rule_moves_the_logits_by_what_it_says);
fn each_rule_moves_the_logits_by_what_it_says(back_end: BackEnd) {
    let server = &back_end.start(stuck_model().path(), &[]);
    for (changes, wanted) in [
        (json!({}), "aaaaaaaa"),
        (json!({"logit_bias": {"0": 9}}), "!!!!!!!!"),
        (json!({"logit_bias": {"0": 7.5}, "presence_penalty": 1}), "aaaaaaaa"),
        (json!({"logit_bias": {"0": 7.5}, "presence_penalty": 2}), "a!aaaaaa"),
        (json!({"logit_bias": {"0": 5}, "frequency_penalty": 1}), "aaaa!a!a"),
        (json!({"logit_bias": {"0": 5, "1": 6}, "repetition_penalty": 2}), "a\"!aaaaa"),
        (
            json!({"logit_bias": {"0": 5, "1": 6}, "repetition_penalty": 2, "prompt": "\""}),
            "a!aaaaaa",
        ),
        (json!({"logit_bias": {"0": 9}, "stop_token_ids": [0, 0, 9999]}), ""),
        (json!({"logit_bias": {"0": 9}, "stop_token_ids": [0, 0, 9999], "min_tokens": 3}), "aaa"),
        (json!({"stop": "<a>", "min_tokens": 2}), "aa"),
    ] {
        assert_eq!(text(server, changes.clone()), wanted, "{changes}");
    }
    let request = json!({"prompt": "x", "max_tokens": 1, "logprobs": 20, "logit_bias": {"0": 100}});
    let logprob =
        &server.reply(COMPLETIONS, &request)["choices"][0]["logprobs"]["token_logprobs"][0];
    assert!(
        (logprob.as_f64().unwrap() + 8.77).abs() < 0.05,
        "it is not the model's own: {logprob}"
    );
}

on_both_back_ends!(penalties_count_cached_prompts_and_what_was_generated_before_a_preemption);
fn penalties_count_cached_prompts_and_what_was_generated_before_a_preemption(back_end: BackEnd) {
    let server = &back_end.start(stuck_model().path(), &["--kv-cache-memory-bytes=96KiB"]);
    let request = json!({
        "prompt": format!("\"{}", "x".repeat(40)), "temperature": 0, "max_tokens": 60,
        "logit_bias": {"0": 5, "1": 6}, "repetition_penalty": 2, "frequency_penalty": 0.11,
    });
    let alone = text(server, request.clone());
    assert!(alone.starts_with("a!aaaaaaaaaaaa\"a"), "{alone}");

    let together = server.reply(COMPLETIONS, &with(&request, json!({"n": 6})));
    assert!(server.metric("vllm:prefix_cache_hits_total", &[]) > 0.0);
    assert!(server.metric("vllm:num_preemptions_total", &[]) > 0.0);
    for index in 0..6 {
        assert_eq!(together["choices"][index]["text"].as_str().unwrap().replace("<a>", "a"), alone);
    }
}

#[test]
fn a_full_batch_of_long_prompts_with_a_repetition_penalty_decodes_together() {
    let model = small_model();
    let shape = json!({"vocab_size": 4096, "max_position_embeddings": 4096});
    edit_json(&model.path().join("config.json"), shape);
    std::fs::remove_file(model.path().join("tokenizer.json")).unwrap();
    let server = Server::start(model.path(), &["--load-format=dummy", "--max-num-seqs=128"]);
    let request = json!({
        "prompt": Vec::from_iter(0..4000), "n": 128, "repetition_penalty": 1.05,
        "max_tokens": 32, "ignore_eos": true,
    });
    let reply = server.reply(COMPLETIONS, &request);
    assert_eq!(reply["usage"]["completion_tokens"], 128 * 32);

    let steps = server.iterations();
    let decoding = steps.iter().map(|step| step["num_generation_tokens"].as_u64().unwrap());
    assert_eq!(decoding.max(), Some(128));
}

#[test]
fn generation_config_sets_the_repetition_penalty() {
    let model = stuck_model();
    std::fs::write(model.path().join("generation_config.json"), r#"{"repetition_penalty": 2}"#)
        .unwrap();
    let server = Server::start(model.path(), &[]);
    assert_eq!(text(&server, json!({"logit_bias": {"0": 5}})), "a!aaaaaa");
    assert_eq!(text(&server, json!({"logit_bias": {"0": 5}, "repetition_penalty": 1})), "aaaaaaaa");
}
