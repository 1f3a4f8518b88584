//! RMS norms.

use super::weights::Vector;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct NormSpec {
    pub width: usize,
    pub epsilon: f32,
}

#[derive(Debug, Clone)]
pub struct Norm {
    pub spec: NormSpec,
    pub weight: Vector,
}

/// The norms of a layer's two blocks.
#[derive(Debug, Clone)]
pub struct Norms {
    pub before_attention: Norm,
    /// Applied to the block's output, before that is added to the residual.
    pub after_attention: Option<Norm>,
    pub before_ffn: Norm,
    pub after_ffn: Option<Norm>,
}

impl Norms {
    pub fn iter(&self) -> impl Iterator<Item = &Norm> {
        let before = [&self.before_attention, &self.before_ffn];
        before.into_iter().chain(&self.after_attention).chain(&self.after_ffn)
    }
}
