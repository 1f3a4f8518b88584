//! How a token is drawn, and what is reported of it.

use crate::TokenId;

/// How a token is drawn from a row of logits: temperature, min-p, top-k and top-p, in that order.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Sampling {
    /// 0 takes the likeliest token.
    pub temperature: f32,
    /// 0 keeps every token.
    pub top_k: u32,
    pub top_p: f32,
    /// Keeps the tokens that are at least this share as likely as the likeliest.
    pub min_p: f32,
    pub seed: u64,
    /// Report the token's logprob, and that many of the likeliest tokens with theirs.
    pub logprobs: Option<u8>,
}

impl Sampling {
    pub const GREEDY: Self =
        Self { temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0, seed: 0, logprobs: None };

    /// For one of several choices. The first keeps the seed, so `n` does not change it.
    #[must_use]
    pub fn of_choice(self, choice: usize) -> Self {
        Self { seed: self.seed ^ mix(choice as u64) ^ mix(0), ..self }
    }

    /// The uniform number in [0, 1) that picks the token after `position`.
    ///
    /// It has no state, so neither the rest of the batch nor a recompute can change it.
    pub fn draw(&self, position: u32) -> f32 {
        let bits = mix(mix(self.seed) ^ u64::from(position));
        (bits >> (u64::BITS - f32::MANTISSA_DIGITS)) as f32 / (1 << f32::MANTISSA_DIGITS) as f32
    }
}

/// One round of SplitMix64.
fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

#[derive(Debug, Clone, PartialEq)]
pub struct Sample {
    pub token: TokenId,
    pub logprobs: Option<Logprobs>,
}

/// From the model's own distribution, before logits processors, temperature, top-k and the like.
#[derive(Debug, Clone, PartialEq)]
pub struct Logprobs {
    pub chosen: f32,
    /// Likeliest first.
    pub top: Vec<(TokenId, f32)>,
}
