//! The launches of an MoE layer, and the buffers between them: routing.cu and experts.cu.
//!
//! Which expert gets how many rows is known only on the device, so buffers and grids here are for
//! the worst case. The launches are safe for that reason, and for those in `kernels`.

use std::collections::BTreeSet;

use anyhow::Result;

use crate::abi::{CHOICE_BYTES, TILE_BYTES};
use crate::driver::{Address, DeviceMemory, Gpu, Stream};
use crate::expert_shard::ExpertShard;
use crate::geometry::{ROW, VECTOR, WARP};
use crate::operations::{Moe, address_of};
use crate::program::MoeKernels;

/// All layers with one spec share it.
pub(crate) struct FusedMoe {
    shard: ExpertShard,
    choices: DeviceMemory,
    /// The row at each place.
    rows: DeviceMemory,
    tiles: DeviceMemory,
    num_tiles: DeviceMemory,
    /// What the first GEMM and the second make of each place.
    activated: DeviceMemory,
    results: DeviceMemory,
}

/// What every launch of a step has in common.
pub(crate) struct Launcher<'a> {
    pub stream: &'a Stream,
    pub kernels: &'a MoeKernels,
    pub bucket: usize,
    /// The step's `MoeBatch`.
    pub batch: Address,
}

impl FusedMoe {
    pub fn new(gpu: &Gpu, shard: ExpertShard, max_bucket: usize) -> Result<Self> {
        let allocate = |len| {
            DeviceMemory::new(gpu, len, "the experts' activations (--max-num-batched-tokens)")
        };
        let places = shard.max_places(max_bucket);
        Ok(Self {
            shard,
            choices: allocate(shard.choices(max_bucket) * CHOICE_BYTES)?,
            rows: allocate(places * size_of::<u32>())?,
            tiles: allocate(shard.max_tiles(max_bucket, shard.tuning.few_rows) * TILE_BYTES)?,
            num_tiles: allocate(size_of::<u32>())?,
            activated: allocate(places * shard.spec.expert.intermediate_size * size_of::<u16>())?,
            results: allocate(places * shard.spec.hidden_size * size_of::<u16>())?,
        })
    }

    pub fn route(&self, launcher: &Launcher, moe: &Moe, logits: Address) -> Result<()> {
        let &Launcher { stream, kernels, bucket, batch } = launcher;
        let [choices, rows, tiles, num_tiles] = self.routing().map(DeviceMemory::address);
        let blocks = (self.shard.rank.count * bucket).div_ceil(ROW.threads / WARP);
        let arguments = [batch, logits, address_of(&moe.router_bias), choices];
        // SAFETY: see the module.
        unsafe { kernels.route.launch(stream, (blocks, 1), arguments) }?;
        let arguments = [batch, choices, rows, tiles, num_tiles];
        // SAFETY: see the module.
        unsafe { kernels.group_by_expert.launch(stream, (1, 1), arguments) }
    }

    /// All that `route` writes and `run_experts` reads.
    pub fn routing(&self) -> [&DeviceMemory; 4] {
        [&self.choices, &self.rows, &self.tiles, &self.num_tiles]
    }

    /// Waits, and returns how many of this rank's experts the last `route` gave a token.
    pub fn experts_in_use(&self, stream: &Stream) -> Result<usize> {
        const TILE_WORDS: usize = TILE_BYTES / size_of::<u32>();
        let num_tiles = stream.read::<u32>(&self.num_tiles, 0..1)?[0] as usize;
        let tiles = stream.read::<[u32; TILE_WORDS]>(&self.tiles, 0..num_tiles)?;
        // A tile's first word is its expert.
        Ok(tiles.iter().map(|tile| tile[0]).collect::<BTreeSet<_>>().len())
    }

    pub fn run_experts(
        &self,
        launcher: &Launcher,
        moe: &Moe,
        input: Address,
        out: Address,
    ) -> Result<()> {
        let &Launcher { stream, kernels, bucket, .. } = launcher;
        let ExpertShard { spec, rank, .. } = self.shard;
        let tile = self.shard.tile_shape(bucket);
        let (gate_up, down) = if self.shard.has_many_rows(bucket) {
            (&kernels.gate_up_many, &kernels.down_many)
        } else {
            (&kernels.gate_up_few, &kernels.down_few)
        };
        // The blocks take the pieces in turn, so more than run at once would only wait.
        let grid_for = |columns: usize, resident_blocks: usize| {
            let pieces = self.shard.max_tiles(bucket, tile.rows) * columns.div_ceil(tile.columns);
            (pieces.min(resident_blocks), 1)
        };
        let [choices, rows, tiles, num_tiles] = self.routing().map(DeviceMemory::address);
        let activated = self.activated.address();
        let results = self.results.address();

        let grid = grid_for(2 * spec.expert.intermediate_size, gate_up.resident_blocks);
        let weights = moe.gate_up.memory.address();
        let bias = address_of(&moe.gate_up_bias);
        let arguments = [tiles, num_tiles, rows, input, weights, bias, activated];
        // SAFETY: see the module.
        unsafe { gate_up.launch(stream, grid, arguments) }?;

        let grid = grid_for(spec.hidden_size, down.resident_blocks);
        let weights = moe.down.memory.address();
        let arguments = [tiles, num_tiles, activated, weights, address_of(&moe.down_bias), results];
        // SAFETY: see the module.
        unsafe { down.launch(stream, grid, arguments) }?;

        let grid = (rank.count * bucket, spec.hidden_size.div_ceil(ROW.threads * VECTOR));
        // SAFETY: see the module.
        unsafe { kernels.combine.launch(stream, grid, [choices, results, out]) }
    }
}
