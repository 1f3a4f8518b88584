//! What penalties need to know of the sequence in a slot.

use inferrum_engine::TokenId;

const IN_PROMPT: u32 = 1 << 31;

/// The most memory that the token counts of `slots` take.
pub fn token_count_bytes(slots: usize, vocab_size: usize) -> usize {
    slots.saturating_mul(vocab_size).saturating_mul(size_of::<u32>())
}

/// For each token of the vocabulary: how often it was generated, plus `IN_PROMPT` if the prompt has
/// it. The default is empty, so a slot takes no memory until a sequence in it has penalties.
#[derive(Clone, Default)]
pub(crate) struct TokenCounts(Vec<u32>);

impl TokenCounts {
    pub fn new(vocab_size: usize, prompt: &[TokenId], generated: &[TokenId]) -> Self {
        let mut counts = Self(vec![0; vocab_size]);
        prompt.iter().for_each(|&token| counts.0[token as usize] = IN_PROMPT);
        generated.iter().for_each(|&token| counts.count_generated(token));
        counts
    }

    pub fn count_generated(&mut self, token: TokenId) {
        self.0[token as usize] += 1;
    }

    /// Each token of the prompt or the reply, with how often it was generated.
    pub fn occurred(&self) -> impl Iterator<Item = (usize, u32)> {
        let occurred = self.0.iter().enumerate().filter(|&(_, &count)| count != 0);
        occurred.map(|(token, count)| (token, count & !IN_PROMPT))
    }
}
