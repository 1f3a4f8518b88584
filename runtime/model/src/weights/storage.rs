//! Where a tensor's values come from.

use std::fs::File;
use std::io::Result;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use half::bf16;

/// This many values share a scale.
pub(crate) const MXFP4_BLOCK: usize = 32;
/// An MXFP4 weight is stored as two tensors, whose names end in these.
pub(crate) const MXFP4_SUFFIXES: [&str; 2] = ["_blocks", "_scales"];
/// Indexed by the low three bits of a value. The fourth bit is its sign.
const FP4_MAGNITUDES: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
const SCALE_BIAS: i32 = 127;

/// Where a tensor's bytes start in a checkpoint.
#[derive(Debug, Clone)]
pub(crate) struct FileOffset {
    pub file: Arc<File>,
    pub offset: u64,
}

#[derive(Debug, Clone)]
pub(crate) enum Storage {
    Plain(FileOffset),
    /// Two values to a byte, the low half first, and a power of two for each block. They are read
    /// as bf16, which holds them exactly.
    Mxfp4 {
        blocks: FileOffset,
        scales: FileOffset,
    },
    /// In bf16, uniform within `spread` of `centre`.
    Random {
        seed: u32,
        centre: f32,
        spread: f32,
    },
}

impl FileOffset {
    fn read(&self, start: usize, bytes: &mut [u8]) -> Result<()> {
        self.file.read_exact_at(bytes, self.offset + start as u64)
    }
}

impl Storage {
    /// Fills `bytes` with values of `size` bytes each, from the `first` on.
    pub fn read(&self, first: usize, size: usize, bytes: &mut [u8]) -> Result<()> {
        match self {
            Self::Plain(values) => values.read(first * size, bytes)?,
            Self::Mxfp4 { blocks, scales } => {
                let (values, _) = bytes.as_chunks_mut();
                let mut pairs = vec![0; values.len() / 2];
                let mut powers = vec![0; values.len() / MXFP4_BLOCK];
                blocks.read(first / 2, &mut pairs)?;
                scales.read(first / MXFP4_BLOCK, &mut powers)?;
                let blocks = values.chunks_mut(MXFP4_BLOCK).zip(pairs.chunks(MXFP4_BLOCK / 2));
                blocks
                    .zip(powers)
                    .for_each(|((values, pairs), power)| expand(pairs, power, values));
            }
            Self::Random { seed, centre, spread } => {
                for (index, bytes) in (first..).zip(bytes.as_chunks_mut::<2>().0) {
                    let value = centre + spread * noise(seed.wrapping_add(index as u32));
                    *bytes = ((value.to_bits() >> 16) as u16).to_le_bytes();
                }
            }
        }
        Ok(())
    }
}

fn expand(pairs: &[u8], power: u8, values: &mut [[u8; 2]]) {
    let scale = 2.0_f32.powi(i32::from(power) - SCALE_BIAS);
    let magnitudes = FP4_MAGNITUDES.map(|magnitude| bf16::from_f32(magnitude * scale).to_bits());
    let value =
        |bits: u8| (magnitudes[usize::from(bits & 7)] | u16::from(bits & 8) << 12).to_le_bytes();
    for (values, pair) in values.as_chunks_mut().0.iter_mut().zip(pairs) {
        *values = [value(pair & 15), value(pair >> 4)];
    }
}

/// A number from -1 to 1, by MurmurHash3's finalizer.
#[inline]
fn noise(index: u32) -> f32 {
    let bits = (index ^ (index >> 16)).wrapping_mul(0x85eb_ca6b);
    let bits = (bits ^ (bits >> 13)).wrapping_mul(0xc2b2_ae35);
    (bits ^ (bits >> 16)).cast_signed() as f32 / i32::MAX as f32
}
