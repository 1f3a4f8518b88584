//! Many mixed requests on a small KV pool, a fifth of them malformed or hanging up.
//!
//! `SOAK_REQUESTS=5000` makes the long run, and `--nocapture` shows its figures. An empty
//! `GLIBC_TUNABLES` leaves the allocator as it is in production.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use crate::support::{
    CHAT, COMPLETIONS, Server, Wire, eventually, inferrum, testdata, value_of, with,
};

const CLIENTS: usize = 128;
const ROUNDS: usize = 5;
/// After the first two rounds, in which the allocator's pools and the kept records fill.
const MAX_GROWTH_BYTES: f64 = 4e6;
/// glibc's per-thread caches and arenas fill over thousands of requests, which could hide a leak.
const NO_THREAD_CACHES: &str = "glibc.malloc.tcache_count=0:glibc.malloc.arena_max=1";

pub fn valid_request(path: &str, random: &mut StdRng) -> Value {
    let text = "abc".repeat(random.random_range(0..15)) + &random.random::<u32>().to_string();
    let schema = json!({"type": "array", "items": {"type": "boolean"}});
    let features = [
        json!({}),
        json!({"ignore_eos": true, "temperature": 0}),
        json!({"n": 3, "stop": ["a", "bc"]}),
        json!({"repetition_penalty": 1.3, "frequency_penalty": 1, "min_tokens": 1, "logit_bias": {"7": 2}}),
        json!({"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}}),
        match path {
            CHAT => json!({"logprobs": true, "top_logprobs": 2}),
            _ => json!({"prompt": [text, "x"], "echo": true, "logprobs": 1}),
        },
    ];
    let request = json!({
        "prompt": text, "messages": [{"role": "user", "content": text}], "stream": random.random::<bool>(),
        "max_tokens": random.random_range(1..100), "seed": random.random::<u32>(),
    });
    with(&request, features.choose(random).unwrap().clone())
}

/// Makes one request, and returns the outcome that it must be counted with.
fn visit(server: &Server, number: usize) -> &'static str {
    let random = &mut StdRng::seed_from_u64(number as u64);
    let path = *[COMPLETIONS, CHAT].choose(random).unwrap();
    let (mut connection, line) = (server.connect(), format!("POST {path}"));
    let request = valid_request(path, random);
    match number % 20 {
        0 | 1 => {
            let text = request.to_string();
            let bodies = [
                text[..random.random_range(0..text.len())].to_owned(),
                with(&request, json!({"max_tokens": 9999})).to_string(),
                with(&request, json!({"top_p": [null]})).to_string(),
            ];
            assert_eq!(connection.exchange(&line, "", bodies.choose(random).unwrap()).status, 400);
            "rejected"
        }
        2 => {
            connection.announce(path, "expect: 100-continue\r\n", 99);
            assert_eq!(connection.answer().status, 100);
            "aborted"
        }
        3 => {
            // The head comes when it is queued, and the client leaves then or once it runs.
            let long = json!({"stream": true, "n": 8, "max_tokens": 400, "ignore_eos": true, "response_format": null, "stop": null});
            connection.send(&line, "", &with(&request, long).to_string());
            connection.read_through(["\r\n\r\n", "data: "].choose(random).unwrap());
            "aborted"
        }
        _ => {
            let answer = connection.exchange(&line, "", &request.to_string());
            assert!(answer.status == 200 && !answer.body.contains("\"error\":"), "{answer:?}");
            "success"
        }
    }
}

#[test]
fn every_request_is_counted_once_no_block_stays_held_and_memory_is_flat() {
    let total = std::env::var("SOAK_REQUESTS").map_or(600, |count| count.parse().unwrap());
    // 32 blocks.
    let mut serve = inferrum();
    serve.arg("serve").arg(testdata("tiny-llama")).arg("--kv-cache-memory-bytes=128Ki");
    let tunables = std::env::var("GLIBC_TUNABLES").unwrap_or(NO_THREAD_CACHES.into());
    serve.env("GLIBC_TUNABLES", tunables);
    let server = Server::spawn(serve.env("RUST_LOG", "inferrum=info,inferrum::metrics=warn"));
    server.wait_until_ready();

    let (mut seen, mut memory) = (BTreeMap::<_, f64>::new(), Vec::new());
    for round in 0..ROUNDS {
        let (next, end) = (AtomicUsize::new(total * round / ROUNDS), total * (round + 1) / ROUNDS);
        let client = || -> Vec<_> {
            let numbers = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
            numbers
                .take_while(|&number| number < end)
                .map(|number| visit(&server, number))
                .collect()
        };
        thread::scope(|scope| {
            let clients: Vec<_> = (0..CLIENTS).map(|_| scope.spawn(client)).collect();
            for outcome in clients.into_iter().flat_map(|client| client.join().unwrap()) {
                *seen.entry(outcome).or_default() += 1.0;
            }
        });
        eventually("all are counted and no block is held", || {
            let scrape = server.scrape();
            let counts =
                scrape.iter().filter(|(series, _)| series.starts_with("inferrum_requests_total"));
            counts.map(|(_, count)| count).sum::<f64>() >= end as f64
                && value_of(&scrape, "vllm:kv_cache_usage_perc", &[]) == 0.0
        });
        memory.push(server.metric("nv_trt_llm_runtime_memory_metrics", &["cpu"]));
    }

    let preemptions = server.metric("vllm:num_preemptions_total", &[]);
    println!("{seen:?}, {preemptions} preemptions, resident bytes after each round {memory:?}");
    for outcome in ["success", "rejected", "aborted", "error"] {
        let of_route = |route| server.metric("inferrum_requests_total", &[route, outcome]);
        assert_eq!(
            of_route("chat") + of_route("completions"),
            *seen.get(outcome).unwrap_or(&0.0),
            "{outcome}"
        );
    }
    server.wait_for_requests(0, 0);
    assert!(preemptions > 0.0 && memory[ROUNDS - 1] - memory[1] < MAX_GROWTH_BYTES);
}
