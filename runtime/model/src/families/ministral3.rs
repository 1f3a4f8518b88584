//! Ministral 3: Mistral with queries that are scaled by their position, as in Llama 4.

use anyhow::Result;
use serde_json::{Value, json};

use super::common::{Builder, Family, RopeParameters};
use crate::fields::Fields;
use crate::plan::{Attention, LayerPlan, ModelPlan, QueryScaling};

pub(super) const FAMILY: Family =
    Family { architecture: "Ministral3ForCausalLM", model_types: &["ministral3"], defaults, plan };

fn defaults() -> Value {
    json!({
        "vocab_size": 131_072, "hidden_size": 4096, "intermediate_size": 14_336,
        "num_hidden_layers": 34, "num_attention_heads": 32, "num_key_value_heads": 8,
        "head_dim": 128, "max_position_embeddings": 262_144, "rms_norm_eps": 1e-5,
        "eos_token_id": 2,
    })
}

fn plan(model: &Builder) -> Result<ModelPlan> {
    let parameters = rope_parameters(model.config)?;
    let rope = model.rope_of(&parameters)?;
    let query_scaling = Some(QueryScaling {
        beta: parameters.fields().required("llama_4_scaling_beta", None)?,
        interval: parameters.fields().size("original_max_position_embeddings", None)?,
    });
    let window = model.window()?;
    let mlp = model.mlp_spec()?;
    model.plan(|layer| {
        Ok(LayerPlan {
            norms: layer.norms()?,
            attention: Attention { window, query_scaling, ..layer.attention(&rope)? },
            ffn: layer.mlp(mlp)?,
        })
    })
}

/// A config that gives any parameters of its own gets none of the default ones.
fn rope_parameters(config: Fields) -> Result<RopeParameters> {
    if config.has("rope_parameters") || config.has("rope_scaling") {
        return RopeParameters::of(config);
    }
    let default = json!({
        "rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 16_384, "llama_4_scaling_beta": 0.1,
    });
    Ok(RopeParameters(serde_json::from_value(default)?))
}
