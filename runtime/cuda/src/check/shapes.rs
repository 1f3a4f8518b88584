//! The small models that `gpu-check` runs, with random weights.
//!
//! Between them they have every head size and every operation. Their GQA ratios divide no tile, are
//! 1, or exceed a warp's queries. Their widths leave threads idle or need a second turn, and their
//! vocabularies fill no vector.

use anyhow::{Context, Result};
use inferrum_model::{Activation, Config, Ffn, ModelPlan, QkNorm, QueryScaling, Rope, Tensor};
use serde_json::{Value, json};

pub(super) struct Shape {
    pub name: &'static str,
    pub plan: ModelPlan,
}

pub(super) fn all() -> Result<Vec<Shape>> {
    let llama = json!({"model_type": "llama"});
    let qwen = json!({
        "model_type": "qwen3_moe", "num_experts": 5, "num_experts_per_tok": 4,
        "moe_intermediate_size": 72, "mlp_only_layers": [0], "use_sliding_window": true,
        "sliding_window": 150,
    });
    Ok(vec![
        Shape { name: "Llama", plan: two_layers([6, 2, 64, 72, 2056, 66_003], llama.clone())? },
        Shape { name: "Llama", plan: two_layers([11, 11, 128, 2056, 40, 77], llama)? },
        Shape { name: "Qwen3Moe", plan: two_layers([18, 1, 128, 136, 88, 1001], qwen)? },
        with_experts()?,
        Shape { name: "Mixed", plan: mixed()? },
    ])
}

/// It has enough experts for a node's ranks.
pub(super) fn with_experts() -> Result<Shape> {
    let config = json!({
        "model_type": "gpt_oss", "num_local_experts": 37, "num_experts_per_tok": 3,
        "sliding_window": 41, "swiglu_limit": 1.5,
    });
    Ok(Shape { name: "GptOss", plan: two_layers([5, 1, 64, 200, 104, 301], config)? })
}

/// Layers of no one family. Two have Gemma's wide heads, norms and GELU. Two have heads of 96, and
/// are small enough to share a page of the cache.
fn mixed() -> Result<ModelPlan> {
    let llama = |head_dim| two_layers([2, 1, head_dim, 72, 40, 77], json!({"model_type": "llama"}));
    let qk_norm = |head_dim: usize| {
        Some(QkNorm { epsilon: 1e-6, weights: Tensor::random("qk_norm", &[2 * head_dim]).into() })
    };

    let mut plan = ModelPlan { embedding_scale: 1.5, residual_scale: 0.75, ..llama(256)? };
    plan.layers[0].attention.window = Some(37);
    for layer in &mut plan.layers {
        layer.attention.qk_norm = qk_norm(256);
        layer.norms.after_attention = Some(layer.norms.before_ffn.clone());
        layer.norms.after_ffn = Some(layer.norms.before_attention.clone());
        if let Ffn::Mlp(mlp) = &mut layer.ffn {
            mlp.spec.activation = Activation::Geglu;
        }
    }

    let mut narrow = llama(96)?.layers;
    let frequencies = (0..24).map(|pair| 0.7_f32.powi(pair)).collect();
    narrow[0].attention.rope = Some(Rope { frequencies, amplitude: 1.2 });
    narrow[1].attention.rope = None;
    narrow[1].attention.qk_norm = qk_norm(96);
    narrow[1].attention.query_scaling = Some(QueryScaling { beta: 0.2, interval: 15 });
    plan.layers.extend(narrow);
    Ok(plan)
}

/// Adds the sizes to the rest of a config.json.
fn two_layers(sizes: [usize; 6], mut config: Value) -> Result<ModelPlan> {
    let names = [
        "num_attention_heads",
        "num_key_value_heads",
        "head_dim",
        "hidden_size",
        "intermediate_size",
        "vocab_size",
    ];
    names.into_iter().zip(sizes).for_each(|(name, size)| config[name] = size.into());
    config["num_hidden_layers"] = 2.into();
    Config::parse(config.as_object().context("a config is an object")?)?.random_plan()
}
