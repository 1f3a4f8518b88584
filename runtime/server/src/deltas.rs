//! The way from a request's choices to its client, which may be slow to read.

use std::sync::Arc;

use inferrum_engine::{Request, Sample};
use inferrum_text::ReplyDelta;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::ending::FinishReason;
use crate::metrics::{TokenCounts, Undelivered};

/// Tokens that all clients together may leave unread, at about 500 bytes each. Each alternative in
/// the logprobs counts as one.
const BACKLOG_TOKENS: usize = 1 << 17;
/// Deltas of each choice that do not count, so that no client which keeps up is ever cut off.
const FREE_DELTAS: usize = 16;

/// A stretch of one choice. Its text may lag behind its tokens, but not at the end.
#[derive(Default)]
pub struct Delta {
    pub choice: usize,
    pub output: ReplyDelta,
    pub samples: Vec<Sample>,
    /// In the first delta, if they were asked for: the prompt's tokens after the first.
    pub prompt_scores: Vec<Sample>,
    pub finish_reason: Option<FinishReason>,
    /// Of the choice so far.
    pub counts: TokenCounts,
}

impl Delta {
    /// One for each of `choices`.
    pub fn empty(choices: usize) -> Vec<Self> {
        (0..choices).map(|choice| Self { choice, ..Self::default() }).collect()
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("the server stopped before the reply was complete")]
    EngineStopped,
    #[error("the model computed logits that are not finite")]
    NonFiniteLogits,
    #[error("the reply's format could not be enforced: {0}")]
    Grammar(anyhow::Error),
    #[error("the reply was not read as fast as it was generated, and there is no room to keep it")]
    Unread,
}

/// What a delta holds until the client has it.
struct Parcel {
    delta: Result<Delta, Failure>,
    _room: Option<OwnedSemaphorePermit>,
    /// With a choice's last delta.
    undelivered: Option<Undelivered>,
}

/// The room for unread deltas, of the whole server.
pub struct Backlog(Arc<Semaphore>);

impl Backlog {
    pub fn new() -> Self {
        Self(Arc::new(Semaphore::new(BACKLOG_TOKENS)))
    }

    /// It has a place for every delta, and takes memory only for those that are in it.
    pub fn channel(&self, choices: &[Request]) -> (Sender, Deltas) {
        let (parcels, receiver) = mpsc::channel(choices.iter().map(|one| one.max_tokens).sum());
        let sender =
            Sender { parcels, backlog: Arc::clone(&self.0), free: FREE_DELTAS * choices.len() };
        (sender, Deltas { receiver, unfinished: choices.len() })
    }
}

/// The choices' end. It never waits.
#[derive(Clone)]
pub struct Sender {
    parcels: mpsc::Sender<Parcel>,
    backlog: Arc<Semaphore>,
    free: usize,
}

impl Sender {
    pub fn send(&self, delta: Delta) -> Result<(), Failure> {
        let unread = self.parcels.max_capacity() - self.parcels.capacity();
        let logprobs = delta.samples.iter().filter_map(|sample| sample.logprobs.as_ref());
        let tokens = 1 + logprobs.map(|logprobs| logprobs.top.len()).sum::<usize>();
        let room = (unread >= self.free)
            .then(|| Arc::clone(&self.backlog).try_acquire_many_owned(tokens as u32));
        let room = room.transpose().map_err(|_| Failure::Unread)?;
        _ = self.parcels.try_send(Parcel { delta: Ok(delta), _room: room, undelivered: None });
        Ok(())
    }

    pub fn send_last(&self, delta: Result<Delta, Failure>, undelivered: Option<Undelivered>) {
        _ = self.parcels.try_send(Parcel { delta, _room: None, undelivered });
    }

    /// Returns when the client has left.
    pub async fn closed(&self) {
        self.parcels.closed().await;
    }
}

/// The client's end: one delta for each token of each choice. Dropping it ends them all.
pub struct Deltas {
    receiver: mpsc::Receiver<Parcel>,
    unfinished: usize,
}

impl Deltas {
    /// `None` once every choice has finished. Not to be called after a failure.
    pub async fn next(&mut self) -> Result<Option<Delta>, Failure> {
        if self.unfinished == 0 {
            return Ok(None);
        }
        let parcel = self.receiver.recv().await.ok_or(Failure::EngineStopped)?;
        // Counted first, so that a scrape which follows the reply includes it.
        if let Some(undelivered) = parcel.undelivered {
            undelivered.deliver();
        }
        let delta = parcel.delta?;
        self.unfinished -= usize::from(delta.finish_reason.is_some());
        Ok(Some(delta))
    }

    /// One for each choice.
    pub async fn whole(mut self) -> Result<Vec<Delta>, Failure> {
        let mut choices = Delta::empty(self.unfinished);
        while let Some(delta) = self.next().await? {
            let whole = &mut choices[delta.choice];
            whole.output.append(delta.output);
            whole.samples.extend(delta.samples);
            whole.prompt_scores.extend(delta.prompt_scores);
            (whole.finish_reason, whole.counts) = (delta.finish_reason, delta.counts);
        }
        Ok(choices)
    }
}
