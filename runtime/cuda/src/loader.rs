//! Puts weights and buffers on the device.
//!
//! Weights go through two pinned buffers: threads read the next piece from disk into one while the
//! other is being copied. The host never holds more than those two pieces.

use std::sync::Arc;

use anyhow::{Context, Result};
use half::bf16;
use inferrum_model::{self as model, Dtype, LayerPages, Linear, Loader, Rows, Tensor, in_parallel};

use crate::capacity::Capacity;
use crate::driver::{DeviceMemory, Event, Pinned, Stream};
use crate::geometry::padded;
use crate::operations::{Attention, Buffer, Cuda, Matrix, Moe, Norm, Vector};

/// For whole models. It must hold a row.
pub(crate) const PIECE_BYTES: usize = 32 << 20;
/// One thread cannot copy out of the page cache as fast as PCIe takes it.
const READERS: usize = 8;
const MIN_READ_BYTES: usize = 1 << 20;
/// As bf16 and as f32, all ones is NaN: a kernel that reads what nothing wrote cannot go unnoticed.
pub(crate) const NAN_BYTE: u8 = 0xff;

pub(crate) struct CudaLoader {
    stream: Arc<Stream>,
    capacity: Capacity,
    /// Each with the event that follows its last copy. The first is the next to be filled.
    pieces: [(Pinned, Event); 2],
    piece_bytes: usize,
}

impl CudaLoader {
    pub fn new(stream: &Arc<Stream>, capacity: Capacity, piece_bytes: usize) -> Result<Self> {
        let piece =
            || anyhow::Ok((Pinned::new(stream.gpu(), piece_bytes)?, Event::new(stream.gpu())?));
        Ok(Self { stream: Arc::clone(stream), capacity, pieces: [piece()?, piece()?], piece_bytes })
    }

    fn upload(&mut self, tensor: &Tensor, to: &DeviceMemory, offset: usize) -> Result<()> {
        let row_bytes = tensor.columns * size_of::<bf16>();
        let piece_rows = self.piece_bytes / row_bytes;
        for first_row in (0..tensor.rows).step_by(piece_rows) {
            let len = piece_rows.min(tensor.rows - first_row) * row_bytes;
            let (piece, copied) = &mut self.pieces[0];
            copied.wait()?;
            read_in_parallel(tensor, first_row, &mut piece.bytes()[..len])?;
            // SAFETY: the piece is next touched after the wait for this event.
            unsafe {
                self.stream.upload(&piece.bytes()[..len], to, offset + first_row * row_bytes)
            }?;
            self.stream.record(copied)?;
            self.pieces.swap(0, 1);
        }
        Ok(())
    }

    /// One matrix with the rows of all.
    fn stack<'a>(&mut self, linears: impl IntoIterator<Item = &'a Linear>) -> Result<Matrix> {
        let parts: Vec<_> = linears.into_iter().flat_map(|linear| &linear.parts).collect();
        let inputs = parts.first().context("a matrix needs a tensor")?.columns;
        let outputs = padded(parts.iter().map(|part| part.rows).sum());
        let row_bytes = inputs * size_of::<bf16>();
        let memory = DeviceMemory::new(self.stream.gpu(), outputs * row_bytes, "the weights")?;
        let mut offset = 0;
        for part in parts {
            self.upload(part, &memory, offset)?;
            offset += part.rows * row_bytes;
        }
        self.stream.fill(&memory, offset..memory.len(), 0)?;
        Ok(Matrix { memory, outputs, inputs })
    }

    /// One vector with the values of all. It is absent if there are none.
    fn concatenate<'a>(
        &mut self,
        vectors: impl IntoIterator<Item = &'a model::Vector>,
    ) -> Result<Option<Vector>> {
        let mut values = Vec::new();
        for vector in vectors {
            values.extend(vector.read()?);
        }
        (!values.is_empty()).then(|| self.vector(values)).transpose()
    }

    fn allocate(&self, rows: Rows, width: usize, is_f32: bool) -> Result<Buffer> {
        let count = match rows {
            Rows::Tokens => self.capacity.tokens,
            Rows::Logits => self.capacity.spans_in(self.capacity.tokens),
            Rows::AllRanks => self.capacity.rank.count * self.capacity.tokens,
        };
        let len = count * width * if is_f32 { size_of::<f32>() } else { size_of::<bf16>() };
        let purpose = "activations (--max-num-batched-tokens, --max-num-seqs)";
        let memory = DeviceMemory::new(self.stream.gpu(), len, purpose)?;
        self.stream.fill(&memory, 0..len, NAN_BYTE)?;
        Ok(Buffer { memory, rows, width, is_f32 })
    }
}

impl Drop for CudaLoader {
    fn drop(&mut self) {
        // The last pieces may still be on their way.
        _ = self.stream.synchronize();
    }
}

impl Loader<Cuda> for CudaLoader {
    fn vector(&mut self, values: Vec<f32>) -> Result<Vector> {
        let memory = DeviceMemory::new(self.stream.gpu(), size_of_val(&values[..]), "the weights")?;
        self.stream.write(&values, &memory)?;
        Ok(memory)
    }

    fn linear(&mut self, linear: &Linear) -> Result<Matrix> {
        self.stack([linear])
    }

    fn norm(&mut self, norm: &model::Norm) -> Result<Norm> {
        Ok(Norm { spec: norm.spec, weight: self.vector(norm.weight.read()?)? })
    }

    fn attention(&mut self, attention: &model::Attention, pages: LayerPages) -> Result<Attention> {
        Ok(Attention {
            spec: attention.spec(),
            pages,
            qkv_bias: self.concatenate(&attention.qkv_bias)?,
            qk_norm: self.concatenate(attention.qk_norm.iter().map(|norm| &norm.weights))?,
            sinks: self.concatenate(&attention.sinks)?,
        })
    }

    fn moe(&mut self, moe: &model::Moe) -> Result<Moe> {
        let experts = moe.experts_on(self.capacity.rank);
        Ok(Moe {
            spec: moe.spec,
            router_bias: self.concatenate(&moe.router_bias)?,
            gate_up: self.stack(experts.iter().map(|expert| &expert.gate_up))?,
            gate_up_bias: self
                .concatenate(experts.iter().flat_map(|expert| &expert.gate_up_bias))?,
            down: self.stack(experts.iter().map(|expert| &expert.down))?,
            down_bias: self.concatenate(experts.iter().flat_map(|expert| &expert.down_bias))?,
        })
    }

    fn buffer(&mut self, rows: Rows, width: usize) -> Result<Buffer> {
        self.allocate(rows, width, false)
    }

    fn f32_buffer(&mut self, rows: Rows, width: usize) -> Result<Buffer> {
        self.allocate(rows, padded(width), true)
    }
}

fn read_in_parallel(tensor: &Tensor, first_row: usize, bytes: &mut [u8]) -> Result<()> {
    let row_bytes = tensor.columns * size_of::<bf16>();
    let rows_each = (bytes.len() / READERS).max(MIN_READ_BYTES).div_ceil(row_bytes);
    let parts = (first_row..).step_by(rows_each).zip(bytes.chunks_mut(rows_each * row_bytes));
    in_parallel(parts, |(row, bytes)| read_bf16(tensor, row, bytes)).map(drop)
}

fn read_bf16(tensor: &Tensor, first_row: usize, bytes: &mut [u8]) -> Result<()> {
    if tensor.dtype() == Dtype::Bf16 {
        return tensor.read_rows(first_row, bytes);
    }
    let (narrow, _) = bytes.as_chunks_mut();
    let values = tensor.read_f32(first_row, narrow.len() / tensor.columns)?;
    for (narrow, value) in narrow.iter_mut().zip(values) {
        *narrow = bf16::from_f32(value).to_le_bytes();
    }
    Ok(())
}
