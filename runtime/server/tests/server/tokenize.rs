//! /tokenize and /detokenize.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use serde_json::json;

use crate::support::{CHAT, COMPLETIONS, Server, Wire, real_model, with};

#[test]
fn they_give_the_tokens_that_a_request_would_have_and_the_text_back() {
    let server = Server::tiny(&["--max-model-len=64"]);
    let tokenize = |request| server.reply("/tokenize", &request);
    let tokens = json!([256, 39, 127, 102]);
    let wanted = json!({"count": 4, "max_model_len": 64, "tokens": tokens, "token_strs": null});
    assert_eq!(tokenize(json!({"model": "test", "prompt": "Hé", "messages": null})), wanted);
    assert_eq!(server.reply("/detokenize", &json!({"tokens": tokens})), json!({"prompt": "<s>Hé"}));
    assert_eq!(tokenize(json!({"prompt": "<s>Hé"}))["tokens"], tokens, "one BOS, not two");
    let bare =
        tokenize(json!({"prompt": "Hi", "add_special_tokens": false, "return_token_strs": true}));
    assert_eq!(bare["token_strs"], json!(["H", "i"]));
    assert_eq!(tokenize(json!({"prompt": "x".repeat(1000)}))["count"], 1001);

    let chat =
        json!({"messages": [{"role": "user", "content": "a</s>b"}], "return_token_ids": true});
    let tokens = tokenize(chat.clone())["tokens"].take();
    assert_eq!(tokens, server.reply(CHAT, &chat)["prompt_token_ids"]);
    let count = |id: u32| tokens.as_array().unwrap().iter().filter(|token| **token == id).count();
    assert_eq!([count(256), count(257)], [1, 1], "a message cannot end its own turn");
    let history = tokenize(with(&chat, json!({"add_generation_prompt": false})));
    assert_eq!(history["count"], tokens.as_array().unwrap().len() - "[ASSISTANT]".len());

    for (path, request, status, param) in [
        ("/tokenize", json!({}), 400, "prompt"),
        ("/tokenize", json!({"prompt": "x".repeat(1 << 20)}), 400, "prompt"),
        ("/tokenize", json!({"prompt": "x", "model": "other"}), 404, "model"),
        ("/detokenize", json!({"tokens": [259]}), 400, "tokens"),
    ] {
        let reply = server.post(path, &request);
        assert_eq!((reply.0, &reply.1["error"]["param"]), (status, &json!(param)));
    }
}

#[test]
#[ignore = "needs a downloaded model"]
fn a_huge_text_holds_up_neither_probes_nor_other_requests() {
    let (server, is_done) = (Server::start(&real_model(), &[]), AtomicBool::new(false));
    let huge = json!({"prompt": "international ".repeat(15_000)}).to_string();
    thread::scope(|scope| {
        // They take turns, so the last one waits for all the others.
        let mut waiting: Vec<_> = (0..12).map(|_| server.connect()).collect();
        waiting.iter_mut().for_each(|connection| connection.send("POST /tokenize", "", &huge));
        scope.spawn(|| {
            waiting
                .into_iter()
                .for_each(|mut connection| assert_eq!(connection.answer().status, 200));
            is_done.store(true, SeqCst);
        });
        for _ in 0..2 {
            assert_eq!(server.get("/health").0, 200);
            server.reply(COMPLETIONS, &json!({"prompt": "Hi", "max_tokens": 1}));
        }
        assert!(!is_done.load(SeqCst));
    });
}

#[test]
fn words_that_were_tokenized_are_not_kept() {
    let server = Server::tiny(&[]);
    let resident_after = |requests: Range<usize>| {
        for request in requests {
            let words: String =
                (0..100).map(|word| format!("{:0>250} ", request * 100 + word)).collect();
            server.reply("/tokenize", &json!({"prompt": words}));
        }
        server.metric("nv_trt_llm_runtime_memory_metrics", &["cpu"])
    };
    // Kept, those 5,000 words would take 40 MB.
    let before = resident_after(0..10);
    let growth = resident_after(10..60) - before;
    assert!(growth < 20e6, "{growth}");
}
