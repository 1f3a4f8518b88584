//! A model's `config.json`, and the plans that its family builds from it.
//!
//! Whatever would change the answers and is not implemented is refused by name.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use crate::families::{self, Builder, Family};
use crate::fields::Fields;
use crate::files::{is_present, read_json};
use crate::plan::ModelPlan;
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
        let mut notes = Vec::new();
        let (family, own) = text_model(Fields(json), &mut notes)?;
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
        if let [first, others @ ..] = &checkpoint.left_over(&used)?[..] {
            plan.notes.push(format!(
                "skipping {first} and {} more tensors, which have no part in generating text",
                others.len()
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

/// The family of the model that generates text, and that model's fields.
fn text_model(
    config: Fields,
    notes: &mut Vec<String>,
) -> Result<(&'static Family, Map<String, Value>)> {
    let architectures: Vec<String> = config.get("architectures")?.unwrap_or_default();
    let architecture = architectures.first();
    if let Some(family) = architecture.and_then(|name| families::find(name)) {
        return Ok((family, config.0.clone()));
    }
    let model_type: Option<String> = config.get("model_type")?;
    let Some(name) = architecture.or(model_type.as_ref()) else {
        bail!("it has neither architectures nor model_type");
    };
    let text: Option<Map<String, Value>> = config.get("text_config")?;
    let text_type = text.as_ref().and_then(|text| text.get("model_type")?.as_str());
    // As in transformers, the type decides where the architecture is a trainer's own class.
    let Some(family) = text_type.or(model_type.as_deref()).and_then(families::find) else {
        bail!("the architecture {name} is not supported, only {}", families::architectures());
    };
    match text {
        Some(text) => {
            notes.push(format!("{name} is multimodal, and only its text model is served"));
            Ok((family, inherit_from_wrapper(text, config)?))
        }
        None => {
            if architecture.is_some() {
                notes.push(format!("serving {name} as {}, by its model_type", family.architecture));
            }
            Ok((family, config.0.clone()))
        }
    }
}

/// A multimodal config keeps a few of the text model's fields at its top.
fn inherit_from_wrapper(
    mut text: Map<String, Value>,
    wrapper: Fields,
) -> Result<Map<String, Value>> {
    for name in ["eos_token_id", "quantization_config"] {
        if let Some(value) = wrapper.get::<Value>(name)? {
            text.insert(name.to_owned(), value);
        }
    }
    if wrapper.flag("tie_word_embeddings")? {
        text.insert("tie_word_embeddings".to_owned(), true.into());
    }
    Ok(text)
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
