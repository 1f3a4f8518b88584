//! Times each kernel of a step alone.
//!
//! Events around each launch would take longer than a decoding step's small kernels do. So all of
//! a kernel's launches in the step, one for each layer, become one graph, and two events surround
//! that. Each launch has its own layer's weights and KV, and L2 is emptied before each replay.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::cost::{Cost, Reads};
use super::trace::{Entry, Trace};
use crate::driver::launch::Operation;
use crate::driver::{DeviceMemory, Event, Matmul};
use crate::kernels::CudaKernels;

/// A kernel that has fewer launches is repeated, unless that would find its cold input in L2.
const MIN_LAUNCHES: usize = 32;
/// L2 does not strictly evict the oldest line, so several times its size is read.
const FLUSH_L2_SIZES: usize = 4;
const FLUSH_WIDTH: usize = 4096;
const FLUSH_ROW_BYTES: usize = FLUSH_WIDTH * size_of::<u16>();

/// All the launches of one kernel with the same grid, or of one GEMM with the same sizes.
pub(super) struct KernelTime {
    pub name: &'static str,
    pub operation: Operation,
    pub launches: usize,
    pub time: Duration,
    pub cost: Cost,
}

pub(super) struct KernelTimer {
    /// For each kernel. With zero, each is timed once.
    measure_for: Duration,
    enforce_eager: bool,
    started: Event,
    ended: Event,
    flush_matrix: DeviceMemory,
    flush_output: DeviceMemory,
}

impl KernelTimer {
    pub fn new(kernels: &CudaKernels, measure_for: Duration, enforce_eager: bool) -> Result<Self> {
        let gpu = kernels.stream.gpu();
        let rows = FLUSH_L2_SIZES * gpu.info().l2_cache_bytes / FLUSH_ROW_BYTES;
        let rows = rows.max(1).next_multiple_of(8);
        let allocate = |len| DeviceMemory::new(gpu, len, "timing kernels");
        let flush_matrix = allocate(rows * FLUSH_ROW_BYTES)?;
        kernels.stream.fill(&flush_matrix, 0..flush_matrix.len(), 0)?;
        Ok(Self {
            measure_for,
            enforce_eager,
            started: Event::new(gpu)?,
            ended: Event::new(gpu)?,
            flush_matrix,
            flush_output: allocate(rows * size_of::<u16>())?,
        })
    }

    /// In the order of their first launches. `kernels` must still hold the step of the trace.
    pub fn time_each(&self, kernels: &CudaKernels, trace: &Trace) -> Result<Vec<KernelTime>> {
        let mut groups: Vec<Vec<&Entry>> = Vec::new();
        for entry in &trace.entries {
            let key = |entry: &Entry| (entry.name, entry.launch.operation);
            match groups.iter_mut().find(|group| key(group[0]) == key(entry)) {
                Some(group) => group.push(entry),
                None => groups.push(vec![entry]),
            }
        }
        let time = |group: Vec<&Entry>| {
            Ok(KernelTime {
                name: group[0].name,
                operation: group[0].launch.operation,
                launches: group.len(),
                time: self.median_time(kernels, &group)?,
                cost: group.iter().map(|entry| entry.cost).sum(),
            })
        };
        groups.into_iter().map(time).collect()
    }

    fn median_time(&self, kernels: &CudaKernels, entries: &[&Entry]) -> Result<Duration> {
        let stream = &kernels.stream;
        let may_repeat = entries[0].reads == Reads::Activations && !self.measure_for.is_zero();
        let repeats = if may_repeat { MIN_LAUNCHES.div_ceil(entries.len()) } else { 1 };
        let issue = || {
            let mut launches = entries.iter().cycle().take(repeats * entries.len());
            // SAFETY: the device and the trace, which own all that they refer to, are borrowed.
            launches.try_for_each(|entry| unsafe { entry.launch.issue() })
        };
        let graph = (!self.enforce_eager).then(|| stream.capture(issue)).transpose()?;

        let began = Instant::now();
        let mut times = Vec::new();
        while times.is_empty() || began.elapsed() < self.measure_for {
            // It also keeps the GPU busy while the host queues the rest.
            self.flush_l2(kernels)?;
            stream.record(&self.started)?;
            match &graph {
                // SAFETY: as above.
                Some(graph) => unsafe { stream.replay(graph) }?,
                None => issue()?,
            }
            stream.record(&self.ended)?;
            self.ended.wait()?;
            times.push(self.ended.since(&self.started)?);
        }
        times.sort();
        Ok(times[times.len() / 2] / repeats as u32)
    }

    /// By a GEMM of one row, which only reads. After a memset, the kernel that is timed would pay
    /// for writing the dirty lines back.
    fn flush_l2(&self, kernels: &CudaKernels) -> Result<()> {
        kernels.blas.multiply(&Matmul {
            input: &self.flush_matrix,
            weights: &self.flush_matrix,
            out: &self.flush_output,
            out_is_f32: false,
            rows: 1,
            inputs: FLUSH_WIDTH,
            outputs: self.flush_matrix.len() / FLUSH_ROW_BYTES,
        })
    }
}
