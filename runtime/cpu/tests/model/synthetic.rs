//! Checkpoints of any shape and data type, with pseudo-random weights.

use std::path::Path;

use half::{bf16, f16};
use inferrum_engine::{Sampling, TokenId};
use inferrum_model::{Checkpoint, Config, ModelPlan};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;

pub const VOCAB: usize = 75;
pub const HIDDEN: usize = 37;
pub const INNER: usize = 53;
pub const LAYERS: usize = 2;

#[derive(Debug)]
pub struct Shape {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub tied: bool,
    pub dtype: Dtype,
}

pub fn uniform(seed: u64, count: usize) -> impl Iterator<Item = f32> {
    (0..count as u32).map(move |index| Sampling { seed, ..Sampling::GREEDY }.draw(index))
}

pub fn tokens(seed: u64, count: usize) -> Vec<TokenId> {
    uniform(seed, count).map(|draw| (draw * VOCAB as f32) as TokenId).collect()
}

pub fn write(folder: &Path, shape: &Shape) -> (ModelPlan, Checkpoint) {
    let &Shape { heads, kv_heads, head_dim, tied, dtype } = shape;
    let (hidden, inner, q, kv) = (HIDDEN, INNER, heads * head_dim, kv_heads * head_dim);
    let mut shapes = vec![
        ("model.embed_tokens".to_owned(), vec![VOCAB, hidden]),
        ("model.norm".to_owned(), vec![hidden]),
    ];
    shapes.extend((!tied).then(|| ("lm_head".to_owned(), vec![VOCAB, hidden])));
    for layer in 0..LAYERS {
        let parts = [
            ("input_layernorm", vec![hidden]),
            ("self_attn.q_proj", vec![q, hidden]),
            ("self_attn.k_proj", vec![kv, hidden]),
            ("self_attn.v_proj", vec![kv, hidden]),
            ("self_attn.o_proj", vec![hidden, q]),
            ("post_attention_layernorm", vec![hidden]),
            ("mlp.gate_proj", vec![inner, hidden]),
            ("mlp.up_proj", vec![inner, hidden]),
            ("mlp.down_proj", vec![hidden, inner]),
        ];
        shapes.extend(parts.map(|(part, shape)| (format!("model.layers.{layer}.{part}"), shape)));
    }
    let bytes = |(seed, (_, shape)): (u64, &(String, Vec<usize>))| -> Vec<u8> {
        let centre = if shape.len() == 1 { 1.0 } else { 0.0 };
        let values = uniform(seed, shape.iter().product()).map(|draw| centre + (draw - 0.5) * 0.7);
        match dtype {
            Dtype::BF16 => values.flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
            Dtype::F16 => values.flat_map(|value| f16::from_f32(value).to_le_bytes()).collect(),
            _ => values.flat_map(f32::to_le_bytes).collect(),
        }
    };
    let data: Vec<Vec<u8>> = (0..).zip(&shapes).map(bytes).collect();
    let views = shapes.iter().zip(&data).map(|((name, shape), data)| {
        (format!("{name}.weight"), TensorView::new(dtype, shape.clone(), data).unwrap())
    });
    safetensors::serialize_to_file(views, None, &folder.join("model.safetensors")).unwrap();

    let config = json!({
        "model_type": "llama", "vocab_size": VOCAB, "hidden_size": hidden,
        "intermediate_size": inner, "num_hidden_layers": LAYERS, "num_attention_heads": heads,
        "num_key_value_heads": kv_heads, "head_dim": head_dim, "tie_word_embeddings": tied,
    });
    let checkpoint = Checkpoint::open(folder).unwrap();
    (Config::parse(config.as_object().unwrap()).unwrap().plan(&checkpoint).unwrap(), checkpoint)
}
