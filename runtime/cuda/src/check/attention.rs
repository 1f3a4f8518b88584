//! The kernels that write and read the KV cache. Whatever no sequence owns in it is NaN.

use anyhow::{Context, Result, ensure};
use half::bf16;
use inferrum_engine::{BLOCK_SIZE, BlockId, Input, MAX_BLOCKS, Span, Step};
use inferrum_model::{Config, Heads, Kernels, Loader, Rows, Tensor};

use super::rig::{Depth, LARGEST_WAVE, Rig, compare, dot, noise, rms_norm};
use crate::driver::DeviceMemory;
use crate::loader::{Buffer, NAN_BYTE};
use crate::program::VECTOR;

/// The last of the rig's.
const LAYER: usize = 1;
/// Weights are rounded to bf16 before they meet the values, which are at most 1.
const ATTENTION_ERROR: f64 = 1.0 / 256.0;
/// Of a sum of two products with a cosine and a sine in f32.
const ROTATION_ERROR: f64 = 1e-5;
/// With two layers, the second one's last block then lies more than 2^32 values into it.
const LARGE_CACHE_BYTES: usize = 17 << 30;

/// (cached tokens, rows) of each sequence, and about how large the scores are. At 2, a few keys
/// stand out, so that a wrong one shows. At 70, their exponentials are beyond f32.
type Case = (&'static [(usize, usize)], f32);

/// A fresh prompt, a long decode, a later chunk, and a page's first token.
const QUICK: &[Case] = &[(&[(0, 19), (200, 1), (133, 5), (16, 1)], 2.0)];
const THOROUGH: &[Case] = &[
    (&[(0, 1)], 2.0),
    (&[(15, 1), (16, 1), (63, 1), (64, 1), (127, 1), (128, 1), (1200, 1)], 2.0),
    (&[(0, 70), (61, 17), (370, 23)], 2.0),
    (&[(190, 2), (3, 16), (255, 4)], 2.0),
    (&[(300, 1), (140, 20)], 70.0),
    // In a window of 150, only the first key of the second tile is hidden from this query.
    (&[(214, 1)], 2.0),
];

/// The host's picture of one layer of the cache.
struct Cache<'a> {
    config: &'a Config,
    values: Vec<bf16>,
}

fn block_len(config: &Config) -> usize {
    2 * BLOCK_SIZE * config.kv_width()
}

impl<'a> Cache<'a> {
    fn new(config: &'a Config, blocks: usize) -> Self {
        Self { config, values: vec![bf16::NAN; blocks * block_len(config)] }
    }

    fn store(&mut self, slot: usize, keys_and_values: &[f64]) {
        let start = slot / BLOCK_SIZE * block_len(self.config) + slot % BLOCK_SIZE * VECTOR;
        for (index, &value) in keys_and_values.iter().enumerate() {
            let place = start + index / VECTOR * BLOCK_SIZE * VECTOR + index % VECTOR;
            self.values[place] = bf16::from_f32(value as f32);
        }
    }
}

/// Of one head, over rows that each hold a token's keys and then its values.
fn attend(
    query: &[f64],
    kv_head: usize,
    tokens: &[Vec<f64>],
    scale: f32,
    sink: Option<&f64>,
) -> Vec<f64> {
    let (mut sums, mut total) = (vec![0.0; query.len()], sink.map_or(0.0, |sink| sink.exp()));
    for token in tokens {
        let key = &token[kv_head * query.len()..];
        let value = &key[token.len() / 2..];
        let weight = (dot(query, key) * f64::from(scale)).exp();
        sums.iter_mut().zip(value).for_each(|(sum, value)| *sum += weight * value);
        total += weight;
    }
    sums.into_iter().map(|sum| sum / total).collect()
}

fn cache_of(rig: &Rig) -> Result<&DeviceMemory> {
    rig.kernels.cache.as_deref().context("there is no cache")
}

fn slots_of(step: &Step, span: &Span) -> Vec<usize> {
    let blocks = step.block_tables[span.table.clone()].iter().map(|&block| block as usize);
    let slots = blocks.flat_map(|block| block * BLOCK_SIZE..(block + 1) * BLOCK_SIZE);
    slots.take(span.cached + span.rows.len()).collect()
}

/// Runs `rope_and_store`. It returns its buffer, and each real row as it came and as it should be.
fn store(rig: &mut Rig, step: &Step) -> Result<(Buffer, Vec<[Vec<f64>; 2]>)> {
    let config = rig.config.clone();
    let (q_width, head_dim) = (config.q_width(), config.head_dim);
    let width = q_width + 2 * config.kv_width();
    rig.set_step(step)?;
    // It is `embed` that works out the rotations.
    let table = rig.loader.load_matrix(&[Tensor::random("table", &[1, config.hidden_size])])?;
    let mut hidden = rig.buffer(Rows::Tokens, config.hidden_size, &[])?;
    rig.kernels.embed(&table, &mut hidden)?;
    // The padding rows hold numbers here, so that it shows if they reach the cache.
    let values = noise(6, rig.kernels.layout.tokens.count * width, 1.0);
    let mut qkv = rig.buffer(Rows::Tokens, width, &values)?;
    let (bias, biases) = rig.vector(config.has_qkv_bias, "bias", width)?;
    let (norms, weights) = rig.vector(config.has_qk_norm, "norms", 2 * head_dim)?;
    rig.kernels.rope_and_store(LAYER, &Heads { bias, norms, sinks: None }, &mut qkv)?;
    rig.kernels.stream.synchronize()?;

    let frequencies = config.rope.frequencies(head_dim);
    let turn = |(row, &position): (&[f64], &u32)| {
        let mut turned = row.to_vec();
        turned.iter_mut().zip(&biases).for_each(|(value, bias)| *value += bias);
        for (index, head) in turned[..width - config.kv_width()].chunks_mut(head_dim).enumerate() {
            if let Some(weights) =
                weights.chunks(head_dim).nth(usize::from(index >= config.num_heads))
            {
                head.copy_from_slice(&rms_norm(head, weights, config.norm_epsilon));
            }
            let (xs, ys) = head.split_at_mut(head_dim / 2);
            for ((x, y), frequency) in xs.iter_mut().zip(ys).zip(&frequencies) {
                let (sin, cos) = f64::from(position as f32 * frequency).sin_cos();
                (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
            }
        }
        [row.to_vec(), turned]
    };
    Ok((qkv, values.chunks(width).zip(&step.positions).map(turn).collect()))
}

/// Compares the blocks of the last layer from the `first` on. NaN is wanted where NaN is.
fn expect_cache(rig: &Rig, first: usize, wanted: &Cache) -> Result<()> {
    let len = block_len(&rig.config);
    let start = (LAYER * rig.kernels.num_blocks() + first) * len;
    let got =
        rig.kernels.stream.read::<bf16>(cache_of(rig)?, start..start + wanted.values.len())?;
    let wide =
        |values: &[bf16]| values.iter().map(|&value| f64::from(value.to_f32())).collect::<Vec<_>>();
    for (block, (got, wanted)) in (first..).zip(got.chunks(len).zip(wanted.values.chunks(len))) {
        compare(&wide(got), &wide(wanted), VECTOR, ROTATION_ERROR)
            .with_context(|| format!("in block {block}"))?;
    }
    Ok(())
}

pub(super) fn rope_and_store(rig: &mut Rig) -> Result<()> {
    let mut step = rig.step_of(&[(0, 2), (14, 4)]);
    step.positions[5] = 1_000_003;
    rig.kernels.stream.fill(cache_of(rig)?, 0..cache_of(rig)?.len(), NAN_BYTE)?;
    let (qkv, rows) = store(rig, &step)?;

    let (q_width, mut wanted) = (rig.config.q_width(), Vec::new());
    let mut cache = Cache::new(&rig.config, rig.blocks);
    for ([row, turned], &slot) in rows.iter().zip(&step.kv_slots) {
        wanted.extend(turned[..q_width].iter().chain(&row[q_width..]));
        cache.store(slot as usize, &turned[q_width..]);
    }
    rig.expect(&qkv, &wanted, ROTATION_ERROR).context("in the queries")?;
    expect_cache(rig, 0, &cache)
}

/// The far end of a cache as large as a real one. It replaces the rig's cache.
pub(super) fn last_block(rig: &mut Rig) -> Result<()> {
    let bytes = LARGE_CACHE_BYTES.min(rig.kernels.stream.gpu().free_bytes()? / 4 * 3);
    let blocks = (bytes / rig.config.kv_block_bytes()).min(MAX_BLOCKS);
    ensure!(blocks > 0, "the GPU has no free memory");
    rig.kernels.allocate_cache(blocks)?;
    let mut step = Step { group_tokens: vec![BLOCK_SIZE; rig.rank.count], ..Step::default() };
    step.push_span([Input::Token(0); BLOCK_SIZE], 0, &[blocks as BlockId - 1]);
    let (_, rows) = store(rig, &step)?;

    let mut cache = Cache::new(&rig.config, 1);
    for (slot, [_, turned]) in rows.iter().enumerate() {
        cache.store(slot, &turned[rig.config.q_width()..]);
    }
    expect_cache(rig, blocks - 1, &cache)
}

pub(super) fn attention(rig: &mut Rig) -> Result<()> {
    let layers = if rig.config.window().is_some() { 0..=LAYER } else { LAYER..=LAYER };
    for &case in if rig.depth == Depth::Quick { QUICK } else { THOROUGH } {
        for layer in layers.clone() {
            attention_case(rig, layer, case)
                .with_context(|| format!("in layer {layer}, with {case:?}"))?;
        }
    }
    Ok(())
}

fn attention_case(rig: &mut Rig, layer: usize, (sequences, scores): Case) -> Result<()> {
    let (config, step) = (rig.config.clone(), rig.step_of(sequences));
    let (q_width, group) = (config.q_width(), config.num_heads / config.num_kv_heads);
    let width = q_width + 2 * config.kv_width();
    let spread = 3.0 * scores / config.score_scale / (config.head_dim as f32).sqrt();
    let values = noise(7, step.num_tokens() * width, spread);
    let (sinks, sink_scores) = rig.vector(config.has_sinks, "sinks", config.num_heads)?;

    let (mut wanted, mut cache) = (Vec::new(), Cache::new(&config, rig.blocks));
    for span in &step.spans {
        let mut tokens = Vec::new();
        for slot in slots_of(&step, span) {
            tokens.push(noise(slot as u64, 2 * config.kv_width(), 1.0));
            cache.store(slot, &tokens[tokens.len() - 1]);
        }
        for (row, end) in span.rows.clone().zip(span.cached + 1..) {
            let start = config.layers[layer].window.map_or(0, |window| end.saturating_sub(window));
            for (head, query) in
                values[row * width..][..q_width].chunks(config.head_dim).enumerate()
            {
                wanted.extend(attend(
                    query,
                    head / group,
                    &tokens[start..end],
                    config.score_scale,
                    sink_scores.get(head),
                ));
            }
        }
    }
    // A padding row is left as it was.
    wanted.extend(vec![f64::NAN; q_width]);

    rig.kernels.stream.fill(cache_of(rig)?, 0..cache_of(rig)?.len(), NAN_BYTE)?;
    rig.kernels.stream.write_at(&cache.values, cache_of(rig)?, layer * cache.values.len())?;
    let (qkv, heads) =
        (rig.buffer(Rows::Tokens, width, &values)?, Heads { bias: None, norms: None, sinks });
    for (wave, how) in [(1, "whole"), (LARGEST_WAVE, "split")] {
        rig.set_wave(wave);
        rig.set_step(&step)?;
        let mut out = rig.buffer(Rows::Tokens, q_width, &[])?;
        rig.kernels.attention(layer, &heads, &qkv, &mut out)?;
        rig.expect(&out, &wanted, ATTENTION_ERROR).context(how)?;
    }
    Ok(())
}
