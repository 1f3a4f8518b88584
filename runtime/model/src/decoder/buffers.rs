//! The activations of a forward pass. They are allocated once, and all layers share them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use crate::backend::{Backend, Delta, Kernels, Loader, Rows};
use crate::plan::ModelPlan;
use crate::rank::Rank;

pub(super) struct Buffers<B: Backend> {
    pub stream: ResidualStream<B>,
    /// One for each distinct RoPE.
    pub rotations: Vec<B::Buffer>,
    pub qkv: ByWidth<B>,
    pub attended: ByWidth<B>,
    pub gate_up: ByWidth<B>,
    pub activated: ByWidth<B>,
    pub router_logits: ByWidth<B>,
    /// Present only if several ranks share the experts.
    pub all_ranks: Option<AllRanks<B>>,
    pub logit_inputs: B::Buffer,
    pub logits: B::Buffer,
}

/// A block reads `normed` and writes `delta`. The next norm adds that to the residual, so the
/// addition needs no kernel of its own.
pub(super) struct ResidualStream<B: Backend> {
    pub residual: B::Buffer,
    pub normed: B::Buffer,
    pub delta: B::Buffer,
    delta_scale: f32,
}

/// The tokens of every rank, and what this rank's experts make of them.
pub(super) struct AllRanks<B: Backend> {
    pub input: B::Buffer,
    pub output: B::Buffer,
}

/// One buffer for each width that some layer needs.
pub(super) struct ByWidth<B: Backend>(BTreeMap<usize, B::Buffer>);

impl<B: Backend> Buffers<B> {
    pub fn allocate(loader: &mut impl Loader<B>, plan: &ModelPlan, rank: Rank) -> Result<Self> {
        let hidden = plan.hidden_size;
        let heads = || plan.attention_specs().into_iter().map(|spec| spec.heads);
        let inner = || plan.mlp_specs().into_iter().map(|spec| spec.intermediate_size);
        let experts = plan.moe_specs().into_iter().map(|spec| spec.num_experts);
        let mut for_tokens = |width| loader.buffer(Rows::Tokens, width);
        Ok(Self {
            stream: ResidualStream {
                residual: for_tokens(hidden)?,
                normed: for_tokens(hidden)?,
                delta: for_tokens(hidden)?,
                delta_scale: plan.residual_scale,
            },
            qkv: ByWidth::new(heads().map(|heads| heads.qkv_width()), &mut for_tokens)?,
            attended: ByWidth::new(heads().map(|heads| heads.q_width()), &mut for_tokens)?,
            gate_up: ByWidth::new(inner().map(|inner| 2 * inner), &mut for_tokens)?,
            activated: ByWidth::new(inner(), &mut for_tokens)?,
            router_logits: ByWidth::new(experts, |width| loader.f32_buffer(Rows::AllRanks, width))?,
            rotations: plan
                .ropes()
                .iter()
                .map(|rope| loader.f32_buffer(Rows::Tokens, rope.dim()))
                .collect::<Result<_>>()?,
            all_ranks: if plan.has_experts() && rank.count > 1 {
                let input = loader.buffer(Rows::AllRanks, hidden)?;
                Some(AllRanks { input, output: loader.buffer(Rows::AllRanks, hidden)? })
            } else {
                None
            },
            logit_inputs: loader.buffer(Rows::Logits, hidden)?,
            logits: loader.f32_buffer(Rows::Logits, plan.vocab_size)?,
        })
    }
}

/// What the block before has left to be added to the residual.
pub(super) enum Pending<'a, B: Backend> {
    /// The first block follows the embedding.
    Nothing,
    /// With the bias of the GEMM that wrote it.
    Delta(Option<&'a B::Vector>),
}

impl<'a, B: Backend> Pending<'a, B> {
    fn delta(self, values: &'a B::Buffer, scale: f32) -> Option<Delta<'a, B>> {
        match self {
            Self::Nothing => None,
            Self::Delta(bias) => Some(Delta { values, bias, scale }),
        }
    }
}

impl<B: Backend> ResidualStream<B> {
    pub fn norm(
        &mut self,
        kernels: &mut impl Kernels<B>,
        pending: Pending<B>,
        norm: &B::Norm,
    ) -> Result<()> {
        let delta = pending.delta(&self.delta, self.delta_scale);
        kernels.add_rms_norm(&mut self.residual, delta, norm, &mut self.normed)
    }

    /// For a block that begins with one GEMM.
    pub fn norm_and_matmul(
        &mut self,
        kernels: &mut impl Kernels<B>,
        pending: Pending<B>,
        norm: &B::Norm,
        weights: &B::Linear,
        out: &mut B::Buffer,
    ) -> Result<()> {
        let delta = pending.delta(&self.delta, self.delta_scale);
        kernels.norm_and_matmul(&mut self.residual, delta, norm, &mut self.normed, weights, out)
    }
}

impl<B: Backend> ByWidth<B> {
    fn new(
        widths: impl Iterator<Item = usize>,
        mut allocate: impl FnMut(usize) -> Result<B::Buffer>,
    ) -> Result<Self> {
        let widths: BTreeSet<_> = widths.collect();
        let buffers = widths.into_iter().map(|width| Ok((width, allocate(width)?)));
        buffers.collect::<Result<_>>().map(Self)
    }

    pub fn get(&mut self, width: usize) -> &mut B::Buffer {
        self.0.get_mut(&width).expect("every width in the plan has a buffer")
    }
}
