//! What goes wrong while it serves.

use std::thread;

use serde_json::{Value, json};

use crate::support::{COMPLETIONS, Emulator, POISON, Server, eventually, small_model, with};

fn endless() -> Value {
    json!({"prompt": [1], "max_tokens": 30_000, "ignore_eos": true, "temperature": 0})
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn an_error_or_a_hang_ends_and_counts_every_request_and_fails_the_probes() {
    let model = small_model();
    for (fault, words) in [("error", "CUDA_ERROR_ILLEGAL_ADDRESS"), ("hang", "--step-timeout")] {
        let emulator = Emulator::new();
        let mut server = emulator.start(model.path(), &["--max-num-seqs=1", "--step-timeout=5"]);
        let running = server.stream(COMPLETIONS, &endless());
        let (status, queued) = thread::scope(|scope| {
            let queued = scope.spawn(|| server.post(COMPLETIONS, &endless()));
            server.wait_for_requests(1, 1);
            emulator.break_with(fault);
            queued.join().unwrap()
        });
        assert_eq!((status, &queued["error"]["type"]), (500, &json!("server_error")));
        assert_eq!(running.last().unwrap(), queued);
        assert_eq!(server.metric("inferrum_requests_total", &["completions", "error"]), 2.0);
        assert_eq!(server.metric("vllm:request_success_total", &["error"]), 2.0);
        server.wait_for_requests(0, 0);

        eventually("/livez fails", || server.get("/livez").0 == 503);
        assert!(server.get("/livez").1.contains(words));
        assert_eq!([server.get("/health").0, server.post(COMPLETIONS, &endless()).0], [503, 503]);
        // After an error it goes by itself; here it is also seen that a hung GPU cannot hold it up.
        if fault == "hang" {
            server.terminate();
        }
        assert_eq!(server.exit_status().code(), Some(1));
    }
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn a_nan_fails_its_own_request_alone_on_either_back_end() {
    let (emulator, model, flags) =
        (Emulator::new(), small_model(), ["--max-num-batched-tokens=64"]);
    for server in [emulator.start(model.path(), &flags), Server::start(model.path(), &flags)] {
        let request = |start: u32, last: &[u32]| {
            let prompt: Vec<u32> = (start..start + 40).chain(last.iter().copied()).collect();
            with(&endless(), json!({"prompt": prompt, "max_tokens": 4, "return_token_ids": true}))
        };
        let bystander = server.send_and_hold(COMPLETIONS, &endless());
        server.wait_for_requests(1, 0);
        let (status, reply) = server.post(COMPLETIONS, &request(0, &[POISON]));
        assert!(
            status == 500 && reply["error"]["message"].as_str().unwrap().contains("not finite")
        );
        let reply = server.reply(COMPLETIONS, &request(0, &[1]));
        assert_eq!(reply["usage"]["prompt_tokens_details"]["cached_tokens"], 0);

        // This one leaves before it reaches its logits, so its blocks stay in the cache.
        let long = [vec![POISON], vec![3; 25_000]].concat();
        let leaver = server.send_and_hold(COMPLETIONS, &request(100, &long));
        server.wait_for_requests(2, 0);
        drop(leaver);
        server.wait_for_requests(1, 0);
        let reply = server.reply(COMPLETIONS, &request(100, &[1]));
        assert_eq!(reply["usage"]["completion_tokens"], 4);

        drop(bystander);
        server.wait_for_requests(0, 0);
        assert_eq!(server.metric("inferrum_requests_total", &["completions", "error"]), 1.0);
        assert_eq!(server.get("/livez").0, 200);
    }
}
