//! Random contents for GPU memory. Constant ones draw less power, and so can run faster.

use std::ops::Range;

use anyhow::Result;
use inferrum_model::Tensor;

use crate::driver::{DeviceMemory, Stream};

/// A prime number of 16-byte vectors, about 4 MiB, so that no two pages of a cache are alike.
const VECTORS: usize = 262_139;
/// [`Tensor::random`] gives rows of 4 a deviation of a half, about that of keys and values.
const COLUMNS: usize = 4;

/// Fills ranges of bytes with bf16 values, and waits.
pub(super) fn fill(
    stream: &Stream,
    memory: &DeviceMemory,
    ranges: impl IntoIterator<Item = Range<usize>>,
) -> Result<()> {
    let mut bytes = vec![0; VECTORS * 16];
    let rows = bytes.len() / size_of::<u16>() / COLUMNS;
    Tensor::random("noise", &[rows, COLUMNS]).read_rows(0, &mut bytes)?;
    let noise = DeviceMemory::new(stream.gpu(), bytes.len(), "random values")?;
    stream.write(&bytes, &noise)?;
    for range in ranges {
        for start in range.clone().step_by(noise.len()) {
            stream.copy(&noise, memory, start..range.end.min(start + noise.len()))?;
        }
    }
    stream.synchronize()
}
