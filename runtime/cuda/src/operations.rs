//! A layer's operations with their weights, and the buffers between them, on the device.
//!
//! An operation holds its spec and not its kernels, which are still being compiled while the
//! weights load.

use std::sync::Arc;

use inferrum_model::{AttentionSpec, Backend, KvScales, LayerPages, MoeSpec, NormSpec, Rows};

use crate::driver::{Address, DeviceMemory, Fp8Gemm};
use crate::tiles::TileFormat;

pub(crate) struct Cuda;

impl Backend for Cuda {
    type Buffer = Buffer;
    type Vector = Vector;
    type Linear = Matrix;
    type Norm = Norm;
    type Attention = Attention;
    type Moe = Moe;
}

/// In f32.
pub(crate) type Vector = DeviceMemory;

/// Null for a vector that the model does not have.
pub(crate) fn address_of<'a>(vector: impl Into<Option<&'a Vector>>) -> Address {
    vector.into().map_or(0, DeviceMemory::address)
}

/// Row-major.
pub(crate) struct Buffer {
    pub memory: DeviceMemory,
    pub rows: Rows,
    /// With padding, which only logits can need.
    pub width: usize,
    /// Otherwise bf16.
    pub is_f32: bool,
}

pub(crate) struct Matrix {
    pub memory: DeviceMemory,
    /// With the rows of zeros that pad it.
    pub outputs: usize,
    pub inputs: usize,
    pub storage: Storage,
}

/// How a matrix is held, which decides the GEMM that multiplies it.
pub(crate) enum Storage {
    /// Row-major, for cuBLAS and for experts.cu.
    Bf16,
    /// Packed, for packed.cu.
    Tiles { format: TileFormat, row_scales: Vector },
    /// Row-major, for cuBLASLt. The GEMM's input must be quantized too.
    Fp8 { gemm: Arc<Fp8Gemm>, scales: Vector },
}

pub(crate) struct Norm {
    pub spec: NormSpec,
    pub weight: Vector,
}

pub(crate) struct Attention {
    pub spec: AttentionSpec,
    pub pages: LayerPages,
    pub qkv_bias: Option<Vector>,
    pub qk_norm: Option<Vector>,
    pub sinks: Option<Vector>,
    pub kv_scales: KvScales,
}

/// The matrices and biases are those of the rank's own experts, one expert after another. If
/// `gate_up` is packed, its gates and ups alternate whatever the activation, and so do their biases.
pub(crate) struct Moe {
    pub spec: MoeSpec,
    pub router_bias: Option<Vector>,
    pub gate_up: Matrix,
    pub gate_up_bias: Option<Vector>,
    pub down: Matrix,
    pub down_bias: Option<Vector>,
}
