//! Qwen3-MoE: Qwen3's attention, and experts in all layers or only in some.

use anyhow::Result;
use serde_json::{Value, json};

use super::common::{Builder, Family, Layer};
use crate::plan::{Attention, Ffn, LayerPlan, MlpSpec, ModelPlan, Moe, MoeSpec};

pub(super) const FAMILY: Family =
    Family { architecture: "Qwen3MoeForCausalLM", model_types: &["qwen3_moe"], defaults, plan };

fn defaults() -> Value {
    json!({
        "num_key_value_heads": 4, "max_position_embeddings": 32_768, "sliding_window": 4096,
        "num_experts_per_tok": 8, "moe_intermediate_size": 768,
    })
}

fn plan(model: &Builder) -> Result<ModelPlan> {
    let config = model.config;
    let rope = model.rope()?;
    let attention_bias = config.flag("attention_bias")?;
    let window = model.window_if_used()?;
    let mlp = model.mlp_spec()?;
    let expert = MlpSpec { intermediate_size: config.size("moe_intermediate_size", None)?, ..mlp };
    let moe = MoeSpec { renormalize: config.flag("norm_topk_prob")?, ..model.moe_spec(expert)? };
    let dense_layers: Vec<usize> = config.get("mlp_only_layers")?.unwrap_or_default();
    let sparse_step = config.size("decoder_sparse_step", Some(1))?;
    model.plan(|layer| {
        let has_experts =
            !dense_layers.contains(&layer.index) && (layer.index + 1).is_multiple_of(sparse_step);
        Ok(LayerPlan {
            norms: layer.norms()?,
            attention: Attention {
                window,
                qk_norm: Some(layer.qk_norm()?),
                ..layer.attention_with_bias(&rope, attention_bias)?
            },
            ffn: if has_experts { experts(layer, moe)? } else { layer.mlp(mlp)? },
        })
    })
}

fn experts(layer: &Layer, spec: MoeSpec) -> Result<Ffn> {
    let router = layer.projection("mlp.gate", spec.num_experts)?;
    let experts = layer.experts("mlp.experts", ["gate_proj", "up_proj", "down_proj"], spec)?;
    Ok(Ffn::Moe(Moe::new(spec, router, None, experts)))
}
