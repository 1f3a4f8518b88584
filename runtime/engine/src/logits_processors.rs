//! What a request asks of its logits, and the token counts that its penalties need.

use std::collections::HashMap;

use crate::{MAX_STEP_TOKEN_ENTRIES, Penalties, RowProcessors, Step, TokenEntry, TokenId};

#[derive(Debug, Clone, Default)]
pub struct LogitsProcessors {
    /// No stop token is drawn until this many others have been.
    pub(crate) min_tokens: usize,
    penalties: Penalties,
    entries: Vec<TokenEntry>,
    /// Each token's index in `entries`.
    indices: HashMap<TokenId, usize>,
}

impl LogitsProcessors {
    /// This reads the whole prompt, so it is for the caller's thread and not the scheduler's.
    pub fn new(
        penalties: Penalties,
        biases: &[(TokenId, f32)],
        min_tokens: usize,
        prompt: &[TokenId],
    ) -> Self {
        let mut logits_processors = Self { min_tokens, penalties, ..Self::default() };
        biases.iter().for_each(|&(token, bias)| logits_processors.entry(token).bias = bias);
        if penalties.repetition != 1.0 {
            prompt.iter().for_each(|&token| logits_processors.entry(token).in_prompt = true);
        }
        logits_processors
    }

    fn entry(&mut self, token: TokenId) -> &mut TokenEntry {
        let index = *self.indices.entry(token).or_insert_with(|| {
            self.entries.push(TokenEntry { token, ..TokenEntry::default() });
            self.entries.len() - 1
        });
        &mut self.entries[index]
    }

    fn penalizes(&self) -> bool {
        self.penalties != Penalties::default()
    }

    pub(crate) fn count_generated(&mut self, token: TokenId) {
        if self.penalizes() {
            self.entry(token).times_generated += 1;
        }
    }

    /// Roughly the memory that its token counts take.
    pub(crate) fn bytes(&self) -> usize {
        self.entries.len() * (size_of::<TokenEntry>() + size_of::<(TokenId, usize)>())
    }

    /// Whether `step` has room for its token entries. A step without any always has.
    pub(crate) fn fits(&self, banned: &[TokenId], step: &Step) -> bool {
        let most = (self.entries.len() + banned.len()).min(MAX_STEP_TOKEN_ENTRIES);
        step.token_entries.len() + most <= MAX_STEP_TOKEN_ENTRIES
    }

    /// Adds to `step` what one logit row refers to. The `banned` tokens are all different.
    pub(crate) fn for_row(
        &self,
        banned: &[TokenId],
        mask: Option<&[u32]>,
        step: &mut Step,
    ) -> Option<RowProcessors> {
        if !self.penalizes() && self.entries.is_empty() && banned.is_empty() && mask.is_none() {
            return None;
        }
        let first = step.token_entries.len();
        step.token_entries.extend(&self.entries);
        for &token in banned {
            let ban = TokenEntry { token, bias: f32::NEG_INFINITY, ..TokenEntry::default() };
            match self.indices.get(&token) {
                Some(index) => step.token_entries[first + index] = ban,
                None => step.token_entries.push(ban),
            }
        }
        // Only a vocabulary larger than any family's could lose an entry here.
        step.token_entries.truncate(MAX_STEP_TOKEN_ENTRIES);
        let token_entries = first..step.token_entries.len();
        let mask = mask.map(|words| {
            step.masks.extend(words);
            step.masks.len() - words.len()
        });
        Some(RowProcessors { mask, token_entries, penalties: self.penalties })
    }
}
