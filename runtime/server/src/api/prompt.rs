//! A request's prompts, and their one trip through the tokenizer.

use inferrum_engine::TokenId;
use inferrum_text::{Fields, GrammarPlan, Prepared, ReplyParser, RequestError, Tokenizer};
use serde::Deserialize;
use serde_json::Value;

use crate::error::ApiError;
use crate::model::TextProcessor;

/// Of all prompts together.
const MAX_CHOICES: usize = 256;

pub struct Prompt {
    pub tokens: Vec<TokenId>,
    /// If it came as text, and is to be echoed.
    pub text: Option<String>,
}

/// What the two routes read differently.
pub struct Prompts {
    /// The field that they came in.
    pub param: &'static str,
    pub each: Vec<Prompt>,
    /// How many of them came as text.
    pub tokenized: usize,
    pub echo: bool,
    pub eos_tokens: Vec<TokenId>,
    pub parser: ReplyParser,
    pub grammar: Option<GrammarPlan>,
}

impl Prompts {
    pub fn of_chat(fields: &mut Fields, processor: &TextProcessor) -> Result<Self, ApiError> {
        let Prepared { prompt, stop_tokens, parser, grammar } =
            processor.chat.prepare(&mut fields.rest, processor.max_len)?;
        check("messages", &prompt, processor)?;
        let each = vec![Prompt { tokens: prompt, text: None }];
        Ok(Self {
            param: "messages",
            each,
            tokenized: 1,
            echo: false,
            eos_tokens: stop_tokens,
            parser,
            grammar,
        })
    }

    /// Each is to have `n` choices.
    pub fn of_completion(
        fields: &mut Fields,
        n: usize,
        processor: &TextProcessor,
    ) -> Result<Self, ApiError> {
        let echo = fields.flag("echo")?;
        let add_special_tokens =
            fields.take("add_special_tokens", "true or false")?.unwrap_or(true);
        let values = match fields.value("prompt") {
            None => Err(fields.invalid("prompt", "is required"))?,
            Some(Value::Array(list)) if list.first().is_some_and(|first| !first.is_number()) => {
                list
            }
            Some(one) => vec![one],
        };
        if values.len() * n > MAX_CHOICES {
            let count = values.len();
            let problem = format_args!(
                "has {count} prompts of {n} choices each, and {MAX_CHOICES} are allowed in all"
            );
            return Err(ApiError::invalid("prompt", problem));
        }
        let tokenized = values.iter().filter(|value| value.is_string()).count();
        let prompt = |value| {
            let prompt = match value {
                Value::String(text) => Prompt {
                    tokens: encode(
                        &processor.tokenizer,
                        &text,
                        add_special_tokens,
                        processor.max_len,
                    )?,
                    text: echo.then_some(text),
                },
                ids => {
                    let problem = "must be a string or a list of token ids, or a list of those";
                    let tokens =
                        Vec::deserialize(ids).map_err(|_| ApiError::invalid("prompt", problem));
                    Prompt { tokens: tokens?, text: None }
                }
            };
            check("prompt", &prompt.tokens, processor).map(|()| prompt)
        };
        Ok(Self {
            param: "prompt",
            each: values.into_iter().map(prompt).collect::<Result<_, _>>()?,
            tokenized,
            echo,
            eos_tokens: processor.defaults.eos_tokens.clone(),
            parser: ReplyParser::plain(processor.tokenizer.clone()),
            grammar: processor.chat.completion_grammar(&mut fields.rest)?,
        })
    }
}

/// Refuses, without tokenizing all of it, a text with far more tokens than `limit`.
pub fn encode(
    tokenizer: &Tokenizer,
    text: &str,
    add_special_tokens: bool,
    limit: usize,
) -> Result<Vec<TokenId>, RequestError> {
    if tokenizer.is_far_longer(text, limit) {
        return Err(RequestError::far_too_long("prompt", limit));
    }
    let tokens = tokenizer.encode(text, add_special_tokens);
    tokens.map_err(|error| {
        RequestError::invalid("prompt", format_args!("cannot be tokenized: {error}"))
    })
}

/// A prompt must leave room for at least one more token.
fn check(param: &str, tokens: &[TokenId], processor: &TextProcessor) -> Result<(), ApiError> {
    let (count, max_len) = (tokens.len(), processor.max_len);
    if count == 0 {
        return Err(ApiError::invalid(param, "must not be empty"));
    }
    if count >= max_len {
        let problem =
            format_args!("has {count} tokens, and the context holds {max_len} with the reply");
        return Err(ApiError::too_long(param, problem));
    }
    check_ids(param, tokens, processor.vocab_size())
}

pub fn check_ids(param: &str, tokens: &[TokenId], vocab_size: usize) -> Result<(), ApiError> {
    let Some(token) = tokens.iter().find(|&&token| token as usize >= vocab_size) else {
        return Ok(());
    };
    let problem = format_args!("has the token id {token}, beyond the vocabulary of {vocab_size}");
    Err(ApiError::invalid(param, problem))
}
