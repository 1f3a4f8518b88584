//! The fields that say how tokens are drawn, where a reply stops, and how it is sent.

use std::collections::HashMap;

use inferrum_engine::{MAX_TOP_LOGPROBS, TokenId};
use inferrum_text::Part;
use schemars::JsonSchema;
use serde::Deserialize;

use super::envelope::StreamedUsage;
use crate::error::ApiError;
use crate::model::REPETITION_PENALTIES;
use crate::protocols::json::{Described, Opaque, bounded};
use crate::request::{GenerateRequest, Input, MaxTokens, ParamNames, SamplingParams};

const MAX_STOPS: usize = 32;
const MAX_STOP_BYTES: usize = 256;
const MAX_BIASES: usize = 1024;
const MAX_BIAS: f32 = 100.0;

bounded!(NumChoices(usize): "integer" in 1..=128);
bounded!(Seed(i128): "integer" in i64::MIN.into()..=u64::MAX.into());
bounded!(TokenCount(usize): "integer" in 0..=u32::MAX as usize);
bounded!(TopK(i32): "integer" in -1..=i32::MAX);
bounded!(pub NumAlternatives(u8): "integer" in 0..=MAX_TOP_LOGPROBS);
bounded!(Temperature(f32): "number" in 0.0..=2.0);
bounded!(Probability(f32): "number" in 0.0..=1.0);
bounded!(Penalty(f32): "number" in -2.0..=2.0);
bounded!(RepetitionPenalty(f32): "number" in REPETITION_PENALTIES);

#[derive(Deserialize, JsonSchema)]
pub struct GenerationFields {
    /// The number of choices for each prompt. The default is 1.
    n: Option<NumChoices>,
    seed: Option<Seed>,
    /// The default is the model's, else 1.
    repetition_penalty: Option<RepetitionPenalty>,
    /// 0 or -1 keeps all tokens. The default is the model's.
    top_k: Option<TopK>,
    /// 0 is greedy. The default is the model's, else 1.
    temperature: Option<Temperature>,
    /// The default is the model's, else 1.
    top_p: Option<Probability>,
    /// The default is the model's, else 0.
    min_p: Option<Probability>,
    presence_penalty: Option<Penalty>,
    frequency_penalty: Option<Penalty>,
    /// Token ids, each with a number from -100 to 100 that is added to its logit.
    logit_bias: Option<Opaque<LogitBias>>,
    /// Until then no end token is drawn, and stop strings stay text.
    min_tokens: Option<TokenCount>,
    /// Go on past the model's end tokens.
    ignore_eos: Option<bool>,
    /// More end tokens.
    stop_token_ids: Option<Opaque<Vec<TokenId>>>,
    /// The text ends before the stop string that is complete first.
    stop: Option<Opaque<Stop>>,
    stream: Option<bool>,
    /// Adds `token_ids` and `prompt_token_ids` to the reply.
    return_token_ids: Option<bool>,
    stream_options: Option<StreamOptions>,
    /// It may be 0 only with `echo`.
    max_tokens: Option<TokenCount>,
    /// Another name for `max_tokens`, which it overrides.
    max_completion_tokens: Option<TokenCount>,
}

#[derive(Deserialize, JsonSchema)]
struct LogitBias(HashMap<TokenId, f32>);

impl Described for LogitBias {
    const EXPECTED: &str = "an object from token ids to numbers";
}

impl Described for Vec<TokenId> {
    const EXPECTED: &str = "a list of token ids";
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged)]
enum Stop {
    One(String),
    Several(Vec<String>),
}

impl Described for Stop {
    const EXPECTED: &str = "a string or a list of strings";
}

#[derive(Deserialize, JsonSchema)]
struct StreamOptions {
    /// Adds a last chunk with the usage.
    include_usage: Option<bool>,
    /// With `include_usage`, every chunk has the usage so far.
    continuous_usage_stats: Option<bool>,
}

/// What completions and chat each read in a way of their own.
pub struct RouteFields {
    pub input: Input,
    pub echo: bool,
    pub logprobs: Option<u8>,
    pub default_max_tokens: MaxTokens,
    pub param_of_part: fn(Part) -> String,
}

impl GenerationFields {
    pub fn n(&self) -> usize {
        self.n.map_or(1, |n| n.0)
    }

    pub fn streamed_usage(&self) -> StreamedUsage {
        match self.stream_options {
            Some(StreamOptions { include_usage: Some(true), continuous_usage_stats }) => {
                match continuous_usage_stats {
                    Some(true) => StreamedUsage::Always,
                    _ => StreamedUsage::AtEnd,
                }
            }
            _ => StreamedUsage::Never,
        }
    }

    pub fn into_request(self, route: RouteFields) -> Result<GenerateRequest, ApiError> {
        let (max_tokens_param, max_tokens) = self.max_tokens(&route)?;
        Ok(GenerateRequest {
            input: route.input,
            n: self.n(),
            max_tokens,
            stream: self.stream.unwrap_or(false),
            echo: route.echo,
            return_token_ids: self.return_token_ids,
            param_names: ParamNames { max_tokens: max_tokens_param, of_part: route.param_of_part },
            sampling: self.into_sampling(route.logprobs)?,
        })
    }

    /// Returns the limit with the name of the field that sets it.
    fn max_tokens(&self, route: &RouteFields) -> Result<(&'static str, MaxTokens), ApiError> {
        let mut limit = ("max_tokens", route.default_max_tokens);
        for (name, count) in
            [("max_tokens", self.max_tokens), ("max_completion_tokens", self.max_completion_tokens)]
        {
            match count {
                Some(TokenCount(0)) if !route.echo => {
                    return Err(ApiError::invalid(name, "must be 1 or more, not 0"));
                }
                Some(TokenCount(count)) => limit = (name, MaxTokens::Given(count)),
                None => {}
            }
        }
        Ok(limit)
    }

    fn into_sampling(self, logprobs: Option<u8>) -> Result<SamplingParams, ApiError> {
        Ok(SamplingParams {
            temperature: self.temperature.map(|it| it.0),
            top_k: self.top_k.map(|it| it.0.max(0).cast_unsigned()),
            top_p: self.top_p.map(|it| it.0),
            min_p: self.min_p.map(|it| it.0),
            repetition_penalty: self.repetition_penalty.map(|it| it.0),
            presence_penalty: self.presence_penalty.map_or(0.0, |it| it.0),
            frequency_penalty: self.frequency_penalty.map_or(0.0, |it| it.0),
            logit_bias: self.logit_bias.map_or(Ok(Vec::new()), |it| biases(it.0))?,
            // A negative seed keeps its 64 bits.
            seed: self.seed.map(|it| it.0 as u64),
            logprobs,
            min_tokens: self.min_tokens.map_or(0, |it| it.0),
            ignore_eos: self.ignore_eos.unwrap_or(false),
            stop_tokens: self.stop_token_ids.map_or(Ok(Vec::new()), |it| stop_tokens(it.0))?,
            stop_strings: self.stop.map_or(Ok(Vec::new()), |it| stop_strings(it.0))?,
        })
    }
}

fn biases(LogitBias(biases): LogitBias) -> Result<Vec<(TokenId, f32)>, ApiError> {
    if biases.len() > MAX_BIASES {
        let problem = format_args!("may have {MAX_BIASES} tokens, not {}", biases.len());
        return Err(ApiError::invalid("logit_bias", problem));
    }
    if let Some(bias) = biases.values().find(|bias| bias.abs() > MAX_BIAS) {
        let problem = format_args!("must have numbers from -{MAX_BIAS} to {MAX_BIAS}, not {bias}");
        return Err(ApiError::invalid("logit_bias", problem));
    }
    Ok(biases.into_iter().collect())
}

fn stop_tokens(tokens: Vec<TokenId>) -> Result<Vec<TokenId>, ApiError> {
    if tokens.len() > MAX_STOPS {
        let problem = format_args!("may have {MAX_STOPS} ids, not {}", tokens.len());
        return Err(ApiError::invalid("stop_token_ids", problem));
    }
    Ok(tokens)
}

fn stop_strings(stop: Stop) -> Result<Vec<String>, ApiError> {
    let stops = match stop {
        Stop::One(stop) => vec![stop],
        Stop::Several(stops) => stops,
    };
    if stops.len() > MAX_STOPS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
        let problem = format_args!("may have {MAX_STOPS} strings of {MAX_STOP_BYTES} bytes each");
        return Err(ApiError::invalid("stop", problem));
    }
    Ok(stops)
}
