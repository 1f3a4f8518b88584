//! An FP8 cache and quantized weights, with a pool and with prefix reuse.

use super::{POOL, choices, computed_tokens, decode_worker_of, long, relay_to, remote_prefills};
use crate::support::{Server, testdata};

#[test]
fn blocks_of_fp8_give_the_same_answer_whether_computed_reused_or_fetched() {
    let model = testdata("quantized/ct-fp8-channel-kv");
    let fp8 = "--kv-cache-dtype=fp8";
    let alone = Server::start(&model, &[fp8]);
    let wanted = choices(&alone, &long(1));
    let computed = computed_tokens(&alone);
    assert_eq!(choices(&alone, &long(1)), wanted);
    assert!(computed_tokens(&alone) < computed + 20);

    let pool = Server::start(&model, &[fp8, POOL]);
    let relay = relay_to(&pool);
    let decode = decode_worker_of(&relay, &model, &[fp8]);
    assert_eq!(choices(&decode, &long(1)), wanted);
    assert_eq!(remote_prefills(&decode), [1, 0]);
}

#[test]
fn a_pool_serves_only_workers_that_quantize_as_it_does() {
    let model = testdata("tiny-llama");
    let pool = Server::start(&model, &["--quantization=int4", POOL]);
    let relay = relay_to(&pool);
    for (flags, outcomes) in [
        (&["--quantization=int4"][..], [1, 0]),
        (&["--quantization=int8"], [0, 1]),
        (&["--quantization=int4", "--kv-cache-dtype=fp8"], [0, 1]),
        (&[], [0, 1]),
    ] {
        let decode = decode_worker_of(&relay, &model, flags);
        assert_eq!(choices(&decode, &long(1)), choices(&Server::start(&model, flags), &long(1)));
        assert_eq!(remote_prefills(&decode), outcomes, "{flags:?}");
    }
}
