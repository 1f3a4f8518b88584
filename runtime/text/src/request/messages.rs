//! OpenAI's messages, each in one form however the client wrote it.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Fields, RequestError};

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    #[serde(alias = "developer")]
    System,
    User,
    #[default]
    Assistant,
    Tool,
}

/// By default, an assistant that says nothing.
#[derive(Default)]
pub struct Message {
    pub role: Role,
    pub content: String,
    pub reasoning: Option<String>,
    pub calls: Vec<Call>,
    /// The call that a tool's message answers.
    pub call_id: Option<String>,
    /// Such as `name`. A template may know more fields than we do.
    pub other_fields: Map<String, Value>,
}

pub struct Call {
    pub id: Option<String>,
    pub name: String,
    /// JSON, unless the model that wrote it failed.
    pub arguments: String,
}

impl Message {
    pub fn read(mut fields: Fields) -> Result<Self, RequestError> {
        let role = fields.require("role", "system, developer, user, assistant or tool")?;
        let content = match fields.rest.get("content") {
            Some(Value::String(_)) => fields.require("content", "a string")?,
            Some(Value::Array(_)) => fields.each("content", text_part)?.join("\n"),
            None | Some(Value::Null) if role == Role::Assistant => {
                fields.take("refusal", "a string")?.unwrap_or_default()
            }
            _ => return Err(fields.invalid("content", "must be a string or a list of text parts")),
        };
        let calls = fields.each("tool_calls", Call::read)?;
        if role != Role::Assistant && !calls.is_empty() {
            return Err(fields.invalid("tool_calls", "belong in a message of the assistant"));
        }
        if fields.value("function_call").is_some() {
            return Err(fields.invalid("function_call", "is not supported; use tool_calls"));
        }
        let reasoning = fields.take("reasoning", "a string")?;
        let reasoning = reasoning.or(fields.take("reasoning_content", "a string")?);
        let call_id = fields.take("tool_call_id", "a string")?;
        fields.rest.retain(|_, value| !value.is_null());
        Ok(Self { role, content, reasoning, calls, call_id, other_fields: fields.rest })
    }
}

fn text_part(mut fields: Fields) -> Result<String, RequestError> {
    match fields.require::<String>("type", "a string")?.as_str() {
        kind @ ("text" | "refusal") => fields.require(kind, "a string"),
        kind => Err(fields.invalid("type", format_args!("is {kind:?}, and only text is served"))),
    }
}

impl Call {
    fn read(mut fields: Fields) -> Result<Self, RequestError> {
        let mut function = super::tools::function(&mut fields)?;
        let arguments = match function.value("arguments") {
            Some(Value::String(text)) if !text.trim().is_empty() => text,
            Some(object @ Value::Object(_)) => object.to_string(),
            None | Some(Value::String(_)) => "{}".to_owned(),
            Some(_) => return Err(function.invalid("arguments", "must be JSON in a string")),
        };
        let name = function.require("name", "a string")?;
        Ok(Self { id: fields.take("id", "a string")?, name, arguments })
    }
}
