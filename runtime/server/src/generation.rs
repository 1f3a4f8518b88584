//! One choice's way out of the engine: its tokens meet the parser, and move its grammar on.
//!
//! Every route uses this, streamed or not. A whole reply is the same deltas, joined.

use std::sync::Arc;

use inferrum_engine::{Event, Finish, Sample, TokenId, TransferBlocks};
use inferrum_text::{Grammar, ReplyParser};
use tokio::task::spawn_blocking;

use crate::deltas::{Delta, Failure, Sender};
use crate::ending::{Ending, FinishReason};
use crate::engine::Ticket;
use crate::metrics::{ChoiceRecord, Stamp};
use crate::prefill::PrefillClient;

/// What makes a reply of one choice's tokens.
#[derive(Clone)]
pub struct Reader {
    pub parser: ReplyParser,
    /// Choices share it until their first token, so that those in the queue cost no copy.
    pub grammar: Option<Arc<Grammar>>,
    /// False for `max_tokens: 0`. The engine then still draws one token, which is dropped.
    pub wants_tokens: bool,
}

/// Dropping it cancels the choice if that has not ended, and closes its record.
pub struct Generation {
    choice: usize,
    ticket: Ticket,
    record: ChoiceRecord,
    reader: Reader,
    pool: Option<Arc<PrefillClient>>,
}

impl Generation {
    pub fn new(
        choice: usize,
        ticket: Ticket,
        record: ChoiceRecord,
        reader: Reader,
        pool: Option<Arc<PrefillClient>>,
    ) -> Self {
        Self { choice, ticket, record, reader, pool }
    }

    /// For a task of its own, so that stop strings, grammars and metrics keep up with the engine
    /// whether or not the client reads.
    pub async fn run(mut self, deltas: Sender) {
        let last = tokio::select! {
            last = self.all_but_last(&deltas) => last,
            () = deltas.closed() => return,
        };
        if last.as_ref().is_err_and(|failure| !matches!(failure, Failure::Unread)) {
            self.record.end(Ending::Failed);
        }
        // A failure is counted at once, whether or not the client reads.
        let undelivered = last.is_ok().then(|| self.record.undelivered());
        drop(self);
        deltas.send_last(last, undelivered);
    }

    /// Sends the deltas but the last, which it returns.
    async fn all_but_last(&mut self, deltas: &Sender) -> Result<Delta, Failure> {
        let mut prompt_scores = Vec::new();
        loop {
            match self.ticket.next().await.ok_or(Failure::EngineStopped)? {
                (stamp, Event::Admitted { cached_tokens, evicted_blocks }) => {
                    self.record.admitted(stamp, cached_tokens, evicted_blocks);
                }
                (_, Event::WaitingForRemoteKv { tokens, blocks }) => {
                    self.import(tokens, blocks).await?;
                }
                (_, Event::Scored(scores)) => prompt_scores = scores,
                (stamp, Event::Token { sample, finish }) => {
                    let token = sample.token;
                    let mut delta = self.delta(stamp, sample, finish);
                    delta.prompt_scores = std::mem::take(&mut prompt_scores);
                    if let Some(reason) = delta.finish_reason {
                        self.finish(token, reason).await.map_err(Failure::Grammar)?;
                        return Ok(delta);
                    }
                    deltas.send(delta)?;
                    self.follow_grammar(token).await.map_err(Failure::Grammar)?;
                }
                (_, Event::Failed) => return Err(Failure::NonFiniteLogits),
                (
                    _,
                    Event::Preempted | Event::Resumed | Event::TransferAborted | Event::KvReady(_),
                ) => {}
            }
        }
    }

    /// The choice goes on when the transfer ends, with the pool's blocks or without them.
    async fn import(
        &mut self,
        tokens: Vec<TokenId>,
        blocks: TransferBlocks,
    ) -> Result<(), Failure> {
        let Some((pool, pinned)) = self.pool.take().zip(self.ticket.take_pinned_blocks()) else {
            return Ok(());
        };
        let id = self.record.request_id().to_owned();
        let transfer = tokio::select! {
            transfer = pool.fetch(id.clone(), tokens, blocks, Arc::clone(&pinned)) => transfer,
            // During the transfer, the next event can only be `TransferAborted`.
            aborted = self.ticket.next() => {
                aborted.ok_or(Failure::EngineStopped)?;
                tracing::warn!(id, "computing the prompt here: older requests need its KV blocks");
                None
            }
        };
        if transfer.is_some() {
            pinned.set_filled();
        }
        self.record.remote_prefill(transfer);
        Ok(())
    }

    fn delta(&mut self, stamp: Stamp, sample: Sample, finish: Option<Finish>) -> Delta {
        let Reader { parser, wants_tokens, .. } = &mut self.reader;
        self.record.token(stamp, *wants_tokens);
        let mut delta =
            Delta { choice: self.choice, counts: self.record.counts(), ..Delta::default() };
        let finish = if *wants_tokens {
            delta.output = parser.push(sample.token, finish);
            delta.samples = vec![sample];
            if delta.output.stop.is_some() { Some(Finish::Stop) } else { finish }
        } else {
            Some(Finish::Length)
        };
        if let Some(finish) = finish {
            delta.finish_reason = Some(match finish {
                Finish::Stop if parser.has_calls() => FinishReason::ToolCalls,
                Finish::Stop => FinishReason::Stop,
                Finish::Length => FinishReason::Length,
            });
        }
        delta
    }

    /// A reply that has stopped counts as finished only once its grammar has checked it.
    async fn finish(&mut self, last: TokenId, reason: FinishReason) -> anyhow::Result<()> {
        let finish = if reason == FinishReason::Length { Finish::Length } else { Finish::Stop };
        if let Some(mut shared) = self.reader.grammar.take().filter(|_| finish == Finish::Stop) {
            spawn_blocking(move || Arc::make_mut(&mut shared).accept(last)).await??;
        }
        self.record.end(Ending::Finished(finish));
        Ok(())
    }

    /// A mask can take milliseconds, in which this thread has other choices' tokens to pass on.
    async fn follow_grammar(&mut self, token: TokenId) -> anyhow::Result<()> {
        let Some(mut shared) = self.reader.grammar.take() else { return Ok(()) };
        let advance = move || {
            let grammar = Arc::make_mut(&mut shared);
            grammar.accept(token)?;
            anyhow::Ok((grammar.mask()?.into(), shared))
        };
        let (mask, grammar) = spawn_blocking(advance).await??;
        self.ticket.set_mask(mask);
        self.reader.grammar = Some(grammar);
        Ok(())
    }
}
