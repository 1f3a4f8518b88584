//! Weights before they are loaded: where they are, and how they are encoded.

mod checkpoint;
mod names;
mod source;
mod storage;
mod tensor;

pub use checkpoint::{Checkpoint, WEIGHTS_FILE, WEIGHTS_INDEX_FILE, shard_names};
pub(crate) use names::{EMBEDDING, FINAL_NORM, HEAD, LAYERS};
pub(crate) use source::{RandomTensors, TensorSource};
pub use tensor::{Dtype, Encoding, Tensor};
