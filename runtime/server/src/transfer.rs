//! What is measured of a transfer of KV blocks from the prefill pool.

use std::time::Instant;

#[derive(Debug, Clone, Copy)]
pub struct Transfer {
    pub bytes: usize,
    /// When its first byte came.
    pub start: Instant,
    /// When its last block was in the cache.
    pub end: Instant,
}
