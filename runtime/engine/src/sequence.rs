//! What the scheduler knows of a request, whether it runs or waits.

use std::ops::Range;
use std::sync::Arc;

use crate::tokens::Tokens;
use crate::{
    BLOCK_SIZE, Finish, KvTransfer, LogitsProcessors, Mask, Request, RequestId, RowProcessors,
    Sample, Sampling, Step, TokenId,
};

/// Which tokens a grammar allows next.
enum GrammarState {
    Unconstrained,
    Allows(Mask),
    /// The caller is still computing the mask that follows the latest token.
    AwaitingMask,
}

/// What survives a preemption.
pub(crate) struct Sequence {
    pub id: RequestId,
    /// The prompt, then every sampled token that the host has seen.
    pub tokens: Tokens,
    pub was_preempted: bool,
    /// False once it has had non-finite logits on blocks from the cache.
    pub may_reuse: bool,
    /// The tokens that it will find in the cache, as estimated on arrival. Only routing uses this.
    pub expected_reuse: usize,
    pub prompt_len: usize,
    pub max_len: usize,
    pub sampling: Sampling,
    /// The positions whose logits have yet to score the prompt's next token.
    pub unscored: Range<usize>,
    /// Cleared when the transfer ends or turns out to be needless, and when the sequence stops running.
    pub kv_transfer: Option<KvTransfer>,
    scores: Vec<Sample>,
    stop_tokens: Arc<[TokenId]>,
    logits_processors: LogitsProcessors,
    grammar: GrammarState,
    /// Whether it has a logits processor or a grammar. Most have neither, and skip all of that.
    has_processors: bool,
}

impl Sequence {
    pub fn new(id: RequestId, request: Request, expected_reuse: usize) -> Self {
        let Request {
            prompt,
            max_tokens,
            stop_tokens,
            sampling,
            logits_processors,
            mask,
            scores_prompt,
            kv_transfer,
        } = request;
        Self {
            id,
            was_preempted: false,
            may_reuse: true,
            expected_reuse,
            prompt_len: prompt.len(),
            max_len: prompt.len().saturating_add(max_tokens),
            sampling,
            unscored: 0..if scores_prompt { prompt.len() - 1 } else { 0 },
            kv_transfer,
            scores: Vec::new(),
            has_processors: logits_processors.are_set() || mask.is_some(),
            tokens: Tokens::Shared(prompt),
            stop_tokens,
            logits_processors,
            grammar: mask.map_or(GrammarState::Unconstrained, GrammarState::Allows),
        }
    }

    /// The tokens to look up in the cache, up to the first whose logits it needs.
    pub fn reusable(&self) -> &[TokenId] {
        match (self.may_reuse, self.unscored.is_empty()) {
            (false, _) => &[],
            (true, false) => &self.tokens[..=self.unscored.start],
            (true, true) => &self.tokens,
        }
    }

    /// The tokens in full blocks before the last token, whose logits only this engine can give.
    pub fn importable(&self) -> usize {
        self.reusable().len().saturating_sub(1) / BLOCK_SIZE * BLOCK_SIZE
    }

    /// Whether it waits for remote KV, if it is running.
    pub fn is_importing(&self) -> bool {
        matches!(self.kv_transfer, Some(KvTransfer::Import { .. }))
    }

    /// Whether it would import blocks if it found `cached` tokens in the prefix cache.
    pub fn imports_after(&self, cached: usize) -> bool {
        matches!(self.kv_transfer, Some(KvTransfer::Import { min_tokens })
            if self.importable() > cached && self.tokens.len() - cached > min_tokens)
    }

    /// Takes the next score, and returns them all with the last.
    pub fn append_score(&mut self, score: Sample) -> Option<Vec<Sample>> {
        self.scores.push(score);
        self.unscored.start += 1;
        self.unscored.is_empty().then(|| std::mem::take(&mut self.scores))
    }

    pub fn append(&mut self, token: TokenId) -> Option<Finish> {
        self.tokens.push(token);
        if let GrammarState::Allows(_) = self.grammar {
            self.grammar = GrammarState::AwaitingMask;
        }
        if self.stop_tokens.contains(&token) {
            Some(Finish::Stop)
        } else {
            (self.tokens.len() == self.max_len).then_some(Finish::Length)
        }
    }

    pub fn awaits_mask(&self) -> bool {
        matches!(self.grammar, GrammarState::AwaitingMask)
    }

    pub fn set_mask(&mut self, mask: Mask) {
        if self.awaits_mask() {
            self.grammar = GrammarState::Allows(mask);
        }
    }

    /// Whether it is known what may follow `len` tokens, of which the last may be in flight.
    pub fn may_sample_after(&self, len: usize) -> bool {
        match self.grammar {
            GrammarState::Unconstrained => true,
            GrammarState::Allows(_) => len == self.tokens.len(),
            GrammarState::AwaitingMask => false,
        }
    }

    pub fn has_penalties(&self) -> bool {
        self.logits_processors.penalties.are_set()
    }

    /// The parts of its prompt and of its reply that its penalties depend on.
    fn history(&self) -> (&[TokenId], &[TokenId]) {
        let (prompt, generated) = self.tokens.split_at(self.prompt_len);
        let ignores_prompt = self.logits_processors.penalties.repetition == 1.0;
        (if ignores_prompt { &[] } else { prompt }, generated)
    }

    pub fn history_fits(&self, step: &Step) -> bool {
        let (prompt, generated) = self.history();
        step.has_room_for_history(prompt.len() + generated.len())
    }

    /// The logits processors for the token that follows `len` others. If `needs_history`, none of
    /// those may be in flight.
    #[inline]
    pub fn processors(
        &self,
        len: usize,
        needs_history: bool,
        step: &mut Step,
    ) -> Option<RowProcessors> {
        if !self.has_processors {
            return None;
        }
        let processors = &self.logits_processors;
        let may_stop = len - self.prompt_len >= processors.min_tokens;
        let biases = processors.push_biases(if may_stop { &[] } else { &self.stop_tokens }, step);
        let mask = match &self.grammar {
            GrammarState::Allows(mask) => Some(step.push_mask(mask)),
            GrammarState::Unconstrained | GrammarState::AwaitingMask => None,
        };
        let history = needs_history.then(|| {
            let (prompt, generated) = self.history();
            step.push_history(prompt, generated)
        });
        let changes_logits = mask.is_some() || !biases.is_empty() || self.has_penalties();
        changes_logits.then_some(RowProcessors {
            mask,
            biases,
            penalties: processors.penalties,
            history,
        })
    }
}
