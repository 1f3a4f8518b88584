//! What OpenAI's completions and chat completions have in common.

pub mod conversation;
pub mod envelope;
pub mod error;
pub mod generation;
pub mod logprobs;
mod messages;
pub mod response_format;
mod tools;
pub mod unsupported;
