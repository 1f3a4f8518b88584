//! The KV cache: one allocation, with the regions of a `CacheLayout` end to end.

use std::ops::Range;

use anyhow::Result;
use inferrum_model::LayerPages;

use crate::driver::{Address, DeviceMemory, Gpu};
use crate::specs::CacheShape;

pub(crate) struct KvCache {
    pub memory: DeviceMemory,
    pub shape: CacheShape,
    pub num_blocks: usize,
}

impl KvCache {
    pub fn new(gpu: &Gpu, shape: &CacheShape, num_blocks: usize) -> Result<Self> {
        let memory = DeviceMemory::new(gpu, num_blocks * shape.block_bytes(), "the KV cache")?;
        Ok(Self { memory, shape: shape.clone(), num_blocks })
    }

    /// Where a block's page in a region starts, in bytes.
    pub fn page_offset(&self, region: usize, block: usize) -> usize {
        (region * self.num_blocks + block) * self.shape.page_bytes
    }

    /// The bytes of the first `count` blocks, region by region.
    pub fn first_blocks(&self, count: usize) -> impl Iterator<Item = Range<usize>> {
        (0..self.shape.regions)
            .map(move |region| self.page_offset(region, 0)..self.page_offset(region, count))
    }

    /// Where a layer's keys and values for block 0 are.
    pub fn address_of(&self, pages: LayerPages) -> Address {
        assert_eq!(pages.stride, self.shape.page_bytes, "the kernels have another stride");
        self.memory.address() + (self.page_offset(pages.region, 0) + pages.offset) as Address
    }
}
