//! Block sizes and widths that the kernels are compiled with, and that launches must then follow.

use inferrum_model::Heads;

use crate::driver::Geometry;

pub(crate) const WARP: usize = 32;
/// Kernels read and write 16 bytes at once, which is this many bf16 values.
pub(crate) const VECTOR: usize = 8;

/// For the kernels in which a block works on one row.
pub(crate) const ROW: Geometry = Geometry { threads: 256, shared_bytes: 32 };
/// For those that quantize a row, and so must hold all of it, however wide.
pub(crate) const WHOLE_ROW: Geometry = Geometry { threads: 512, shared_bytes: 64 };
pub(crate) const SAMPLE: Geometry = Geometry { threads: 1024, shared_bytes: 9 << 10 };
/// For `group_by_expert`, which has a thread and two counters for each expert.
pub(crate) const GROUPING: Geometry = Geometry { threads: 1024, shared_bytes: 8 << 10 };

/// The width of a row of logits. cuBLAS has its fast kernels only for rows that stay aligned.
pub(crate) fn padded(width: usize) -> usize {
    width.next_multiple_of(VECTOR)
}

/// The size of one query's attention over some of its keys.
pub(crate) fn partial_bytes(head_dim: usize) -> usize {
    (head_dim + VECTOR) * size_of::<f32>()
}

/// In `rope_and_store` a thread has two vectors of a head. The QK norm adds up a head by shuffles,
/// which need a power of two.
pub(crate) fn rope_lanes_per_head(heads: Heads) -> usize {
    (heads.dim / (2 * VECTOR)).next_power_of_two()
}
