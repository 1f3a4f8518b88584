//! A rank's KV cache, as seen from outside its steps.

use anyhow::Result;
use inferrum_engine::BlockId;

/// Copies whole blocks, while the device goes on with its steps. No step in flight may write the
/// blocks that are read, or use those that are written.
///
/// A block's bytes are its pages, one from each region of the [`CacheLayout`](crate::CacheLayout).
pub trait KvBlocks: Send {
    fn format(&self) -> KvFormat;

    /// `to` has room for exactly those blocks.
    fn read(&mut self, blocks: &[BlockId], to: &mut [u8]) -> Result<()>;

    /// A step that is submitted after this returns sees the blocks.
    fn write(&mut self, blocks: &[BlockId], from: &[u8]) -> Result<()>;
}

/// Blocks mean the same in two caches of one model only if this is the same.
#[derive(Debug, Clone, Copy)]
pub struct KvFormat {
    pub dtype: &'static str,
    /// Names the order of the values in a page. It must change whenever that does.
    pub layout: &'static str,
    pub block_bytes: usize,
}
