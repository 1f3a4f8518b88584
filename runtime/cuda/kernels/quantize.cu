// Quantizes rows of bf16 for a GEMM in FP8. It serves attention's output, of which no block of the
// attention kernel sees a whole row. Norms and activations quantize what they write themselves.

#include "common.cuh"
#include "fp8_row.cuh"

#if HAS_FP8_KERNELS
extern "C" __global__ void __launch_bounds__(WHOLE_ROW_THREADS, 1)
    quantize(const bf16* __restrict__ rows, u8* __restrict__ codes, float* __restrict__ scales,
             u64 scale_copies, u64 scale_stride) {
  Fp8Row<ROW_WIDTH, WHOLE_ROW_THREADS> row;
  row.fill([&](int column) { return load(rows + start_of_row(ROW_WIDTH) + column); });
  row.write({codes, scales, scale_copies, scale_stride});
}
#endif
