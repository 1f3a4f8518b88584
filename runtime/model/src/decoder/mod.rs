//! The forward pass, written once for every plan and every back end.

mod buffers;
mod layer;

use anyhow::Result;

use self::buffers::{Buffers, Pending};
pub use self::layer::Collectives;
use self::layer::Layer;
use crate::backend::{Backend, Kernels, Loader};
use crate::plan::{Ffn, Linear, ModelPlan};
use crate::rank::Rank;

/// A model on a device, with every buffer that a forward pass needs.
pub struct Decoder<B: Backend> {
    embedding: B::Linear,
    embedding_scale: f32,
    /// The frequencies of each distinct RoPE. A pass works out their rotations once for all layers.
    ropes: Vec<B::Vector>,
    layers: Vec<Layer<B>>,
    /// The index of the first layer of each kind.
    warm_up_layers: Vec<usize>,
    final_norm: B::Norm,
    /// Absent when the embedding serves as the head too.
    head: Option<B::Linear>,
    buffers: Buffers<B>,
}

impl<B: Backend> Decoder<B> {
    pub fn load(loader: &mut impl Loader<B>, plan: &ModelPlan, rank: Rank) -> Result<Self> {
        let ropes = plan.ropes();
        let mut layers = Vec::new();
        for (layer, pages) in plan.layers.iter().zip(plan.cache_layout().layers) {
            layers.push(Layer::load(loader, layer, &ropes, pages)?);
        }
        let frequencies = ropes.iter().map(|rope| loader.vector(rope.frequencies.to_vec()));
        Ok(Self {
            ropes: frequencies.collect::<Result<_>>()?,
            embedding: loader.linear(&plan.embedding)?,
            embedding_scale: plan.embedding_scale,
            layers,
            warm_up_layers: first_of_each_kind(plan),
            final_norm: loader.norm(&plan.final_norm)?,
            head: plan.head.as_ref().map(|head| loader.linear(head)).transpose()?,
            buffers: Buffers::allocate(loader, plan, rank)?,
        })
    }

    /// Runs the step that `kernels` holds, from its tokens to its samples.
    pub fn forward(&mut self, kernels: &mut impl Kernels<B>) -> Result<()> {
        self.run(kernels, 0..self.layers.len(), Collectives::Run)
    }

    /// A pass through one layer of each kind. It has every operation and shape of a whole pass.
    pub fn warm_up(
        &mut self,
        kernels: &mut impl Kernels<B>,
        collectives: Collectives,
    ) -> Result<()> {
        self.run(kernels, self.warm_up_layers.clone(), collectives)
    }

    fn run(
        &mut self,
        kernels: &mut impl Kernels<B>,
        layers: impl IntoIterator<Item = usize>,
        collectives: Collectives,
    ) -> Result<()> {
        let buffers = &mut self.buffers;
        kernels.embed(&self.embedding, self.embedding_scale, &mut buffers.stream.residual)?;
        for (frequencies, rotations) in self.ropes.iter().zip(&mut buffers.rotations) {
            kernels.rotations(frequencies, rotations)?;
        }
        for index in layers {
            let pending = if index == 0 { Pending::Nothing } else { Pending::Delta(None) };
            self.layers[index].forward(kernels, buffers, pending, collectives)?;
        }
        buffers.stream.norm(kernels, Pending::Delta(None), &self.final_norm)?;
        kernels.gather_logit_rows(&buffers.stream.normed, &mut buffers.logit_inputs)?;
        let head = self.head.as_ref().unwrap_or(&self.embedding);
        kernels.matmul(&buffers.logit_inputs, head, &mut buffers.logits)?;
        kernels.sample(&buffers.logits)
    }

    pub fn embedding(&self) -> &B::Linear {
        &self.embedding
    }

    /// The logits of the last pass.
    pub fn logits(&self) -> &B::Buffer {
        &self.buffers.logits
    }
}

fn first_of_each_kind(plan: &ModelPlan) -> Vec<usize> {
    let mut kinds = Vec::new();
    let mut firsts = Vec::new();
    for (index, layer) in plan.layers.iter().enumerate() {
        // A matrix's packing decides which library or kernel multiplies it.
        let mut matrices = vec![&layer.attention.qkv, &layer.attention.out];
        match &layer.ffn {
            Ffn::Mlp(mlp) => matrices.extend([&mlp.gate_up, &mlp.down]),
            Ffn::Moe(moe) => matrices.push(&moe.router),
        }
        let packings: Vec<_> = matrices.into_iter().map(Linear::packing).collect();
        let kind = (layer.attention.spec(), layer.ffn.spec(), packings);
        if !kinds.contains(&kind) {
            kinds.push(kind);
            firsts.push(index);
        }
    }
    firsts
}
