//! Mixtral: Mistral with experts.

use anyhow::Result;
use serde_json::{Value, json};

use super::common::{Builder, Family};
use crate::plan::{Attention, Ffn, LayerPlan, ModelPlan, Moe};

pub(super) const FAMILY: Family =
    Family { architecture: "MixtralForCausalLM", model_types: &["mixtral"], defaults, plan };

fn defaults() -> Value {
    json!({
        "num_key_value_heads": 8, "max_position_embeddings": 131_072, "rope_theta": 1e6,
        "rms_norm_eps": 1e-5, "num_experts_per_tok": 2,
    })
}

fn plan(model: &Builder) -> Result<ModelPlan> {
    let rope = model.rope()?;
    let window = model.window()?;
    let moe = model.moe_spec(model.mlp_spec()?)?;
    model.plan(|layer| {
        let router = layer.projection("block_sparse_moe.gate", moe.num_experts)?;
        let experts = layer.experts("block_sparse_moe.experts", ["w1", "w3", "w2"], moe)?;
        Ok(LayerPlan {
            norms: layer.norms()?,
            attention: Attention { window, ..layer.attention(&rope)? },
            ffn: Ffn::Moe(Moe::new(moe, router, None, experts)),
        })
    })
}
