//! A model's `config.json`, and the plans that its family builds from it.
//!
//! Whatever would change the answers and is not implemented is refused by name.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use crate::families::{Builder, Family};
use crate::fields::Fields;
use crate::files::{is_present, read_json};
use crate::plan::ModelPlan;
use crate::text_model::TextModel;
use crate::weights::{Checkpoint, EMBEDDING, HEAD, RandomTensors, Tensor, TensorSource};

pub const CONFIG_FILE: &str = "config.json";
const ADAPTER_CONFIG_FILE: &str = "adapter_config.json";

/// A random layer adds about 2 to each value of the residual. This outweighs hundreds of them.
const DUMMY_EMBEDDING_SPREAD: f32 = 1024.0;

pub struct Config {
    family: &'static Family,
    /// The text model's fields, over the family's defaults.
    fields: Map<String, Value>,
    /// The longest sequence that will be served, if it is not the longest that the model has.
    max_len: Option<usize>,
    notes: Vec<String>,
}

impl Config {
    pub fn load(folder: &Path) -> Result<Self> {
        let path = folder.join(CONFIG_FILE);
        let has_adapter = is_present(&folder.join(ADAPTER_CONFIG_FILE));
        ensure!(
            is_present(&path) || !has_adapter,
            "{} holds only an adapter; merge it into its base model's weights",
            folder.display()
        );
        let mut config =
            Self::parse(&read_json(&path)?).with_context(|| path.display().to_string())?;
        if has_adapter {
            config.notes.push(format!("the adapter in {ADAPTER_CONFIG_FILE} is not applied"));
        }
        Ok(config)
    }

    /// Refuses a config from which its family cannot build a plan.
    pub fn parse(json: &Map<String, Value>) -> Result<Self> {
        let TextModel { family, fields: own, notes } = TextModel::of(Fields(json))?;
        // A `null` replaces a default too, since it can mean "none".
        let mut fields: Map<_, _> = serde_json::from_value((family.defaults)())?;
        fields.extend(own);
        refuse_other_quantization(family, Fields(&fields))?;
        let config = Self { family, fields, max_len: None, notes };
        config.random_plan()?;
        Ok(config)
    }

    /// Some models turn their keys differently when they are to serve only short sequences.
    #[must_use]
    pub fn with_max_len(self, max_len: Option<usize>) -> Self {
        Self { max_len, ..self }
    }

    /// Finds every tensor that the config calls for, and checks that no other one matters. So a
    /// faulty checkpoint is refused before anything large is allocated.
    pub fn plan(&self, checkpoint: &Checkpoint) -> Result<ModelPlan> {
        let mut plan = self.build(checkpoint)?;
        let mut used: HashSet<_> = plan.tensors().flat_map(Tensor::stored_names).collect();
        // A tied matrix may be stored under both names.
        used.extend([EMBEDDING, HEAD].map(|module| format!("{module}.weight")));
        let skipped = checkpoint.left_over(&used)?;
        if let Some(first) = skipped.first() {
            plan.notes.push(format!(
                "skipping the tensors that {} does not use: {} in all, from {first} on",
                self.family.architecture,
                skipped.len()
            ));
        }
        Ok(plan)
    }

    /// A plan from the config alone, with random weights. Each layer has a large effect on the
    /// logits, which suits checks. It reads no weight, so it also tells what the real plan will need.
    pub fn random_plan(&self) -> Result<ModelPlan> {
        self.build(&RandomTensors)
    }

    /// The same for benchmarks: tokens spread over the experts, as in a trained model. Random layers
    /// add much the same to every token, so after a few of them all tokens would choose the same
    /// experts. A large embedding keeps them apart.
    pub fn dummy_plan(&self) -> Result<ModelPlan> {
        let mut plan = self.random_plan()?;
        if plan.has_experts() {
            let shape = [plan.vocab_size, plan.hidden_size];
            let name = &plan.embedding.parts[0].name;
            plan.embedding = Tensor::uniform(name, &shape, 0.0, DUMMY_EMBEDDING_SPREAD).into();
        }
        Ok(plan)
    }

    fn build(&self, source: &dyn TensorSource) -> Result<ModelPlan> {
        let builder = Builder::new(Fields(&self.fields), source, self.max_len)?;
        let mut plan = (self.family.plan)(&builder)?;
        plan.notes.splice(..0, self.notes.iter().cloned());
        Ok(plan)
    }
}

fn refuse_other_quantization(family: &Family, config: Fields) -> Result<()> {
    let Some(quantization) = config.get::<Value>("quantization_config")? else { return Ok(()) };
    let method = quantization["quant_method"].as_str().unwrap_or("unnamed");
    if !family.quant_methods.contains(&method) {
        let formats = [&["bf16", "f16", "f32"], family.quant_methods].concat().join(", ");
        bail!("quantization ({method}) is not supported, only weights in {formats}");
    }
    Ok(())
}
