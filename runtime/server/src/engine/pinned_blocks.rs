//! A request's KV blocks, while they are copied to or from another pod.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use inferrum_engine::{BlockId, RequestId};
use inferrum_model::KvBlocks;
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use super::requests::SharedRequests;

/// One rank's cache. Its copies take turns, so they occupy one thread however many there are.
pub type SharedBlocks = Arc<Mutex<Box<dyn KvBlocks>>>;

/// Dropping it ends the transfer. Each copy keeps it alive, since a copy cannot be cancelled.
pub struct PinnedBlocks {
    pub(super) id: RequestId,
    pub(super) rank: usize,
    pub(super) group: Arc<SharedRequests>,
    pub(super) cache: SharedBlocks,
    pub(super) is_filled: AtomicBool,
}

impl PinnedBlocks {
    pub async fn read(self: &Arc<Self>, blocks: Vec<BlockId>) -> Result<Vec<u8>> {
        self.copy(move |cache| {
            let mut bytes = vec![0; blocks.len() * cache.format().block_bytes];
            cache.read(&blocks, &mut bytes).map(|()| bytes)
        })
        .await
    }

    pub async fn write(self: &Arc<Self>, blocks: Vec<BlockId>, bytes: Vec<u8>) -> Result<()> {
        self.copy(move |cache| cache.write(&blocks, &bytes)).await
    }

    /// Unless this is called, the engine takes an import's blocks to be empty.
    pub fn set_filled(&self) {
        self.is_filled.store(true, Ordering::Relaxed);
    }

    async fn copy<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&mut dyn KvBlocks) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut cache = Arc::clone(&self.cache).lock_owned().await;
        let pinned = Arc::clone(self);
        spawn_blocking(move || {
            let _pinned = pinned;
            work(&mut **cache)
        })
        .await?
    }
}

impl Drop for PinnedBlocks {
    fn drop(&mut self) {
        self.group.end_transfer(self.rank, self.id, *self.is_filled.get_mut());
    }
}
