//! The paged KV cache, in f16.
//!
//! A layer's part of a block holds the keys and then the values of each KV head. They are laid out
//! as panels of the GEMM kernel, so that attention reads them in place:
//! - keys as `[dimension][token]`: a vector is one dimension of the block's 16 tokens;
//! - values as `[dimension / 16][token][dimension % 16]`: a vector is 16 dimensions of one token.

use std::ops::Range;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use anyhow::Result;
use half::f16;
use half::slice::HalfFloatSliceExt;
use inferrum_engine::{BLOCK_SIZE, BlockId};
use inferrum_model::{CacheLayout, Heads, KvBlocks, KvFormat, LayerPages};

use crate::memory::Pages;
use crate::simd::{Halves, LANES};

const _: () = assert!(BLOCK_SIZE == LANES, "a block's tokens are the lanes of a vector");

/// Clones share it. A copy of blocks takes one region's lock at a time, for one page, so it holds
/// a step up by no more than copying a few kilobytes takes.
#[derive(Clone)]
pub struct KvCache {
    regions: Arc<[RwLock<Region>]>,
    page_bytes: usize,
}

impl KvCache {
    pub(crate) fn new(layout: &CacheLayout, num_blocks: usize) -> Result<Self> {
        let vectors = num_blocks.saturating_mul(layout.page_bytes / size_of::<Halves>());
        let region = |_| Ok(RwLock::new(Region(Pages::new(vectors)?)));
        let regions = (0..layout.regions).map(region).collect::<Result<_>>()?;
        Ok(Self { regions, page_bytes: layout.page_bytes })
    }

    pub(crate) fn region(&self, index: usize) -> RwLockReadGuard<'_, Region> {
        self.regions[index].read().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn region_mut(&self, index: usize) -> RwLockWriteGuard<'_, Region> {
        self.regions[index].write().unwrap_or_else(PoisonError::into_inner)
    }

    /// Each page of each block: its region, and its bytes there.
    fn pages(&self, blocks: &[BlockId]) -> impl Iterator<Item = (usize, Range<usize>)> {
        blocks.iter().flat_map(move |&block| {
            let start = block as usize * self.page_bytes;
            (0..self.regions.len()).map(move |region| (region, start..start + self.page_bytes))
        })
    }
}

impl KvBlocks for KvCache {
    fn format(&self) -> KvFormat {
        KvFormat {
            dtype: "f16",
            layout: "cpu-1",
            block_bytes: self.regions.len() * self.page_bytes,
        }
    }

    fn read(&mut self, blocks: &[BlockId], to: &mut [u8]) -> Result<()> {
        for ((region, bytes), to) in self.pages(blocks).zip(to.chunks_mut(self.page_bytes)) {
            to.copy_from_slice(&bytemuck::cast_slice(&self.region(region).0)[bytes]);
        }
        Ok(())
    }

    fn write(&mut self, blocks: &[BlockId], from: &[u8]) -> Result<()> {
        for ((region, bytes), from) in self.pages(blocks).zip(from.chunks(self.page_bytes)) {
            bytemuck::cast_slice_mut(&mut self.region_mut(region).0)[bytes].copy_from_slice(from);
        }
        Ok(())
    }
}

/// A page for every block.
pub(crate) struct Region(Pages<Halves>);

impl Region {
    pub fn layer(&self, pages: LayerPages, heads: Heads) -> LayerCache<'_> {
        LayerCache {
            vectors: &self.0[pages.offset / size_of::<Halves>()..],
            stride: pages.stride / size_of::<Halves>(),
            head_dim: heads.dim,
        }
    }

    /// Writes one token's keys and values, for all of a layer's heads.
    pub fn store(
        &mut self,
        pages: LayerPages,
        heads: Heads,
        slot: u32,
        keys: &[f32],
        values: &[f32],
    ) {
        let block = slot as usize / BLOCK_SIZE;
        let token = slot as usize % BLOCK_SIZE;
        let start = (block * pages.stride + pages.offset) / size_of::<Halves>();
        let stored = self.0[start..].chunks_mut(2 * heads.dim);
        for ((head, keys), values) in
            stored.zip(keys.chunks(heads.dim)).zip(values.chunks(heads.dim))
        {
            let (key_vectors, value_vectors) = head.split_at_mut(heads.dim);
            for (vectors, keys) in key_vectors.chunks_mut(LANES).zip(keys.as_chunks().0) {
                vectors.iter_mut().zip(narrow(keys)).for_each(|(vector, key)| vector[token] = key);
            }
            for (panel, values) in value_vectors.chunks_mut(BLOCK_SIZE).zip(values.as_chunks().0) {
                panel[token] = narrow(values);
            }
        }
    }
}

/// One layer's keys and values, for reading.
#[derive(Clone, Copy)]
pub(crate) struct LayerCache<'a> {
    vectors: &'a [Halves],
    /// The vectors from one block to the next.
    stride: usize,
    pub head_dim: usize,
}

impl<'a> LayerCache<'a> {
    #[inline(always)]
    fn head_start(&self, block: BlockId, head: usize) -> usize {
        block as usize * self.stride + head * 2 * self.head_dim
    }

    #[inline(always)]
    pub fn keys(&self, block: BlockId, head: usize) -> &'a [Halves] {
        &self.vectors[self.head_start(block, head)..][..self.head_dim]
    }

    /// The 16 dimensions from `first_dim` on, for each token of the block.
    #[inline(always)]
    pub fn values(&self, block: BlockId, head: usize, first_dim: usize) -> &'a [Halves] {
        &self.vectors[self.head_start(block, head) + self.head_dim + first_dim..][..BLOCK_SIZE]
    }
}

/// Rounds to f16. An outlier saturates, since infinity would turn the whole sequence into NaN.
fn narrow(values: &[f32; LANES]) -> Halves {
    let mut halves = [f16::ZERO; LANES];
    let limit = f16::MAX.to_f32_const();
    halves.convert_from_f32_slice(&values.map(|value| value.clamp(-limit, limit)));
    bytemuck::cast(halves)
}
