//! One layer's operations, as a back end has built them, and the order in which they run.

use anyhow::{Result, ensure};

use super::buffers::{AllRanks, Buffers, Pending};
use crate::backend::{Backend, Kernels, Loader};
use crate::cache_layout::LayerPages;
use crate::plan::{Attention, Ffn, Heads, LayerPlan, MlpSpec, Norm, Rope};

/// Whether a pass takes part in the collectives between ranks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Collectives {
    Run,
    /// For a warm-up before the ranks are connected. The experts' results are then meaningless.
    Skip,
}

pub(super) struct Layer<B: Backend> {
    norm_before_attention: B::Norm,
    attention: AttentionBlock<B>,
    norm_after_attention: Option<B::Norm>,
    norm_before_ffn: B::Norm,
    ffn: FfnBlock<B>,
    norm_after_ffn: Option<B::Norm>,
}

struct AttentionBlock<B: Backend> {
    heads: Heads,
    /// An index into the buffers of rotations.
    rope: Option<usize>,
    qkv: B::Linear,
    attention: B::Attention,
    out: B::Linear,
    out_bias: Option<B::Vector>,
}

enum FfnBlock<B: Backend> {
    Mlp(MlpBlock<B>),
    Moe(MoeBlock<B>),
}

struct MlpBlock<B: Backend> {
    spec: MlpSpec,
    gate_up: B::Linear,
    down: B::Linear,
}

struct MoeBlock<B: Backend> {
    num_experts: usize,
    router: B::Linear,
    moe: B::Moe,
}

impl<B: Backend> Layer<B> {
    /// `ropes` are the plan's distinct ones.
    pub fn load(
        loader: &mut impl Loader<B>,
        LayerPlan { norms, attention, ffn }: &LayerPlan,
        ropes: &[&Rope],
        pages: LayerPages,
    ) -> Result<Self> {
        // The bias is added together with the residual, which is too late for that norm.
        ensure!(
            attention.out_bias.is_none() || norms.after_attention.is_none(),
            "a bias on attention's output is not supported together with a norm after it"
        );
        let mut optional = |norm: &Option<Norm>| norm.as_ref().map(|n| loader.norm(n)).transpose();
        Ok(Self {
            norm_after_attention: optional(&norms.after_attention)?,
            norm_after_ffn: optional(&norms.after_ffn)?,
            norm_before_attention: loader.norm(&norms.before_attention)?,
            norm_before_ffn: loader.norm(&norms.before_ffn)?,
            attention: AttentionBlock::load(loader, attention, ropes, pages)?,
            ffn: FfnBlock::load(loader, ffn)?,
        })
    }

    /// Takes the stream from what the layer before left to the delta of its feed-forward network.
    pub fn forward(
        &self,
        kernels: &mut impl Kernels<B>,
        buffers: &mut Buffers<B>,
        pending: Pending<B>,
        collectives: Collectives,
    ) -> Result<()> {
        self.attention.forward(kernels, buffers, pending, &self.norm_before_attention)?;
        if let Some(norm) = &self.norm_after_attention {
            kernels.rms_norm(norm, &mut buffers.stream.delta)?;
        }
        let pending = Pending::Delta(self.attention.out_bias.as_ref());
        match &self.ffn {
            FfnBlock::Mlp(mlp) => mlp.forward(kernels, buffers, pending, &self.norm_before_ffn)?,
            FfnBlock::Moe(moe) => {
                buffers.stream.norm(kernels, pending, &self.norm_before_ffn)?;
                moe.forward(kernels, buffers, collectives)?;
            }
        }
        if let Some(norm) = &self.norm_after_ffn {
            kernels.rms_norm(norm, &mut buffers.stream.delta)?;
        }
        Ok(())
    }
}

impl<B: Backend> AttentionBlock<B> {
    fn load(
        loader: &mut impl Loader<B>,
        plan: &Attention,
        ropes: &[&Rope],
        pages: LayerPages,
    ) -> Result<Self> {
        Ok(Self {
            heads: plan.heads,
            rope: ropes.iter().position(|&rope| Some(rope) == plan.rope.as_ref()),
            qkv: loader.projection(&plan.qkv)?,
            attention: loader.attention(plan, pages)?,
            out: loader.projection(&plan.out)?,
            out_bias: plan.out_bias.as_ref().map(|bias| loader.vector(bias.read()?)).transpose()?,
        })
    }

    fn forward(
        &self,
        kernels: &mut impl Kernels<B>,
        buffers: &mut Buffers<B>,
        pending: Pending<B>,
        norm: &B::Norm,
    ) -> Result<()> {
        let qkv = buffers.qkv.get(self.heads.qkv_width());
        let attended = buffers.attended.get(self.heads.q_width());
        let rotations = self.rope.map(|index| &buffers.rotations[index]);
        buffers.stream.norm_and_matmul(kernels, pending, norm, &self.qkv, qkv)?;
        kernels.rope_and_store(&self.attention, rotations, qkv)?;
        kernels.attention(&self.attention, qkv, attended)?;
        kernels.matmul(attended, &self.out, &mut buffers.stream.delta)
    }
}

impl<B: Backend> FfnBlock<B> {
    fn load(loader: &mut impl Loader<B>, plan: &Ffn) -> Result<Self> {
        Ok(match plan {
            Ffn::Mlp(mlp) => Self::Mlp(MlpBlock {
                spec: mlp.spec,
                gate_up: loader.projection(&mlp.gate_up)?,
                down: loader.projection(&mlp.down)?,
            }),
            Ffn::Moe(moe) => Self::Moe(MoeBlock {
                num_experts: moe.spec.num_experts,
                router: loader.linear(&moe.router)?,
                moe: loader.moe(moe)?,
            }),
        })
    }
}

impl<B: Backend> MlpBlock<B> {
    fn forward(
        &self,
        kernels: &mut impl Kernels<B>,
        buffers: &mut Buffers<B>,
        pending: Pending<B>,
        norm: &B::Norm,
    ) -> Result<()> {
        let gate_up = buffers.gate_up.get(2 * self.spec.intermediate_size);
        let activated = buffers.activated.get(self.spec.intermediate_size);
        let stream = &mut buffers.stream;
        stream.norm_and_matmul(kernels, pending, norm, &self.gate_up, gate_up)?;
        kernels.activate_and_matmul(self.spec, gate_up, activated, &self.down, &mut stream.delta)
    }
}

impl<B: Backend> MoeBlock<B> {
    /// Where ranks share the experts, each one runs its own experts on the tokens of all.
    fn forward(
        &self,
        kernels: &mut impl Kernels<B>,
        buffers: &mut Buffers<B>,
        collectives: Collectives,
    ) -> Result<()> {
        let logits = buffers.router_logits.get(self.num_experts);
        let stream = &mut buffers.stream;
        match (&mut buffers.all_ranks, collectives) {
            (None, _) => self.run_experts(kernels, &stream.normed, logits, &mut stream.delta),
            (Some(AllRanks { input, output }), Collectives::Skip) => {
                self.run_experts(kernels, input, logits, output)
            }
            (Some(AllRanks { input, output }), Collectives::Run) => {
                kernels.all_gather(&stream.normed, input)?;
                self.run_experts(kernels, input, logits, output)?;
                kernels.reduce_scatter(output, &mut stream.delta)
            }
        }
    }

    fn run_experts(
        &self,
        kernels: &mut impl Kernels<B>,
        input: &B::Buffer,
        logits: &mut B::Buffer,
        output: &mut B::Buffer,
    ) -> Result<()> {
        kernels.matmul(input, &self.router, logits)?;
        kernels.route(&self.moe, logits)?;
        kernels.experts(&self.moe, input, output)
    }
}
