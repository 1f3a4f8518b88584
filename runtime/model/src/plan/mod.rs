//! A model as plain data: the operations of each layer, with their weights.
//!
//! A *spec* is an operation without its weights. Layers with equal specs share kernels and buffers.
//! Nothing here, and nothing that reads a plan, knows which family it came from.

mod attention;
mod ffn;
mod norm;
mod weights;

use anyhow::{Result, ensure};
use inferrum_engine::TokenId;

pub use self::attention::{
    Attention, AttentionSpec, Heads, KvDtype, KvScales, QkNorm, QueryScaling, Rope,
};
pub use self::ffn::{Activation, Expert, Ffn, FfnSpec, Mlp, MlpSpec, Moe, MoeSpec};
pub use self::norm::{Norm, NormSpec, Norms};
pub use self::weights::{Linear, Vector};
use crate::cache_layout::CacheLayout;
use crate::load_error::LoadError;
use crate::rank::Rank;
use crate::weights::{Quantization, Tensor};

#[derive(Debug, Clone)]
pub struct ModelPlan {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub max_positions: usize,
    pub eos_tokens: Vec<TokenId>,
    pub embedding: Linear,
    pub embedding_scale: f32,
    pub layers: Vec<LayerPlan>,
    /// Multiplies each block's output before that is added to the residual.
    pub residual_scale: f32,
    pub final_norm: Norm,
    /// Absent when the embedding serves as the head too.
    pub head: Option<Linear>,
    /// Choices that follow from flags and change the keys, as `name=value`. Two servers of one
    /// checkpoint can exchange KV blocks only if these agree.
    pub kv_choices: Vec<String>,
    /// What was decided or left out while the plan was built, for the log.
    pub notes: Vec<String>,
}

#[derive(Debug, Clone)]
pub struct LayerPlan {
    pub norms: Norms,
    pub attention: Attention,
    pub ffn: Ffn,
}

impl ModelPlan {
    /// Each distinct spec once, in the order of the layers. So do the next four.
    pub fn norm_specs(&self) -> Vec<NormSpec> {
        let norms = self.layers.iter().flat_map(|layer| layer.norms.iter());
        distinct(norms.chain([&self.final_norm]).map(|norm| norm.spec))
    }

    pub fn attention_specs(&self) -> Vec<AttentionSpec> {
        distinct(self.layers.iter().map(|layer| layer.attention.spec()))
    }

    pub fn ropes(&self) -> Vec<&Rope> {
        distinct(self.layers.iter().filter_map(|layer| layer.attention.rope.as_ref()))
    }

    pub fn mlp_specs(&self) -> Vec<MlpSpec> {
        distinct(self.layers.iter().filter_map(|layer| match &layer.ffn {
            Ffn::Mlp(mlp) => Some(mlp.spec),
            Ffn::Moe(_) => None,
        }))
    }

    pub fn moe_specs(&self) -> Vec<MoeSpec> {
        distinct(self.layers.iter().filter_map(|layer| match &layer.ffn {
            Ffn::Mlp(_) => None,
            Ffn::Moe(moe) => Some(moe.spec),
        }))
    }

    /// If so, its ranks take part in collectives in every step, and must run in lockstep.
    pub fn has_experts(&self) -> bool {
        !self.moe_specs().is_empty()
    }

    /// What each of `count` ranks is to the others. Those of a dense model are each alone.
    pub fn ranks(&self, count: usize) -> Result<Vec<Rank>> {
        let Some(fewest) = self.moe_specs().iter().map(|spec| spec.num_experts).min() else {
            return Ok(vec![Rank::ALONE; count]);
        };
        ensure!(
            count <= fewest,
            LoadError::Flag(format!(
                "{count} ranks cannot share {fewest} experts; lower --attention-dp"
            ))
        );
        Ok((0..count).map(|index| Rank { index, count }).collect())
    }

    pub fn cache_layout(&self) -> CacheLayout {
        let specs = self.layers.iter().map(|layer| layer.attention.spec().cache());
        CacheLayout::new(&specs.collect::<Vec<_>>())
    }

    /// The memory that one rank's weights take.
    pub fn weight_bytes(&self, rank: Rank) -> usize {
        let held = self.tensors().filter(|tensor| tensor.shard.is_on(rank));
        held.map(Tensor::bytes).fold(0, usize::saturating_add)
    }

    /// The same for all of `ranks` together.
    pub fn total_weight_bytes(&self, ranks: usize) -> usize {
        let bytes = (0..ranks).map(|index| self.weight_bytes(Rank { index, count: ranks }));
        bytes.fold(0, usize::saturating_add)
    }

    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        let layers = self.layers.iter().flat_map(|LayerPlan { attention, ffn, .. }| {
            [&attention.qkv, &attention.out].into_iter().chain(ffn.linears())
        });
        [&self.embedding].into_iter().chain(&self.head).chain(layers)
    }

    /// The matrices of the layers, but for routers. These are what a quantizer packs.
    pub(crate) fn projections_mut(&mut self) -> impl Iterator<Item = &mut Tensor> {
        let linears = self.layers.iter_mut().flat_map(|LayerPlan { attention, ffn, .. }| {
            [&mut attention.qkv, &mut attention.out].into_iter().chain(ffn.projections_mut())
        });
        linears.flat_map(|linear| &mut linear.parts)
    }

    /// Leaves routers as they are, and an embedding unless it is the head too: a step reads only a
    /// few of its rows.
    pub(crate) fn quantize(&mut self, quantization: Quantization) {
        self.kv_choices.push(format!("quantization={quantization:?}").to_lowercase());
        self.projections_mut().for_each(|tensor| tensor.quantize(quantization));
        if let Some(quantization) = quantization.of_the_head() {
            let head = self.head.as_mut().unwrap_or(&mut self.embedding);
            head.parts.iter_mut().for_each(|tensor| tensor.quantize(quantization));
        }
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        let tables = [&self.embedding].into_iter().chain(&self.head).flat_map(|table| &table.parts);
        let layers = self.layers.iter().flat_map(LayerPlan::tensors);
        tables.chain(layers).chain(&self.final_norm.weight.parts)
    }
}

impl LayerPlan {
    fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        let norms = self.norms.iter().flat_map(|norm| &norm.weight.parts);
        norms.chain(self.attention.tensors()).chain(self.ffn.tensors())
    }
}

/// A model has only a few distinct specs, and they hold floats, so they are compared and not hashed.
fn distinct<T: PartialEq>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut distinct = Vec::new();
    for item in items {
        if !distinct.contains(&item) {
            distinct.push(item);
        }
    }
    distinct
}
