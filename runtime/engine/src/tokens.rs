//! A sequence's tokens, which start as a prompt that other sequences may share.

use std::ops::Deref;
use std::sync::Arc;

use crate::TokenId;

/// The prompt is copied only when the first token is added, so choices that wait hold it once.
pub(crate) enum Tokens {
    Shared(Arc<[TokenId]>),
    Own(Vec<TokenId>),
}

impl Tokens {
    #[inline]
    pub fn push(&mut self, token: TokenId) {
        match self {
            Self::Shared(prompt) => *self = Self::Own([prompt, &[token][..]].concat()),
            Self::Own(tokens) => tokens.push(token),
        }
    }
}

impl Deref for Tokens {
    type Target = [TokenId];

    #[inline]
    fn deref(&self) -> &[TokenId] {
        match self {
            Self::Shared(prompt) => prompt,
            Self::Own(tokens) => tokens,
        }
    }
}
