// The experts' two grouped GEMMs, on tensor cores. It follows routing.cu.
//
// A piece of work is one tile of places, all of one expert, by some columns of the output. How many
// there are is known only on the device, so a fixed grid of blocks takes them in turn. A block
// streams slices of its rows and of the expert's weights, one below the other, through a ring in
// shared memory:
//
//            <- SLICE ->
//      ROWS |  inputs   |     A warp multiplies its share of the rows by its share of the columns,
//   COLUMNS |  weights  |     16 by 16 at a time.
//
// The host picks the shape by the bucket. Few rows an expert make it a matter of streaming weights,
// which takes many small blocks; many rows, one of arithmetic, which takes large ones.

#include "common.cuh"
#include "moe.cuh"

template <int ROWS_, int COLUMNS_, int SLICE_, int STAGES_, int WARPS_DOWN_>
struct Shape {
  static constexpr int ROWS = ROWS_;
  static constexpr int COLUMNS = COLUMNS_;
  static constexpr int SLICE = SLICE_;
  static constexpr int RING = STAGES_;
  static constexpr int WARPS_DOWN = WARPS_DOWN_;
};

using FewRows = Shape<FEW_ROWS, FEW_ROWS_COLUMNS, 64, 4, 1>;
using ManyRows = Shape<MANY_ROWS, MANY_ROWS_COLUMNS, 32, 3, 2>;

// One block's piece of a GEMM whose rows have DEPTH values.
template <class S, int DEPTH>
class TileGemm {
 public:
  // The two functions give the start of a row of the tile, and of a column's weights.
  template <class InputAt, class WeightsAt>
  DEVICE TileGemm(u32 rows, InputAt input_at, WeightsAt weights_at) : rows_(rows) {
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      const u32 line = line_of(pass);
      sources_[pass] = is_input(pass) ? input_at(min(line, rows - 1)) : weights_at(line - S::ROWS);
    }
    __syncthreads();  // The piece before this one has left the ring.
    Stages<S::RING, LINES * S::SLICE> stages;
#pragma unroll
    for (int slice = 0; slice < S::RING - 1; slice++) {
      fetch(slice, stages.at(slice));
    }
#pragma unroll 1
    for (int slice = 0; slice < SLICES; slice++) {
      wait_for_copies<S::RING - 2>();
      __syncthreads();  // This slice has arrived, and the one before is done with.
      fetch(slice + S::RING - 1, stages.previous());
      multiply(stages.current());
      stages.advance();
    }
  }

  // Calls `use` with a row, a column c that is 0 to 6 past a multiple of 16, and the results at c
  // and c + 1, and at c + 8 and c + 9.
  template <class Use>
  DEVICE void for_each_result(Use use) const {
    const int lane = threadIdx.x % WARP;
#pragma unroll
    for (int i = 0; i < 2 * DOWN; i++) {
      const u32 row = first_row() + i * 8 + lane / 4;
      if (row >= rows_) {
        return;
      }
#pragma unroll
      for (int across = 0; across < ACROSS; across++) {
        const auto& sums = sums_[i / 2][across];
        const int pair = i % 2 * 2;
        use(row, first_column() + across * SQUARE + lane % 4 * 2,
            make_float2(sums[0][pair], sums[0][pair + 1]),
            make_float2(sums[1][pair], sums[1][pair + 1]));
      }
    }
  }

 private:
  static constexpr int LINES = S::ROWS + S::COLUMNS;
  static constexpr int SLICES = (DEPTH + S::SLICE - 1) / S::SLICE;
  static constexpr int SLICE_VECTORS = S::SLICE / VECTOR;
  static constexpr int PASS_LINES = EXPERT_THREADS / SLICE_VECTORS;
  static constexpr int PASSES = LINES / PASS_LINES;
  // A warp's squares.
  static constexpr int DOWN = S::ROWS / S::WARPS_DOWN / SQUARE;
  static constexpr int ACROSS = S::COLUMNS / (EXPERT_THREADS / WARP / S::WARPS_DOWN) / SQUARE;
  static_assert(S::ROWS % PASS_LINES == 0 && S::COLUMNS % PASS_LINES == 0);
  static_assert(S::RING * LINES * S::SLICE * sizeof(bf16) <= EXPERT_SHARED_BYTES);

  static DEVICE int first_row() { return threadIdx.x / WARP % S::WARPS_DOWN * DOWN * SQUARE; }

  static DEVICE int first_column() { return threadIdx.x / WARP / S::WARPS_DOWN * ACROSS * SQUARE; }

  static DEVICE int line_of(int pass) { return pass * PASS_LINES + threadIdx.x / SLICE_VECTORS; }

  static DEVICE bool is_input(int pass) { return pass * PASS_LINES < S::ROWS; }

  // A stage is [vector][line]. Lines are permuted within their eights, so that both the vectors of
  // a line, which arrive together, and those of eight lines, which ldmatrix reads, miss each
  // other's banks. Adding a multiple of 8 lines adds that many vectors.
  static DEVICE int offset(int line, int vector) {
    return (vector * LINES + (line ^ (vector * 8 / SLICE_VECTORS))) * VECTOR;
  }

  // What lies past the tile's rows, or past their end, becomes zeros. No address leaves a row.
  DEVICE void fetch(int slice, bf16* stage) const {
    if (slice < SLICES) {
      const int vector = threadIdx.x % SLICE_VECTORS;
      const u32 depth = slice * S::SLICE + vector * VECTOR;
      const bool is_inside = DEPTH % S::SLICE == 0 || depth < DEPTH;
      bf16* to = stage + offset(line_of(0), vector);
#pragma unroll
      for (int pass = 0; pass < PASSES; pass++) {
        const bool is_wanted = is_inside && (!is_input(pass) || line_of(pass) < rows_);
        copy_async(to + pass * PASS_LINES * VECTOR, sources_[pass] + (is_inside ? depth : 0),
                   is_wanted);
      }
    }
    commit_copies();
  }

  DEVICE void multiply(const bf16* slice) {
    const InSquare left = down_then_across();
    const InSquare right = across_then_down();
#pragma unroll
    for (int vector = 0; vector < SLICE_VECTORS; vector += 2) {
      const bf16* rows = slice + offset(left.row, vector + left.vector) + first_row() * VECTOR;
      const bf16* columns =
          slice + offset(right.row, vector + right.vector) + first_column() * VECTOR;
      u32 inputs[DOWN][4];
#pragma unroll
      for (int down = 0; down < DOWN; down++) {
        load_matrices(inputs[down], rows + down * SQUARE * VECTOR);
      }
#pragma unroll
      for (int across = 0; across < ACROSS; across++) {
        u32 weights[4];
        load_matrices(weights, columns + (S::ROWS + across * SQUARE) * VECTOR);
#pragma unroll
        for (int down = 0; down < DOWN; down++) {
          mma(sums_[down][across][0], inputs[down], weights[0], weights[1]);
          mma(sums_[down][across][1], inputs[down], weights[2], weights[3]);
        }
      }
    }
  }

  u32 rows_;
  const bf16* sources_[PASSES];
  float sums_[DOWN][ACROSS][2][4] = {};
};

DEVICE float activate(float gate, float up) {
  return Swiglu{IS_CLAMPED, SWIGLU_ALPHA, SWIGLU_LIMIT}(gate, up);
}

// Gate, up and the activation. Of every 16 columns, 8 are gates and 8 their ups, so a lane ends up
// with both, and only the activation is written.
template <class S>
DEVICE void gate_up(const Tile* tiles, u32 num_tiles, const u32* rows, const bf16* input,
                    const bf16* weights, const float* bias, bf16* activated) {
  constexpr u32 UNITS = S::COLUMNS / 2;
  constexpr u32 PIECES = (EXPERT_WIDTH + UNITS - 1) / UNITS;
  for (u32 work = blockIdx.x; work < num_tiles * PIECES; work += gridDim.x) {
    const Tile tile = tiles[work / PIECES];
    const auto unit_of = [&](u32 column) {
      return work % PIECES * UNITS + column / SQUARE * 8 + column % 8;
    };
    const auto weight_row = [&](u32 unit, u32 is_up) {
      return tile.expert * 2 * EXPERT_WIDTH +
             (IS_CLAMPED ? 2 * unit + is_up : unit + is_up * EXPERT_WIDTH);
    };
    const TileGemm<S, HIDDEN> gemm(
        tile.places,
        [&](u32 row) { return input + static_cast<u64>(rows[tile.first_place + row]) * HIDDEN; },
        [&](u32 column) {
          const u64 row = weight_row(min(unit_of(column), EXPERT_WIDTH - 1u), column / 8 % 2);
          return weights + row * HIDDEN;
        });
    gemm.for_each_result([&](u32 row, u32 column, float2 gates, float2 ups) {
      const u32 unit = unit_of(column);
      if (EXPERT_WIDTH % UNITS == 0 || unit < EXPERT_WIDTH) {
        const auto of = [&](u32 unit, float gate, float up) {
          return HAS_EXPERT_BIASES
                     ? activate(gate + bias[weight_row(unit, 0)], up + bias[weight_row(unit, 1)])
                     : activate(gate, up);
        };
        bf16* to = activated + static_cast<u64>(tile.first_place + row) * EXPERT_WIDTH + unit;
        *reinterpret_cast<u32*>(to) =
            pack_bf16(of(unit, gates.x, ups.x), of(unit + 1, gates.y, ups.y));
      }
    });
  }
}

template <class S>
DEVICE void down(const Tile* tiles, u32 num_tiles, const bf16* activated, const bf16* weights,
                 const float* bias, bf16* results) {
  constexpr u32 PIECES = (HIDDEN + S::COLUMNS - 1) / S::COLUMNS;
  for (u32 work = blockIdx.x; work < num_tiles * PIECES; work += gridDim.x) {
    const Tile tile = tiles[work / PIECES];
    const u32 first = work % PIECES * S::COLUMNS;
    const TileGemm<S, EXPERT_WIDTH> gemm(
        tile.places,
        [&](u32 row) {
          return activated + static_cast<u64>(tile.first_place + row) * EXPERT_WIDTH;
        },
        [&](u32 column) {
          const u64 row = tile.expert * HIDDEN + min(first + column, HIDDEN - 1u);
          return weights + row * EXPERT_WIDTH;
        });
    const auto write = [&](u32 row, u32 column, float2 pair) {
      if (HIDDEN % S::COLUMNS == 0 || column < HIDDEN) {
        if (HAS_EXPERT_BIASES) {
          pair.x += bias[tile.expert * HIDDEN + column];
          pair.y += bias[tile.expert * HIDDEN + column + 1];
        }
        bf16* to = results + static_cast<u64>(tile.first_place + row) * HIDDEN + column;
        *reinterpret_cast<u32*>(to) = pack_bf16(pair.x, pair.y);
      }
    };
    gemm.for_each_result([&](u32 row, u32 column, float2 left, float2 right) {
      write(row, first + column, left);
      write(row, first + column + 8, right);
    });
  }
}

extern "C" __global__ void __launch_bounds__(EXPERT_THREADS, 1)
    gate_up_few(const Tile* __restrict__ tiles, const u32* __restrict__ num_tiles,
                const u32* __restrict__ rows, const bf16* __restrict__ input,
                const bf16* __restrict__ weights, const float* __restrict__ bias,
                bf16* __restrict__ activated) {
  gate_up<FewRows>(tiles, *num_tiles, rows, input, weights, bias, activated);
}

extern "C" __global__ void __launch_bounds__(EXPERT_THREADS, 1)
    gate_up_many(const Tile* __restrict__ tiles, const u32* __restrict__ num_tiles,
                 const u32* __restrict__ rows, const bf16* __restrict__ input,
                 const bf16* __restrict__ weights, const float* __restrict__ bias,
                 bf16* __restrict__ activated) {
  gate_up<ManyRows>(tiles, *num_tiles, rows, input, weights, bias, activated);
}

extern "C" __global__ void __launch_bounds__(EXPERT_THREADS, 1)
    down_few(const Tile* __restrict__ tiles, const u32* __restrict__ num_tiles,
             const bf16* __restrict__ activated, const bf16* __restrict__ weights,
             const float* __restrict__ bias, bf16* __restrict__ results) {
  down<FewRows>(tiles, *num_tiles, activated, weights, bias, results);
}

extern "C" __global__ void __launch_bounds__(EXPERT_THREADS, 1)
    down_many(const Tile* __restrict__ tiles, const u32* __restrict__ num_tiles,
              const bf16* __restrict__ activated, const bf16* __restrict__ weights,
              const float* __restrict__ bias, bf16* __restrict__ results) {
  down<ManyRows>(tiles, *num_tiles, activated, weights, bias, results);
}
