//! All that turning a request into tokens, and tokens into a reply, needs of a model.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use inferrum_model::Config;
use inferrum_text::{Chat, Tokenizer, TokenizerSettings};

use super::Defaults;

pub struct Language {
    pub tokenizer: Arc<Tokenizer>,
    pub chat: Chat,
    pub defaults: Defaults,
    /// Tokens in a prompt and its reply together.
    pub max_len: usize,
}

impl Language {
    pub fn load(folder: &Path, config: &Config) -> Result<Self> {
        let settings = TokenizerSettings::load(folder)?;
        Self::new(folder, config, Tokenizer::load(folder, config.vocab_size)?, &settings)
    }

    /// For a folder without a tokenizer.
    pub fn of_token_ids(folder: &Path, config: &Config) -> Result<Self> {
        let tokenizer = Tokenizer::without_text(config.vocab_size);
        Self::new(folder, config, tokenizer, &TokenizerSettings::default())
    }

    fn new(
        folder: &Path,
        config: &Config,
        tokenizer: Tokenizer,
        settings: &TokenizerSettings,
    ) -> Result<Self> {
        let tokenizer = Arc::new(tokenizer);
        let mut eos_tokens = config.eos_tokens.clone();
        eos_tokens.extend(settings.eos_token().and_then(|text| tokenizer.token_id(text)));
        let defaults = Defaults::load(folder, &eos_tokens)?;
        let chat = Chat::new(Arc::clone(&tokenizer), settings, &defaults.eos_tokens)
            .with_context(|| folder.display().to_string())?;
        Ok(Self { tokenizer, chat, defaults, max_len: config.max_positions })
    }

    pub fn vocab_size(&self) -> usize {
        self.tokenizer.vocabulary.size()
    }
}
