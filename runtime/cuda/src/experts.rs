//! The launches of a layer of experts: kernels/routing.cu and kernels/experts.cu.
//!
//! Which expert gets how many rows is known only on the device, so buffers and grids here are for
//! the worst case. The launches are safe for that reason, and for those in `kernels`.

use std::collections::BTreeSet;

use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use inferrum_model::{Config, Mixture, Rank};

use crate::driver::{Address, DeviceMemory, Gpu, Stream};
use crate::loader::{Experts, address_of};
use crate::program::{ExpertProgram, ROW, VECTOR};
use crate::tuning::{Tuning, WARP};

pub(crate) const MAX_RANKS: usize = 64;
pub(crate) const CHOICE_BYTES: usize = 16;
pub(crate) const TILE_BYTES: usize = 16;

/// What one block of the grouped product computes.
#[derive(Debug, Clone, Copy)]
struct TileShape {
    rows: usize,
    columns: usize,
}

/// Mirrors the struct in routing.cu.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Group {
    ranks: u32,
    bucket: u32,
    first_expert: u32,
    own_experts: u32,
    tile_rows: u32,
    tokens: [u32; MAX_RANKS],
    _padding: [u32; 3],
}

/// One rank's part in a mixture.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Share {
    pub mixture: Mixture,
    pub rank: Rank,
    pub tuning: Tuning,
}

impl Share {
    fn own_experts(&self) -> usize {
        self.mixture.share(self.rank).len()
    }

    /// Large tiles, once an expert's usual rows fill half of one.
    fn has_many_rows(&self, bucket: usize) -> bool {
        let choices = self.rank.count * bucket * self.mixture.per_token;
        choices / self.mixture.num_experts > self.tuning.many_rows / 2
    }

    fn shape(&self, bucket: usize) -> TileShape {
        let Tuning { few_rows, few_rows_columns, many_rows, many_rows_columns, .. } = self.tuning;
        if self.has_many_rows(bucket) {
            TileShape { rows: many_rows, columns: many_rows_columns }
        } else {
            TileShape { rows: few_rows, columns: few_rows_columns }
        }
    }

    fn max_places(&self, bucket: usize) -> usize {
        self.rank.count * bucket * self.mixture.per_token.min(self.own_experts())
    }

    fn max_tiles(&self, bucket: usize, tile_rows: usize) -> usize {
        let places = self.max_places(bucket);
        places / tile_rows + places.min(self.own_experts())
    }

    /// `tokens` has an entry for each rank.
    pub fn group(&self, bucket: usize, tokens: &[usize]) -> Group {
        Group {
            ranks: self.rank.count as u32,
            bucket: bucket as u32,
            first_expert: self.mixture.share(self.rank).start as u32,
            own_experts: self.own_experts() as u32,
            tile_rows: self.shape(bucket).rows as u32,
            tokens: std::array::from_fn(|rank| tokens.get(rank).map_or(0, |&count| count as u32)),
            _padding: [0; 3],
        }
    }
}

pub(crate) struct Mixer {
    share: Share,
    hidden_size: usize,
    choices: DeviceMemory,
    /// The row at each place.
    rows: DeviceMemory,
    tiles: DeviceMemory,
    num_tiles: DeviceMemory,
    /// By place, after the first product and after the second.
    activated: DeviceMemory,
    results: DeviceMemory,
}

/// What every launch of a step has in common.
pub(crate) struct Launcher<'a> {
    pub stream: &'a Stream,
    pub program: &'a ExpertProgram,
    pub bucket: usize,
    pub group: Address,
}

impl Mixer {
    pub fn new(gpu: &Gpu, config: &Config, share: Share, max_bucket: usize) -> Result<Self> {
        let allocate = |len| {
            DeviceMemory::new(gpu, len, "the experts' activations (--max-num-batched-tokens)")
        };
        let (places, choices) =
            (share.max_places(max_bucket), share.rank.count * max_bucket * share.mixture.per_token);
        Ok(Self {
            share,
            hidden_size: config.hidden_size,
            choices: allocate(choices * CHOICE_BYTES)?,
            rows: allocate(places * size_of::<u32>())?,
            tiles: allocate(share.max_tiles(max_bucket, share.tuning.few_rows) * TILE_BYTES)?,
            num_tiles: allocate(size_of::<u32>())?,
            activated: allocate(places * share.mixture.intermediate_size * size_of::<u16>())?,
            results: allocate(places * config.hidden_size * size_of::<u16>())?,
        })
    }

    pub fn route(&self, launcher: &Launcher, logits: Address, bias: Address) -> Result<()> {
        let &Launcher { stream, program, bucket, group } = launcher;
        let (choices, blocks) =
            (self.choices.address(), (self.share.rank.count * bucket).div_ceil(ROW.threads / WARP));
        // SAFETY: see the module.
        unsafe { program.route.launch(stream, (blocks, 1), [group, logits, bias, choices]) }?;
        let arguments =
            [group, choices, self.rows.address(), self.tiles.address(), self.num_tiles.address()];
        // SAFETY: see the module.
        unsafe { program.group_by_expert.launch(stream, (1, 1), arguments) }
    }

    /// All that `route` writes and `mix` reads.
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

    pub fn mix(
        &self,
        launcher: &Launcher,
        input: Address,
        experts: &Experts,
        out: Address,
    ) -> Result<()> {
        let &Launcher { stream, program, bucket, .. } = launcher;
        let shape = self.share.shape(bucket);
        let (gate_up, down) = if self.share.has_many_rows(bucket) {
            (&program.gate_up_many, &program.down_many)
        } else {
            (&program.gate_up_few, &program.down_few)
        };
        // The blocks take the pieces in turn, so more than run at once would only wait.
        let grid = |columns: usize, resident_blocks: usize| {
            let pieces = self.share.max_tiles(bucket, shape.rows) * columns.div_ceil(shape.columns);
            (pieces.min(resident_blocks), 1)
        };
        let [tiles, num_tiles, rows, activated, results] =
            [&self.tiles, &self.num_tiles, &self.rows, &self.activated, &self.results]
                .map(DeviceMemory::address);

        let (weights, bias) = (experts.gate_up.memory.address(), address_of(&experts.gate_up_bias));
        let arguments = [tiles, num_tiles, rows, input, weights, bias, activated];
        // SAFETY: see the module.
        unsafe {
            gate_up.launch(
                stream,
                grid(2 * self.share.mixture.intermediate_size, gate_up.resident_blocks),
                arguments,
            )
        }?;

        let (weights, bias) = (experts.down.memory.address(), address_of(&experts.down_bias));
        let arguments = [tiles, num_tiles, activated, weights, bias, results];
        // SAFETY: see the module.
        unsafe { down.launch(stream, grid(self.hidden_size, down.resident_blocks), arguments) }?;

        let grid =
            (self.share.rank.count * bucket, self.hidden_size.div_ceil(ROW.threads * VECTOR));
        // SAFETY: see the module.
        unsafe { program.combine.launch(stream, grid, [self.choices.address(), results, out]) }
    }
}
