//! One row's logits processors, as a device applies them before it samples: a mask, biases and
//! penalties.

use std::ops::Range;

use crate::TokenId;

/// The most [`TokenEntry`] values that a step may hold, over all its rows.
pub const MAX_STEP_TOKEN_ENTRIES: usize = 1 << 18;

#[derive(Debug, Clone, Default)]
pub struct RowProcessors {
    /// Where the row's mask starts in [`Step::masks`](crate::Step::masks). A token is allowed if
    /// bit `token % 32` of word `token / 32` is set.
    pub mask: Option<usize>,
    /// Its entries in [`Step::token_entries`](crate::Step::token_entries), at most one for a token.
    ///
    /// If the row's input is [`LastSample`](crate::Input::LastSample), the device counts that
    /// token as generated once more than they say. So penalties need not wait for the host.
    pub token_entries: Range<usize>,
    pub penalties: Penalties,
}

/// One token's logit bias in a sequence, and the counts that its penalties depend on.
#[derive(Debug, Clone, Copy, Default)]
pub struct TokenEntry {
    pub token: TokenId,
    /// Added to the logit, before the penalties.
    pub bias: f32,
    pub in_prompt: bool,
    pub times_generated: u32,
}

/// They apply in this order.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Penalties {
    /// Divides a positive logit and multiplies a negative one, if the token has occurred at all.
    pub repetition: f32,
    /// Subtracted if it has been generated.
    pub presence: f32,
    /// Subtracted for each time that it has been generated.
    pub frequency: f32,
}

impl Default for Penalties {
    fn default() -> Self {
        Self { repetition: 1.0, presence: 0.0, frequency: 0.0 }
    }
}

/// The length of one mask.
pub fn mask_words(vocab_size: usize) -> usize {
    vocab_size.div_ceil(u32::BITS as usize)
}
