//! What `inferrum gpu-check` found, as JSON and as text.

use std::fmt::{self, Display, Formatter};

use indicatif::HumanBytes;
use inferrum_cuda::GpuInfo;
use inferrum_cuda::benchmark::{Ceilings, Figures, Gemm, KernelFigures, Timing, Work};
use inferrum_cuda::check::Outcome;
use serde::Serialize;
use serde_json::Value;

#[derive(Default, Serialize)]
pub struct Report {
    pub version: &'static str,
    pub gpu: Option<GpuInfo>,
    /// How the kernels differ from those in the binary, if they do.
    pub variant: Option<Value>,
    pub checks: Vec<Outcome>,
    pub ceilings: Option<Ceilings>,
    /// The shape that was timed, or was to be.
    pub model: String,
    /// Empty if the model does not fit.
    pub timings: Vec<Timing>,
    /// What a reader should know, although it fails nothing.
    pub warnings: Vec<String>,
    /// Why the command fails, if it does.
    pub error: Option<String>,
}

impl Report {
    /// How many checks and how many workloads failed, if any did.
    pub fn failures(&self) -> Vec<String> {
        let checks = self.checks.iter().filter(|check| check.failure.is_some()).count();
        let timings = self.timings.iter().filter(|timing| timing.failure.is_some()).count();
        [(checks, self.checks.len(), "checks"), (timings, self.timings.len(), "workloads")]
            .into_iter()
            .filter(|&(failed, ..)| failed > 0)
            .map(|(failed, all, what)| format!("{failed} of {all} {what} failed"))
            .collect()
    }

    fn write_timings(&self, out: &mut Formatter<'_>) -> fmt::Result {
        writeln!(out, "\n{}, with random weights:", self.model)?;
        writeln!(out, "{:<44}{:>10}{:>11}{SHARES}", "", "ms a step", "tokens/s")?;
        for Timing { workload, figures, failure, .. } in &self.timings {
            match (figures, failure) {
                (Some(Figures { steps, step_seconds, tokens_per_second, work, .. }), _) => {
                    let chunks = if *steps > 1 { format!(", in {steps} steps") } else { "".into() };
                    let label = format!("{workload}{chunks}");
                    let milliseconds = step_seconds * 1e3;
                    let shares = shares(work);
                    writeln!(
                        out,
                        "{label:<44}{milliseconds:>10.2}{tokens_per_second:>11.0}{shares}"
                    )?;
                }
                (None, Some(why)) => writeln!(out, "{workload:<44}FAILED: {why}")?,
                (None, None) => writeln!(out, "{workload:<44}its KV cache does not fit")?,
            }
        }
        for Timing { workload, figures, .. } in &self.timings {
            let Some(figures) = figures else { continue };
            writeln!(out, "\n{workload:<44}{:>10}{:>11}{SHARES}", "µs a step", "launches")?;
            for KernelFigures { name, gemm, launches, seconds, work, .. } in &figures.kernels {
                let sizes = gemm.map(|Gemm { m, n, k, .. }| format!(" {m}x{n}x{k}"));
                let label = format!("  {name}{}", sizes.unwrap_or_default());
                let microseconds = seconds * 1e6;
                writeln!(out, "{label:<44}{microseconds:>10.1}{launches:>11.1}{}", shares(work))?;
            }
        }
        Ok(())
    }
}

const SHARES: &str = "  of bandwidth  of matrix rate";

/// The two columns below `SHARES`.
fn shares(work: &Work) -> String {
    let percent =
        |share: Option<f64>| share.map_or("-".into(), |share| format!("{:.1}%", share * 100.0));
    format!("{:>14}{:>16}", percent(work.share_of_bandwidth), percent(work.share_of_matrix_rate))
}

impl Display for Report {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let Some(gpu) = &self.gpu else { return Ok(()) };
        let GpuInfo { name, multiprocessors, driver, nvrtc, cublas, .. } = gpu;
        let (architecture, memory) = (gpu.architecture(), HumanBytes(gpu.memory_bytes as u64));
        writeln!(out, "{name}: sm_{architecture}, {multiprocessors} multiprocessors, {memory}")?;
        writeln!(out, "Inferrum {}", self.version)?;
        writeln!(out, "Driver for CUDA {driver}\nNVRTC {nvrtc}\ncuBLAS {cublas}")?;
        if let Some(variant) = &self.variant {
            writeln!(out, "Kernel variant {variant}")?;
        }
        for warning in &self.warnings {
            writeln!(out, "Warning: {warning}")?;
        }
        if !self.checks.is_empty() {
            writeln!(out)?;
        }
        for Outcome { name, shape, failure } in &self.checks {
            let verdict = failure.as_ref().map_or("ok".to_owned(), |why| format!("FAILED: {why}"));
            writeln!(out, "{shape:<44}{name:<24}{verdict}")?;
        }
        if let Some(ceilings) = self.ceilings {
            writeln!(out, "\nCopy bandwidth  {:.1} GB/s", ceilings.copy_bytes_per_second / 1e9)?;
            writeln!(
                out,
                "Matrix rate     {:.2} TFLOP/s",
                ceilings.matrix_flops_per_second / 1e12
            )?;
        }
        if !self.timings.is_empty() {
            self.write_timings(out)?;
        }
        Ok(())
    }
}
