//! A weight that has not been loaded yet.

use std::hash::{DefaultHasher, Hash, Hasher};

use anyhow::{Context, Result};
use half::{bf16, f16};

use super::storage::{MXFP4_SUFFIXES, Storage};
use crate::rank::Shard;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Dtype {
    Bf16,
    F16,
    F32,
}

impl Dtype {
    pub fn size(self) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        }
    }
}

/// How a checkpoint stores a weight. It may differ from one weight to the next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Encoding {
    Plain(Dtype),
    Mxfp4,
}

/// A vector or a row-major matrix. A vector counts as one row.
#[derive(Debug, Clone)]
pub struct Tensor {
    pub name: String,
    pub encoding: Encoding,
    pub shard: Shard,
    pub rows: usize,
    pub columns: usize,
    storage: Storage,
    /// The index of its first value in the storage.
    first: usize,
    /// The storage holds it column by column.
    is_transposed: bool,
}

impl Tensor {
    pub(super) fn new(name: &str, encoding: Encoding, shape: &[usize], storage: Storage) -> Self {
        let (&columns, rows) = shape.split_last().unwrap_or((&1, &[]));
        Self {
            name: name.to_owned(),
            encoding,
            shard: Shard::Replicated,
            rows: rows.iter().product(),
            columns,
            storage,
            first: 0,
            is_transposed: false,
        }
    }

    /// Values in bf16 that follow from the name, of a size that keeps activations near 1: a vector
    /// is taken for a norm's weight, and a matrix keeps the variance of its input.
    pub fn random(name: &str, shape: &[usize]) -> Self {
        let (centre, spread) = match *shape {
            [.., _, columns] => (0.0, (3.0 / columns as f32).sqrt()),
            _ => (1.0, 0.5),
        };
        Self::uniform(name, shape, centre, spread)
    }

    /// Values in bf16 that follow from the name, and lie within `spread` of `centre`.
    pub(crate) fn uniform(name: &str, shape: &[usize], centre: f32, spread: f32) -> Self {
        let mut hasher = DefaultHasher::new();
        name.hash(&mut hasher);
        let seed = hasher.finish() as u32;
        let storage = Storage::Random { seed, centre, spread };
        Self::new(name, Encoding::Plain(Dtype::Bf16), shape, storage)
    }

    /// The type of the values that [`read_rows`](Self::read_rows) gives.
    pub fn dtype(&self) -> Dtype {
        match self.encoding {
            Encoding::Plain(dtype) => dtype,
            Encoding::Mxfp4 => Dtype::Bf16,
        }
    }

    /// Cuts a stack of `count` matrices or vectors apart.
    pub(crate) fn split(self, count: usize) -> Vec<Self> {
        let rows = self.rows / count;
        (0..count)
            .map(|index| Self {
                rows,
                first: self.first + index * rows * self.columns,
                ..self.clone()
            })
            .collect()
    }

    pub(crate) fn transposed(self) -> Self {
        Self { rows: self.columns, columns: self.rows, is_transposed: !self.is_transposed, ..self }
    }

    /// Its names in the checkpoint.
    pub(crate) fn stored_names(&self) -> Vec<String> {
        match self.encoding {
            Encoding::Plain(_) => vec![self.name.clone()],
            Encoding::Mxfp4 => MXFP4_SUFFIXES.map(|suffix| self.name.clone() + suffix).into(),
        }
    }

    /// Fills `bytes` with little-endian values, from the start of `first_row` on. A transposed
    /// tensor takes a read for each column, so it is best read many rows at a time.
    pub fn read_rows(&self, first_row: usize, bytes: &mut [u8]) -> Result<()> {
        let size = self.dtype().size();
        let read = |first: usize, bytes: &mut [u8]| {
            self.storage
                .read(self.first + first, size, bytes)
                .with_context(|| format!("cannot read the tensor {}", self.name))
        };
        if !self.is_transposed {
            return read(first_row * self.columns, bytes);
        }
        let mut values = vec![0; bytes.len() / self.columns];
        for column in 0..self.columns {
            read(column * self.rows + first_row, &mut values)?;
            for (row, value) in bytes.chunks_mut(self.columns * size).zip(values.chunks(size)) {
                row[column * size..][..size].copy_from_slice(value);
            }
        }
        Ok(())
    }

    /// Like `read_rows`, widened to f32.
    pub fn read_f32(&self, first_row: usize, rows: usize) -> Result<Vec<f32>> {
        fn decode<const N: usize>(bytes: &[u8], value: impl Fn([u8; N]) -> f32) -> Vec<f32> {
            bytes.as_chunks().0.iter().map(|&bytes| value(bytes)).collect()
        }
        let mut bytes = vec![0; rows * self.columns * self.dtype().size()];
        self.read_rows(first_row, &mut bytes)?;
        Ok(match self.dtype() {
            Dtype::Bf16 => decode(&bytes, |bytes| bf16::from_le_bytes(bytes).to_f32()),
            Dtype::F16 => decode(&bytes, |bytes| f16::from_le_bytes(bytes).to_f32()),
            Dtype::F32 => decode(&bytes, f32::from_le_bytes),
        })
    }

    /// Compares with a tensor of the same shape.
    pub(crate) fn has_values_of(&self, other: &Self) -> Result<bool> {
        const ROWS_AT_ONCE: usize = 256;
        for first in (0..self.rows).step_by(ROWS_AT_ONCE) {
            let rows = ROWS_AT_ONCE.min(self.rows - first);
            if self.read_f32(first, rows)? != other.read_f32(first, rows)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
