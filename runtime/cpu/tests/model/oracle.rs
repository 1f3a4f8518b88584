//! A Llama forward pass in plain f64 loops, with no cache, batching, tiling or shared code.
//! It rounds where the back end is meant to: f32 matrices, keys and values go through f16.

use inferrum_engine::TokenId;
use inferrum_model::{Checkpoint, Dtype};

use crate::synthetic::{HIDDEN, INNER, LAYERS, Shape, VOCAB};

/// Llama's defaults.
const NORM_EPSILON: f64 = 1e-6;
const ROPE_THETA: f64 = 1e4;

type Rows = Vec<Vec<f64>>;

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn zip_with(a: &Rows, b: &Rows, combine: impl Fn(f64, f64) -> f64) -> Rows {
    let row =
        |(a, b): (&Vec<f64>, &Vec<f64>)| a.iter().zip(b).map(|(&a, &b)| combine(a, b)).collect();
    a.iter().zip(b).map(row).collect()
}

fn through_f16(mut rows: Rows) -> Rows {
    rows.iter_mut().flatten().for_each(|value| *value = half::f16::from_f64(*value).into());
    rows
}

pub struct Oracle<'a> {
    pub shape: &'a Shape,
    pub checkpoint: &'a Checkpoint,
}

impl Oracle<'_> {
    /// The logits after each of the tokens.
    pub fn logits(&self, tokens: &[TokenId]) -> Rows {
        let &Shape { heads, kv_heads, head_dim, tied, .. } = self.shape;
        let embedding = self.weight("model.embed_tokens", &[VOCAB, HIDDEN]);
        let mut hidden: Rows =
            tokens.iter().map(|&token| embedding[token as usize].clone()).collect();
        for layer in 0..LAYERS {
            let name = |part: &str| format!("model.layers.{layer}.{part}");
            let x = self.norm(&name("input_layernorm"), &hidden);
            let q = self.linear(&name("self_attn.q_proj"), &x, heads * head_dim);
            let k = self.linear(&name("self_attn.k_proj"), &x, kv_heads * head_dim);
            let v = self.linear(&name("self_attn.v_proj"), &x, kv_heads * head_dim);
            let attended =
                self.attend(&self.rotate(q), &through_f16(self.rotate(k)), &through_f16(v));
            let out = self.linear(&name("self_attn.o_proj"), &attended, HIDDEN);
            hidden = zip_with(&hidden, &out, |a, b| a + b);

            let x = self.norm(&name("post_attention_layernorm"), &hidden);
            let gate = self.linear(&name("mlp.gate_proj"), &x, INNER);
            let up = self.linear(&name("mlp.up_proj"), &x, INNER);
            let activated = zip_with(&gate, &up, |gate, up| gate / (1.0 + (-gate).exp()) * up);
            let out = self.linear(&name("mlp.down_proj"), &activated, HIDDEN);
            hidden = zip_with(&hidden, &out, |a, b| a + b);
        }
        let head = if tied { "model.embed_tokens" } else { "lm_head" };
        self.linear(head, &self.norm("model.norm", &hidden), VOCAB)
    }

    fn weight(&self, name: &str, shape: &[usize]) -> Rows {
        let tensor = self.checkpoint.tensor(&format!("{name}.weight"), shape).unwrap();
        let values = tensor.read_f32(0, tensor.rows).unwrap();
        let rows = values.chunks(tensor.columns).map(|row| row.iter().map(|&v| v.into()).collect());
        if tensor.dtype() == Dtype::F32 && shape.len() == 2 {
            through_f16(rows.collect())
        } else {
            rows.collect()
        }
    }

    fn linear(&self, name: &str, input: &Rows, outputs: usize) -> Rows {
        let weight = self.weight(name, &[outputs, input[0].len()]);
        input.iter().map(|row| weight.iter().map(|column| dot(row, column)).collect()).collect()
    }

    fn norm(&self, name: &str, input: &Rows) -> Rows {
        let weight = self.weight(name, &[input[0].len()]).remove(0);
        let norm = |row: &Vec<f64>| {
            let rms = (dot(row, row) / row.len() as f64 + NORM_EPSILON).sqrt();
            row.iter().zip(&weight).map(|(value, weight)| value / rms * weight).collect()
        };
        input.iter().map(norm).collect()
    }

    fn rotate(&self, mut rows: Rows) -> Rows {
        let head_dim = self.shape.head_dim;
        for (position, row) in rows.iter_mut().enumerate() {
            for head in row.chunks_mut(head_dim) {
                for i in 0..head_dim / 2 {
                    let frequency = ROPE_THETA.powf(-2.0 * i as f64 / head_dim as f64);
                    let (sin, cos) = (position as f64 * frequency).sin_cos();
                    let (x, y) = (head[i], head[i + head_dim / 2]);
                    head[i] = x * cos - y * sin;
                    head[i + head_dim / 2] = y * cos + x * sin;
                }
            }
        }
        rows
    }

    fn attend(&self, q: &Rows, k: &Rows, v: &Rows) -> Rows {
        let &Shape { head_dim, heads, kv_heads, .. } = self.shape;
        let mut out = vec![Vec::new(); q.len()];
        for (position, out) in out.iter_mut().enumerate() {
            for (head, query) in q[position].chunks(head_dim).enumerate() {
                let kv = head / (heads / kv_heads) * head_dim;
                let weight =
                    |key: &Vec<f64>| (dot(query, &key[kv..]) / (head_dim as f64).sqrt()).exp();
                let weights: Vec<f64> = k[..=position].iter().map(weight).collect();
                let total: f64 = weights.iter().sum();
                out.extend((kv..kv + head_dim).map(|dim| {
                    weights.iter().zip(v).map(|(weight, value)| weight * value[dim]).sum::<f64>()
                        / total
                }));
            }
        }
        out
    }
}
