//! What a request asks of its logits, and how that is written into a step.

use std::ops::Range;
use std::sync::Arc;

use crate::{LogitBias, Penalties, Step, TokenId};

/// A clone shares its biases.
#[derive(Debug, Clone, Default)]
pub struct LogitsProcessors {
    /// No stop token is drawn until this many others have been.
    pub(crate) min_tokens: usize,
    pub(crate) penalties: Penalties,
    /// Sorted by token.
    pub(crate) biases: Arc<[LogitBias]>,
}

impl LogitsProcessors {
    /// Of several biases for one token, the first counts.
    pub fn new(penalties: Penalties, biases: &[(TokenId, f32)], min_tokens: usize) -> Self {
        let mut biases: Vec<_> =
            biases.iter().map(|&(token, bias)| LogitBias { token, bias }).collect();
        biases.sort_by_key(|entry| entry.token);
        biases.dedup_by_key(|entry| entry.token);
        Self { min_tokens, penalties, biases: biases.into() }
    }

    pub(crate) fn are_set(&self) -> bool {
        self.penalties.are_set() || !self.biases.is_empty() || self.min_tokens > 0
    }

    /// Adds one row's biases to `step`. A ban replaces the token's own bias.
    pub(crate) fn push_biases(&self, banned: &[TokenId], step: &mut Step) -> Range<usize> {
        let start = step.biases.len();
        step.biases.extend_from_slice(&self.biases);
        let first_added = step.biases.len();
        for &token in banned {
            let ban = LogitBias { token, bias: f32::NEG_INFINITY };
            match self.biases.binary_search_by_key(&token, |entry| entry.token) {
                Ok(index) => step.biases[start + index] = ban,
                Err(_) if step.biases[first_added..].contains(&ban) => {}
                Err(_) => step.biases.push(ban),
            }
        }
        start..step.biases.len()
    }
}
