//! Dense GEMMs, by cuBLAS.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use cudarc::cublas::result::{self, CublasError};
use cudarc::cublas::sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
use cudarc::cublas::sys::cudaDataType::{CUDA_R_16BF, CUDA_R_32F};
use cudarc::cublas::sys::{self, cublasComputeType_t, cublasGemmAlgo_t, cublasMath_t};

use super::launch::{Gemm, Operands, Operation, issue_or_record};
use super::memory::DeviceMemory;
use super::stream::Stream;

/// What NVIDIA recommends from Hopper on. Without one of its own, cuBLAS allocates in each graph.
pub(crate) const WORKSPACE_BYTES: usize = 32 << 20;

pub(crate) struct Blas {
    handle: sys::cublasHandle_t,
    workspace: DeviceMemory,
    stream: Arc<Stream>,
}

// SAFETY: a handle is not tied to a thread, and not being `Sync` it has one user at a time.
unsafe impl Send for Blas {}

/// `out = input · weightsᵀ`, all row-major, with `input` and `weights` in bf16.
pub(crate) struct Matmul<'a> {
    pub input: &'a DeviceMemory,
    pub weights: &'a DeviceMemory,
    pub out: &'a DeviceMemory,
    pub out_is_f32: bool,
    pub rows: usize,
    pub inputs: usize,
    pub outputs: usize,
}

impl Blas {
    pub fn new(stream: &Arc<Stream>) -> Result<Self> {
        let workspace = DeviceMemory::new(stream.gpu(), WORKSPACE_BYTES, "cuBLAS")?;
        let handle = result::create_handle().map_err(failed("start cuBLAS"))?;
        let blas = Self { handle, workspace, stream: Arc::clone(stream) };
        // Otherwise the parts of a split sum may be added in bf16.
        let math = cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
        // SAFETY: `blas` keeps the stream and the workspace. Setting a stream resets the workspace.
        let set_up = || unsafe {
            result::set_stream(handle, stream.handle.cast())?;
            let workspace = blas.workspace.address() as *mut _;
            sys::cublasSetWorkspace_v2(handle, workspace, WORKSPACE_BYTES).result()?;
            sys::cublasSetMathMode(handle, math).result()
        };
        set_up().map_err(failed("set up cuBLAS"))?;
        Ok(blas)
    }

    pub fn multiply(&self, matmul: &Matmul) -> Result<()> {
        let &Matmul { input, weights, out, out_is_f32, rows, inputs, outputs } = matmul;
        let (out_type, out_size) = if out_is_f32 { (CUDA_R_32F, 4) } else { (CUDA_R_16BF, 2) };
        let m = i32::try_from(outputs)?;
        let n = i32::try_from(rows)?;
        let k = i32::try_from(inputs)?;
        let operands = [
            weights.range(0, outputs * inputs * 2),
            input.range(0, rows * inputs * 2),
            out.range(0, rows * outputs * out_size),
        ];
        let gemm = Gemm {
            m: rows,
            n: outputs,
            k: inputs,
            output_is_f32: out_is_f32,
            operands: Operands::Bf16,
            weight_bytes: outputs * inputs * 2,
        };
        let handle = self.handle;
        issue_or_record(Operation::Gemm(gemm), operands, move |[weights, input, out]| {
            let one = 1.0_f32;
            let zero = 0.0_f32;
            // cuBLAS is column-major, so to it this is outᵀ = weights · inputᵀ.
            // SAFETY: the three ranges are checked, and the two factors are read before it returns.
            unsafe {
                result::gemm_ex(
                    handle,
                    CUBLAS_OP_T,
                    CUBLAS_OP_N,
                    m,
                    n,
                    k,
                    (&raw const one).cast(),
                    weights as *const _,
                    CUDA_R_16BF,
                    k,
                    input as *const _,
                    CUDA_R_16BF,
                    k,
                    (&raw const zero).cast(),
                    out as *mut _,
                    out_type,
                    m,
                    cublasComputeType_t::CUBLAS_COMPUTE_32F,
                    cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
                )
            }
            .map_err(failed("multiply with cuBLAS"))
        })
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once.
        self.stream.gpu().release(|| unsafe { result::destroy_handle(self.handle) });
    }
}

fn failed(action: &str) -> impl Fn(CublasError) -> anyhow::Error {
    move |error| anyhow!("cannot {action}: {:?}", error.0)
}
