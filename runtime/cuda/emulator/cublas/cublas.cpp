// cuBLAS's exported functions.
#include <algorithm>
#include <set>
#include <span>

#include "common/driver_services.h"
#include "common/handles.h"
#include "common/settings.h"
#include "cublas/api.h"
#include "cublas/gemm.h"
#include "cublas/rules.h"

using namespace emulator;

namespace {

// What a handle holds.
struct State {
  int device = 0;
  CUstream stream = nullptr;
  std::span<char> workspace;
  std::set<GemmShape> shapes_issued;
};

auto& states() {
  static auto& states = *new Handles<cublasHandle_t, State, CUBLAS_STATUS_NOT_INITIALIZED>;
  return states;
}

std::shared_ptr<State> find_state(const char* symbol, cublasHandle_t handle) {
  auto state = states().get(handle);
  require_current(symbol, state->device);
  return state;
}

// `count` vectors of `length` values, whose starts are `stride` apart.
void check_matrix(int device, char name, const void* start, size_t value_bytes, int count,
                  int length, int stride) {
  if (stride < std::max(length, 1)) {
    refuse(CUBLAS_STATUS_INVALID_VALUE, format("the leading dimension of %c is too small", name));
  }
  if (count == 0 || length == 0) {
    return;
  }
  const size_t values = static_cast<size_t>(count - 1) * stride + length;
  if (reinterpret_cast<uintptr_t>(start) % value_bytes != 0 ||
      !load_driver()->is_device_range(device, start, values * value_bytes)) {
    refuse(CUBLAS_STATUS_INVALID_VALUE,
           format("%c is misaligned, or not within an allocation of this device", name));
  }
}

}  // namespace

cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) {
  const char* symbol = __func__;
  return call(symbol, CUBLAS_STATUS_ALLOC_FAILED, [&] {
    const auto state = std::make_shared<State>();
    state->device = start_library(symbol);
    *handle = states().add(state);
  });
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle) {
  const char* symbol = __func__;
  return call(symbol, CUBLAS_STATUS_INTERNAL_ERROR, [&] {
    states().get(handle);
    require(load_driver()->prepare_to_free(symbol) == CUDA_SUCCESS, CUBLAS_STATUS_INTERNAL_ERROR);
    states().remove(handle);
  });
}

cublasStatus_t cublasGetProperty(libraryPropertyType property, int* value) {
  return call(__func__, CUBLAS_STATUS_INVALID_VALUE, [&] {
    require(property == MAJOR_VERSION || property == MINOR_VERSION, CUBLAS_STATUS_INVALID_VALUE,
            "only the major and minor versions are emulated");
    const int version = settings().toolkit_version;
    *value = property == MAJOR_VERSION ? major_version(version) : minor_version(version);
  });
}

cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, CUstream stream) {
  return call(__func__, CUBLAS_STATUS_NOT_INITIALIZED, [&] {
    const auto state = states().get(handle);
    state->stream = stream;
    state->workspace = {};
  });
}

cublasStatus_t cublasSetWorkspace_v2(cublasHandle_t handle, void* workspace, size_t bytes) {
  const char* symbol = __func__;
  return call(symbol, CUBLAS_STATUS_INVALID_VALUE, [&] {
    const auto state = find_state(symbol, handle);
    check_workspace(state->device, workspace, bytes);
    state->workspace = {static_cast<char*>(workspace), bytes};
  });
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  return call(__func__, CUBLAS_STATUS_INVALID_VALUE, [&] {
    // Sums are in float32 throughout, which every mode allows.
    states().get(handle);
    const int base = mode & ~CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
    require(base >= CUBLAS_DEFAULT_MATH && base <= CUBLAS_TF32_TENSOR_OP_MATH,
            CUBLAS_STATUS_INVALID_VALUE, "unknown mode");
  });
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t a_operation,
                            cublasOperation_t b_operation, int m, int n, int k, const void* alpha,
                            const void* a, cudaDataType a_type, int lda, const void* b,
                            cudaDataType b_type, int ldb, const void* beta, void* c,
                            cudaDataType c_type, int ldc, cublasComputeType_t compute_type,
                            cublasGemmAlgo_t algorithm) {
  const char* symbol = __func__;
  return call(symbol, CUBLAS_STATUS_EXECUTION_FAILED, [&] {
    const auto state = find_state(symbol, handle);
    require(a_operation == CUBLAS_OP_T && b_operation == CUBLAS_OP_N, CUBLAS_STATUS_NOT_SUPPORTED,
            "only A transposed times B is emulated");
    require(a_type == CUDA_R_16BF && b_type == CUDA_R_16BF &&
                (c_type == CUDA_R_16BF || c_type == CUDA_R_32F) &&
                compute_type == CUBLAS_COMPUTE_32F,
            CUBLAS_STATUS_NOT_SUPPORTED, "only bf16 times bf16, summed in float32, is emulated");
    require(algorithm == CUBLAS_GEMM_DEFAULT || algorithm == CUBLAS_GEMM_DEFAULT_TENSOR_OP,
            CUBLAS_STATUS_NOT_SUPPORTED, "only the default algorithm is emulated");
    require(m >= 0 && n >= 0 && k >= 0, CUBLAS_STATUS_INVALID_VALUE, "a size is negative");
    const bool c_is_bf16 = c_type == CUDA_R_16BF;
    check_matrix(state->device, 'A', a, sizeof(bf16), m, k, lda);
    check_matrix(state->device, 'B', b, sizeof(bf16), n, k, ldb);
    check_matrix(state->device, 'C', c, c_is_bf16 ? sizeof(bf16) : sizeof(float), n, m, ldc);
    check_capture(symbol, state->device, state->stream, state->workspace, state->shapes_issued,
                  {m, n, k, c_type});

    const Gemm gemm = {
        .m = static_cast<size_t>(m),
        .n = static_cast<size_t>(n),
        .k = static_cast<size_t>(k),
        .alpha = *static_cast<const float*>(alpha),
        .beta = *static_cast<const float*>(beta),
        .a = static_cast<const bf16*>(a),
        .lda = static_cast<size_t>(lda),
        .b = static_cast<const bf16*>(b),
        .ldb = static_cast<size_t>(ldb),
        .c = c,
        .ldc = static_cast<size_t>(ldc),
        .c_is_bf16 = c_is_bf16,
    };
    const auto work = [gemm, workspace = state->workspace] {
      scribble(workspace);
      multiply(gemm);
    };
    require(load_driver()->enqueue(symbol, state->stream, work, nullptr) == CUDA_SUCCESS,
            CUBLAS_STATUS_EXECUTION_FAILED);
  });
}
