//! The fields that say how tokens are drawn, and where a reply stops.

use std::collections::HashMap;

use inferrum_engine::{MAX_TOP_LOGPROBS, Penalties, Sampling, TokenId};
use inferrum_text::{Fields, RequestError};
use serde_json::Value;

use crate::model::{Defaults, REPETITION_PENALTIES, TextProcessor};
use crate::route::Route;

const MAX_STOPS: usize = 32;
const MAX_STOP_BYTES: usize = 256;
const MAX_BIASES: usize = 1024;
const MAX_BIAS: f32 = 100.0;

pub struct Options {
    /// Its seed is yet to be set.
    pub sampling: Sampling,
    pub seed: Option<u64>,
    pub penalties: Penalties,
    pub biases: Vec<(TokenId, f32)>,
    pub min_tokens: usize,
    pub ignore_eos: bool,
    pub stop_tokens: Vec<TokenId>,
    pub stop_strings: Vec<String>,
}

impl Options {
    pub fn take(
        route: Route,
        fields: &mut Fields,
        processor: &TextProcessor,
    ) -> Result<Self, RequestError> {
        let seed = fields.integer("seed", i128::from(i64::MIN)..=i128::from(u64::MAX))?;
        let repetition = fields.number("repetition_penalty", REPETITION_PENALTIES)?;
        Ok(Self {
            sampling: sampling(route, fields, &processor.defaults)?,
            seed: seed.map(|seed| seed as u64),
            penalties: Penalties {
                repetition: repetition.unwrap_or(processor.defaults.repetition_penalty),
                presence: fields.number("presence_penalty", -2.0..=2.0)?.unwrap_or(0.0),
                frequency: fields.number("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0),
            },
            biases: biases(fields, processor.vocab_size())?,
            min_tokens: fields.integer("min_tokens", 0..=u32::MAX as usize)?.unwrap_or(0),
            ignore_eos: fields.flag("ignore_eos")?,
            stop_tokens: stop_tokens(fields)?,
            stop_strings: stop_strings(fields)?,
        })
    }
}

fn sampling(
    route: Route,
    fields: &mut Fields,
    defaults: &Defaults,
) -> Result<Sampling, RequestError> {
    let logprobs = match route {
        Route::Completions => fields.integer("logprobs", 0..=MAX_TOP_LOGPROBS)?,
        Route::Chat => {
            match (fields.flag("logprobs")?, fields.integer("top_logprobs", 0..=MAX_TOP_LOGPROBS)?)
            {
                (true, top) => Some(top.unwrap_or(0)),
                (false, None | Some(0)) => None,
                (false, Some(_)) => {
                    return Err(fields.invalid("top_logprobs", "needs logprobs to be true"));
                }
            }
        }
    };
    let top_k = fields.integer("top_k", -1..=i32::MAX)?;
    Ok(Sampling {
        temperature: fields.number("temperature", 0.0..=2.0)?.unwrap_or(defaults.temperature),
        top_k: top_k.map_or(defaults.top_k, |k| k.max(0).cast_unsigned()),
        top_p: fields.number("top_p", 0.0..=1.0)?.unwrap_or(defaults.top_p),
        min_p: fields.number("min_p", 0.0..=1.0)?.unwrap_or(defaults.min_p),
        seed: 0,
        logprobs,
    })
}

fn biases(fields: &mut Fields, vocab_size: usize) -> Result<Vec<(TokenId, f32)>, RequestError> {
    let biases: HashMap<TokenId, f32> =
        fields.take("logit_bias", "an object from token ids to numbers")?.unwrap_or_default();
    let refuse = |problem: String| Err(fields.invalid("logit_bias", problem));
    if biases.len() > MAX_BIASES {
        return refuse(format!("may have {MAX_BIASES} tokens, not {}", biases.len()));
    }
    if let Some(token) = biases.keys().find(|&&token| token as usize >= vocab_size) {
        return refuse(format!("has the token id {token}, beyond the vocabulary of {vocab_size}"));
    }
    if let Some(bias) = biases.values().find(|bias| bias.abs() > MAX_BIAS) {
        return refuse(format!("must have numbers from -{MAX_BIAS} to {MAX_BIAS}, not {bias}"));
    }
    Ok(biases.into_iter().collect())
}

fn stop_tokens(fields: &mut Fields) -> Result<Vec<TokenId>, RequestError> {
    let tokens: Vec<_> = fields.take("stop_token_ids", "a list of token ids")?.unwrap_or_default();
    if tokens.len() > MAX_STOPS {
        let problem = format_args!("may have {MAX_STOPS} ids, not {}", tokens.len());
        return Err(fields.invalid("stop_token_ids", problem));
    }
    Ok(tokens)
}

fn stop_strings(fields: &mut Fields) -> Result<Vec<String>, RequestError> {
    let stops: Vec<String> = match fields.value("stop") {
        None => Vec::new(),
        Some(Value::String(stop)) => vec![stop],
        Some(list) => serde_json::from_value(list)
            .map_err(|_| fields.invalid("stop", "must be a string or a list of strings"))?,
    };
    if stops.len() > MAX_STOPS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
        let problem = format_args!("may have {MAX_STOPS} strings of {MAX_STOP_BYTES} bytes each");
        return Err(fields.invalid("stop", problem));
    }
    Ok(stops)
}
