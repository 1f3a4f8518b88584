// Chooses each token's experts, groups the choices by expert, and adds up the experts' results.

#include "common.cuh"
#include "moe.cuh"
#include "ranking.cuh"

// A warp has one row, with the logits in its registers. Lane k keeps the k-th choice.
extern "C" __global__ void __launch_bounds__(ROW_THREADS, 1)
    route(const MoeBatch* __restrict__ batch, const float* __restrict__ all_logits,
          const float* __restrict__ bias, Choice* __restrict__ choices) {
  constexpr int PER_LANE = (EXPERTS + WARP - 1) / WARP;
  static_assert(EXPERTS_PER_TOKEN <= WARP);
  const u32 row = (blockIdx.x * ROW_THREADS + threadIdx.x) / WARP;
  const u32 lane = threadIdx.x % WARP;
  if (row >= batch->ranks * batch->bucket) {
    return;
  }

  float logits[PER_LANE];
#pragma unroll
  for (int i = 0; i < PER_LANE; i++) {
    const u32 expert = min(i * WARP + lane, EXPERTS - 1u);
    logits[i] = all_logits[static_cast<u64>(row) * EXPERTS_STRIDE + expert];
    logits[i] += bias ? bias[expert] : 0;
  }

  Candidate chosen = ~Candidate{0};
  Candidate mine = 0;
  for (u32 k = 0; k < EXPERTS_PER_TOKEN; k++) {
    Candidate best = 0;
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) {
      const Candidate next = candidate(i * WARP + lane, logits[i]);
      best = i * WARP + lane < EXPERTS && next < chosen ? max(best, next) : best;
    }
    chosen = reduce_lanes(best, Max{});
    mine = lane == k ? chosen : mine;
  }

  const float max_logit = candidate_score(reduce_lanes(mine, Max{}));
  const auto weight_of = [&](float logit) { return fast_exp2((logit - max_logit) * LOG2_E); };
  const float weight = lane < EXPERTS_PER_TOKEN ? weight_of(candidate_score(mine)) : 0;
  float rivals = RENORMALIZE ? weight : 0;
#pragma unroll
  for (int i = 0; i < PER_LANE; i++) {
    rivals += !RENORMALIZE && i * WARP + lane < EXPERTS ? weight_of(logits[i]) : 0;
  }
  const float total = reduce_lanes(rivals, Sum{});

  if (lane < EXPERTS_PER_TOKEN) {
    const bool is_real = row % batch->bucket < batch->tokens[row / batch->bucket];
    const u32 expert = candidate_index(mine) - batch->first_expert;
    const bool is_own = is_real && expert < batch->own_experts;
    choices[row * EXPERTS_PER_TOKEN + lane] = {is_own ? expert : NONE, weight / total, NONE, 0};
  }
}

// A counting sort, by one block. The order of an expert's places differs from run to run, but no
// result depends on it. `choices` are those of one pass's rows, and `rows` gets the row at each
// place, counted from the first of the pass.
extern "C" __global__ void __launch_bounds__(GROUPING_THREADS, 1)
    group_by_expert(const MoeBatch* __restrict__ batch, Choice* __restrict__ choices, u64 num_rows,
                    u32* __restrict__ rows, Tile* __restrict__ tiles, u32* __restrict__ num_tiles) {
  static_assert(EXPERTS <= GROUPING_THREADS);
  u32* counts = reinterpret_cast<u32*>(shared_memory());
  u32* next_places = counts + GROUPING_THREADS;
  const u32 num_choices = num_rows * EXPERTS_PER_TOKEN;

  counts[threadIdx.x] = 0;
  __syncthreads();
#pragma unroll 4
  for (u32 i = threadIdx.x; i < num_choices; i += GROUPING_THREADS) {
    if (choices[i].expert != NONE) {
      atomicAdd(counts + choices[i].expert, 1u);
    }
  }
  __syncthreads();  // The choices are counted.

  const u32 expert = threadIdx.x;
  if (expert < batch->own_experts) {
    const u32 tile_rows = batch->tile_rows;
    u32 place = 0;
    u32 tile = 0;
    for (u32 earlier = 0; earlier < expert; earlier++) {
      place += counts[earlier];
      tile += (counts[earlier] + tile_rows - 1) / tile_rows;
    }
    next_places[expert] = place;
    for (u32 done = 0; done < counts[expert]; done += tile_rows) {
      tiles[tile++] = {expert, place + done, min(counts[expert] - done, tile_rows), 0};
    }
    if (expert + 1 == batch->own_experts) {
      *num_tiles = tile;
    }
  }
  __syncthreads();  // Each expert has its first place.

#pragma unroll 4
  for (u32 i = threadIdx.x; i < num_choices; i += GROUPING_THREADS) {
    if (choices[i].expert != NONE) {
      const u32 place = atomicAdd(next_places + choices[i].expert, 1u);
      choices[i].place = place;
      rows[place] = i / EXPERTS_PER_TOKEN;
    }
  }
}

// The weighted sum of a row's results, in the order of its choices. Zero if it has none here.
extern "C" __global__ void __launch_bounds__(ROW_THREADS, 1)
    combine_experts(const Choice* __restrict__ choices, const bf16* __restrict__ results,
                    bf16* __restrict__ out) {
  const int column = (blockIdx.y * ROW_THREADS + threadIdx.x) * VECTOR;
  if (column >= HIDDEN) {
    return;
  }
  Vector sum = {};
#pragma unroll 8
  for (int k = 0; k < EXPERTS_PER_TOKEN; k++) {
    const Choice choice = choices[blockIdx.x * EXPERTS_PER_TOKEN + k];
    if (choice.place != NONE) {
      const Vector result = load(results + static_cast<u64>(choice.place) * HIDDEN + column);
#pragma unroll
      for (int i = 0; i < VECTOR; i++) {
        sum.at[i] += choice.weight * result.at[i];
      }
    }
  }
  store(out + static_cast<u64>(blockIdx.x) * HIDDEN + column, sum);
}
