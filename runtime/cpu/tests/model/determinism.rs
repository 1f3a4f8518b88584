//! However the scheduler treats a sequence, a real model gives it the same logits, bit for bit.

use std::collections::VecDeque;

use inferrum_cpu::{Executor, Isa};
use inferrum_engine::{Event, Limits, Request, Sampling, Scheduler, Step, TokenId};
use inferrum_model::{Checkpoint, Config, Weights};
use inferrum_testing::real_model;

const ROOMY: Limits =
    Limits { num_blocks: 64, max_num_seqs: 4, max_num_batched_tokens: 256, prefix_caching: false };

/// Marks the rows of the sequence under test.
const WATCHED: Sampling = Sampling { temperature: 0.8, seed: 42, ..Sampling::GREEDY };

#[derive(Default)]
struct Trace {
    /// By position, for every time that the watched sequence was sampled from.
    logits: Vec<(u32, Vec<u32>)>,
    tokens: Vec<TokenId>,
    cached_tokens: usize,
    preemptions: usize,
    steps: usize,
    widest_step: usize,
}

/// Runs the requests together, with two steps in flight. The last is the watched one.
fn run(executor: &mut Executor, limits: Limits, requests: &[&Request]) -> Trace {
    let mut scheduler = Scheduler::new(limits);
    (0..).zip(requests).for_each(|(id, &request)| scheduler.add(id, request.clone()).unwrap());
    let (mut trace, mut step, mut in_flight) = (Trace::default(), Step::default(), VecDeque::new());
    loop {
        while scheduler.schedule(&mut step) {
            let mut samples = Vec::new();
            executor.run(&step, &mut samples).unwrap();
            in_flight.push_back(samples);
            trace.steps += 1;
            trace.widest_step = trace.widest_step.max(step.spans.len());
            if let Some(index) = step.logit_rows.iter().position(|row| row.sampling == WATCHED) {
                let bits = executor.logits(index).iter().map(|logit| logit.to_bits()).collect();
                trace.logits.push((step.positions[step.logit_rows[index].row], bits));
            }
        }
        let Some(mut samples) = in_flight.pop_front() else { return trace };
        scheduler.complete(&mut samples);
        for (_, event) in scheduler.events().filter(|&(id, _)| id as usize == requests.len() - 1) {
            match event {
                Event::Admitted { cached_tokens, .. } => trace.cached_tokens = cached_tokens,
                Event::Preempted => trace.preemptions += 1,
                Event::Token { sample, .. } => trace.tokens.push(sample.token),
                _ => {}
            }
        }
    }
}

#[test]
#[ignore = "needs a downloaded model"]
fn logits_are_bit_identical_alone_batched_chunked_reused_and_recomputed() {
    let folder = real_model();
    let config = Config::load(&folder).unwrap();
    let weights = Weights::find(&config, &Checkpoint::open(&folder).unwrap()).unwrap();
    let executor = &mut Executor::load(&config, &weights, ROOMY, Isa::best(), 2).unwrap();
    let request = |prompt: std::ops::Range<TokenId>, max_tokens, sampling| Request {
        sampling,
        ..Request::greedy(prompt.collect(), max_tokens)
    };
    let watched = request(1000..1141, 24, WATCHED);
    let other = request(5000..5013, 24, Sampling::GREEDY);
    let same_start = request(1000..1100, 2, Sampling::GREEDY);

    let alone = run(executor, ROOMY, &[&watched]);
    let batched = run(executor, ROOMY, &[&other, &same_start, &watched]);
    let chunked = run(executor, Limits { max_num_batched_tokens: 23, ..ROOMY }, &[&watched]);
    let reused = run(executor, Limits { prefix_caching: true, ..ROOMY }, &[&same_start, &watched]);
    let recomputed = run(executor, Limits { num_blocks: 12, ..ROOMY }, &[&other, &watched]);

    assert_eq!((alone.tokens.len(), alone.steps), (24, 24));
    assert_eq!(batched.widest_step, 3);
    assert_eq!(chunked.steps, 30);
    assert_eq!(reused.cached_tokens, 96);
    assert_eq!(recomputed.preemptions, 1);
    for (name, trace) in
        [("batched", batched), ("chunked", chunked), ("reused", reused), ("recomputed", recomputed)]
    {
        assert_eq!(trace.tokens, alone.tokens, "{name}");
        assert!(trace.logits.len() >= alone.logits.len(), "{name}");
        for logits in &trace.logits {
            assert!(alone.logits.contains(logits), "{name}: the logits at {} differ", logits.0);
        }
    }
}
