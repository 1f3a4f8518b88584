//! The flags of `inferrum gpu-check`.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::{Args, value_parser};
use inferrum_cuda::benchmark::{DEFAULT_WORKLOADS, Workload};
use inferrum_cuda::check::{Selection, parse_selection};
use inferrum_model::{KvDtype, Quantization};

const KERNEL_DIR: &str = "INFERRUM_KERNEL_DIR";
const NVRTC_OPTIONS: &str = "INFERRUM_NVRTC_OPTIONS";
const MAX_MEASURE_SECONDS: f64 = 3600.0;

#[derive(Args)]
pub struct GpuCheckArgs {
    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,

    /// Only check the results
    #[arg(long, conflicts_with = "workloads")]
    pub no_benchmarks: bool,

    /// Time random weights in the shape of this folder's config.json [default: Llama-3.1-8B's]
    #[arg(long, value_name = "FOLDER", conflicts_with = "no_benchmarks")]
    pub model: Option<PathBuf>,

    /// Quantize the model's weights to fp8, int8 or int4, as the server would
    #[arg(long, value_name = "FORMAT", value_parser = quantization)]
    pub quantization: Option<Quantization>,

    /// auto or fp8, for the model's KV cache
    #[arg(long, value_name = "TYPE", default_value = "auto", value_parser = kv_dtype)]
    pub kv_cache_dtype: KvDtype,

    /// all, none, or a list of kernels, models, start-up, nccl and names of single kernels
    #[arg(long, value_name = "LIST", default_value = "all", value_parser = parse_selection)]
    pub checks: Selection,

    /// none, or a list of decode:BATCHxCONTEXT and prefill:TOKENS
    #[arg(long, value_name = "LIST", default_value = DEFAULT_WORKLOADS, value_parser = workloads)]
    pub workloads: Workloads,

    /// The most tokens in a step. A longer prompt is timed in chunks, as the server computes it
    #[arg(long, default_value_t = 8192, value_parser = value_parser!(u32).range(1..=1 << 16))]
    pub max_num_batched_tokens: u32,

    /// How long each workload and each ceiling is measured. With 0, each is timed once
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = seconds)]
    pub measure_seconds: Duration,

    /// Do not measure the copy bandwidth and the matrix rate, nor give shares of them
    #[arg(long)]
    pub no_ceilings: bool,

    /// Launch the workloads' kernels one by one, without CUDA graphs
    #[arg(long)]
    pub enforce_eager: bool,

    /// A folder of kernel files, and perhaps a tuning.json, that replace those in the binary
    #[arg(long, env = KERNEL_DIR, hide = true, value_name = "DIR")]
    pub kernel_dir: Option<PathBuf>,

    /// One more option for NVRTC, such as --ptxas-options=-O0. Spaces separate several
    #[arg(long, env = NVRTC_OPTIONS, hide = true, allow_hyphen_values = true)]
    pub nvrtc_option: Vec<String>,
}

/// So that nobody takes a server's answers or speed for those of a kernel variant.
pub fn warn_of_ignored_variant() {
    for name in [KERNEL_DIR, NVRTC_OPTIONS].into_iter().filter(|name| env::var_os(name).is_some()) {
        tracing::warn!("{name} is ignored: only `inferrum gpu-check` reads it");
    }
}

#[derive(Clone)]
pub struct Workloads(pub Vec<Workload>);

fn workloads(list: &str) -> Result<Workloads> {
    if list == "none" {
        return Ok(Workloads(Vec::new()));
    }
    list.split(',').map(str::parse).collect::<Result<_>>().map(Workloads)
}

fn quantization(name: &str) -> Result<Quantization> {
    Ok(match name {
        "fp8" => Quantization::Fp8,
        "int8" => Quantization::Int8,
        "int4" => Quantization::Int4,
        _ => bail!("expected fp8, int8 or int4"),
    })
}

fn kv_dtype(name: &str) -> Result<KvDtype> {
    Ok(match name {
        "auto" => KvDtype::Auto,
        "fp8" => KvDtype::Fp8,
        _ => bail!("expected auto or fp8"),
    })
}

fn seconds(text: &str) -> Result<Duration> {
    let seconds = text.parse().ok().filter(|seconds| (0.0..=MAX_MEASURE_SECONDS).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .with_context(|| format!("expected a number from 0 to {MAX_MEASURE_SECONDS}"))
}
