//! What a model says about its tokenizer, beside the tokenizer itself.

use std::path::Path;

use anyhow::Result;
use inferrum_model::{
    CHAT_TEMPLATE_FILE, SPECIAL_TOKENS_FILE, TOKENIZER_CONFIG_FILE, is_present, read_optional_json,
    read_text,
};
use serde_json::{Map, Value};

#[derive(Default)]
pub struct TokenizerSettings {
    /// The text of `bos_token` and its like.
    pub special_tokens: Map<String, Value>,
    /// Base models have none.
    pub chat_template: Option<String>,
    /// Some models have a second template for conversations with tools.
    pub tool_template: Option<String>,
}

impl TokenizerSettings {
    pub fn load(folder: &Path) -> Result<Self> {
        let mut json = read_optional_json(&folder.join(SPECIAL_TOKENS_FILE))?;
        let config = read_optional_json(&folder.join(TOKENIZER_CONFIG_FILE))?;
        json.extend(config.into_iter().filter(|(_, value)| !value.is_null()));
        let special_token = |(name, token): (&String, &Value)| {
            let text = token.as_str().or(token["content"].as_str())?;
            name.ends_with("_token").then(|| (name.clone(), text.into()))
        };
        let file = folder.join(CHAT_TEMPLATE_FILE);
        Ok(Self {
            special_tokens: json.iter().filter_map(special_token).collect(),
            chat_template: if is_present(&file) {
                Some(read_text(&file)?)
            } else {
                embedded(&json)
            },
            tool_template: json.get("chat_template").and_then(|list| named(list, "tool_use")),
        })
    }

    pub fn eos_token(&self) -> Option<&str> {
        self.special_tokens.get("eos_token")?.as_str()
    }
}

/// The template in `tokenizer_config.json`, which is a string or a list of named ones.
fn embedded(json: &Map<String, Value>) -> Option<String> {
    let template = json.get("chat_template")?;
    template.as_str().map(str::to_owned).or_else(|| named(template, "default"))
}

fn named(list: &Value, name: &str) -> Option<String> {
    let entry = list.as_array()?.iter().find(|entry| entry["name"] == name)?;
    entry["template"].as_str().map(str::to_owned)
}
