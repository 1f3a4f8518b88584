//! The messages of a conversation.

use serde::Serialize;
use serde_json::{Map, Value};

/// It is serialized as chat templates spell it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    System,
    User,
    #[default]
    Assistant,
    Tool,
}

/// The default is a message of the assistant that says nothing.
#[derive(Default)]
pub struct Message {
    pub role: Role,
    pub content: String,
    pub reasoning: Option<String>,
    /// Only the assistant makes calls.
    pub calls: Vec<Call>,
    /// The call that a tool's message answers.
    pub call_id: Option<String>,
    /// Fields that only the chat template may know, such as `name`.
    pub other_fields: Map<String, Value>,
}

/// A tool call in an earlier turn.
pub struct Call {
    pub id: Option<String>,
    pub name: String,
    /// This is JSON, unless the model that wrote it made a mistake.
    pub arguments: String,
}
