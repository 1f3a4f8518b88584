//! A request to generate, whichever protocol it came in.

use inferrum_engine::TokenId;
use inferrum_text::{Conversation, Part, RequestError, ResponseFormat};

use crate::error::ApiError;

/// Its protocol has checked all that can be checked without the model.
pub struct GenerateRequest {
    pub input: Input,
    /// The number of choices for each prompt.
    pub n: usize,
    pub max_tokens: MaxTokens,
    pub sampling: SamplingParams,
    pub stream: bool,
    /// The reply starts with the prompt.
    pub echo: bool,
    /// By default, a reply has token ids only if the model has no tokenizer.
    pub return_token_ids: Option<bool>,
    pub param_names: ParamNames,
}

pub enum Input {
    Conversation(Conversation),
    /// Prompts that are continued as they are, with no chat template.
    Prompts {
        prompts: Vec<PromptInput>,
        add_special_tokens: bool,
        response_format: Option<ResponseFormat>,
    },
}

pub enum PromptInput {
    Text(String),
    Tokens(Vec<TokenId>),
}

#[derive(Clone, Copy)]
pub enum MaxTokens {
    /// It may be 0 only with `echo`.
    Given(usize),
    /// The model's default, or this many if it has none.
    DefaultOr(usize),
    /// The model's default, or the rest of the context if it has none.
    DefaultOrContext,
}

/// How tokens are drawn, and where a reply stops. A number that is `None` is the model's default.
#[derive(Default)]
pub struct SamplingParams {
    pub temperature: Option<f32>,
    /// 0 keeps all tokens.
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub logit_bias: Vec<(TokenId, f32)>,
    /// Without one, each prompt gets a random seed.
    pub seed: Option<u64>,
    /// How many alternatives each token's logprobs list, if the reply has logprobs.
    pub logprobs: Option<u8>,
    pub min_tokens: usize,
    pub ignore_eos: bool,
    pub stop_tokens: Vec<TokenId>,
    pub stop_strings: Vec<String>,
}

/// What the protocol calls the fields that the later stages may refuse. The fields of
/// [`SamplingParams`] that they refuse have vLLM's names in every protocol that has them.
#[derive(Clone, Copy)]
pub struct ParamNames {
    pub max_tokens: &'static str,
    pub of_part: fn(Part) -> String,
}

impl ParamNames {
    pub fn prompt(self) -> String {
        (self.of_part)(Part::Prompt)
    }

    pub fn refuse(self, error: RequestError) -> ApiError {
        ApiError::about(self.of_part, error)
    }
}
