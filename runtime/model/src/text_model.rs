//! Finds the model that generates text in a config, which may be a multimodal model's or a trainer's.

use anyhow::{Result, bail, ensure};
use serde_json::{Map, Value};

use crate::families::{self, Family, WRAPPERS_THAT_TIE};
use crate::fields::Fields;

/// Parts of the names of classes that do not predict the next token.
const OTHER_TASKS: [&str; 6] =
    ["Classification", "QuestionAnswering", "Reward", "ForScore", "MaskedLM", "Bidirectional"];
const TIED: &str = "tie_word_embeddings";

pub(crate) struct TextModel {
    pub family: &'static Family,
    pub fields: Map<String, Value>,
    /// What was decided, for the log.
    pub notes: Vec<String>,
}

impl TextModel {
    pub fn of(config: Fields) -> Result<Self> {
        let architectures: Vec<String> = config.get("architectures")?.unwrap_or_default();
        let model_type: Option<String> = config.get("model_type")?;
        let Some(name) = architectures.first().or(model_type.as_ref()) else {
            bail!("it has neither architectures nor model_type");
        };
        ensure!(
            !OTHER_TASKS.iter().any(|task| name.contains(task)),
            "the architecture {name} is not supported: it does not generate text"
        );
        let by_architecture = architectures.first().and_then(|name| families::find(name));
        let by_type = model_type.as_deref().and_then(families::find);
        let whole = |family, notes| Self { family, fields: config.0.clone(), notes };

        // A wrapper may be given its text model's class, and a text model may keep a stale wrapper.
        let is_flat = config.has("hidden_size") || !config.has("text_config");
        if let Some(family) = by_architecture.filter(|_| is_flat) {
            let other = by_type.filter(|other| other.architecture != family.architecture);
            let note = other.map(|Family { architecture, .. }| {
                format!("serving it as {name}, although its model_type is that of {architecture}")
            });
            return Ok(whole(family, Vec::from_iter(note)));
        }
        if let Some(text) = config.get::<Map<String, Value>>("text_config")? {
            let by_text_type = Fields(&text).get::<String>("model_type")?;
            let family =
                by_text_type.map_or(by_type.or(by_architecture), |name| families::find(&name));
            return Self::inside(config, name, supported(family, name)?, text);
        }
        // As in transformers, the type decides where the architecture is a trainer's own class.
        let family = supported(by_type, name)?;
        let note = format!("serving {name} as {}, by its model_type", family.architecture);
        Ok(whole(family, if architectures.is_empty() { Vec::new() } else { vec![note] }))
    }

    /// A multimodal `wrapper` keeps a few of the text model's fields at its top.
    fn inside(
        wrapper: Fields,
        name: &str,
        family: &'static Family,
        mut fields: Map<String, Value>,
    ) -> Result<Self> {
        for inherited in ["eos_token_id", "quantization_config"] {
            if let Some(value) = wrapper.get::<Value>(inherited)? {
                fields.insert(inherited.to_owned(), value);
            }
        }
        let wrapper_type: String = wrapper.get("model_type")?.unwrap_or_default();
        let ties_by_default = WRAPPERS_THAT_TIE.contains(&wrapper_type.as_str());
        if wrapper.get(TIED)?.unwrap_or(ties_by_default && !Fields(&fields).has(TIED)) {
            fields.insert(TIED.to_owned(), true.into());
        }
        let mut notes = vec![format!("{name} is multimodal, and only its text model is served")];
        for ignored in ["rope_scaling", "rope_parameters"] {
            if wrapper.has(ignored) {
                notes.push(format!(
                    "{ignored} is ignored, as in transformers, unless it is in text_config"
                ));
            }
        }
        Ok(Self { family, fields, notes })
    }
}

fn supported(family: Option<&'static Family>, name: &str) -> Result<&'static Family> {
    match family {
        Some(family) => Ok(family),
        None => {
            bail!("the architecture {name} is not supported, only {}", families::architectures())
        }
    }
}
