//! The prefill worker's end of a transfer: blocks leave as soon as their step has run.

use anyhow::{Context, Result, bail};
use inferrum_engine::Event;
use tokio::sync::mpsc::Sender;

use super::Identity;
use super::wire::{self, Checksum};
use crate::engine::RequestHandle;

/// All that a prefill pod knows of its model. It has no tokenizer.
pub struct Exporter {
    pub identity: Identity,
    pub vocab_size: usize,
    pub max_len: usize,
}

impl Exporter {
    /// Returns the work of answering `request`, whose prompt has `handle`. A reply that fails just
    /// ends, without its checksum.
    pub fn export(
        &self,
        request: &[u8],
        first_block: usize,
        handle: RequestHandle,
        reply: Sender<Vec<u8>>,
    ) -> impl Future<Output = Result<()>> + use<> {
        let identity = self.identity.clone();
        let checksum = Checksum::of_request(request);
        async move {
            let checksum = tokio::select! {
                checksum = send_blocks(&identity, first_block, handle, checksum, &reply) => checksum?,
                () = reply.closed() => bail!(DISCONNECTED),
            };
            reply.send(checksum.bytes().to_vec()).await.ok().context(DISCONNECTED)
        }
    }
}

const DISCONNECTED: &str = "the decode worker has left";

/// The decode worker has the first `unwanted` blocks of tokens in its own cache.
async fn send_blocks(
    identity: &Identity,
    mut unwanted: usize,
    mut handle: RequestHandle,
    mut checksum: Checksum,
    reply: &Sender<Vec<u8>>,
) -> Result<Checksum> {
    let pinned_blocks =
        handle.take_pinned_blocks().context("the prompt's blocks are not pinned")?;
    reply.send(wire::header(identity)).await.ok().context(DISCONNECTED)?;
    loop {
        match handle.next().await.context("the engine has stopped")?.1 {
            Event::KvReady(blocks) => {
                let skipped = wire::num_skipped(&blocks).max(unwanted.min(blocks.len()));
                unwanted = unwanted.saturating_sub(blocks.len());
                if skipped > 0 {
                    reply.send(vec![0; skipped]).await.ok().context(DISCONNECTED)?;
                }
                for batch in blocks[skipped..].chunks(identity.batch_len()) {
                    let bytes = pinned_blocks.read(batch.concat()).await?;
                    checksum.add(&bytes);
                    reply.send(bytes).await.ok().context(DISCONNECTED)?;
                }
            }
            // Only now is it known that the blocks give finite logits.
            Event::Token { .. } => return Ok(checksum),
            Event::Failed => bail!("the model computed logits that are not finite"),
            Event::TransferAborted => bail!("the prompt was preempted"),
            _ => {}
        }
    }
}
