//! The last stage of a request, which builds the engine's requests.

use std::iter::zip;
use std::sync::Arc;

use inferrum_engine::{LogitsProcessors, Mask, Penalties, Request, Sampling};
use inferrum_text::ReplyParser;

use super::prompt::Prompt;
use super::tokenize::Tokenized;
use crate::model::TextProcessor;

/// A digit and a comma.
const MIN_ID_JSON_BYTES: usize = 2;

pub struct Built {
    /// There are `n` for each prompt, in order.
    pub choices: Vec<Request>,
    pub reader: Reader,
    pub response: ResponseOptions,
}

/// What makes a reply of one choice's tokens.
#[derive(Clone)]
pub struct Reader {
    pub parser: ReplyParser,
    /// False for `max_tokens: 0`. The engine then still draws one token, which is dropped.
    pub wants_tokens: bool,
}

/// What a reply has in it besides the generated text, in any protocol.
pub struct ResponseOptions {
    pub stream: bool,
    pub logprobs: bool,
    pub echo: bool,
    pub return_token_ids: bool,
    /// The number of choices for each prompt.
    pub n: usize,
    pub num_choices: usize,
    /// Empty unless the reply repeats them.
    pub prompts: Vec<Prompt>,
    /// For each of `prompts`, the least that it adds to the JSON of a choice.
    pub prompt_json_bytes: Vec<usize>,
}

/// Makes one request of the engine for each choice. The choices of a prompt share it.
pub fn build(request: Tokenized, first_mask: Option<&Mask>, processor: &TextProcessor) -> Built {
    let Tokenized { prompts, n, sampling, max_tokens, stream, echo, return_token_ids, .. } =
        request;
    let defaults = &processor.defaults;
    let logprobs = sampling.logprobs.is_some();

    let mut stop_tokens = sampling.stop_tokens;
    if !sampling.ignore_eos {
        stop_tokens.extend(request.end_tokens);
    }
    // A token beyond the vocabulary is never drawn, and `min_tokens` would have the device mask it.
    stop_tokens.retain(|&token| (token as usize) < processor.vocab_size());
    let stop_tokens: Arc<[_]> = stop_tokens.into();
    let penalties = Penalties {
        repetition: sampling.repetition_penalty.unwrap_or(defaults.repetition_penalty),
        presence: sampling.presence_penalty,
        frequency: sampling.frequency_penalty,
    };
    let logits_processors =
        LogitsProcessors::new(penalties, &sampling.logit_bias, sampling.min_tokens);

    let mut choices = Vec::new();
    for (Prompt { tokens, .. }, &max_tokens) in zip(&prompts, &max_tokens) {
        let of_prompt = Sampling {
            temperature: sampling.temperature.unwrap_or(defaults.temperature),
            top_k: sampling.top_k.unwrap_or(defaults.top_k),
            top_p: sampling.top_p.unwrap_or(defaults.top_p),
            min_p: sampling.min_p.unwrap_or(defaults.min_p),
            seed: sampling.seed.unwrap_or_else(rand::random),
            logprobs: sampling.logprobs,
        };
        let prompt: Arc<[_]> = tokens[..].into();
        choices.extend((0..n).map(|choice| Request {
            prompt: Arc::clone(&prompt),
            max_tokens: max_tokens.max(1),
            stop_tokens: Arc::clone(&stop_tokens),
            sampling: of_prompt.of_choice(choice),
            logits_processors: logits_processors.clone(),
            mask: first_mask.cloned(),
            scores_prompt: echo && logprobs,
            kv_transfer: None,
        }));
    }
    let reader = Reader {
        parser: request
            .parser
            .with_stop_strings(sampling.stop_strings)
            .with_min_tokens(sampling.min_tokens),
        wants_tokens: max_tokens[0] > 0,
    };
    let prompts = if echo || return_token_ids { prompts } else { Vec::new() };
    let json_bytes = |prompt: &Prompt| {
        let text = if echo { prompt.text_bytes(&processor.tokenizer.vocabulary) } else { 0 };
        let ids = if return_token_ids { prompt.tokens.len() * MIN_ID_JSON_BYTES } else { 0 };
        text + ids
    };
    let response = ResponseOptions {
        stream,
        logprobs,
        echo,
        return_token_ids,
        n,
        num_choices: choices.len(),
        prompt_json_bytes: prompts.iter().map(json_bytes).collect(),
        prompts,
    };
    Built { choices, reader, response }
}
