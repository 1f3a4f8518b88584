//! Whatever becomes of the pool, the answer is the same and no block stays held.

use std::thread;

use safetensors::Dtype;
use serde_json::json;

use super::*;
use crate::support::{POISON, Traffic, edit_json, eventually, small_model, small_model_in, with};

/// Well inside the blocks of [`long`].
const MIDWAY: usize = 150_000;

/// Asks twice, so that the second answer would show a bad block in the cache.
#[track_caller]
pub fn falls_back(decode: &Server, alone: &Server, words: &str) {
    let wanted = choices(alone, &long(0));
    assert_eq!([(); 2].map(|()| choices(decode, &long(0))), [wanted.clone(), wanted]);
    assert_eq!((remote_prefills(decode), computed_tokens(decode)), ([0, 1], 410 + 10), "{words}");
    eventually(words, || decode.log().contains(words));
    decode.wait_until_idle();
}

#[test]
fn a_transfer_that_is_refused_cut_damaged_or_stalled_is_computed_at_the_decode_worker() {
    let model = small_model();
    let (alone, pool) = (Server::start(model.path(), &[]), Server::start(model.path(), &[POOL]));
    for (traffic, words) in [
        (Traffic { is_down: true, ..Traffic::default() }, "computing the prompt here"),
        (Traffic { cut_after: Some(MIDWAY), ..Traffic::default() }, "reading a body"),
        (Traffic { flip_at: Some(MIDWAY), ..Traffic::default() }, "its reply is damaged"),
        (Traffic { hold_at: Some(MIDWAY), ..Traffic::default() }, "--remote-prefill-timeout"),
    ] {
        let (relay, stalls) = (relay_to(&pool), traffic.hold_at.is_some());
        relay.with(|old| *old = traffic);
        let timeout = format!("--remote-prefill-timeout={}", if stalls { 1 } else { 100 });
        falls_back(&decode_worker_of(&relay, model.path(), &[&timeout]), &alone, words);
        relay.with(|traffic| traffic.hold_at = None);
        pool.wait_until_idle();
    }
}

#[test]
fn a_prompt_that_the_pool_may_not_or_cannot_compute_falls_back() {
    let (model, retrained, rescaled) = (small_model(), small_model_in(Dtype::F16), small_model());
    edit_json(&rescaled.path().join("config.json"), json!({"rms_norm_eps": 0.01}));
    let alone = Server::start(model.path(), &[]);
    for (theirs, flags, words) in [
        (&retrained, &[POOL][..], "the decode worker has \"weights="),
        (&rescaled, &[POOL], "the decode worker has \"config="),
        (&model, &[POOL, "--api-key=another"], "401 Unauthorized"),
        (&model, &[POOL, "--max-model-len=400"], "the prompt has 400 tokens"),
        (&model, &[], "lacks --role prefill"),
    ] {
        let pool = Server::start(theirs.path(), flags);
        falls_back(&decode_worker_of(&relay_to(&pool), model.path(), &[]), &alone, words);
        assert_eq!(computed_tokens(&pool), 0);
    }
}

#[test]
fn blocks_that_are_not_finite_never_reach_the_decode_workers_cache() {
    let model = small_model();
    let pool = Server::start(model.path(), &[POOL]);
    let decode = decode_worker_of(&relay_to(&pool), model.path(), &[]);
    let mut request = long(0);
    request["prompt"][390] = POISON.into();
    assert_eq!(decode.post(COMPLETIONS, &request).0, 500);
    assert_eq!(remote_prefills(&decode), [0, 1]);
    assert_eq!(choices(&decode, &long(0)), choices(&Server::start(model.path(), &[]), &long(0)));
    [decode, pool].iter().for_each(Server::wait_until_idle);
}

#[test]
fn after_a_failure_the_pool_is_left_alone_and_then_used_again() {
    let model = small_model();
    let pool = Server::start(model.path(), &[POOL]);
    let relay = relay_to(&pool);
    let decode = decode_worker_of(&relay, model.path(), &["--no-enable-prefix-caching"]);
    let quick = with(&long(0), json!({"max_tokens": 1}));
    relay.with(|traffic| traffic.cut_after = Some(1));
    eventually("a prompt falls back without trying the pool", || {
        choices(&decode, &quick);
        remote_prefills(&decode)[1] > relay.with(|traffic| traffic.heads.len())
    });
    relay.with(|traffic| traffic.cut_after = None);
    eventually("the pool is tried again", || {
        choices(&decode, &quick);
        remote_prefills(&decode)[0] > 0
    });
    let [_, fallbacks] = remote_prefills(&decode);
    choices(&decode, &quick);
    assert_eq!(remote_prefills(&decode), [2, fallbacks]);
}

#[test]
fn a_prompt_that_does_not_suit_the_pool_keeps_no_other_from_it() {
    let model = small_model();
    let pool = Server::start(model.path(), &[POOL, "--max-model-len=2000"]);
    let relay = relay_to(&pool);
    let decode = decode_worker_of(&relay, model.path(), &[]);
    choices(&decode, &with(&long(0), json!({"prompt": vec![5; 2100]})));
    choices(&decode, &long(0));
    assert_eq!(remote_prefills(&decode), [1, 1]);

    // The decode worker has 1,500 of these tokens, and the pool none.
    let turn = |new: usize| {
        with(&long(0), json!({"prompt": ([vec![5; 1500], vec![new / 2; new]].concat())}))
    };
    let alone = Server::start(model.path(), &[]);
    for (new, counts, at_the_pool) in
        [(270, [1, 2], 400), (400, [2, 2], 400 + 1888), (280, [3, 2], 400 + 1888 + 288)]
    {
        assert_eq!(choices(&decode, &turn(new)), choices(&alone, &turn(new)));
        assert_eq!((remote_prefills(&decode), computed_tokens(&pool)), (counts, at_the_pool));
    }
    eventually("the cause is logged", || decode.log().contains("it would repeat 1488"));
}

/// The pool takes a step for each token of it, and so outlasts any test.
fn endless_prompt(token: u32) -> serde_json::Value {
    with(&long(0), json!({"prompt": vec![token; 30_000]}))
}

const ONE_BY_ONE: &str = "--max-num-batched-tokens=1";

#[test]
fn blocks_stream_while_others_decode_and_a_client_that_leaves_frees_both_sides() {
    let model = small_model();
    let pool = Server::start(model.path(), &[POOL, ONE_BY_ONE]);
    let relay = relay_to(&pool);
    let decode = decode_worker_of(&relay, model.path(), &[]);
    let client = decode.send_and_hold(COMPLETIONS, &endless_prompt(1));
    eventually("blocks arrive", || relay.with(|traffic| traffic.sent) > MIDWAY);
    choices(&decode, &with(&long(0), json!({"prompt": "short"})));
    for server in [&decode, &pool] {
        server.wait_for_requests(1, 0);
        assert!(server.metric("nv_trt_llm_kv_cache_block_metrics", &["=\"used"]) >= 1874.0);
    }
    drop(client);
    [&decode, &pool].into_iter().for_each(Server::wait_until_idle);
    assert!(computed_tokens(&pool) < 29_000);
    assert_eq!(remote_prefills(&decode), [0, 0]);
    assert_eq!(decode.metric("inferrum_requests_total", &["completions", "aborted"]), 1.0);
}

#[test]
fn a_pool_that_is_full_or_killed_loses_no_request() {
    let model = small_model();
    let alone = Server::start(model.path(), &[]);
    let flags = [POOL, ONE_BY_ONE, "--max-num-seqs=1", "--max-queued-requests=1"];
    let pool = Server::start(model.path(), &flags);
    let relay = relay_to(&pool);
    let [busy, waiting, refused] = [(); 3].map(|()| decode_worker_of(&relay, model.path(), &[]));
    let _client = busy.send_and_hold(COMPLETIONS, &endless_prompt(1));
    pool.wait_for_requests(1, 0);
    thread::scope(|scope| {
        scope.spawn(|| falls_back(&waiting, &alone, "computing the prompt here"));
        pool.wait_for_requests(1, 1);
        falls_back(&refused, &alone, "429 Too Many Requests");
        drop(pool);
    });
    eventually("the transfer that was under way falls back", || remote_prefills(&busy) == [0, 1]);
}

#[test]
fn a_stream_that_needs_the_reserved_blocks_takes_them() {
    let model = small_model();
    let (alone, pool) = (Server::start(model.path(), &[]), Server::start(model.path(), &[POOL]));
    let relay = relay_to(&pool);
    relay.with(|traffic| traffic.hold_at = Some(MIDWAY));
    let flags = ["--kv-cache-memory-bytes=2MiB", "--remote-prefill-timeout=1000"];
    let decode = decode_worker_of(&relay, model.path(), &flags);
    let blocks = decode.metric("nv_trt_llm_kv_cache_block_metrics", &["max"]) as usize;
    let growing = with(&Server::endless(), json!({"max_tokens": blocks * 16 - 16}));
    let stream = decode.stream(COMPLETIONS, &growing);
    assert_eq!(choices(&decode, &long(0)), choices(&alone, &long(0)));
    assert_eq!(stream.last().unwrap()["choices"][0]["finish_reason"], "length");
    assert_eq!(remote_prefills(&decode), [0, 1]);
    assert_eq!(decode.metric("vllm:num_preemptions_total", &[]), 1.0);
    eventually("the cause is logged", || {
        decode.log().contains("older requests need its KV blocks")
    });
    relay.with(|traffic| traffic.hold_at = None);
    [decode, pool].iter().for_each(Server::wait_until_idle);
}

#[test]
fn a_draining_pool_finishes_its_transfers() {
    let model = small_model();
    let mut pool = Server::start(model.path(), &[POOL, ONE_BY_ONE]);
    let decode = decode_worker_of(&relay_to(&pool), model.path(), &[]);
    let request = with(&long(0), json!({"prompt": vec![1; 3000]}));
    thread::scope(|scope| {
        scope.spawn(|| choices(&decode, &request));
        eventually("the pool computes", || computed_tokens(&pool) > 0);
        pool.terminate();
    });
    assert!(pool.exit_status().success() && remote_prefills(&decode) == [1, 0]);
}
