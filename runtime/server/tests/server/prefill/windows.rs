//! Models with sliding windows, whose transfers leave out what no layer attends to any more.

use super::*;
use crate::support::{eventually, testdata, with};

/// Each family's layers with full attention and with a window, and the blocks that the window covers
/// at a block boundary.
const FAMILIES: [(&str, usize, usize, usize); 3] =
    [("mistral", 0, 2, 3), ("qwen2", 1, 2, 3), ("gpt-oss", 1, 1, 2)];

/// One block in one layer of those families: 16 tokens, keys and values, 2 heads of 64, 16 bits.
const LAYER_BLOCK_BYTES: usize = 16 * 2 * 2 * 64 * 2;

/// The bytes of KV that the latest request has imported.
fn imported_bytes(decode: &Server) -> usize {
    let timing = decode.perf_records().remove(0)["perf_metrics"]["timing_metrics"].take();
    timing["kv_cache_size"].as_u64().unwrap_or(0) as usize
}

#[test]
fn under_sliding_windows_the_answers_are_one_pods_and_only_the_last_window_travels() {
    let mut longer = long(0);
    longer["prompt"].as_array_mut().unwrap().extend(vec![json!(9); 300]);
    let several = with(&long(1), json!({"n": 3, "temperature": 1, "seed": 5}));
    for (family, full_layers, windowed_layers, window) in FAMILIES {
        let model = testdata(&format!("families/{family}"));
        let alone = Server::start(&model, &["--no-enable-prefix-caching"]);
        // Windows slide several times while the pool computes a prompt.
        let pool = Server::start(&model, &[POOL, "--max-num-batched-tokens=50"]);
        let decode = decode_worker_of(&relay_to(&pool), &model, &[]);
        for (request, blocks) in [(&long(0), 25), (&long(0), 0), (&longer, 18), (&several, 25)] {
            assert_eq!(choices(&decode, request), choices(&alone, request), "{family}");
            let layer_blocks = full_layers * blocks + windowed_layers * blocks.min(window);
            assert_eq!(imported_bytes(&decode), layer_blocks * LAYER_BLOCK_BYTES, "{family}");
        }
        assert_eq!(remote_prefills(&decode), [3, 0]);
        [decode, pool].iter().for_each(Server::wait_until_idle);
    }
}

#[test]
fn under_sliding_windows_a_damaged_transfer_falls_back_to_the_cached_prefix() {
    let start = Vec::from_iter(long(0)["prompt"].as_array().unwrap()[..100].iter().cloned());
    let start = with(&long(0), json!({"prompt": start, "max_tokens": 1}));
    for (family, ..) in FAMILIES {
        let model = testdata(&format!("families/{family}"));
        let alone = Server::start(&model, &[]);
        let pool = Server::start(&model, &[POOL]);
        let relay = relay_to(&pool);
        relay.with(|traffic| traffic.flip_at = Some(3000));
        let decode = decode_worker_of(&relay, &model, &[]);
        choices(&decode, &start);
        assert_eq!(choices(&decode, &long(0)), choices(&alone, &long(0)), "{family}");
        assert_eq!(remote_prefills(&decode), [0, 1]);
        assert_eq!(computed_tokens(&decode), 100 + (PROMPT_TOKENS - 96) + 7);
        eventually("the cause is logged", || decode.log().contains("its reply is damaged"));
        [decode, pool].iter().for_each(Server::wait_until_idle);
    }
}

#[test]
fn metrics_count_the_pinned_blocks_of_all_cache_groups_in_blocks_of_all_layers() {
    let model = testdata("families/gpt-oss");
    let pool = Server::start(&model, &[POOL]);
    let relay = relay_to(&pool);
    relay.with(|traffic| traffic.hold_at = Some(3000));
    let decode = decode_worker_of(&relay, &model, &["--kv-cache-memory-bytes=1MiB"]);
    let _client = decode.send_and_hold(COMPLETIONS, &long(0));
    decode.wait_for_requests(1, 0);
    // One layer holds all 26 blocks, and the other 3.
    let blocks = |kind| decode.metric("nv_trt_llm_kv_cache_block_metrics", &[kind]);
    assert_eq!(["=\"max", "=\"used", "=\"free"].map(blocks), [64.0, 15.0, 49.0]);
    assert_eq!(decode.metric("vllm:kv_cache_usage_perc", &[]), 15.0 / 64.0);
    assert_eq!(decode.metric("vllm:cache_config_info", &["num_gpu_blocks=\"64\""]), 1.0);
    relay.with(|traffic| traffic.hold_at = None);
}
