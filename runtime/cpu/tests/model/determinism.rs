//! However the scheduler treats a sequence, a real model gives it the same logits, bit for bit.

use inferrum_cpu::{Executor, Isa};
use inferrum_engine::{CacheGroup, Limits, Request, Sampling, TokenId};
use inferrum_model::{Checkpoint, Config};
use inferrum_testing::real_model;

use crate::scheduled::{self, ROOMY, WATCHED};

#[test]
#[ignore = "needs a downloaded model"]
fn logits_are_bit_identical_alone_batched_chunked_reused_and_recomputed() {
    let folder = real_model();
    let plan = Config::load(&folder).unwrap().plan(&Checkpoint::open(&folder).unwrap()).unwrap();
    let mut executor = Executor::load(&plan, ROOMY, Isa::best(), 2).unwrap();
    let mut run = |limits, requests: &[&Request]| {
        scheduled::run(&mut executor, &[CacheGroup::Full], limits, requests)
    };
    let request = |prompt: std::ops::Range<TokenId>, max_tokens, sampling| Request {
        sampling,
        ..Request::greedy(prompt.collect(), max_tokens)
    };
    let watched = request(1000..1141, 24, WATCHED);
    let other = request(5000..5013, 24, Sampling::GREEDY);
    let same_start = request(1000..1100, 2, Sampling::GREEDY);

    let alone = run(ROOMY, &[&watched]);
    let batched = run(ROOMY, &[&other, &same_start, &watched]);
    let chunked = run(Limits { max_num_batched_tokens: 23, ..ROOMY }, &[&watched]);
    let reused = run(Limits { prefix_caching: true, ..ROOMY }, &[&same_start, &watched]);
    let recomputed = run(Limits { num_blocks: 12, ..ROOMY }, &[&other, &watched]);

    assert_eq!((alone.tokens.len(), alone.steps), (24, 24));
    assert_eq!(batched.widest_step, 3);
    assert_eq!(chunked.steps, 30);
    assert_eq!(reused.cached_tokens, 96);
    assert_eq!(recomputed.preemptions, 1);
    for (name, trace) in
        [("batched", batched), ("chunked", chunked), ("reused", reused), ("recomputed", recomputed)]
    {
        trace.assert_bit_identical_to(&alone, name);
    }
}
