//! Copies KV blocks between the host and the cache, on a stream of its own beside the steps'.
//!
//! The two streams need no fence on the device, since the host has waited for both ends: for the
//! step that wrote a block before it is read, and for the copy before a step uses the block.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use anyhow::{Context, Result, ensure};
use inferrum_engine::BlockId;
use inferrum_model::{KvBlocks, KvDtype, KvFormat};

use crate::driver::{Event, Pinned, Stream};
use crate::kv_cache::KvCache;

/// The pinned memory that copies pass through, unless one block is larger.
const STAGING_BYTES: usize = 4 << 20;

/// It owns nothing on the GPU. Freeing GPU memory waits for the GPU, so if that hung, so would
/// whoever dropped this.
pub struct CudaBlocks {
    copier: Weak<Mutex<Copier>>,
    dtype: KvDtype,
    block_bytes: usize,
}

impl CudaBlocks {
    pub(crate) fn of(copier: &Arc<Mutex<Copier>>, dtype: KvDtype) -> Self {
        let block_bytes = copier.lock().unwrap_or_else(PoisonError::into_inner).block_bytes;
        Self { copier: Arc::downgrade(copier), dtype, block_bytes }
    }

    fn with(&self, copy: impl FnOnce(&mut Copier) -> Result<()>) -> Result<()> {
        let copier = self.copier.upgrade().context("the CUDA back end has stopped")?;
        copy(&mut copier.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl KvBlocks for CudaBlocks {
    fn format(&self) -> KvFormat {
        let (dtype, layout) = match self.dtype {
            KvDtype::Auto => ("bf16", "cuda-1"),
            KvDtype::Fp8 => ("fp8_e4m3", "cuda-fp8-1"),
        };
        KvFormat { dtype, layout, block_bytes: self.block_bytes }
    }

    fn read(&mut self, blocks: &[BlockId], to: &mut [u8]) -> Result<()> {
        self.with(|copier| copier.read(blocks, to))
    }

    fn write(&mut self, blocks: &[BlockId], from: &[u8]) -> Result<()> {
        self.with(|copier| copier.write(blocks, from))
    }
}

#[derive(Clone, Copy)]
enum Direction {
    Upload,
    Download,
}

pub(crate) struct Copier {
    stream: Stream,
    copied: Event,
    staging: Pinned,
    cache: Arc<KvCache>,
    block_bytes: usize,
}

impl Copier {
    pub fn new(stream: Stream, cache: Arc<KvCache>) -> Result<Self> {
        let block_bytes = cache.shape.block_bytes();
        Ok(Self {
            copied: Event::new(stream.gpu())?,
            staging: Pinned::new(stream.gpu(), STAGING_BYTES.max(block_bytes))?,
            stream,
            cache,
            block_bytes,
        })
    }

    fn blocks_at_once(&self) -> usize {
        (STAGING_BYTES / self.block_bytes).max(1)
    }

    /// Copies each page of `blocks` between its place in `staging` and in the cache, and waits.
    fn copy(&mut self, blocks: &[BlockId], direction: Direction) -> Result<()> {
        let Self { stream, copied, staging, cache, .. } = self;
        let cache = &**cache;
        ensure!(
            blocks.iter().all(|&id| (id as usize) < cache.num_blocks),
            "a block is not in the cache"
        );
        stream.gpu().bind()?;
        let offsets = blocks.iter().flat_map(|&block| {
            (0..cache.shape.regions).map(move |region| cache.page_offset(region, block as usize))
        });
        let mut pages = offsets.zip(staging.bytes().chunks_mut(cache.shape.page_bytes));
        // SAFETY: `staging` is borrowed until the wait below, which also follows an error.
        let started = pages.try_for_each(|(offset, page)| unsafe {
            match direction {
                Direction::Upload => stream.upload(page, &cache.memory, offset),
                Direction::Download => stream.download(&cache.memory, offset, page),
            }
        });
        let ended = stream.record(copied).and_then(|()| copied.wait());
        started.and(ended.inspect_err(|_| _ = stream.synchronize()))
    }

    fn read(&mut self, blocks: &[BlockId], to: &mut [u8]) -> Result<()> {
        let count = self.blocks_at_once();
        for (blocks, to) in blocks.chunks(count).zip(to.chunks_mut(count * self.block_bytes)) {
            self.copy(blocks, Direction::Download)?;
            to.copy_from_slice(&self.staging.bytes()[..to.len()]);
        }
        Ok(())
    }

    fn write(&mut self, blocks: &[BlockId], from: &[u8]) -> Result<()> {
        let count = self.blocks_at_once();
        for (blocks, from) in blocks.chunks(count).zip(from.chunks(count * self.block_bytes)) {
            self.staging.bytes()[..from.len()].copy_from_slice(from);
            self.copy(blocks, Direction::Upload)?;
        }
        Ok(())
    }
}
