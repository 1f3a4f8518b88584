//! The kernels in kernels/, compiled for one model's shape and one GPU.

use std::path::Path;

use anyhow::{Result, ensure};
use inferrum_engine::{BLOCK_SIZE, MAX_TOP_LOGPROBS};
use inferrum_model::{Activation, Config, Mixture};

use crate::attention::{Merge, NO_WINDOW, WorkItem};
pub use crate::driver::nvrtc::Compiled;
use crate::driver::{Geometry, Gpu, GpuInfo, Kernel, Module, nvrtc};
use crate::experts::{CHOICE_BYTES, Group, MAX_RANKS, TILE_BYTES};
use crate::packet::{Adjustment, LogitRow, Sampled, TokenRow};
use crate::program_cache;
use crate::sources::Variant;
use crate::tuning::{Tuning, WARP};

/// bf16 values in the 16 bytes that kernels read and write at once.
pub(crate) const VECTOR: usize = 8;
/// Far above any model's, and far below what would overflow a grid or a piece of the loader.
const MAX_WIDTH: usize = 1 << 17;
pub(crate) const ROW: Geometry = Geometry { threads: 256, shared_bytes: 32 };
const SAMPLE: Geometry = Geometry { threads: 1024, shared_bytes: 9 << 10 };
/// It has a thread and two counters for each expert.
const GROUPING: Geometry = Geometry { threads: 1024, shared_bytes: 8 << 10 };
/// Each lane of a warp keeps one choice.
const MAX_EXPERTS_PER_TOKEN: usize = WARP;
const ARCHITECTURE_OPTION: &str = "--gpu-architecture=";

/// Names what the kernels cannot run.
pub(crate) fn check_shape(config: &Config) -> Result<()> {
    let &Config { head_dim, hidden_size, intermediate_size, .. } = config;
    ensure!(
        matches!(head_dim, 64 | 128),
        "head_dim {head_dim} is not supported on CUDA, only 64 and 128"
    );
    let mut expert_width = VECTOR;
    if let Some(Mixture { num_experts, per_token, intermediate_size, .. }) = config.mixture {
        ensure!(
            num_experts <= GROUPING.threads && per_token <= MAX_EXPERTS_PER_TOKEN,
            "{per_token} of {num_experts} experts are not supported on CUDA, only up to {MAX_EXPERTS_PER_TOKEN} of {}",
            GROUPING.threads
        );
        expert_width = intermediate_size;
    }
    for (name, size) in [
        ("the experts' intermediate size", expert_width),
        ("hidden_size", hidden_size),
        ("intermediate_size", intermediate_size),
        ("num_attention_heads × head_dim", config.q_width()),
    ] {
        ensure!(
            size % VECTOR == 0 && size <= MAX_WIDTH,
            "{name} {size} is not supported on CUDA, only multiples of {VECTOR} up to {MAX_WIDTH}"
        );
    }
    Ok(())
}

/// The width of a row of logits. cuBLAS has its fast kernels only for rows that stay aligned.
pub(crate) fn padded(width: usize) -> usize {
    width.next_multiple_of(VECTOR)
}

/// The size of one query's partial result.
pub(crate) fn partial_bytes(config: &Config) -> usize {
    (config.head_dim + VECTOR) * size_of::<f32>()
}

fn attention_geometry(config: &Config, tuning: &Tuning) -> Geometry {
    let ring = tuning.stages * tuning.tile_keys * config.head_dim * size_of::<u16>();
    let partials = tuning.tile_queries * partial_bytes(config);
    let shared_bytes = tuning.attention_shared_bytes.unwrap_or(ring.max(partials));
    Geometry { threads: tuning.attention_threads, shared_bytes }
}

fn options(config: &Config, architecture: i32, variant: &Variant) -> Vec<String> {
    let Variant { tuning, nvrtc_options, .. } = variant;
    let mut integers = vec![
        ("HIDDEN", config.hidden_size),
        ("INTERMEDIATE", config.intermediate_size),
        ("HEADS", config.num_heads),
        ("KV_HEADS", config.num_kv_heads),
        ("HEAD_DIM", config.head_dim),
        ("VOCAB", config.vocab_size),
        ("VOCAB_STRIDE", padded(config.vocab_size)),
        ("HAS_QKV_BIAS", config.has_qkv_bias.into()),
        ("HAS_OUT_BIAS", config.has_out_bias.into()),
        ("HAS_QK_NORM", config.has_qk_norm.into()),
        ("HAS_SINKS", config.has_sinks.into()),
        ("HAS_WINDOW", config.window().is_some().into()),
        ("NO_WINDOW", NO_WINDOW),
        ("BLOCK_SIZE", BLOCK_SIZE),
        ("MAX_TOP_LOGPROBS", MAX_TOP_LOGPROBS.into()),
        ("ROW_THREADS", ROW.threads),
        ("SAMPLE_THREADS", SAMPLE.threads),
        ("SAMPLE_SHARED_BYTES", SAMPLE.shared_bytes),
        ("ATTENTION_THREADS", tuning.attention_threads),
        ("ATTENTION_SHARED_BYTES", attention_geometry(config, tuning).shared_bytes),
        ("ATTENTION_BLOCKS_PER_SM", tuning.attention_blocks_per_sm),
        ("STAGES", tuning.stages),
        ("TILE_KEYS", tuning.tile_keys),
        ("TILE_QUERIES", tuning.tile_queries),
        // The kernels assert that their structs have these sizes.
        ("TOKEN_ROW_BYTES", size_of::<TokenRow>()),
        ("LOGIT_ROW_BYTES", size_of::<LogitRow>()),
        ("WORK_ITEM_BYTES", size_of::<WorkItem>()),
        ("MERGE_BYTES", size_of::<Merge>()),
        ("ADJUSTMENT_BYTES", size_of::<Adjustment>()),
        ("SAMPLED_BYTES", size_of::<Sampled>()),
        ("PARTIAL_BYTES", partial_bytes(config)),
    ];
    let mut floats = vec![
        ("EMBEDDING_SCALE", config.embedding_scale),
        ("RESIDUAL_SCALE", config.residual_scale),
        ("NORM_EPSILON", config.norm_epsilon),
        // The softmax works in base 2.
        ("SCORE_SCALE", std::f32::consts::LOG2_E * config.score_scale),
    ];
    if let Some(mixture) = config.mixture {
        let (is_clamped, alpha, limit) = match mixture.activation {
            Activation::Swiglu => (false, 1.0, f32::MAX),
            Activation::ClampedSwiglu { alpha, limit } => (true, alpha, limit),
        };
        floats.extend([("SWIGLU_ALPHA", alpha), ("SWIGLU_LIMIT", limit)]);
        integers.extend([
            ("EXPERTS", mixture.num_experts),
            ("EXPERTS_STRIDE", padded(mixture.num_experts)),
            ("EXPERTS_PER_TOKEN", mixture.per_token),
            ("EXPERT_WIDTH", mixture.intermediate_size),
            ("RENORMALIZE", mixture.renormalize.into()),
            ("HAS_EXPERT_BIASES", mixture.has_biases.into()),
            ("IS_CLAMPED", is_clamped.into()),
            ("MAX_RANKS", MAX_RANKS),
            ("GROUPING_THREADS", GROUPING.threads),
            ("EXPERT_THREADS", tuning.expert_threads),
            ("EXPERT_SHARED_BYTES", tuning.expert_shared_bytes),
            ("FEW_ROWS", tuning.few_rows),
            ("FEW_ROWS_COLUMNS", tuning.few_rows_columns),
            ("MANY_ROWS", tuning.many_rows),
            ("MANY_ROWS_COLUMNS", tuning.many_rows_columns),
            ("GROUP_BYTES", size_of::<Group>()),
            ("CHOICE_BYTES", CHOICE_BYTES),
            ("TILE_BYTES", TILE_BYTES),
        ]);
    }
    let mut options = vec![
        "--std=c++17".to_owned(),
        "--generate-line-info".to_owned(),
        "--ptxas-options=-v".to_owned(),
    ];
    options.extend(integers.iter().map(|(name, value)| format!("-D{name}={value}")));
    options.extend(floats.iter().map(|(name, value)| format!("-D{name}={value:e}f")));
    // A variant may name its own, such as sm_90a, and NVRTC takes only one.
    if !nvrtc_options.iter().any(|option| option.starts_with(ARCHITECTURE_OPTION)) {
        options.push(format!("{ARCHITECTURE_OPTION}sm_{architecture}"));
    }
    options.extend_from_slice(nvrtc_options);
    options
}

/// Compiles every kernel for the model, and for a GPU such as `sm_90`. The log has each kernel's
/// registers and spills.
pub fn compile(config: &Config, architecture: i32) -> Result<Compiled> {
    compile_variant(config, architecture, &Variant::default())
}

fn compile_variant(config: &Config, architecture: i32, variant: &Variant) -> Result<Compiled> {
    check_shape(config)?;
    let (main, files) = variant.sources(config);
    nvrtc::compile(&main, &files, &options(config, architecture, variant))
}

/// Machine code that is known to be whole.
pub(crate) struct Cubin {
    code: Vec<u8>,
    tuning: Tuning,
}

impl Cubin {
    /// From NVRTC. It does not use the GPU.
    pub fn build(gpu: &GpuInfo, config: &Config, variant: &Variant) -> Result<Self> {
        let Compiled { cubin, log } = compile_variant(config, gpu.architecture(), variant)?;
        tracing::debug!("compiled the kernels: {log}");
        Ok(Self { code: cubin, tuning: variant.tuning })
    }

    /// The binary's own kernels, from the `cache` folder if it has them. No variant goes there.
    pub fn obtain(gpu: &GpuInfo, config: &Config, cache: Option<&Path>) -> Result<Self> {
        let own = Variant::default();
        let build = || Self::build(gpu, config, &own);
        let Some(folder) = cache else { return build() };
        let options = options(config, gpu.architecture(), &own);
        let inputs = format!("{:?}", (&gpu.name, gpu.nvrtc.version, options, own.sources(config)));
        let code = program_cache::get_or_build(folder, &inputs, || Ok(build()?.code))?;
        Ok(Self { code, tuning: own.tuning })
    }
}

pub(crate) struct Program {
    /// What it was compiled with.
    pub tuning: Tuning,
    pub embed: Kernel<6>,
    pub add_rms_norm: Kernel<5>,
    pub rope_and_store: Kernel<6>,
    pub swiglu: Kernel<2>,
    pub gather_logit_rows: Kernel<3>,
    pub attention: Kernel<7>,
    pub merge_attention: Kernel<4>,
    pub sample: Kernel<6>,
    pub experts: Option<ExpertProgram>,
}

pub(crate) struct ExpertProgram {
    pub route: Kernel<4>,
    pub group_by_expert: Kernel<5>,
    pub gate_up_few: Kernel<7>,
    pub gate_up_many: Kernel<7>,
    pub down_few: Kernel<6>,
    pub down_many: Kernel<6>,
    pub combine: Kernel<3>,
}

impl Program {
    pub fn load(gpu: &Gpu, config: &Config, cubin: &Cubin) -> Result<Self> {
        // SAFETY: a `Cubin` is NVRTC's output, or a copy that matched its checksum.
        let module = unsafe { Module::load(gpu, &cubin.code) }?;
        let tuning = &cubin.tuning;
        let expert =
            Geometry { threads: tuning.expert_threads, shared_bytes: tuning.expert_shared_bytes };
        let attention = attention_geometry(config, tuning);
        let experts = || {
            anyhow::Ok(ExpertProgram {
                route: module.kernel("route", ROW)?,
                group_by_expert: module.kernel("group_by_expert", GROUPING)?,
                gate_up_few: module.kernel("gate_up_few", expert)?,
                gate_up_many: module.kernel("gate_up_many", expert)?,
                down_few: module.kernel("down_few", expert)?,
                down_many: module.kernel("down_many", expert)?,
                combine: module.kernel("combine_experts", ROW)?,
            })
        };
        Ok(Self {
            tuning: *tuning,
            experts: config.has_experts().then(experts).transpose()?,
            embed: module.kernel("embed", ROW)?,
            add_rms_norm: module.kernel("add_rms_norm", ROW)?,
            rope_and_store: module.kernel("rope_and_store", ROW)?,
            swiglu: module.kernel("swiglu", ROW)?,
            gather_logit_rows: module.kernel("gather_logit_rows", ROW)?,
            attention: module.kernel("attention", attention)?,
            merge_attention: module
                .kernel("merge_attention", Geometry { shared_bytes: 0, ..attention })?,
            sample: module.kernel("sample", SAMPLE)?,
        })
    }

    /// How many attention work items the GPU runs at once. Each takes a block for each KV head.
    pub fn wave(&self, config: &Config) -> usize {
        (self.attention.resident_blocks / config.num_kv_heads).max(1)
    }
}
