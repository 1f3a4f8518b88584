//! The host's picture of some blocks in one region of the KV cache. What no token owns is NaN.

use anyhow::{Context, Result};
use half::bf16;
use inferrum_engine::BLOCK_SIZE;
use inferrum_model::{KvDtype, LayerPages, fp8};

use super::harness::{E4M3_ERROR, E4M3_SUBNORMAL_ERROR, compare, compare_within, narrow};
use crate::kernels::CudaKernels;
use crate::loader::NAN_BYTE;

const VECTOR_BYTES: usize = 16;

pub(super) struct CacheImage {
    pages: LayerPages,
    dtype: KvDtype,
    /// In the device's order. Those of an FP8 cache are saturated, but not yet rounded.
    values: Vec<f64>,
}

impl CacheImage {
    pub fn new(pages: LayerPages, dtype: KvDtype, blocks: usize) -> Self {
        Self { pages, dtype, values: vec![f64::NAN; blocks * pages.stride / dtype.size()] }
    }

    pub fn store(&mut self, slot: usize, keys_and_values: &[f64]) {
        let vector = VECTOR_BYTES / self.dtype.size();
        let page = (slot / BLOCK_SIZE * self.pages.stride + self.pages.offset) / self.dtype.size();
        let start = page + slot % BLOCK_SIZE * vector;
        let largest = f64::from(fp8::MAX);
        for (index, &value) in keys_and_values.iter().enumerate() {
            let (index, value) = match self.dtype {
                KvDtype::Auto => (index, bf16::from_f32(value as f32).into()),
                KvDtype::Fp8 => {
                    (index / 4 * 4 + [0, 2, 1, 3][index % 4], value.clamp(-largest, largest))
                }
            };
            self.values[start + index / vector * BLOCK_SIZE * vector + index % vector] = value;
        }
    }

    /// Makes it the start of its region on the device, and all the rest of the cache NaN.
    pub fn upload(&self, kernels: &CudaKernels) -> Result<()> {
        let cache = kernels.cache()?;
        let bytes: Vec<u8> = match self.dtype {
            KvDtype::Auto => bytemuck::cast_slice(&narrow(&self.values)).to_vec(),
            KvDtype::Fp8 => self.values.iter().map(|&value| fp8::encode(value as f32)).collect(),
        };
        kernels.stream.fill(&cache.memory, 0..cache.memory.len(), NAN_BYTE)?;
        kernels.stream.write_at(&bytes, &cache.memory, cache.page_offset(self.pages.region, 0))
    }

    /// Compares it with the device's blocks from the `first` on. NaN is wanted where NaN is.
    pub fn expect(&self, kernels: &CudaKernels, first: usize, absolute: f64) -> Result<()> {
        let cache = kernels.cache()?;
        let start = cache.page_offset(self.pages.region, first) / self.dtype.size();
        let range = start..start + self.values.len();
        let stream = &kernels.stream;
        let got: Vec<f64> = match self.dtype {
            KvDtype::Auto => {
                stream.read::<bf16>(&cache.memory, range)?.into_iter().map(f64::from).collect()
            }
            KvDtype::Fp8 => stream
                .read(&cache.memory, range)?
                .into_iter()
                .map(|code| fp8::decode(code).into())
                .collect(),
        };
        let len = self.pages.stride / self.dtype.size();
        let vector = VECTOR_BYTES / self.dtype.size();
        for (block, (got, wanted)) in (first..).zip(got.chunks(len).zip(self.values.chunks(len))) {
            let compared = match self.dtype {
                KvDtype::Auto => compare(got, wanted, vector, absolute),
                KvDtype::Fp8 => {
                    compare_within(got, wanted, vector, absolute + E4M3_SUBNORMAL_ERROR, E4M3_ERROR)
                }
            };
            compared.with_context(|| format!("in block {block}"))?;
        }
        Ok(())
    }
}
