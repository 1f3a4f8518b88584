//! /tokenize and /detokenize, in vLLM's formats.

use axum::Json;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use inferrum_engine::TokenId;
use inferrum_text::Fields;
use serde::Serialize;
use serde_json::json;

use super::intake::Intake;
use super::prompt::{check_ids, encode};
use super::token_ids::require_text;
use super::{Shared, body, unsupported};
use crate::error::ApiError;
use crate::model::TextProcessor;

/// People count a text's tokens to learn how much to cut, so it may exceed the context: it may have
/// twice as many, or this many.
const ALWAYS_ALLOWED_TOKENS: usize = 32_768;

#[derive(Serialize)]
struct Tokenized {
    count: usize,
    max_model_len: usize,
    tokens: Vec<TokenId>,
    token_strs: Option<Vec<String>>,
}

pub async fn tokenize(app: Shared, http: Request) -> Result<Response, ApiError> {
    answer(app, http, tokens_of).await
}

pub async fn detokenize(app: Shared, http: Request) -> Result<Response, ApiError> {
    answer(app, http, text_of).await
}

async fn answer(
    State(app): Shared,
    http: Request,
    work: fn(Fields, &TextProcessor) -> Result<Response, ApiError>,
) -> Result<Response, ApiError> {
    let (intake, _in_flight) = Intake::of(app, http).await?;
    let answering = intake.process(move |app, model, body| {
        let processor = &super::frontend(model)?.processor;
        work(body::parse(body, &app.name, processor.max_len)?, processor)
    });
    answering.await
}

pub fn tokens_of(mut fields: Fields, processor: &TextProcessor) -> Result<Response, ApiError> {
    require_text("prompt", processor)?;
    let (tokenizer, limit) =
        (&processor.tokenizer, ALWAYS_ALLOWED_TOKENS.max(2 * processor.max_len));
    let with_strings = fields.flag("return_token_strs")?;
    let tokens = if fields.rest.get("messages").is_some_and(|messages| !messages.is_null()) {
        processor.chat.prepare(&mut fields.rest, limit)?.prompt
    } else {
        let text: String = fields.require("prompt", "a string")?;
        let add_special_tokens = fields.take("add_special_tokens", "true or false")?;
        encode(tokenizer, &text, add_special_tokens.unwrap_or(true), limit)?
    };
    unsupported::refuse(&mut fields, 1)?;
    let spell = |&token| String::from_utf8_lossy(tokenizer.vocabulary.bytes(token)).into_owned();
    let token_strs = with_strings.then(|| tokens.iter().map(spell).collect());
    let tokenized =
        Tokenized { count: tokens.len(), max_model_len: processor.max_len, tokens, token_strs };
    Ok(Json(tokenized).into_response())
}

pub fn text_of(mut fields: Fields, processor: &TextProcessor) -> Result<Response, ApiError> {
    require_text("tokens", processor)?;
    let tokens: Vec<TokenId> = fields.require("tokens", "a list of token ids")?;
    check_ids("tokens", &tokens, processor.vocab_size())?;
    Ok(Json(json!({"prompt": processor.tokenizer.decode(&tokens)})).into_response())
}
