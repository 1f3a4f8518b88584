//! OpenAI's `/v1/chat/completions`.

use std::borrow::Cow;
use std::mem;

use axum::response::{IntoResponse, Response};
use inferrum_engine::TokenId;
use inferrum_text::{CallDelta, ReplyDelta};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::json::Body;
use super::openai::conversation::ConversationFields;
use super::openai::envelope::{Envelope, FinishReason, StreamedUsage, Usage, token_ids};
use super::openai::error::{chat_param, write_failure};
use super::openai::generation::{GenerationFields, NumAlternatives, RouteFields};
use super::openai::logprobs::ChatLogprobs;
use super::openai::unsupported;
use super::protocol::{Parsed, Protocol};
use super::reply::{Encoder, ReplyContext, to_json, write_event};
use crate::deltas::Delta;
use crate::error::ApiError;
use crate::request::{Input, MaxTokens};
use crate::token_counts::TokenCounts;

const WHOLE_OBJECT: &str = "chat.completion";
const CHUNK_OBJECT: &str = "chat.completion.chunk";

#[derive(JsonSchema)]
pub struct ChatRequest {
    #[serde(flatten)]
    generation: GenerationFields,
    #[serde(flatten)]
    logprobs: LogprobsFields,
    #[serde(flatten)]
    conversation: ConversationFields,
}

#[derive(Deserialize, JsonSchema)]
struct LogprobsFields {
    logprobs: Option<bool>,
    /// How many alternatives to list for each token. It needs `logprobs`.
    top_logprobs: Option<NumAlternatives>,
}

impl LogprobsFields {
    fn convert(self) -> Result<Option<u8>, ApiError> {
        let alternatives = self.top_logprobs.map_or(0, |count| count.0);
        match self.logprobs {
            Some(true) => Ok(Some(alternatives)),
            _ if alternatives == 0 => Ok(None),
            _ => Err(ApiError::invalid("top_logprobs", "needs logprobs to be true")),
        }
    }
}

pub struct Chat;

impl Protocol for Chat {
    fn parse(&self, mut body: Body) -> Result<Parsed, ApiError> {
        let ChatRequest { generation, logprobs, conversation } = ChatRequest {
            generation: body.take()?,
            logprobs: body.take()?,
            conversation: body.take()?,
        };
        let fields = RouteFields {
            logprobs: logprobs.convert()?,
            input: Input::Conversation(conversation.convert()?),
            echo: false,
            default_max_tokens: MaxTokens::DefaultOrContext,
            param_of_part: chat_param,
        };
        unsupported::refuse(&body, generation.n())?;
        let encoder = ChatEncoder { usage: generation.streamed_usage(), has_begun: false };
        Ok(Parsed { request: generation.into_request(fields)?, encoder: Box::new(encoder) })
    }

    fn refuse(&self, error: ApiError) -> Response {
        error.into_response()
    }

    fn write_failure(&self, error: &ApiError, events: &mut Vec<u8>) {
        write_failure(error, events);
    }
}

#[derive(Serialize, JsonSchema)]
pub struct ChatChoice<'a> {
    index: usize,
    message: AssistantMessage<'a>,
    logprobs: Option<ChatLogprobs<'a>>,
    finish_reason: Option<FinishReason>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<TokenId>>,
}

#[derive(Serialize, JsonSchema)]
pub struct ChatChunkChoice<'a> {
    index: usize,
    delta: AssistantMessage<'a>,
    logprobs: Option<ChatLogprobs<'a>>,
    finish_reason: Option<FinishReason>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<TokenId>>,
}

/// A whole message, or the part of one that a chunk adds.
#[derive(Serialize, JsonSchema)]
struct AssistantMessage<'a> {
    /// In a stream, only the first chunk of a choice has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    content: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "str::is_empty")]
    reasoning: Cow<'a, str>,
    /// The same as `reasoning`. Clients know one name or the other.
    #[serde(skip_serializing_if = "str::is_empty")]
    reasoning_content: Cow<'a, str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<ToolCall<'a>>,
}

/// In a stream, only the first chunk of a call has its `id`, its `type` and its name.
#[derive(Serialize, JsonSchema)]
struct ToolCall<'a> {
    /// Only in a stream.
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    r#type: Option<&'static str>,
    function: FunctionCall<'a>,
}

#[derive(Serialize, JsonSchema)]
struct FunctionCall<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<&'a str>,
    arguments: &'a str,
}

/// The part of a choice's message that is being written.
#[derive(Clone, Copy, PartialEq)]
enum Extent {
    Whole,
    FirstChunk,
    LaterChunk,
}

impl<'a> AssistantMessage<'a> {
    fn new(output: &'a ReplyDelta, extent: Extent) -> Self {
        let is_chunk = extent != Extent::Whole;
        let call = |CallDelta { index, start, arguments }: &'a CallDelta| ToolCall {
            index: is_chunk.then_some(*index),
            id: start.as_ref().map(|start| &*start.id),
            r#type: start.as_ref().map(|_| "function"),
            function: FunctionCall { name: start.as_ref().map(|start| &*start.name), arguments },
        };
        let tool_calls: Vec<_> = output.calls().map(call).collect();
        let reasoning = output.reasoning();
        // Some clients take any content in a chunk, even an empty one, for the end of the reasoning.
        let omits_empty_content = !tool_calls.is_empty() || is_chunk && !reasoning.is_empty();
        Self {
            role: (extent != Extent::LaterChunk).then_some("assistant"),
            content: Some(output.text()).filter(|text| !(text.is_empty() && omits_empty_content)),
            reasoning_content: reasoning.clone(),
            reasoning,
            tool_calls,
        }
    }
}

struct ChatEncoder {
    usage: StreamedUsage,
    /// A chunk of some choice has been written.
    has_begun: bool,
}

impl ChatEncoder {
    fn write_chunk(
        &mut self,
        context: &ReplyContext,
        delta: &Delta,
        extent: Extent,
        usage: Option<Usage>,
        events: &mut Vec<u8>,
    ) {
        let choices = [ChatChunkChoice {
            index: delta.choice,
            delta: AssistantMessage::new(&delta.output, extent),
            logprobs: logprobs(context, delta),
            finish_reason: delta.finish_reason.map(FinishReason::from),
            token_ids: token_ids(context, delta),
        }];
        let mut chunk = Envelope::new(context, CHUNK_OBJECT, &choices);
        chunk.usage = usage;
        if !mem::replace(&mut self.has_begun, true) {
            chunk.prompt_token_ids = prompt_token_ids(context);
        }
        write_event(events, &chunk);
    }
}

impl Encoder for ChatEncoder {
    fn whole(&mut self, context: &ReplyContext, choices: &[Delta]) -> Vec<u8> {
        let choices = choices.iter().map(|delta| ChatChoice {
            index: delta.choice,
            message: AssistantMessage::new(&delta.output, Extent::Whole),
            logprobs: logprobs(context, delta),
            finish_reason: delta.finish_reason.map(FinishReason::from),
            token_ids: token_ids(context, delta),
        });
        let choices: Vec<_> = choices.collect();
        let mut reply = Envelope::new(context, WHOLE_OBJECT, &choices);
        reply.usage = Some(context.usage().into());
        reply.prompt_token_ids = prompt_token_ids(context);
        to_json(&reply)
    }

    fn write_delta(&mut self, context: &ReplyContext, delta: &Delta, events: &mut Vec<u8>) {
        // OpenAI's Python client fails unless the choices first appear in order, so several choices
        // each start with an empty chunk.
        let num_choices = context.options.num_choices;
        if num_choices > 1 && !self.has_begun {
            for empty in Delta::empty(num_choices) {
                let usage = self.usage.of_chunk(TokenCounts::default);
                self.write_chunk(context, &empty, Extent::FirstChunk, usage, events);
            }
        }
        let extent = if self.has_begun { Extent::LaterChunk } else { Extent::FirstChunk };
        let usage = self.usage.of_chunk(|| context.usage());
        self.write_chunk(context, delta, extent, usage, events);
    }

    fn write_end(&mut self, context: &ReplyContext, events: &mut Vec<u8>) {
        self.usage.write_end(context, CHUNK_OBJECT, events);
    }
}

fn logprobs<'a>(context: &'a ReplyContext, delta: &Delta) -> Option<ChatLogprobs<'a>> {
    let vocabulary = &context.tokenizer.vocabulary;
    context.options.logprobs.then(|| ChatLogprobs::new(vocabulary, &delta.samples))
}

/// A chat repeats its prompt only for `return_token_ids`.
fn prompt_token_ids(context: &ReplyContext) -> Option<&[TokenId]> {
    context.prompt(0).map(|prompt| &prompt.tokens[..])
}
