//! Layers with a sliding window give their blocks back, and that changes no bit of an answer.

use inferrum_cpu::{Executor, Isa};
use inferrum_engine::{BLOCK_SIZE, CacheGroup, Limits, Request, blocks_needed};
use inferrum_model::{Config, ModelPlan};
use serde_json::json;

use crate::scheduled::{self, ROOMY, Trace, WATCHED};
use crate::synthetic::{self, VOCAB};

const PROMPT: usize = 400;
const REPLY: usize = 40;
const STEP: usize = 23;
const LARGE: Limits = Limits { num_blocks: 400, ..ROOMY };

/// `S` is a layer with a window, and `F` one without.
fn plan(layers: &str, kv_heads: usize) -> ModelPlan {
    let layer_type = |kind| if kind == 'S' { "sliding_attention" } else { "full_attention" };
    let config = json!({
        "model_type": "mistral", "vocab_size": VOCAB, "hidden_size": 32, "intermediate_size": 48,
        "num_hidden_layers": layers.len(), "num_attention_heads": 4, "head_dim": 16,
        "num_key_value_heads": kv_heads, "sliding_window": 37,
        "layer_types": Vec::from_iter(layers.chars().map(layer_type)),
    });
    Config::parse(config.as_object().unwrap()).unwrap().random_plan().unwrap()
}

fn run(plan: &ModelPlan, limits: Limits, requests: &[&Request]) -> Trace {
    let mut executor = Executor::load(plan, limits, Isa::best(), 1).unwrap();
    scheduled::run(&mut executor, &plan.cache_layout().groups, limits, requests)
}

fn watched() -> Request {
    Request { sampling: WATCHED, ..Request::greedy(synthetic::tokens(1, PROMPT), REPLY) }
}

#[test]
fn a_cache_smaller_than_the_sequence_gives_the_same_logits_however_it_is_scheduled() {
    for layers in ["SS", "SF", "SSFSSF"] {
        let plan = plan(layers, 2);
        let groups = plan.cache_layout().groups;
        // The whole prompt is one step here, so none of its blocks is freed before it is read.
        let whole = run(&plan, Limits { max_num_batched_tokens: PROMPT, ..LARGE }, &[&watched()]);

        let num_blocks = blocks_needed(&groups, PROMPT + REPLY, STEP);
        assert!(num_blocks < groups.len() * PROMPT / BLOCK_SIZE, "{layers}: {num_blocks}");
        let tight = Limits { num_blocks, max_num_batched_tokens: STEP, ..ROOMY };
        run(&plan, tight, &[&watched()]).assert_bit_identical_to(&whole, layers);

        let other = Request::greedy(synthetic::tokens(2, 10), 200);
        run(&plan, tight, &[&other, &watched()]).assert_bit_identical_to(&whole, layers);

        let same_start = Request::greedy(synthetic::tokens(1, 300), 1);
        let in_turn = Limits { max_num_seqs: 1, prefix_caching: true, ..tight };
        let reused = run(&plan, in_turn, &[&same_start, &watched()]);
        assert_eq!(reused.cached_tokens, 288, "{layers}");
        reused.assert_bit_identical_to(&whole, layers);
    }
}

#[test]
fn layers_that_share_a_page_keep_their_keys_apart() {
    // Two full layers with one KV head fill the page of a windowed layer with two.
    let mut mixed = plan("SFF", 2);
    mixed.layers[1..].clone_from_slice(&plan("SFF", 1).layers[1..]);
    let layout = mixed.cache_layout();
    assert_eq!(layout.groups, [CacheGroup::Window(37), CacheGroup::Full]);
    assert_eq!((layout.regions, layout.layers[2].offset), (1, layout.page_bytes / 2));

    // In one step each layer reads only what it has just written, so an overlap cannot show.
    let prompt_only = Request { max_tokens: 1, ..watched() };
    let whole = run(&mixed, Limits { max_num_batched_tokens: PROMPT, ..LARGE }, &[&prompt_only]);
    let chunked = run(&mixed, Limits { max_num_batched_tokens: STEP, ..LARGE }, &[&prompt_only]);
    chunked.assert_bit_identical_to(&whole, "chunked");
}
