//! Where a plan gets its tensors.

use anyhow::Result;

use super::tensor::Tensor;

pub(crate) trait TensorSource {
    fn contains(&self, name: &str) -> bool;

    /// The tensor of that name. It is an error if it has another shape.
    fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor>;

    /// The same for a stack of matrices that is stored as MXFP4.
    fn mxfp4(&self, name: &str, shape: [usize; 3]) -> Result<Tensor>;
}

/// Makes up whichever tensor is asked for. No value is drawn before it is read.
pub(crate) struct RandomTensors;

impl TensorSource for RandomTensors {
    fn contains(&self, _: &str) -> bool {
        false
    }

    fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        Ok(Tensor::random(name, shape))
    }

    fn mxfp4(&self, name: &str, shape: [usize; 3]) -> Result<Tensor> {
        self.tensor(name, &shape)
    }
}
