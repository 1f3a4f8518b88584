//! Checks of the kernels on the GPU at hand, against plain loops on the CPU.
//!
//! Their inputs are fixed and their bounds follow from bf16's precision, so a sound GPU passes
//! whatever the model's shape.

mod attention;
mod collectives;
mod experts;
mod model;
mod rig;
mod rowwise;
mod sampling;
mod sampling_oracle;
mod selection;

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use inferrum_engine::Limits;
use inferrum_model::{Config, Device, Rank, Weights};
use serde::Serialize;
use serde_json::{Value, json};

pub(crate) use self::collectives::Probe;
use self::rig::{Depth, Rig};
pub use self::selection::Selection;
use crate::driver::{Gpu, Stream};
use crate::panics::catch_panic;
use crate::program::{Cubin, Program};
use crate::sources::Variant;

/// One node's.
const MOST_RANKS: usize = 8;

type KernelCheck = fn(&mut Rig) -> Result<()>;

const KERNEL_CHECKS: [(&str, KernelCheck); 9] = [
    ("embed", rowwise::embed),
    ("add_rms_norm", rowwise::add_rms_norm),
    ("matmul", rowwise::matmul),
    ("rope_and_store", attention::rope_and_store),
    ("attention", attention::attention),
    ("swiglu", rowwise::swiglu),
    ("experts", experts::experts),
    ("gather_logit_rows", rowwise::gather_logit_rows),
    ("sample", sampling::sample),
];

/// Starts another back end on a model, to compare with.
pub type Reference = fn(&Config, &Weights, Limits) -> Result<Box<dyn Device>>;

#[derive(Debug, Serialize)]
pub struct Outcome {
    pub name: &'static str,
    pub shape: String,
    /// What was wrong, if anything.
    pub failure: Option<String>,
}

/// The part that every start can afford, on the very kernels that are about to serve.
pub(crate) fn at_start(
    stream: &Arc<Stream>,
    program: &Arc<Program>,
    config: &Config,
    rank: Rank,
) -> Result<()> {
    let started = Instant::now();
    let mut rig = Rig::new(stream, program, config, rank, Depth::Quick)?;
    for (name, check) in kernel_checks(config) {
        check(&mut rig).with_context(|| {
            format!("the GPU failed the start-up check of {name} (run `inferrum gpu-check`)")
        })?;
    }
    tracing::info!("the GPU's kernels agree with the CPU, checked in {:.0?}", started.elapsed());
    Ok(())
}

/// Reads `all`, `none`, or a list of groups and kernels with commas between.
pub fn parse_selection(list: &str) -> Result<Selection> {
    Selection::parse(list, &KERNEL_CHECKS.map(|(name, _)| name))
}

fn kernel_checks(config: &Config) -> impl Iterator<Item = (&'static str, KernelCheck)> {
    KERNEL_CHECKS.into_iter().filter(|&(name, _)| name != "experts" || config.has_experts())
}

/// The checks of `gpu-check`. None that fails keeps a later one from running.
pub struct Checks<'a> {
    pub gpu: &'a Gpu,
    pub variant: &'a Variant,
    pub selection: &'a Selection,
    pub reference: Reference,
}

/// Takes the name and the result of a check.
type Report<'a> = &'a mut dyn FnMut(&'static str, Result<()>);

impl Checks<'_> {
    /// Every kernel at many sizes, and then whole models, each in a few awkward shapes. Last, the
    /// check that a server would make at its start with `model`.
    pub fn on_one_gpu(&self, model: &Config, report: &mut impl FnMut(Outcome)) -> Result<()> {
        let selection = self.selection;
        for config in &shapes()? {
            let mut kernels: Vec<_> = kernel_checks(config).collect();
            kernels.push(("last block", attention::last_block));
            kernels.retain(|(name, _)| selection.has_kernel(name));
            if kernels.is_empty() && !selection.models {
                continue;
            }
            self.in_shape(config, "", report, |cubin, report| {
                // The middle one of three ranks, if it has experts.
                let rank = config.ranks(3)?[1];
                let checked = self.kernels(config, cubin, rank, Depth::Thorough, &kernels, report);
                if selection.models {
                    model::check(self.gpu, config, cubin, self.reference, report);
                }
                checked
            });
        }
        if selection.start_up {
            let kernels: Vec<_> = kernel_checks(model).collect();
            self.in_shape(model, ", at start-up", report, |cubin, report| {
                self.kernels(model, cubin, Rank::ALONE, Depth::Quick, &kernels, report)
            });
        }
        Ok(())
    }

    /// A model with experts on up to `MOST_RANKS` GPUs, if there are several. If it fails, it may
    /// leave them waiting in a collective, so it should be the last use of them.
    pub fn over_nccl(&self, report: &mut impl FnMut(Outcome)) -> Result<()> {
        let ranks = self.gpu.info().visible_gpus.min(MOST_RANKS);
        if self.selection.nccl && ranks > 1 {
            let config = &shapes()?.pop().context("there is no shape")?;
            self.in_shape(config, "", report, |cubin, report| {
                report("experts over NCCL", model::check_ranks(self.gpu, ranks, config, cubin));
                Ok(())
            });
        }
        Ok(())
    }

    /// Compiles for a shape and runs `checks`. What keeps them from running is a failed check too.
    fn in_shape(
        &self,
        config: &Config,
        remark: &str,
        report: &mut impl FnMut(Outcome),
        checks: impl FnOnce(&Cubin, Report) -> Result<()>,
    ) {
        let Config { family, num_heads, num_kv_heads, head_dim, .. } = config;
        let shape = format!("{family:?}, {num_heads}/{num_kv_heads} heads of {head_dim}{remark}");
        let mut report = |name, result: Result<()>| {
            let failure = result.err().map(|error| format!("{error:#}"));
            report(Outcome { name, shape: shape.clone(), failure });
        };
        let run = || checks(&Cubin::build(self.gpu.info(), config, self.variant)?, &mut report);
        if let Err(error) = catch_panic(run) {
            report("set-up", Err(error));
        }
    }

    fn kernels(
        &self,
        config: &Config,
        cubin: &Cubin,
        rank: Rank,
        depth: Depth,
        checks: &[(&'static str, KernelCheck)],
        report: Report,
    ) -> Result<()> {
        self.gpu.bind()?;
        let stream = Arc::new(Stream::new(self.gpu)?);
        let program = Arc::new(Program::load(self.gpu, config, cubin)?);
        let mut rig = Rig::new(&stream, &program, config, rank, depth)?;
        for (name, check) in checks {
            report(name, catch_panic(|| check(&mut rig)));
        }
        Ok(())
    }
}

/// Both head sizes. Groups that divide no tile, of one, and wider than a warp's queries. Widths
/// that leave threads idle or need a second turn, vocabularies that fill no vector, and every
/// feature of a family.
fn shapes() -> Result<Vec<Config>> {
    let shape = |(sizes, mut config): ([usize; 6], Value)| {
        let names = [
            "num_attention_heads",
            "num_key_value_heads",
            "head_dim",
            "hidden_size",
            "intermediate_size",
            "vocab_size",
        ];
        names.into_iter().zip(sizes).for_each(|(name, size)| config[name] = size.into());
        config["num_hidden_layers"] = 2.into();
        Config::parse(config.as_object().context("a config is an object")?)
    };
    let qwen = json!({
        "model_type": "qwen3_moe", "num_experts": 5, "num_experts_per_tok": 4,
        "moe_intermediate_size": 72, "mlp_only_layers": [0], "use_sliding_window": true,
        "sliding_window": 150,
    });
    let gpt_oss = json!({
        "model_type": "gpt_oss", "num_local_experts": 37, "num_experts_per_tok": 3,
        "sliding_window": 41, "swiglu_limit": 1.5,
    });
    [
        ([6, 2, 64, 72, 2056, 66_003], json!({"model_type": "llama", "rope_theta": 500_000})),
        ([11, 11, 128, 2056, 40, 77], json!({"model_type": "llama"})),
        ([18, 1, 128, 136, 88, 1001], qwen),
        ([5, 1, 64, 200, 104, 301], gpt_oss),
    ]
    .map(shape)
    .into_iter()
    .collect()
}
