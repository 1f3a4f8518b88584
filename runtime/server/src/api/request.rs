//! From the body of either route to one validated request.

use std::sync::Arc;

use inferrum_engine::{LogitsProcessors, Mask, Request, Sampling};
use inferrum_text::{Fields, Grammar};

use super::prompt::{Prompt, Prompts};
use super::sampling::Options;
use super::{token_ids, unsupported};
use crate::error::ApiError;
use crate::generation::Reader;
use crate::model::TextProcessor;
use crate::route::Route;

const MAX_N: usize = 128;
/// OpenAI's default for /v1/completions. A chat reply may fill the context.
const DEFAULT_COMPLETION_TOKENS: usize = 16;
/// Bounds the memory of a reply with many choices. Each alternative in the logprobs counts as a
/// token, and one context's worth is always allowed.
const MAX_REPLY_TOKENS: usize = 1 << 20;

pub struct Validated {
    /// `n` for each prompt, in order.
    pub choices: Vec<Request>,
    pub reader: Reader,
    pub form: Form,
    /// How many prompts came as text.
    pub tokenized: usize,
}

/// What the reply is to look like.
pub struct Form {
    pub stream: bool,
    pub include_usage: bool,
    /// In every chunk.
    pub continuous_usage: bool,
    pub logprobs: bool,
    pub echo: bool,
    pub return_token_ids: bool,
    pub n: usize,
    pub num_choices: usize,
    /// Empty unless the reply repeats them.
    pub prompts: Vec<Prompt>,
}

/// This can take a while: it renders, tokenizes and compiles.
pub fn validate(
    route: Route,
    mut fields: Fields,
    processor: &TextProcessor,
) -> Result<Validated, ApiError> {
    token_ids::adapt(route, &mut fields, processor)?;
    let n = fields.integer("n", 1..=MAX_N)?.unwrap_or(1);
    let mut options = Options::take(route, &mut fields, processor)?;
    let stream = fields.flag("stream")?;
    let return_token_ids = fields.flag("return_token_ids")?;
    let stream_options = fields.value("stream_options").unwrap_or_else(|| serde_json::json!({}));
    let mut stream_options = Fields::nested("stream_options", stream_options)?;
    let include_usage = stream_options.flag("include_usage")?;
    let continuous_usage = stream_options.flag("continuous_usage_stats")? && include_usage;
    let mut prompts = match route {
        Route::Completions => Prompts::of_completion(&mut fields, n, processor)?,
        Route::Chat => Prompts::of_chat(&mut fields, processor)?,
    };
    unsupported::refuse(&mut fields, n)?;
    let max_tokens = max_tokens(route, &mut fields, &prompts, n, &options, processor)?;
    let mut grammar = prompts.grammar.take().map(|plan| plan.compile(|| false)).transpose()?;
    let mask = grammar.as_mut().map(|grammar| first_mask(grammar, &options)).transpose()?;

    if !options.ignore_eos {
        options.stop_tokens.extend(&prompts.eos_tokens);
    }
    // No other can be drawn, and `min_tokens` would have the device look it up.
    options.stop_tokens.retain(|&token| (token as usize) < processor.vocab_size());
    let (echo, logprobs) = (prompts.echo, options.sampling.logprobs.is_some());
    let mut choices = Vec::new();
    for (Prompt { tokens, .. }, &max_tokens) in prompts.each.iter().zip(&max_tokens) {
        let sampling =
            Sampling { seed: options.seed.unwrap_or_else(rand::random), ..options.sampling };
        let logits_processors =
            LogitsProcessors::new(options.penalties, &options.biases, options.min_tokens, tokens);
        choices.extend((0..n).map(|choice| Request {
            prompt: tokens.clone(),
            max_tokens: max_tokens.max(1),
            stop_tokens: options.stop_tokens.clone(),
            sampling: sampling.of_choice(choice),
            logits_processors: logits_processors.clone(),
            mask: mask.clone(),
            scores_prompt: echo && logprobs,
            kv_transfer: None,
        }));
    }
    let reader = Reader {
        parser: prompts
            .parser
            .with_stop_strings(options.stop_strings)
            .with_min_tokens(options.min_tokens),
        grammar: grammar.map(Arc::new),
        wants_tokens: max_tokens[0] > 0,
    };
    let (num_choices, tokenized) = (choices.len(), prompts.tokenized);
    let prompts = if echo || return_token_ids { prompts.each } else { Vec::new() };
    let form = Form {
        stream,
        include_usage,
        continuous_usage,
        logprobs,
        echo,
        return_token_ids,
        n,
        num_choices,
        prompts,
    };
    Ok(Validated { choices, reader, form, tokenized })
}

/// A complete value allows only the end tokens, so nothing may forbid or ignore those.
fn first_mask(grammar: &mut Grammar, options: &Options) -> Result<Mask, ApiError> {
    let conflicts = [("min_tokens", options.min_tokens > 0), ("ignore_eos", options.ignore_eos)];
    if let Some((name, _)) = conflicts.iter().find(|(_, is_set)| *is_set) {
        let problem = "cannot be used with a response_format or a tool_choice that is enforced";
        return Err(ApiError::invalid(name, problem));
    }
    let refuse =
        |error| ApiError::invalid("response_format", format_args!("cannot be enforced: {error}"));
    Ok(grammar.mask().map_err(refuse)?.into())
}

/// For each prompt.
fn max_tokens(
    route: Route,
    fields: &mut Fields,
    prompts: &Prompts,
    n: usize,
    options: &Options,
    processor: &TextProcessor,
) -> Result<Vec<usize>, ApiError> {
    let max_len = processor.max_len;
    let lengths = prompts.each.iter().map(|prompt| prompt.tokens.len());
    let (longest, choices) = (lengths.clone().max().unwrap_or(0), prompts.each.len() * n);
    let least = usize::from(!prompts.echo);
    let alternatives = usize::from(options.sampling.logprobs.unwrap_or(0));
    let budget = max_len.max(MAX_REPLY_TOKENS / (1 + alternatives));
    let echoed = if prompts.echo { lengths.clone().sum::<usize>() * n } else { 0 };
    let too_large = |param| {
        ApiError::invalid(
            param,
            format_args!("makes the {choices} choices longer than {budget} tokens in all"),
        )
    };
    let share = budget.checked_sub(echoed).ok_or_else(|| too_large(prompts.param))? / choices;

    let mut asked = None;
    for name in ["max_tokens", "max_completion_tokens"] {
        asked =
            fields.integer(name, least..=u32::MAX as usize)?.map(|count| (name, count)).or(asked);
    }
    let most = match asked {
        Some((name, asked)) if asked > max_len - longest => {
            let problem = format_args!(
                "is {asked}, but the prompt has {longest} tokens and the context holds {max_len}"
            );
            return Err(ApiError::too_long(name, problem));
        }
        Some((name, asked)) if asked > share => return Err(too_large(name)),
        Some((_, asked)) => asked,
        None => {
            let of_route = (route == Route::Completions).then_some(DEFAULT_COMPLETION_TOKENS);
            let default = processor.defaults.max_tokens.or(of_route);
            default.map_or(share, |default| share.min(default.max(options.min_tokens)))
        }
    };
    let shortest = most.min(max_len - longest);
    if options.min_tokens > shortest {
        let problem =
            format_args!("is {}, but the reply may have {shortest} tokens", options.min_tokens);
        return Err(ApiError::invalid("min_tokens", problem));
    }
    Ok(lengths.map(|length| most.min(max_len - length)).collect())
}
