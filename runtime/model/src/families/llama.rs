//! Llama: the plain decoder, from which the other families differ.

use anyhow::Result;
use serde_json::json;

use super::common::{Builder, Family};
use crate::plan::{LayerPlan, ModelPlan};

pub(super) const FAMILY: Family = Family {
    architecture: "LlamaForCausalLM",
    model_types: &["llama"],
    quant_methods: &[],
    defaults: || json!({}),
    plan,
};

pub(super) fn plan(model: &Builder) -> Result<ModelPlan> {
    let rope = model.rope()?;
    let attention_bias = model.config.flag("attention_bias")?;
    let mlp = model.mlp_spec()?;
    model.plan(|layer| {
        Ok(LayerPlan {
            norms: layer.norms()?,
            attention: layer.attention_with_bias(&rope, attention_bias)?,
            ffn: layer.mlp(mlp)?,
        })
    })
}
