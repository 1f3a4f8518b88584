//! The CUDA back end: bf16 weights, activations and KV cache, with f32 sums.
//!
//! A step is padded to one of a few sizes, its bucket, and written as one packet. A bucket's
//! kernels always have the same grids and arguments, and find all that differs between steps in
//! the packet. So each bucket is captured once as a graph, and a step is an upload, a graph launch
//! and a download.

#![allow(unsafe_code)]

mod attention;
pub mod benchmark;
mod blocks;
pub mod check;
mod device;
mod driver;
mod experts;
mod kernels;
mod loader;
mod packet;
mod panics;
mod program;
mod program_cache;
mod sizing;
mod sources;
mod start;
mod tuning;

pub use blocks::CudaBlocks;
pub use device::{CudaDevice, Options};
pub use driver::{Allocated, Gpu, GpuInfo, OpenError, ask_nccl, set_nccl_defaults};
pub use program::{Compiled, compile};
pub use sizing::KvSize;
pub use sources::Variant;
