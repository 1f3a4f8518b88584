//! Grouped-query attention (GQA) over the paged KV cache.

use std::sync::Arc;

use inferrum_engine::{BLOCK_SIZE, CacheGroup};

use super::weights::{Linear, Vector};
use crate::cache_layout::CacheSpec;
use crate::weights::Tensor;

#[derive(Debug, Clone)]
pub struct Attention {
    pub heads: Heads,
    /// With a sliding window, a token sees this many keys, its own included.
    pub window: Option<usize>,
    /// Multiplies the dot product of a query and a key.
    pub score_scale: f32,
    pub rope: Option<Rope>,
    pub query_scaling: Option<QueryScaling>,
    /// Its outputs are the queries, then the keys, then the values.
    pub qkv: Linear,
    pub qkv_bias: Option<Vector>,
    pub qk_norm: Option<QkNorm>,
    /// For each query head, the score of a key that every token sees and whose value is zero.
    pub sinks: Option<Vector>,
    pub kv_dtype: KvDtype,
    pub kv_scales: KvScales,
    pub out: Linear,
    pub out_bias: Option<Vector>,
}

/// How the cache holds keys and values.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum KvDtype {
    /// In the back end's own 16-bit format.
    #[default]
    Auto,
    /// As E4M3, saturated.
    Fp8,
}

/// An FP8 cache holds each key and value divided by its scale.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct KvScales {
    pub key: f32,
    pub value: f32,
}

impl KvDtype {
    pub fn size(self) -> usize {
        match self {
            Self::Auto => 2,
            Self::Fp8 => 1,
        }
    }
}

impl KvScales {
    pub const ONE: Self = Self { key: 1.0, value: 1.0 };
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Heads {
    pub query: usize,
    pub kv: usize,
    pub dim: usize,
}

/// Rotary position embeddings, over the leading dimensions of each query and key head.
#[derive(Debug, Clone, PartialEq)]
pub struct Rope {
    /// In radians per position. Dimension `i` pairs with dimension `i + frequencies.len()`.
    pub frequencies: Arc<[f32]>,
    /// The factor by which a rotation also lengthens its dimensions.
    pub amplitude: f32,
}

/// An RMS norm of each query head and each key head.
#[derive(Debug, Clone)]
pub struct QkNorm {
    pub epsilon: f32,
    /// The weights for a query head, then those for a key head.
    pub weights: Vector,
}

/// Lengthens queries as the context grows, which keeps attention sharp.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct QueryScaling {
    pub beta: f32,
    /// The factor changes once in this many positions.
    pub interval: usize,
}

/// All that a back end's kernels depend on. Layers with the same spec share them.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct AttentionSpec {
    pub heads: Heads,
    pub window: Option<usize>,
    /// It includes the square of RoPE's amplitude, so back ends rotate without one.
    pub score_scale: f32,
    /// The leading dimensions of a head that RoPE turns: all, some or none.
    pub rotary_dim: usize,
    /// Multiplies the other dimensions of queries and keys, to take the amplitude out of them again.
    pub unrotated_scale: f32,
    pub query_scaling: Option<QueryScaling>,
    pub has_qkv_bias: bool,
    /// Present if the layer has a [`QkNorm`].
    pub qk_norm_epsilon: Option<f32>,
    pub has_sinks: bool,
    pub kv_dtype: KvDtype,
}

impl Attention {
    pub fn spec(&self) -> AttentionSpec {
        let amplitude = self.rope.as_ref().map_or(1.0, |rope| rope.amplitude);
        AttentionSpec {
            heads: self.heads,
            window: self.window,
            score_scale: self.score_scale * amplitude.powi(2),
            rotary_dim: self.rope.as_ref().map_or(0, Rope::dim),
            unrotated_scale: amplitude.recip(),
            query_scaling: self.query_scaling,
            has_qkv_bias: self.qkv_bias.is_some(),
            qk_norm_epsilon: self.qk_norm.as_ref().map(|norm| norm.epsilon),
            has_sinks: self.sinks.is_some(),
            kv_dtype: self.kv_dtype,
        }
    }

    pub(super) fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        let qk_norm = self.qk_norm.iter().map(|norm| &norm.weights);
        let vectors = qk_norm.chain(&self.qkv_bias).chain(&self.sinks).chain(&self.out_bias);
        let matrices = self.qkv.parts.iter().chain(&self.out.parts);
        matrices.chain(vectors.flat_map(|vector| &vector.parts))
    }
}

impl AttentionSpec {
    pub fn cache(&self) -> CacheSpec {
        CacheSpec {
            group: self.window.map_or(CacheGroup::Full, CacheGroup::Window),
            page_bytes: BLOCK_SIZE * 2 * self.heads.kv_width() * self.kv_dtype.size(),
        }
    }
}

impl Heads {
    /// The width of all query heads together.
    pub fn q_width(self) -> usize {
        self.query * self.dim
    }

    /// The width of all key heads together, and of all value heads.
    pub fn kv_width(self) -> usize {
        self.kv * self.dim
    }

    pub fn qkv_width(self) -> usize {
        self.q_width() + 2 * self.kv_width()
    }

    /// How many query heads share a KV head.
    pub fn gqa_ratio(self) -> usize {
        self.query / self.kv
    }
}

impl Rope {
    /// How many of a head's dimensions it turns.
    pub fn dim(&self) -> usize {
        2 * self.frequencies.len()
    }
}

impl QueryScaling {
    pub fn factor(self, position: u32) -> f32 {
        1.0 + self.beta * ((position as usize / self.interval) as f32).ln_1p()
    }
}
