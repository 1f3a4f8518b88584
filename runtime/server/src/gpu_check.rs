//! `inferrum gpu-check`: whether this machine's GPU computes correctly, and how fast.

use std::fmt::{self, Display, Formatter};
use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use indicatif::HumanBytes;
use inferrum_cpu::{CpuDevice, Isa};
use inferrum_cuda::benchmark::{self, Ceilings, Figures, Timing};
use inferrum_cuda::check::{self, Outcome};
use inferrum_cuda::{Gpu, GpuInfo};
use inferrum_engine::Limits;
use inferrum_model::{Config, Device, Weights};
use serde::Serialize;
use tracing::{info, warn};

#[derive(Args)]
pub struct GpuCheckArgs {
    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,

    /// Only check the results
    #[arg(long)]
    pub no_benchmarks: bool,

    /// Time random weights in the shape of this folder's config.json [default: Llama-3.1-8B's]
    #[arg(long, value_name = "FOLDER", conflicts_with = "no_benchmarks")]
    pub model: Option<PathBuf>,
}

#[derive(Default, Serialize)]
struct Report {
    version: &'static str,
    gpu: Option<GpuInfo>,
    checks: Vec<Outcome>,
    ceilings: Option<Ceilings>,
    /// The shape that was timed, or was to be.
    model: String,
    /// Empty if the model does not fit.
    timings: Vec<Timing>,
    /// Why the command fails, if it does.
    error: Option<String>,
}

/// Prints as much of the report as there is, also when it fails.
pub fn gpu_check(args: &GpuCheckArgs) -> Result<()> {
    let mut report = Report { version: env!("CARGO_PKG_VERSION"), ..Report::default() };
    let result = report.fill(args);
    report.error = result.as_ref().err().map(|error| format!("{error:#}"));
    if args.json {
        writeln!(stdout(), "{}", serde_json::to_string_pretty(&report)?)?;
    } else {
        write!(stdout(), "{report}")?;
    }
    result
}

fn on_cpu(config: &Config, weights: &Weights, limits: Limits) -> Result<Box<dyn Device>> {
    Ok(Box::new(CpuDevice::load_ranks(config, weights, limits, Isa::best(), 1, 1)?.remove(0)))
}

impl Report {
    fn fill(&mut self, args: &GpuCheckArgs) -> Result<()> {
        let config;
        (self.model, config) = match &args.model {
            Some(folder) => (folder.display().to_string(), Config::load(folder)?),
            None => ("Llama-3.1-8B".to_owned(), benchmark::llama_3_1_8b()?),
        };
        let gpu = Gpu::open()?;
        self.gpu = Some(gpu.info().clone());

        info!("checking the kernels on {}", gpu.info().name);
        check::all(&gpu, on_cpu, |outcome| {
            // At once, since a later check may hang or crash on the same fault.
            if let Some(why) = &outcome.failure {
                warn!("{} FAILED: {why}", outcome.name);
            }
            self.checks.push(outcome);
        })?;
        let failed = self.checks.iter().filter(|outcome| outcome.failure.is_some()).count();
        ensure!(failed == 0, "{failed} of {} checks failed", self.checks.len());
        if args.no_benchmarks {
            return Ok(());
        }

        info!("measuring the GPU, and then {}", self.model);
        let ceilings = *self.ceilings.insert(benchmark::ceilings(&gpu)?);
        if benchmark::fits(&gpu, &config)? {
            let timings = benchmark::model(&gpu, &config, ceilings);
            self.timings = timings.with_context(|| format!("cannot time {}", self.model))?;
        }
        Ok(())
    }
}

impl Display for Report {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let Some(gpu) = &self.gpu else { return Ok(()) };
        let GpuInfo { name, multiprocessors, driver, nvrtc, cublas, .. } = gpu;
        let (architecture, memory) = (gpu.architecture(), HumanBytes(gpu.memory_bytes as u64));
        writeln!(out, "{name}: sm_{architecture}, {multiprocessors} multiprocessors, {memory}")?;
        writeln!(
            out,
            "Inferrum {}\nDriver for CUDA {driver}\nNVRTC {nvrtc}\ncuBLAS {cublas}\n",
            self.version
        )?;
        for Outcome { name, shape, failure } in &self.checks {
            let verdict = failure.as_ref().map_or("ok".to_owned(), |why| format!("FAILED: {why}"));
            writeln!(out, "{shape:<30}{name:<24}{verdict}")?;
        }

        let Some(ceilings) = self.ceilings else { return Ok(()) };
        writeln!(out, "\nCopy bandwidth  {:.1} GB/s", ceilings.copy_bytes_per_second / 1e9)?;
        writeln!(out, "Matrix rate     {:.2} TFLOP/s\n", ceilings.matrix_flops_per_second / 1e12)?;
        if self.timings.is_empty() {
            let why = if self.error.is_some() { "failed" } else { "does not fit the free memory" };
            return writeln!(out, "{} is not timed: it {why}", self.model);
        }
        writeln!(out, "{}, with random weights:", self.model)?;
        writeln!(
            out,
            "{:<22}{:>10}{:>11}{:>14}{:>16}",
            "", "ms a step", "tokens/s", "of bandwidth", "of matrix rate"
        )?;
        for Timing { workload, figures } in &self.timings {
            let Some(Figures {
                step_seconds,
                tokens_per_second,
                share_of_bandwidth,
                share_of_matrix_rate,
            }) = figures
            else {
                writeln!(out, "{workload:<22} its KV cache does not fit")?;
                continue;
            };
            let (milliseconds, bandwidth, rate) =
                (step_seconds * 1e3, share_of_bandwidth * 100.0, share_of_matrix_rate * 100.0);
            writeln!(
                out,
                "{workload:<22}{milliseconds:>10.2}{tokens_per_second:>11.0}{bandwidth:>13.1}%{rate:>15.1}%"
            )?;
        }
        Ok(())
    }
}
