//! The stage that renders and tokenizes a request's prompts, and checks it against the model.

use inferrum_engine::TokenId;
use inferrum_text::{GrammarPlan, Part, Prepared, ReplyParser};

use super::generate::{GenerateRequest, Input, ParamNames, PromptInput, SamplingParams};
use super::grammar::PendingGrammar;
use super::max_tokens::ReplyRoom;
use super::prompt::{Prompt, check_ids, require_tokenizer};
use crate::error::ApiError;
use crate::model::TextProcessor;

/// A request that only its grammar can still make invalid.
pub struct Tokenized {
    pub prompts: Vec<Prompt>,
    /// The number of choices for each prompt.
    pub n: usize,
    pub sampling: SamplingParams,
    /// How many of the prompts came as text.
    pub num_texts: usize,
    /// For each prompt.
    pub(super) max_tokens: Vec<usize>,
    pub(super) end_tokens: Vec<TokenId>,
    pub(super) parser: ReplyParser,
    pub(super) stream: bool,
    pub(super) echo: bool,
    pub(super) return_token_ids: bool,
}

/// What a request's input decides.
struct Encoded {
    prompts: Vec<Prompt>,
    end_tokens: Vec<TokenId>,
    parser: ReplyParser,
    grammar: Option<GrammarPlan>,
}

/// Its time and memory grow with the size of the request's text. It compiles nothing: a request whose
/// reply must have a certain shape comes back with its grammar still to be compiled.
pub fn tokenize(
    request: GenerateRequest,
    processor: &TextProcessor,
) -> Result<(Tokenized, Option<PendingGrammar>), ApiError> {
    if let Some(param) = field_with_text(&request) {
        require_tokenizer(&param, processor)?;
    }
    let GenerateRequest {
        input,
        n,
        max_tokens,
        sampling,
        stream,
        echo,
        return_token_ids,
        param_names,
    } = request;
    let biased = sampling.logit_bias.iter().map(|(token, _)| token);
    check_ids("logit_bias", biased, processor.vocab_size())?;

    let num_texts = num_texts(&input);
    let Encoded { prompts, end_tokens, parser, grammar } =
        encode(input, echo, param_names, processor)?;
    let room =
        ReplyRoom { prompts: &prompts, n, echo, sampling: &sampling, param_names, processor };
    let max_tokens = room.max_tokens(max_tokens)?;
    if grammar.is_some() {
        check_end_tokens_are_free(&sampling)?;
    }
    let return_token_ids = return_token_ids.unwrap_or(!processor.tokenizer.has_text());
    let tokenized = Tokenized {
        prompts,
        n,
        sampling,
        num_texts,
        max_tokens,
        end_tokens,
        parser,
        stream,
        echo,
        return_token_ids,
    };
    Ok((tokenized, grammar.map(|plan| PendingGrammar { plan, param_names })))
}

fn num_texts(input: &Input) -> usize {
    match input {
        Input::Conversation(_) => 1,
        Input::Prompts { prompts, .. } => {
            prompts.iter().filter(|prompt| matches!(prompt, PromptInput::Text(_))).count()
        }
    }
}

/// The first field that cannot be served without a tokenizer.
fn field_with_text(request: &GenerateRequest) -> Option<String> {
    if num_texts(&request.input) > 0 {
        Some(request.param_names.prompt())
    } else if !request.sampling.stop_strings.is_empty() {
        Some("stop".to_owned())
    } else if let Input::Prompts { response_format: Some(_), .. } = request.input {
        Some((request.param_names.of_part)(Part::ResponseFormat))
    } else {
        None
    }
}

fn encode(
    input: Input,
    echo: bool,
    param_names: ParamNames,
    processor: &TextProcessor,
) -> Result<Encoded, ApiError> {
    let TextProcessor { tokenizer, chat, defaults, max_len } = processor;
    let refuse = |error| param_names.refuse(error);
    let param = param_names.prompt();
    let checked = |prompt: Prompt| prompt.check(&param, processor).map(|()| prompt);
    match input {
        Input::Conversation(conversation) => {
            let Prepared { prompt, stop_tokens, parser, grammar } =
                chat.prepare(conversation, *max_len).map_err(refuse)?;
            let prompts = vec![checked(Prompt { tokens: prompt, text: None })?];
            Ok(Encoded { prompts, end_tokens: stop_tokens, parser, grammar })
        }
        Input::Prompts { prompts, add_special_tokens, response_format } => {
            let prompts = prompts.into_iter().map(|prompt| match prompt {
                PromptInput::Tokens(tokens) => checked(Prompt { tokens, text: None }),
                PromptInput::Text(text) => {
                    let tokens = tokenizer.encode_prompt(&text, add_special_tokens, *max_len);
                    checked(Prompt { tokens: tokens.map_err(refuse)?, text: echo.then_some(text) })
                }
            });
            Ok(Encoded {
                prompts: prompts.collect::<Result<_, _>>()?,
                end_tokens: defaults.eos_tokens.clone(),
                parser: ReplyParser::plain(tokenizer.clone()),
                grammar: chat.completion_grammar(response_format.as_ref()).map_err(refuse)?,
            })
        }
    }
}

/// A grammar allows only end tokens after a complete value, so nothing may forbid or ignore those.
fn check_end_tokens_are_free(sampling: &SamplingParams) -> Result<(), ApiError> {
    let problem = "cannot be used with a response_format or a tool_choice that is enforced";
    if sampling.min_tokens > 0 {
        Err(ApiError::invalid("min_tokens", problem))
    } else if sampling.ignore_eos {
        Err(ApiError::invalid("ignore_eos", problem))
    } else {
        Ok(())
    }
}
