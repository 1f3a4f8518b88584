//! The fields of a chat request that decide its prompt and the shape of its reply.

use inferrum_text::{Conversation, ToolChoice, Tools};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::error::chat_param;
use super::messages::ChatMessage;
use super::response_format::ResponseFormat;
use super::tools::{ChatTool, NamedToolChoice, convert_choice};
use crate::error::ApiError;
use crate::protocols::json::StringOr;

#[derive(Deserialize, JsonSchema)]
pub struct ConversationFields {
    #[schemars(length(min = 1))]
    messages: Vec<ChatMessage>,
    /// Variables for the chat template, such as `enable_thinking`.
    chat_template_kwargs: Option<Map<String, Value>>,
    /// The chat template gets it as a variable.
    reasoning_effort: Option<String>,
    /// Whether the prompt ends by starting a turn of the assistant. The default is true.
    add_generation_prompt: Option<bool>,
    tools: Option<Vec<ChatTool>>,
    /// The default is true.
    parallel_tool_calls: Option<bool>,
    /// `none`, `auto`, `required`, or the one function to call. The default is `auto`.
    tool_choice: Option<StringOr<NamedToolChoice>>,
    response_format: Option<ResponseFormat>,
}

impl ConversationFields {
    pub fn convert(self) -> Result<Conversation, ApiError> {
        if self.messages.is_empty() {
            return Err(ApiError::invalid("messages", "must have at least one message"));
        }
        let messages = self.messages.into_iter().enumerate();
        let messages = messages.map(|(index, message)| message.convert(index));
        let messages = messages.collect::<Result<_, _>>()?;

        let mut variables = self.chat_template_kwargs.unwrap_or_default();
        variables.retain(|_, value| !value.is_null());
        if let Some(effort) = self.reasoning_effort {
            variables.insert("reasoning_effort".to_owned(), effort.into());
        }
        if let Some(add) = self.add_generation_prompt {
            variables.insert("add_generation_prompt".to_owned(), add.into());
        }

        let offered = self.tools.into_iter().flatten().enumerate();
        let offered = offered.map(|(index, tool)| tool.convert(index));
        let offered = offered.collect::<Result<_, _>>()?;
        let choice = self.tool_choice.map_or(Ok(ToolChoice::Auto), convert_choice)?;
        let tools = Tools::new(offered, choice, self.parallel_tool_calls.unwrap_or(true))
            .map_err(|error| ApiError::about(chat_param, error))?;

        let response_format = self.response_format.and_then(ResponseFormat::convert);
        Ok(Conversation { messages, tools, response_format, variables })
    }
}
