//! The bytes that a step or a kernel must move and the operations that it must do, by counting.

use std::iter::Sum;

use anyhow::{Context, Result};
use inferrum_engine::Step;
use inferrum_model::{FfnSpec, LayerPlan, ModelPlan, Rope};

use crate::abi::CHOICE_BYTES;
use crate::driver::launch::{Gemm, Operation};

const BF16: usize = 2;
const F32: usize = 4;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Cost {
    pub bytes: usize,
    pub flops: usize,
}

impl Sum for Cost {
    fn sum<I: Iterator<Item = Self>>(costs: I) -> Self {
        let add = |a: Self, b: Self| Self { bytes: a.bytes + b.bytes, flops: a.flops + b.flops };
        costs.fold(Self::default(), add)
    }
}

/// The sizes of one layer's work in one step, without padding.
#[derive(Debug, Clone, Copy)]
pub(super) struct Sizes {
    tokens: usize,
    logit_rows: usize,
    vocab: usize,
    hidden: usize,
    /// 0 in a layer with experts.
    intermediate: usize,
    /// The most of any layer, since all share the rotations.
    rotary_dim: usize,
    q_width: usize,
    kv_width: usize,
    /// The tokens of the cache that any query sees.
    keys: usize,
    /// The pairs of a query and a key that it sees.
    scores: usize,
    /// The size of the results that split contexts leave to be merged.
    partial_bytes: usize,
    /// This and the three below are 0 in a dense layer.
    experts: usize,
    expert_width: usize,
    /// The pairs of a token and an expert that it chose.
    choices: usize,
    /// Those that a token chose, as read back from the GPU.
    pub experts_in_use: usize,
}

impl Sizes {
    pub fn new(plan: &ModelPlan, layer: &LayerPlan, step: &Step, partial_bytes: usize) -> Self {
        let attention = &layer.attention;
        let (intermediate, moe) = match layer.ffn.spec() {
            FfnSpec::Mlp(mlp) => (mlp.intermediate_size, None),
            FfnSpec::Moe(moe) => (0, Some(moe)),
        };
        let visible = |position: usize| (position + 1).min(attention.window.unwrap_or(usize::MAX));
        Self {
            tokens: step.num_tokens(),
            logit_rows: step.logit_rows.len(),
            vocab: plan.vocab_size,
            hidden: plan.hidden_size,
            intermediate,
            rotary_dim: plan.ropes().into_iter().map(Rope::dim).max().unwrap_or(0),
            q_width: attention.heads.q_width(),
            kv_width: attention.heads.kv_width(),
            keys: step.spans.iter().map(|span| visible(span.cached) + span.rows.len() - 1).sum(),
            scores: step.positions.iter().map(|&position| visible(position as usize)).sum(),
            partial_bytes,
            experts: moe.map_or(0, |moe| moe.num_experts),
            expert_width: moe.map_or(0, |moe| moe.expert.intermediate_size),
            choices: moe.map_or(0, |moe| moe.top_k * step.num_tokens()),
            experts_in_use: 0,
        }
    }

    fn kv_bytes(&self) -> usize {
        2 * BF16 * self.keys * self.kv_width
    }

    fn attention_flops(&self) -> usize {
        4 * self.scores * self.q_width
    }
}

/// Where a kernel finds most of its input in a real step.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Reads {
    /// What the kernel before it wrote, which is in L2 as far as it fits.
    Activations,
    /// Weights or the KV cache, which no other kernel has touched since the last step.
    ColdMemory,
}

/// A kernel's names, what it reads, and the cost of one launch.
type Row = (&'static [&'static str], Reads, fn(&Sizes) -> Cost);

const KERNELS: &[Row] = &[
    (&["embed"], Reads::Activations, |s| each(s.tokens * s.hidden, 2 * BF16, 1)),
    (&["rotations"], Reads::Activations, |s| each(s.tokens * s.rotary_dim, F32, 1)),
    (&["add_rms_norm"], Reads::Activations, |s| each(s.tokens * s.hidden, 4 * BF16, 5)),
    (&["rms_norm"], Reads::Activations, |s| each(s.tokens * s.hidden, 2 * BF16, 4)),
    (&["rope_and_store"], Reads::Activations, |s| Cost {
        bytes: 2 * BF16 * s.tokens * (s.q_width + 2 * s.kv_width),
        flops: 3 * s.tokens * (s.q_width + s.kv_width),
    }),
    (&["attention"], Reads::ColdMemory, |s| Cost {
        bytes: s.kv_bytes() + 2 * BF16 * s.tokens * s.q_width,
        flops: s.attention_flops(),
    }),
    (&["merge_attention"], Reads::Activations, |s| each(s.partial_bytes / F32, F32, 2)),
    (&["swiglu"], Reads::Activations, |s| each(s.tokens * s.intermediate, 3 * BF16, 5)),
    (&["geglu"], Reads::Activations, |s| each(s.tokens * s.intermediate, 3 * BF16, 9)),
    (&["route"], Reads::Activations, |s| Cost {
        bytes: F32 * s.tokens * s.experts + CHOICE_BYTES * s.choices,
        flops: s.choices * s.experts,
    }),
    (&["group_by_expert"], Reads::Activations, |s| each(s.choices, CHOICE_BYTES + 2 * F32, 0)),
    (&["gate_up_few", "gate_up_many"], Reads::ColdMemory, |s| expert_matrices(s, 2)),
    (&["down_few", "down_many"], Reads::ColdMemory, |s| expert_matrices(s, 1)),
    (&["combine_experts"], Reads::Activations, |s| Cost {
        bytes: BF16 * s.hidden * (s.choices + s.tokens),
        flops: 2 * s.hidden * s.choices,
    }),
    (&["gather_logit_rows"], Reads::Activations, |s| each(s.logit_rows * s.hidden, 2 * BF16, 0)),
    (&["sample"], Reads::Activations, |s| each(s.logit_rows * s.vocab, F32, 1)),
];

fn each(values: usize, bytes: usize, flops: usize) -> Cost {
    Cost { bytes: values * bytes, flops: values * flops }
}

/// A grouped GEMM with `count` matrices of each expert.
fn expert_matrices(sizes: &Sizes, count: usize) -> Cost {
    let &Sizes { hidden, expert_width, choices, experts_in_use, .. } = sizes;
    let weights = count * hidden * expert_width;
    Cost {
        bytes: BF16 * (experts_in_use * weights + choices * (hidden + expert_width)),
        flops: 2 * choices * weights,
    }
}

/// A GEMM counts its padding rows, so that it compares with another library's of the same sizes.
pub(super) fn of_launch(operation: Operation, sizes: &Sizes) -> Result<(Cost, Reads)> {
    match operation {
        Operation::Gemm(Gemm { m, n, k, output_is_f32 }) => {
            let output = m * n * if output_is_f32 { F32 } else { BF16 };
            let cost = Cost { bytes: BF16 * (m + n) * k + output, flops: 2 * m * n * k };
            Ok((cost, Reads::ColdMemory))
        }
        Operation::Kernel { name, .. } => {
            let row = KERNELS.iter().find(|(names, ..)| names.contains(&name));
            let (_, reads, cost) = row.with_context(|| format!("{name} has no row of costs"))?;
            Ok((cost(sizes), *reads))
        }
    }
}

/// What no implementation of a step can avoid: each weight in use and each visible key and value
/// once, the head for logit rows only, and no masked score.
pub(super) fn of_step(layers: &[Sizes]) -> Cost {
    let of_layer = |layer: &Sizes| {
        let mlp = if layer.experts > 0 { layer.experts } else { 3 * layer.intermediate };
        let shared = layer.hidden * (2 * layer.q_width + 2 * layer.kv_width + mlp);
        let expert = 3 * layer.hidden * layer.expert_width;
        Cost {
            bytes: BF16 * (shared + layer.experts_in_use * expert) + layer.kv_bytes(),
            flops: 2 * (layer.tokens * shared + layer.choices * expert) + layer.attention_flops(),
        }
    };
    let head = layers.last().filter(|last| last.logit_rows > 0);
    let head = head.map(|last| each(last.vocab * last.hidden, BF16, 2 * last.logit_rows));
    layers.iter().map(of_layer).chain(head).sum()
}

#[cfg(test)]
mod tests {
    use inferrum_engine::CacheGroup;
    use inferrum_model::Rank;

    use super::*;
    use crate::benchmark::llama::llama_3_1_8b;
    use crate::benchmark::workload::Workload;

    #[test]
    fn the_cost_of_llama_follows_from_its_published_size() {
        const PARAMETERS: usize = 8_030_261_248;
        let plan = llama_3_1_8b().unwrap();
        assert_eq!(plan.weight_bytes(Rank::ALONE), 2 * PARAMETERS);
        let multiplied = PARAMETERS - 128_256 * 4096 - 65 * 4096;
        let step =
            &Workload::Decode { batch: 2, context: 512 }.steps(100, &[CacheGroup::Full], 8192)[0];
        let Cost { bytes, flops } = of_step(&[Sizes::new(&plan, &plan.layers[0], step, 0); 32]);
        assert_eq!(bytes, 2 * multiplied + 2 * 512 * 128 * 1024);
        assert_eq!(flops, 2 * (2 * multiplied + 32 * 2 * 2 * 512 * 4096));
    }
}
