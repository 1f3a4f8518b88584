//! A workload's results, as `gpu-check` reports them.

use std::time::Duration;

use serde::Serialize;

use super::by_kernel::KernelTime;
use super::ceilings::Ceilings;
use super::cost::Cost;
use crate::driver::launch::{Gemm, Operation};

#[derive(Debug, Serialize)]
pub struct Timing {
    /// In words.
    pub workload: String,
    /// As it is asked for, such as `decode:1x512`.
    pub spec: String,
    /// Absent after a failure, or if the KV cache is too small for it.
    #[serde(flatten)]
    pub figures: Option<Figures>,
    pub failure: Option<String>,
}

/// Where there are several steps, all but the first three figures are means over them.
#[derive(Debug, Serialize)]
pub struct Figures {
    /// More than one for a prompt that is cut into chunks.
    pub steps: usize,
    /// The tokens of the largest step.
    pub step_tokens: usize,
    /// The time of all steps together.
    pub total_seconds: f64,
    pub step_seconds: f64,
    pub tokens_per_second: f64,
    #[serde(flatten)]
    pub work: Work,
    /// The mean over the layers that have experts.
    pub experts_in_use: Option<f64>,
    pub kernels: Vec<KernelFigures>,
}

/// A kernel's part in a step.
#[derive(Debug, Serialize)]
pub struct KernelFigures {
    pub name: &'static str,
    /// The size of its grid in the first step, for a kernel of ours.
    pub blocks: Option<usize>,
    #[serde(flatten)]
    pub gemm: Option<Gemm>,
    pub launches: f64,
    /// The time of those launches together. The bytes and operations are also their sums.
    pub seconds: f64,
    #[serde(flatten)]
    pub work: Work,
}

/// What is counted for a step or a kernel. The shares are absent if the ceilings are.
#[derive(Debug, Serialize)]
pub struct Work {
    pub bytes: f64,
    pub flops: f64,
    pub share_of_bandwidth: Option<f64>,
    pub share_of_matrix_rate: Option<f64>,
}

/// What was measured and counted, over all of a workload's steps.
#[derive(Default)]
pub(super) struct Totals {
    pub time: Duration,
    /// These two have an entry for each step.
    pub tokens: Vec<usize>,
    pub costs: Vec<Cost>,
    /// An entry for each layer with experts, in each step.
    pub experts_in_use: Vec<usize>,
    kernels: Vec<KernelTime>,
}

impl Totals {
    /// GEMMs of different sizes stay apart.
    pub fn add_kernel(&mut self, kernel: KernelTime) {
        let key = |kernel: &KernelTime| (kernel.name, kernel.operation.gemm());
        match self.kernels.iter_mut().find(|total| key(total) == key(&kernel)) {
            Some(total) => {
                total.launches += kernel.launches;
                total.time += kernel.time;
                total.cost = [total.cost, kernel.cost].into_iter().sum();
            }
            None => self.kernels.push(kernel),
        }
    }

    pub fn figures(&self, ceilings: Option<Ceilings>) -> Figures {
        let steps = self.tokens.len() as f64;
        let work = |cost: Cost, time: Duration| {
            let bytes = cost.bytes as f64;
            let flops = cost.flops as f64;
            let seconds = time.as_secs_f64();
            Work {
                bytes: bytes / steps,
                flops: flops / steps,
                share_of_bandwidth: ceilings.map(|top| bytes / seconds / top.copy_bytes_per_second),
                share_of_matrix_rate: ceilings
                    .map(|top| flops / seconds / top.matrix_flops_per_second),
            }
        };
        let of_kernel = |kernel: &KernelTime| {
            let blocks = match kernel.operation {
                Operation::Kernel { blocks, .. } => Some(blocks),
                Operation::Gemm(_) => None,
            };
            KernelFigures {
                name: kernel.name,
                blocks,
                gemm: kernel.operation.gemm(),
                launches: kernel.launches as f64 / steps,
                seconds: kernel.time.as_secs_f64() / steps,
                work: work(kernel.cost, kernel.time),
            }
        };
        let sum = |counts: &[usize]| counts.iter().sum::<usize>() as f64;
        let total_seconds = self.time.as_secs_f64();
        let experts = &self.experts_in_use;
        Figures {
            steps: self.tokens.len(),
            step_tokens: self.tokens.iter().copied().max().unwrap_or(0),
            total_seconds,
            step_seconds: total_seconds / steps,
            tokens_per_second: sum(&self.tokens) / total_seconds,
            work: work(self.costs.iter().copied().sum(), self.time),
            experts_in_use: (!experts.is_empty()).then(|| sum(experts) / experts.len() as f64),
            kernels: self.kernels.iter().map(of_kernel).collect(),
        }
    }
}
