//! `response_format`.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(tag = "type")]
pub enum ResponseFormat {
    Text,
    JsonObject,
    JsonSchema { json_schema: NamedSchema },
}

#[derive(Deserialize, JsonSchema)]
pub struct NamedSchema {
    /// A JSON schema, which the reply is held to.
    schema: Map<String, Value>,
    name: Option<String>,
    description: Option<String>,
}

impl ResponseFormat {
    /// Returns `None` for free text.
    pub fn convert(self) -> Option<inferrum_text::ResponseFormat> {
        match self {
            Self::Text => None,
            Self::JsonObject => Some(inferrum_text::ResponseFormat::any_object()),
            Self::JsonSchema { json_schema: NamedSchema { schema, name, description } } => {
                let name = name.unwrap_or_else(|| "response".to_owned());
                Some(inferrum_text::ResponseFormat { schema, name: Some(name), description })
            }
        }
    }
}
