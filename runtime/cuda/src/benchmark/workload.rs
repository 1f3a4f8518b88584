//! What is timed, and the steps that the server would make of it.

use std::fmt::{self, Display, Formatter};
use std::str::FromStr;

use anyhow::{Context, Error, Result};
use inferrum_engine::{BLOCK_SIZE, BlockId, Input, Sampling, Step};

/// Decoding from one sequence to a full batch, one long context that must be split to fill the GPU,
/// and prompts up to where attention takes as long as the GEMMs.
pub const DEFAULT_WORKLOADS: &str = "decode:1x512,decode:32x512,decode:256x512,decode:1x32768,\
                                     prefill:2048,prefill:8192,prefill:32768";
/// A workload's label leaves this context unsaid.
const USUAL_CONTEXT: usize = 512;
const MAX_BATCH: usize = 4096;
const MAX_TOKENS: usize = 1 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Workload {
    /// One token for each sequence, which attends to `context` tokens, its own included.
    Decode { batch: usize, context: usize },
    /// One prompt, of which nothing is cached.
    Prefill { tokens: usize },
}

impl FromStr for Workload {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let count = |text: &str, most| text.parse().ok().filter(|count| (1..=most).contains(count));
        let parse = || match text.split_once(':')? {
            ("decode", sizes) => {
                let (batch, context) = sizes.split_once('x')?;
                let batch = count(batch, MAX_BATCH)?;
                Some(Self::Decode { batch, context: count(context, MAX_TOKENS)? })
            }
            ("prefill", tokens) => Some(Self::Prefill { tokens: count(tokens, MAX_TOKENS)? }),
            _ => None,
        };
        parse().with_context(|| {
            format!(
                "`{text}` is no workload; expected decode:BATCHxCONTEXT or prefill:TOKENS, with 1 \
                 to {MAX_BATCH} sequences of 1 to {MAX_TOKENS} tokens"
            )
        })
    }
}

impl Display for Workload {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Decode { batch, context } => write!(out, "decode:{batch}x{context}"),
            Self::Prefill { tokens } => write!(out, "prefill:{tokens}"),
        }
    }
}

impl Workload {
    pub(super) fn label(self) -> String {
        match self {
            Self::Decode { batch, context: USUAL_CONTEXT } => format!("decode, batch {batch}"),
            Self::Decode { batch: 1, context } => format!("decode, {context} tokens"),
            Self::Decode { batch, context } => format!("decode, batch {batch}, {context} tokens"),
            Self::Prefill { tokens } => format!("prefill, {tokens} tokens"),
        }
    }

    pub(super) fn sequences(self) -> usize {
        match self {
            Self::Decode { batch, .. } => batch,
            Self::Prefill { .. } => 1,
        }
    }

    /// Of each sequence, at the end.
    pub(super) fn length(self) -> usize {
        match self {
            Self::Decode { context: tokens, .. } | Self::Prefill { tokens } => tokens,
        }
    }

    /// Those that it computes.
    pub(super) fn tokens(self) -> usize {
        match self {
            Self::Decode { batch: tokens, .. } | Self::Prefill { tokens } => tokens,
        }
    }

    /// It uses the first so many of the cache.
    pub(super) fn blocks(self) -> usize {
        self.sequences() * self.length().div_ceil(BLOCK_SIZE)
    }

    /// A prompt is cut into chunks of `budget` tokens, of which only the last is sampled from.
    pub(super) fn steps(self, vocab_size: usize, budget: usize) -> Vec<Step> {
        let (sequences, length) = (self.sequences(), self.length());
        let first_position = length - self.tokens() / sequences;
        let step_from = |start: usize| {
            let end = length.min(start + budget);
            let mut step = Step::default();
            for slot in 0..sequences {
                // The sequences' blocks alternate, as they do when all grow at once.
                let blocks = (slot..self.blocks()).step_by(sequences);
                let table: Vec<_> = blocks.map(|block| block as BlockId).collect();
                let token = |position| Input::Token(((slot + position) % vocab_size) as u32);
                step.push_span((start..end).map(token), start, &table);
                if end == length {
                    step.sample_last_row(slot as u32, Sampling::GREEDY, None);
                }
            }
            step
        };
        (first_position..length).step_by(budget).map(step_from).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_workloads_keep_the_labels_that_reports_have_had() {
        let label = |text: &str| text.parse::<Workload>().unwrap().label();
        assert_eq!(
            DEFAULT_WORKLOADS.split(',').map(label).collect::<Vec<_>>(),
            [
                "decode, batch 1",
                "decode, batch 32",
                "decode, batch 256",
                "decode, 32768 tokens",
                "prefill, 2048 tokens",
                "prefill, 8192 tokens",
                "prefill, 32768 tokens",
            ]
        );
    }

    #[test]
    fn a_long_prompt_is_cut_into_chunks_and_sampled_once() {
        let steps = Workload::Prefill { tokens: 70 }.steps(100, 32);
        let shape = |step: &Step| (step.spans[0].cached, step.num_tokens(), step.logit_rows.len());
        assert_eq!(Vec::from_iter(steps.iter().map(shape)), [(0, 32, 0), (32, 32, 0), (64, 6, 1)]);
    }
}
