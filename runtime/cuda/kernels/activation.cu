// The gated activations between a dense MLP's two GEMMs. An input row is the gates followed by the
// up projections. Block x works on row x, and padding rows are computed like any other.

#include "common.cuh"

template <class Activation>
DEVICE void activate(const bf16* gate_up, bf16* out, Activation of_gate) {
  const int column = (blockIdx.y * ROW_THREADS + threadIdx.x) * VECTOR;
  if (column >= INTERMEDIATE) {
    return;
  }
  const bf16* from = gate_up + start_of_row(2 * INTERMEDIATE) + column;
  const Vector gate = load(from);
  Vector up = load(from + INTERMEDIATE);
#pragma unroll
  for (int i = 0; i < VECTOR; i++) {
    up.at[i] *= of_gate(gate.at[i]);
  }
  store(out + start_of_row(INTERMEDIATE) + column, up);
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS, MIN_ROW_BLOCKS)
    swiglu(const bf16* __restrict__ gate_up, bf16* __restrict__ out) {
  activate(gate_up, out, [](float x) { return sigmoid_times(x, x); });
}

// GELU in the tanh approximation. It is x (1 + tanh(u)) / 2, which equals x sigmoid(2u).
extern "C" __global__ void __launch_bounds__(ROW_THREADS, MIN_ROW_BLOCKS)
    geglu(const bf16* __restrict__ gate_up, bf16* __restrict__ out) {
  activate(gate_up, out, [](float x) {
    constexpr float SQRT_2_OVER_PI = 0.7978845608028654f;
    const float u = SQRT_2_OVER_PI * (x + 0.044715f * x * x * x);
    return sigmoid_times(2 * u, x);
  });
}
