//! The decode worker's end of a transfer: blocks go into the cache as they come, and count only if
//! all of them have come undamaged.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use axum::body::Bytes;
use inferrum_engine::{BLOCK_SIZE, BlockId};
use reqwest::Response;
use tokio::time::timeout_at;

use super::Identity;
use super::wire::{self, CHECKSUM_BYTES, Checksum, PREAMBLE_BYTES};
use crate::transfer::Transfer;

/// The timeout starts again after this many tokens, so a prefill worker that trickles times out too.
const TOKENS_PER_TIMEOUT: usize = 256;

pub struct Deadline {
    timeout: Duration,
    at: Instant,
    tokens: usize,
}

impl Deadline {
    pub fn after(timeout: Duration) -> Self {
        Self { timeout, at: Instant::now() + timeout, tokens: 0 }
    }

    pub async fn within<T>(&self, work: impl Future<Output = reqwest::Result<T>>) -> Result<T> {
        let late = |_| {
            anyhow!(
                "it has not delivered {TOKENS_PER_TIMEOUT} tokens in {:?} (--remote-prefill-timeout)",
                self.timeout
            )
        };
        Ok(timeout_at(self.at.into(), work).await.map_err(late)?.map_err(|it| it.without_url())?)
    }

    fn count_block(&mut self) {
        self.tokens += BLOCK_SIZE;
        if self.tokens >= TOKENS_PER_TIMEOUT {
            *self = Self::after(self.timeout);
        }
    }
}

pub struct Import<'a> {
    identity: &'a Identity,
    response: Response,
    deadline: Deadline,
    unread: Bytes,
}

impl<'a> Import<'a> {
    /// Returns when the first block starts to arrive, after a zero for each of `num_skipped`.
    pub async fn begin(
        identity: &'a Identity,
        response: Response,
        deadline: Deadline,
        num_skipped: usize,
    ) -> Result<Self> {
        let mut import = Self { identity, response, deadline, unread: Bytes::new() };
        let length = wire::check_preamble(&import.read(PREAMBLE_BYTES).await?)?;
        wire::check_identities(identity.text.as_bytes(), &import.read(length).await?)?;
        for _ in 0..num_skipped {
            ensure!(import.read(1).await? == [0], DAMAGED);
            import.deadline.count_block();
        }
        ensure!(import.has_more().await?, CUT_OFF);
        Ok(import)
    }

    /// `checksum` is of the request so far. `store` gets each batch of blocks, and their bytes.
    pub async fn fill<Stored: Future<Output = Result<()>>>(
        mut self,
        blocks: &[Vec<BlockId>],
        mut checksum: Checksum,
        mut store: impl FnMut(Vec<BlockId>, Vec<u8>) -> Stored,
    ) -> Result<Transfer> {
        let start = Instant::now();
        let block_bytes = self.identity.block_bytes;
        let mut total_bytes = 0;
        for batch in blocks.chunks(self.identity.batch_len()) {
            let ids = batch.concat();
            let mut bytes = Vec::with_capacity(ids.len() * block_bytes);
            for of_same_tokens in batch {
                self.append(of_same_tokens.len() * block_bytes, &mut bytes).await?;
                self.deadline.count_block();
            }
            checksum.add(&bytes);
            total_bytes += bytes.len();
            store(ids, bytes).await.context("its blocks cannot be stored")?;
        }
        let is_whole = self.read(CHECKSUM_BYTES).await? == checksum.bytes();
        ensure!(is_whole && !self.has_more().await?, DAMAGED);
        Ok(Transfer { bytes: total_bytes, start, end: Instant::now() })
    }

    async fn read(&mut self, count: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.append(count, &mut bytes).await.map(|()| bytes)
    }

    async fn append(&mut self, count: usize, to: &mut Vec<u8>) -> Result<()> {
        let end = to.len() + count;
        while to.len() < end {
            ensure!(self.has_more().await?, CUT_OFF);
            to.extend_from_slice(&self.unread.split_to(self.unread.len().min(end - to.len())));
        }
        Ok(())
    }

    async fn has_more(&mut self) -> Result<bool> {
        while self.unread.is_empty() {
            let Some(piece) = self.deadline.within(self.response.chunk()).await? else {
                return Ok(false);
            };
            self.unread = piece;
        }
        Ok(true)
    }
}

const CUT_OFF: &str = "its reply is cut off; its own log may say why";
const DAMAGED: &str = "its reply is damaged";
