//! The host's picture of some blocks in one region of the KV cache. What no token owns is NaN.

use anyhow::{Context, Result};
use half::bf16;
use inferrum_engine::BLOCK_SIZE;
use inferrum_model::LayerPages;

use super::harness::compare;
use crate::geometry::VECTOR;
use crate::kernels::CudaKernels;
use crate::loader::NAN_BYTE;

const BF16_BYTES: usize = size_of::<bf16>();

pub(super) struct CacheImage {
    pages: LayerPages,
    values: Vec<bf16>,
}

impl CacheImage {
    pub fn new(pages: LayerPages, blocks: usize) -> Self {
        Self { pages, values: vec![bf16::NAN; blocks * pages.stride / BF16_BYTES] }
    }

    pub fn store(&mut self, slot: usize, keys_and_values: &[f64]) {
        let page = (slot / BLOCK_SIZE * self.pages.stride + self.pages.offset) / BF16_BYTES;
        let start = page + slot % BLOCK_SIZE * VECTOR;
        for (index, &value) in keys_and_values.iter().enumerate() {
            let place = start + index / VECTOR * BLOCK_SIZE * VECTOR + index % VECTOR;
            self.values[place] = bf16::from_f32(value as f32);
        }
    }

    /// Makes it the start of its region on the device, and all the rest of the cache NaN.
    pub fn upload(&self, kernels: &CudaKernels) -> Result<()> {
        let cache = kernels.cache()?;
        let start = cache.page_offset(self.pages.region, 0) / BF16_BYTES;
        kernels.stream.fill(&cache.memory, 0..cache.memory.len(), NAN_BYTE)?;
        kernels.stream.write_at(&self.values, &cache.memory, start)
    }

    /// Compares it with the device's blocks from the `first` on. NaN is wanted where NaN is.
    pub fn expect(&self, kernels: &CudaKernels, first: usize, absolute: f64) -> Result<()> {
        let cache = kernels.cache()?;
        let start = cache.page_offset(self.pages.region, first) / BF16_BYTES;
        let got = kernels.stream.read::<bf16>(&cache.memory, start..start + self.values.len())?;
        let wide = |values: &[bf16]| Vec::from_iter(values.iter().map(|value| value.to_f64()));
        let len = self.pages.stride / BF16_BYTES;
        for (block, (got, wanted)) in (first..).zip(got.chunks(len).zip(self.values.chunks(len))) {
            compare(&wide(got), &wide(wanted), VECTOR, absolute)
                .with_context(|| format!("in block {block}"))?;
        }
        Ok(())
    }
}
