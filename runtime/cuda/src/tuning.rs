//! The sizes that the attention and expert kernels share with the host's planning and launches.

use anyhow::{Result, ensure};
use inferrum_engine::BLOCK_SIZE;
use serde::{Deserialize, Serialize};

pub(crate) const WARP: usize = 32;
const MAX_THREADS: usize = 1024;
const MAX_STAGES: usize = 16;
const MAX_TILE_SIDE: usize = 1024;
/// More than any GPU has. The driver knows the limit of the one at hand.
const MAX_SHARED_BYTES: usize = 1 << 20;

/// Each field is the kernels' macro of the same name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "SCREAMING_SNAKE_CASE")]
pub(crate) struct Tuning {
    pub attention_threads: usize,
    /// The launch bound, which limits a thread's registers. The driver says how many blocks do fit.
    pub attention_blocks_per_sm: usize,
    /// If absent, what the ring of tiles or a tile's partial results need, whichever is more.
    pub attention_shared_bytes: Option<usize>,
    pub stages: usize,
    pub tile_keys: usize,
    pub tile_queries: usize,
    pub expert_threads: usize,
    pub expert_shared_bytes: usize,
    pub few_rows: usize,
    pub few_rows_columns: usize,
    pub many_rows: usize,
    pub many_rows_columns: usize,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            attention_threads: 128,
            // With heads of 128, an A100 has the shared memory for three. That allows 168 registers.
            attention_blocks_per_sm: 3,
            attention_shared_bytes: None,
            // With heads of 128, three tiles are the 48 KiB that a block gets without asking.
            stages: 3,
            tile_keys: 64,
            tile_queries: 64,
            expert_threads: 128,
            expert_shared_bytes: 48 << 10,
            few_rows: 32,
            few_rows_columns: 64,
            many_rows: 128,
            many_rows_columns: 128,
        }
    }
}

impl Tuning {
    /// Refuses what the host cannot plan with. The kernels assert their own needs as they compile.
    pub fn check(&self) -> Result<()> {
        let attention_shared_bytes = self.attention_shared_bytes.unwrap_or(MAX_SHARED_BYTES);
        for (name, value, unit, most) in [
            ("ATTENTION_THREADS", self.attention_threads, WARP, MAX_THREADS),
            ("ATTENTION_BLOCKS_PER_SM", self.attention_blocks_per_sm, 1, 32),
            ("ATTENTION_SHARED_BYTES", attention_shared_bytes, 1, MAX_SHARED_BYTES),
            ("STAGES", self.stages, 1, MAX_STAGES),
            ("TILE_KEYS", self.tile_keys, BLOCK_SIZE, MAX_TILE_SIDE),
            ("TILE_QUERIES", self.tile_queries, 1, MAX_TILE_SIDE),
            ("EXPERT_THREADS", self.expert_threads, WARP, MAX_THREADS),
            ("EXPERT_SHARED_BYTES", self.expert_shared_bytes, 1, MAX_SHARED_BYTES),
            ("MANY_ROWS", self.many_rows, 1, MAX_TILE_SIDE),
            ("MANY_ROWS_COLUMNS", self.many_rows_columns, 1, MAX_TILE_SIDE),
            // The list of tiles is sized for the smaller shape.
            ("FEW_ROWS", self.few_rows, 1, self.many_rows),
            ("FEW_ROWS_COLUMNS", self.few_rows_columns, 1, MAX_TILE_SIDE),
        ] {
            ensure!((unit..=most).contains(&value), "{name} is {value}, not from {unit} to {most}");
            ensure!(value % unit == 0, "{name} is {value}, not a multiple of {unit}");
        }
        Ok(())
    }
}
