//! What families are made of.

mod builder;
mod layer;
mod rope;
mod windows;

use anyhow::Result;
use serde_json::Value;

pub(crate) use self::builder::Builder;
pub(crate) use self::layer::Layer;
pub(crate) use self::rope::RopeParameters;
pub(crate) use self::windows::windows;
use crate::plan::ModelPlan;

pub(crate) struct Family {
    /// Its class in `transformers`, which `architectures` names.
    pub architecture: &'static str,
    /// Its own, and that of a multimodal wrapper whose `text_config` need not name a type.
    pub model_types: &'static [&'static str],
    /// What `transformers` assumes for absent fields, where the [`Builder`] would assume otherwise.
    pub defaults: fn() -> Value,
    pub plan: fn(&Builder) -> Result<ModelPlan>,
}
