//! The weights of an operation, found and checked but not yet read.

use anyhow::Result;

use crate::weights::Tensor;

/// The matrix of a linear layer, with a row for each output.
#[derive(Debug, Clone)]
pub struct Linear {
    /// Projections of the same input, to be fused: the first one's rows go on top.
    pub parts: Vec<Tensor>,
}

impl Linear {
    pub fn inputs(&self) -> usize {
        self.parts.first().map_or(0, |part| part.columns)
    }

    pub fn outputs(&self) -> usize {
        self.parts.iter().map(|part| part.rows).sum()
    }
}

impl From<Tensor> for Linear {
    fn from(tensor: Tensor) -> Self {
        Self { parts: vec![tensor] }
    }
}

/// A bias or a norm's weight: the values of `parts`, end to end, as `(value + offset) * scale`.
#[derive(Debug, Clone)]
pub struct Vector {
    pub parts: Vec<Tensor>,
    pub offset: f32,
    pub scale: f32,
}

impl Vector {
    pub fn new(parts: Vec<Tensor>) -> Self {
        Self { parts, offset: 0.0, scale: 1.0 }
    }

    pub fn read(&self) -> Result<Vec<f32>> {
        let mut values = Vec::new();
        for part in &self.parts {
            values.extend(part.read_f32(0, part.rows)?);
        }
        Ok(values.into_iter().map(|value| (value + self.offset) * self.scale).collect())
    }
}

impl From<Tensor> for Vector {
    fn from(tensor: Tensor) -> Self {
        Self::new(vec![tensor])
    }
}
