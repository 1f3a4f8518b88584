//! Random contents for GPU memory. Constant ones draw less power, and so can run faster.

use std::ops::Range;

use anyhow::Result;
use inferrum_model::{KvDtype, Tensor, fp8};

use crate::driver::{DeviceMemory, Stream};

/// A prime number of 16-byte vectors, about 4 MiB, so that no two pages of a cache are alike.
const VECTORS: usize = 262_139;
/// [`Tensor::random`] gives rows of 4 a deviation of a half, about that of keys and values.
const COLUMNS: usize = 4;

/// Fills ranges of bytes with values of the type that a cache of `dtype` holds, and waits.
pub(super) fn fill(
    stream: &Stream,
    memory: &DeviceMemory,
    ranges: impl IntoIterator<Item = Range<usize>>,
    dtype: KvDtype,
) -> Result<()> {
    let mut bytes = vec![0; VECTORS * 16];
    let rows = bytes.len() / dtype.size() / COLUMNS;
    let values = Tensor::random("noise", &[rows, COLUMNS]);
    match dtype {
        KvDtype::Auto => values.read_rows(0, &mut bytes)?,
        KvDtype::Fp8 => bytes = values.read_f32(0, rows)?.into_iter().map(fp8::encode).collect(),
    }
    let noise = DeviceMemory::new(stream.gpu(), bytes.len(), "random values")?;
    stream.write(&bytes, &noise)?;
    for range in ranges {
        for start in range.clone().step_by(noise.len()) {
            stream.copy(&noise, memory, start..range.end.min(start + noise.len()))?;
        }
    }
    stream.synchronize()
}
