//! Between text and tokens. Nothing here does I/O once a model's files are read.
//!
//! [`Chat::prepare`] turns a request into a prompt, a [`ReplyParser`] for the tokens that come
//! back, and a [`GrammarPlan`] if the reply must have a certain shape.

mod chat;
mod controls;
mod detect;
mod format;
mod grammar;
mod jinja;
mod prompt;
mod reply;
mod request;
mod settings;
mod tokenizer;
mod vocabulary;

pub use chat::{Chat, Prepared};
pub use grammar::{Grammar, GrammarCost, GrammarPlan};
pub use reply::{CallDelta, CallStart, ReplyDelta, ReplyParser};
pub use request::{Fields, RequestError};
pub use settings::TokenizerSettings;
pub use tokenizer::Tokenizer;
pub use vocabulary::Vocabulary;
