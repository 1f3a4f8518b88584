//! What the checks of single kernels share: inputs, the way to the device and back, and comparing.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use half::bf16;
use inferrum_engine::{BLOCK_SIZE, BlockId, Input, Sampling, Step};
use inferrum_model::{Config, LayerKind, Loader, Rank, Rows, Tensor};

use crate::driver::{DeviceMemory, Pinned, Stream};
use crate::kernels::CudaKernels;
use crate::loader::{Buffer, CudaLoader};
use crate::packet::{Capacity, Encoder};
use crate::program::Program;

pub(super) const SLOTS: usize = 32;
/// Enough to split every context that can be split.
pub(super) const LARGEST_WAVE: usize = 48;
/// The steps have this many padding rows. Their inputs are NaN.
pub(super) const PADDING: usize = 3;
const PIECE_BYTES: usize = 1 << 20;

/// Twice the error of rounding to bf16.
const RELATIVE_ERROR: f64 = 1.0 / 128.0;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Depth {
    Quick,
    Thorough,
}

pub(super) struct Rig {
    pub kernels: CudaKernels,
    pub loader: CudaLoader,
    /// With two layers, of which the first has the model's window, if any.
    pub config: Config,
    pub rank: Rank,
    pub depth: Depth,
    /// A prime, so that stepping through the blocks by any stride meets them all.
    pub blocks: usize,
    capacity: Capacity,
    staging: Pinned,
}

impl Rig {
    pub fn new(
        stream: &Arc<Stream>,
        program: &Arc<Program>,
        config: &Config,
        rank: Rank,
        depth: Depth,
    ) -> Result<Self> {
        let layers = [config.window(), None].map(|window| LayerKind { window, has_experts: false });
        let config = Config { layers: layers.into(), ..config.clone() };
        let (tokens, blocks) = if depth == Depth::Quick { (32, 29) } else { (120, 131) };
        let capacity = Capacity { tokens, sequences: SLOTS, length: 2048, ranks: rank.count };
        let mut kernels =
            CudaKernels::new(stream, Arc::clone(program), &config, rank, capacity, LARGEST_WAVE)?;
        kernels.allocate_cache(blocks)?;
        let staging = Pinned::new(stream.gpu(), kernels.encoder.max_bytes())?;
        let loader = CudaLoader::new(stream, capacity, PIECE_BYTES)?;
        Ok(Self { kernels, loader, config, rank, depth, blocks, capacity, staging })
    }

    /// A span for each (cached tokens, rows), in blocks that are scattered over the cache.
    pub fn step_of(&self, sequences: &[(usize, usize)]) -> Step {
        let mut blocks = (1..=self.blocks).map(|index| (index * 37 % self.blocks) as BlockId);
        let mut step = Step::default();
        for &(cached, rows) in sequences {
            let table: Vec<_> =
                blocks.by_ref().take((cached + rows).div_ceil(BLOCK_SIZE)).collect();
            step.push_span(vec![Input::Token(0); rows], cached, &table);
        }
        step.group_tokens = vec![step.num_tokens(); self.rank.count];
        step
    }

    /// Values near 1 on the device and here, if `is_wanted`.
    pub fn vector(
        &mut self,
        is_wanted: bool,
        name: &str,
        len: usize,
    ) -> Result<(Option<DeviceMemory>, Vec<f64>)> {
        if !is_wanted {
            return Ok((None, Vec::new()));
        }
        let tensor = Tensor::random(name, &[len]);
        Ok((Some(self.loader.load_vector(tensor.read_f32(0, 1)?)?), values_of(&tensor)?))
    }

    pub fn set_step(&mut self, step: &Step) -> Result<()> {
        self.kernels.set_step(step, step.num_tokens() + PADDING, &mut self.staging)
    }

    /// Plans attention as on a GPU that runs this many items at once.
    pub fn set_wave(&mut self, wave: usize) {
        let tuning = self.kernels.program.tuning;
        self.kernels.encoder = Encoder::new(&self.config, self.rank, self.capacity, wave, tuning);
    }

    /// A buffer that starts with `values`. The rest of it is NaN.
    pub fn buffer(&mut self, rows: Rows, width: usize, values: &[f64]) -> Result<Buffer> {
        let buffer = self.loader.buffer(rows, width)?;
        if !values.is_empty() {
            self.kernels.stream.write(&narrow(values), &buffer.memory)?;
        }
        Ok(buffer)
    }

    /// Compares the start of a buffer. `absolute` is for errors that do not shrink with the result.
    pub fn expect(&self, buffer: &Buffer, wanted: &[f64], absolute: f64) -> Result<()> {
        let (stream, memory) = (&self.kernels.stream, &buffer.memory);
        let got: Vec<f64> = if buffer.is_f32 {
            stream.read::<f32>(memory, 0..wanted.len())?.into_iter().map(f64::from).collect()
        } else {
            stream.read::<bf16>(memory, 0..wanted.len())?.into_iter().map(f64::from).collect()
        };
        compare(&got, wanted, buffer.width, absolute)
    }
}

/// A NaN is wanted where nothing may have been written.
pub(super) fn compare(got: &[f64], wanted: &[f64], width: usize, absolute: f64) -> Result<()> {
    ensure!(got.len() == wanted.len() && !got.is_empty(), "there is nothing to compare");
    let is_close = |(got, wanted): (&f64, &f64)| {
        (got - wanted).abs() <= absolute + RELATIVE_ERROR * wanted.abs()
            || (got.is_nan() && wanted.is_nan())
    };
    if let Some(index) = got.iter().zip(wanted).position(|pair| !is_close(pair)) {
        let (row, column) = (index / width, index % width);
        bail!("row {row}, column {column} is {:.5}, not {:.5}", got[index], wanted[index]);
    }
    Ok(())
}

/// Values within `spread` of zero, which bf16 holds exactly.
pub(super) fn noise(seed: u64, count: usize, spread: f32) -> Vec<f64> {
    let source = Sampling { seed, ..Sampling::GREEDY };
    let value = |index| (source.draw(index) * 2.0 - 1.0) * spread;
    (0..count as u32).map(|index| bf16::from_f32(value(index)).into()).collect()
}

pub(super) fn narrow(values: &[f64]) -> Vec<bf16> {
    values.iter().map(|&value| bf16::from_f32(value as f32)).collect()
}

pub(super) fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

pub(super) fn values_of(tensor: &Tensor) -> Result<Vec<f64>> {
    Ok(tensor.read_f32(0, tensor.rows)?.into_iter().map(f64::from).collect())
}

pub(super) fn rms_norm(row: &[f64], weights: &[f64], epsilon: f32) -> Vec<f64> {
    let rms = (dot(row, row) / row.len() as f64 + f64::from(epsilon)).sqrt();
    row.iter().zip(weights).map(|(value, weight)| value / rms * weight).collect()
}
