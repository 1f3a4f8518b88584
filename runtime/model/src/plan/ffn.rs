//! A layer's feed-forward network: a gated MLP, or a mixture of experts (MoE) that are such MLPs.

use super::weights::{Linear, Vector};
use crate::rank::{Rank, Shard};
use crate::weights::Tensor;

#[derive(Debug, Clone)]
pub enum Ffn {
    Mlp(Mlp),
    Moe(Moe),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum FfnSpec {
    Mlp(MlpSpec),
    Moe(MoeSpec),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Activation {
    /// `silu(gate) * up`. All the gates come first.
    Swiglu,
    /// `gelu(gate) * up`, in the tanh approximation. All the gates come first.
    Geglu,
    /// `gate * sigmoid(alpha * gate) * (up + 1)`, with the gate at most `limit` and `up` within it.
    /// Gates and ups alternate.
    ClampedSwiglu { alpha: f32, limit: f32 },
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct MlpSpec {
    pub intermediate_size: usize,
    pub activation: Activation,
}

#[derive(Debug, Clone)]
pub struct Mlp {
    pub spec: MlpSpec,
    pub gate_up: Linear,
    pub down: Linear,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct MoeSpec {
    pub hidden_size: usize,
    pub num_experts: usize,
    /// How many experts a token goes to.
    pub top_k: usize,
    /// Whether the softmax is over the chosen experts alone, and not over all.
    pub renormalize: bool,
    /// Whether the router and the experts' GEMMs have biases.
    pub has_biases: bool,
    pub expert: MlpSpec,
}

#[derive(Debug, Clone)]
pub struct Moe {
    pub spec: MoeSpec,
    pub router: Linear,
    pub router_bias: Option<Vector>,
    experts: Vec<Expert>,
}

#[derive(Debug, Clone)]
pub struct Expert {
    pub gate_up: Linear,
    pub gate_up_bias: Option<Vector>,
    pub down: Linear,
    pub down_bias: Option<Vector>,
}

impl Ffn {
    pub fn spec(&self) -> FfnSpec {
        match self {
            Self::Mlp(mlp) => FfnSpec::Mlp(mlp.spec),
            Self::Moe(moe) => FfnSpec::Moe(moe.spec),
        }
    }

    /// With the router, if there is one.
    pub(super) fn linears(&self) -> Vec<&Linear> {
        match self {
            Self::Mlp(mlp) => vec![&mlp.gate_up, &mlp.down],
            Self::Moe(moe) => {
                let experts = moe.experts.iter().flat_map(|expert| [&expert.gate_up, &expert.down]);
                [&moe.router].into_iter().chain(experts).collect()
            }
        }
    }

    /// Without the router.
    pub(super) fn projections_mut(&mut self) -> Vec<&mut Linear> {
        match self {
            Self::Mlp(mlp) => vec![&mut mlp.gate_up, &mut mlp.down],
            Self::Moe(moe) => moe
                .experts
                .iter_mut()
                .flat_map(|expert| [&mut expert.gate_up, &mut expert.down])
                .collect(),
        }
    }

    pub(super) fn tensors(&self) -> Vec<&Tensor> {
        match self {
            Self::Mlp(mlp) => mlp.gate_up.parts.iter().chain(&mlp.down.parts).collect(),
            Self::Moe(moe) => {
                let bias = moe.router_bias.iter().flat_map(|bias| &bias.parts);
                let experts = moe.experts.iter().flat_map(Expert::tensors);
                moe.router.parts.iter().chain(bias).chain(experts).collect()
            }
        }
    }
}

impl Moe {
    /// Shards the experts' weights by expert.
    pub fn new(
        spec: MoeSpec,
        router: Linear,
        router_bias: Option<Vector>,
        mut experts: Vec<Expert>,
    ) -> Self {
        for (index, expert) in experts.iter_mut().enumerate() {
            let shard = Shard::Expert { index, num_experts: spec.num_experts };
            expert.tensors_mut().for_each(|tensor| tensor.shard = shard);
        }
        Self { spec, router, router_bias, experts }
    }

    pub fn experts_on(&self, rank: Rank) -> &[Expert] {
        &self.experts[rank.experts(self.spec.num_experts)]
    }
}

impl Expert {
    pub fn without_biases(gate_up: Linear, down: Linear) -> Self {
        Self { gate_up, gate_up_bias: None, down, down_bias: None }
    }

    fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        let biases = self.gate_up_bias.iter().chain(&self.down_bias).flat_map(|bias| &bias.parts);
        self.gate_up.parts.iter().chain(&self.down.parts).chain(biases)
    }

    fn tensors_mut(&mut self) -> impl Iterator<Item = &mut Tensor> {
        let biases = self.gate_up_bias.iter_mut().chain(&mut self.down_bias);
        let matrices = self.gate_up.parts.iter_mut().chain(&mut self.down.parts);
        matrices.chain(biases.flat_map(|bias| &mut bias.parts))
    }
}
