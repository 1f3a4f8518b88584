//! All that turning a request into tokens, and tokens into a reply, needs of a model.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use inferrum_model::ModelPlan;
use inferrum_text::{Chat, Tokenizer, TokenizerSettings};

use super::Defaults;

pub struct TextProcessor {
    pub tokenizer: Arc<Tokenizer>,
    pub chat: Chat,
    pub defaults: Defaults,
    /// Tokens in a prompt and its reply together.
    pub max_len: usize,
}

impl TextProcessor {
    pub fn load(folder: &Path, plan: &ModelPlan) -> Result<Self> {
        let settings = TokenizerSettings::load(folder)?;
        Self::new(folder, plan, Tokenizer::load(folder, plan.vocab_size, &settings)?, &settings)
    }

    /// For a folder without a tokenizer.
    pub fn of_token_ids(folder: &Path, plan: &ModelPlan) -> Result<Self> {
        let tokenizer = Tokenizer::without_text(plan.vocab_size);
        Self::new(folder, plan, tokenizer, &TokenizerSettings::default())
    }

    fn new(
        folder: &Path,
        plan: &ModelPlan,
        tokenizer: Tokenizer,
        settings: &TokenizerSettings,
    ) -> Result<Self> {
        let tokenizer = Arc::new(tokenizer);
        let mut eos_tokens = plan.eos_tokens.clone();
        eos_tokens.extend(settings.eos_token().and_then(|text| tokenizer.token_id(text)));
        let defaults = Defaults::load(folder, &eos_tokens)?;
        let chat = Chat::new(Arc::clone(&tokenizer), settings, &defaults.eos_tokens)
            .with_context(|| folder.display().to_string())?;
        Ok(Self { tokenizer, chat, defaults, max_len: plan.max_positions })
    }

    pub fn vocab_size(&self) -> usize {
        self.tokenizer.vocabulary.size()
    }
}
