// Causal attention over the paged KV cache, on tensor cores, with a running softmax.
//
// The GQA_RATIO query heads that share a KV head are packed as rows of one matrix: query q is head
// q % GQA_RATIO of the step's token q / GQA_RATIO. So K and V are read once for all of them.
//
// A block takes one work item (src/attention.rs) and one KV head. It streams the item's keys in
// tiles of four pages, each fetched by one warp. The ring in shared memory holds STAGES tiles, keys
// and values in turn, so that of three, two are on their way while the third is multiplied:
//
//   ring   | K0 | V0 | K1 |  ->  | V1 | V0 | K1 |  ->  | V1 | K2 | K1 |  ->  ...
//
// The warps share out the scores of a tile in one of two ways:
//
//   wide: up to 64 queries      narrow: up to 16 queries, as in decoding
//         <--- 64 keys --->             <------------ 64 keys ------------>
//      16 |    warp 0     |          16 | warp 0 | warp 1 | warp 2 | warp 3 |
//      16 |    warp 1     |
//      16 |    warp 2     |
//      16 |    warp 3     |
//
// Only a tile on the diagonal or at a window's edge is masked. Every query sees all of the others.
//
// FP8 pages pass through the ring as they are. Each thread widens what it has copied into a tile of
// bf16 after the ring, so a value is widened once, however many warps read it.
//
// A long context is split over several items. They leave partial results for `merge_attention`.

#include "common.cuh"
#include "fp8.cuh"
#include "kv_cache.cuh"

constexpr int GQA_RATIO = HEADS / KV_HEADS;

// The shape of one mma: 16 queries by 8 columns, summed over 16.
constexpr int MMA_ROWS = 16;
constexpr int MMA_COLUMNS = 8;
constexpr int MMA_DEPTH = 16;

constexpr int ATTENTION_WARPS = ATTENTION_THREADS / WARP;
constexpr int HEAD_VECTORS = HEAD_DIM / VECTOR;
constexpr int HEAD_SLICES = HEAD_DIM / MMA_DEPTH;
constexpr int TILE_SIZE = TILE_KEYS * HEAD_DIM;
static_assert(TILE_QUERIES == ATTENTION_WARPS * MMA_ROWS);
static_assert(TILE_KEYS == ATTENTION_WARPS * BLOCK_SIZE && BLOCK_SIZE == MMA_DEPTH);

// Below any real score, and finite, so that a query which has seen no key yet makes no NaN.
constexpr float LOWEST_SCORE = -1e30f;

// Queries of one sequence, against a range of its keys. A padding item has no queries.
struct alignas(16) WorkItem {
  u32 first_query;
  u32 num_queries;
  // A query's position in its sequence is its token's row plus this, modulo 2^32.
  u32 row_to_position;
  // Where the sequence's block 0 would be among its cache group's tables. A table leaves out the
  // blocks that have left the window, so this may be negative.
  int block_table;
  // The first of a block that is in the table.
  u32 first_key;
  u32 end_key;
  // Where the result goes if other items have the rest of the keys, else NONE.
  u32 partial;
  // The most keys that a query sees, its own included.
  u32 window;
};
static_assert(sizeof(WorkItem) == WORK_ITEM_BYTES);

// Queries whose keys were split. A padding merge has no queries.
struct alignas(16) Merge {
  u32 first_query;
  u32 num_queries;
  u32 first_partial;
  u32 num_partials;
};
static_assert(sizeof(Merge) == MERGE_BYTES);

// One query's attention over some of its keys. The size staggers rows over shared memory's banks.
struct alignas(32) Partial {
  // Weighted by 2^(score - max), of which `total` is the sum.
  float values[HEAD_DIM];
  float max;
  float total;
};
static_assert(sizeof(Partial) == PARTIAL_BYTES);
constexpr int SHARED_QUERIES_SIZE = QUERIES_IN_SHARED_MEMORY ? TILE_QUERIES * HEAD_DIM : 0;
constexpr int STAGE_SIZE = ATTENTION_WARPS * STORED_PAGE_SIZE;
constexpr int QUERIES_START = STAGES * STAGE_SIZE + WIDENED_TILES * TILE_SIZE;
static_assert(ATTENTION_SHARED_BYTES >= (QUERIES_START + SHARED_QUERIES_SIZE) * sizeof(bf16));
static_assert(ATTENTION_SHARED_BYTES >= TILE_QUERIES * sizeof(Partial));

// Partials in global memory are [partial][KV head][query].
DEVICE u32 partial_offset(u32 partial, int kv_head) {
  return (partial * KV_HEADS + kv_head) * TILE_QUERIES;
}

DEVICE u32 head_of(u32 query, u32 kv_head) {
  return kv_head * GQA_RATIO + query % GQA_RATIO;
}

DEVICE u64 query_offset(u32 query, u32 kv_head, u32 row_width) {
  return static_cast<u64>(query / GQA_RATIO) * row_width + head_of(query, kv_head) * HEAD_DIM;
}

// The position of one of the item's queries in its sequence, which is also the last key it sees.
DEVICE u32 position_of(const WorkItem& item, u32 index) {
  return (item.first_query + index) / GQA_RATIO + item.row_to_position;
}

// Whether some of the tile's keys are hidden from some of the item's queries: from the first since
// they come after it, or from the last since they lie before its window.
DEVICE bool is_edge(const WorkItem& item, u32 tile_key) {
  return tile_key + TILE_KEYS - 1 > position_of(item, 0) ||
         (HAS_WINDOW && position_of(item, item.num_queries - 1) - tile_key >= item.window);
}

// In the first 16 dimensions of a page.
DEVICE int offset_in_page(InSquare place) {
  return offset_in_page(place.row, place.vector * VECTOR);
}

// Streams an item's tiles through shared memory. The caller takes keys and values in turn.
class Ring {
 public:
  DEVICE Ring(const WorkItem& item, const u32* tables, const bf16* cache, int kv_head)
      : block_table_(tables + item.block_table),
        cache_(cache + page_offset(0, 0, kv_head) + offset_of_lane()),
        end_key_(item.end_key),
        tile_key_(item.first_key - TILE_KEYS),
        key_(tile_key_ + threadIdx.x / WARP * BLOCK_SIZE + threadIdx.x % BLOCK_SIZE) {
    look_ahead();
#pragma unroll
    for (int turn = 0; turn < FETCHED_AHEAD; turn++) {
      fetch(turn % 2, stages_.at(turn));
    }
  }

  DEVICE const bf16* next_keys() { return next(0); }

  DEVICE const bf16* next_values() { return next(1); }

 private:
  // A stage of bf16 is in use while it is multiplied, and one of FP8 only until it is widened.
  static constexpr int FETCHED_AHEAD = KV_IS_FP8 ? STAGES : STAGES - 1;

  // A warp copies a page 16 dimensions at a time, and a lane always the same key of it.
  static DEVICE int offset_of_lane() { return threadIdx.x % WARP * VECTOR; }

  // Waits for the next stage. The whole block is then done with the one before, which is refilled.
  DEVICE const bf16* next(int is_value) {
    if (KV_IS_FP8) {
      return next_widened(is_value);
    }
    wait_for_copies<STAGES - 2>();
    __syncthreads();  // Each warp has waited for its own page only.
    fetch((is_value + STAGES - 1) % 2, stages_.previous());
    stages_.advance();
    return stages_.previous();
  }

  // With two widened tiles, keys and values each have their own, and one barrier is enough.
  DEVICE const bf16* next_widened(int is_value) {
    bf16* tile = stages_.at(STAGES) + (WIDENED_TILES > 1 ? is_value * TILE_SIZE : 0);
    wait_for_copies<FETCHED_AHEAD - 1>();
    if (WIDENED_TILES == 1) {
      __syncthreads();  // The widened tile is free.
    }
    const u32 page = threadIdx.x / WARP;
    const bf16* from = stages_.current() + page * STORED_PAGE_SIZE + offset_of_lane();
    bf16* to = tile + page * PAGE_SIZE +
               offset_in_page(threadIdx.x % BLOCK_SIZE, threadIdx.x / BLOCK_SIZE % 2 * 2 * VECTOR);
#pragma unroll
    for (int offset = 0; offset < STORED_PAGE_SIZE; offset += WARP * VECTOR) {
      const uint4 codes = *reinterpret_cast<const uint4*>(from + offset);
      widen(codes.x, codes.y, to + 2 * offset);
      widen(codes.z, codes.w, to + 2 * offset + offset_in_page(0, VECTOR));
    }
    __syncthreads();  // Every page is widened.
    fetch((is_value + STAGES) % 2, stages_.current());
    stages_.advance();
    return tile;
  }

  static DEVICE void widen(u32 low, u32 high, bf16* to) {
    *reinterpret_cast<uint4*>(to) =
        make_uint4(e4m3_pair(low, 0), e4m3_pair(low, 1), e4m3_pair(high, 0), e4m3_pair(high, 1));
  }

  // Reads a block's id a tile early, so that no copy waits for its address. The table may end with
  // the item's last key.
  DEVICE void look_ahead() {
    next_block_ = block_table_[min(key_ + TILE_KEYS, end_key_ - 1) / BLOCK_SIZE];
  }

  // The next tile's keys, or the values that go with the last keys. Those past the end become
  // zeros: their weight is zero, but zero times a stale NaN is not.
  DEVICE void fetch(int is_value, bf16* stage) {
    if (!is_value) {
      tile_key_ += TILE_KEYS;
      key_ += TILE_KEYS;
      page_ = cache_ + page_offset(next_block_, 0, 0);
      look_ahead();
    }
    if (tile_key_ < end_key_) {
      const bf16* from = page_ + page_offset(0, is_value, 0);
      bf16* to = stage + threadIdx.x / WARP * STORED_PAGE_SIZE + offset_of_lane();
#pragma unroll
      for (int offset = 0; offset < STORED_PAGE_SIZE; offset += WARP * VECTOR) {
        copy_async(to + offset, from + offset, key_ < end_key_);
      }
    }
    // An empty group counts too, so that `next` always waits for the same number.
    commit_copies();
  }

  const u32* block_table_;
  // At this lane's first vector of the KV head in block 0.
  const bf16* cache_;
  u32 end_key_;
  // For the tile that was fetched last: its first key, this lane's key, and that key's first
  // vector. They start a tile before the first, modulo 2^32.
  u32 tile_key_;
  u32 key_;
  const bf16* page_ = nullptr;
  u32 next_block_;
  Stages<STAGES, STAGE_SIZE> stages_;
};

// A lane's part of its warp's queries, as the left operands of `mma`: one for each 16 dimensions.
template <bool IN_SHARED_MEMORY>
class Queries {
 public:
  DEVICE void set(int slice, uint4 operand) { operands_[slice] = operand; }

  DEVICE uint4 get(int slice) const { return operands_[slice]; }

 private:
  uint4 operands_[HEAD_SLICES];
};

// Wide heads leave no registers for them, so they lie after the ring. A thread reads only what it
// wrote itself, which needs no barrier.
template <>
class Queries<true> {
 public:
  DEVICE void set(int slice, uint4 operand) { *place_of(slice) = operand; }

  DEVICE uint4 get(int slice) const { return *place_of(slice); }

 private:
  static DEVICE uint4* place_of(int slice) {
    uint4* after_ring = reinterpret_cast<uint4*>(shared_memory()) + QUERIES_START / VECTOR;
    return after_ring + slice * ATTENTION_THREADS + threadIdx.x;
  }
};

// A warp's 16 queries against PAGES pages of each tile. As `mma` lays them out, a lane has two of
// the queries, one in each half of the 16, and two columns of every eight.
template <int PAGES>
class WarpAttention {
 public:
  DEVICE WarpAttention(const WorkItem& item, const bf16* qkv, int kv_head, u32 first_query,
                       int first_page)
      : first_page_(first_page), window_(item.window) {
    const u32* pairs[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      position_[half] = position_of(item, first_query + row(half));
      // Rows past the item's last repeat it, and are never written out.
      const u32 query = item.first_query + min(first_query + row(half), item.num_queries - 1);
      const bf16* from = qkv + query_offset(query, kv_head, QKV_WIDTH) + column();
      pairs[half] = reinterpret_cast<const u32*>(from);
    }
#pragma unroll
    for (int slice = 0; slice < HEAD_SLICES; slice++) {
      const int left = slice * MMA_DEPTH / 2;
      const int right = left + MMA_COLUMNS / 2;
      queries_.set(slice,
                   make_uint4(pairs[0][left], pairs[1][left], pairs[0][right], pairs[1][right]));
    }
  }

  // Scores the keys, and turns the scores into weights.
  DEVICE void weigh(const bf16* keys, u32 tile_key, bool needs_mask) {
    keys += first_page_ * PAGE_SIZE + offset_in_page(across_then_down());
    float scores[2 * PAGES][4] = {};
#pragma unroll
    for (int slice = 0; slice < HEAD_SLICES; slice++) {
      const uint4 operand = queries_.get(slice);
      const u32 a[4] = {operand.x, operand.y, operand.z, operand.w};
#pragma unroll
      for (int page = 0; page < PAGES; page++) {
        u32 b[4];
        load_matrices(b, keys + page * PAGE_SIZE + offset_in_page(0, slice * MMA_DEPTH));
        mma(scores[2 * page], a, b[0], b[1]);
        mma(scores[2 * page + 1], a, b[2], b[3]);
      }
    }
    if (needs_mask) {
      mask(scores, tile_key + first_page_ * BLOCK_SIZE + column());
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
      softmax(scores, half);
    }
  }

  // Adds the values by those weights.
  DEVICE void accumulate(const bf16* values) {
    values += first_page_ * PAGE_SIZE + offset_in_page(down_then_across());
#pragma unroll
    for (int page = 0; page < PAGES; page++) {
#pragma unroll
      for (int vector = 0; vector < HEAD_VECTORS; vector += 2) {
        u32 b[4];
        load_matrices_transposed(b, values + page * PAGE_SIZE + offset_in_page(0, vector * VECTOR));
        mma(sums_[vector], weights_[page], b[0], b[1]);
        mma(sums_[vector + 1], weights_[page], b[2], b[3]);
      }
    }
  }

  DEVICE void write(Partial* partials) const {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      Partial& partial = partials[row(half)];
#pragma unroll
      for (int vector = 0; vector < HEAD_VECTORS; vector++) {
        *reinterpret_cast<float2*>(partial.values + vector * MMA_COLUMNS + column()) =
            make_float2(sums_[vector][2 * half], sums_[vector][2 * half + 1]);
      }
      const float total = reduce_lanes<LANES_PER_ROW>(total_[half], Sum{});
      if (column() == 0) {
        partial.max = max_[half];
        partial.total = total;
      }
    }
  }

 private:
  static constexpr int LANES_PER_ROW = 4;

  static DEVICE int row(int half) { return threadIdx.x % WARP / LANES_PER_ROW + half * 8; }

  static DEVICE int column() { return threadIdx.x % LANES_PER_ROW * 2; }

  // Hides the keys that come after a query or before its window. `first_key` is the lane's first.
  DEVICE void mask(float (&scores)[2 * PAGES][4], u32 first_key) const {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int distance = position_[half] - first_key;
#pragma unroll
      for (int i = 0; i < 4 * PAGES; i++) {
        float& score = scores[i / 2][2 * half + i % 2];
        score = is_seen(distance - (i / 2 * MMA_COLUMNS + i % 2)) ? score : negative_infinity();
      }
    }
  }

  // A key that comes after the query has a negative age. As unsigned, that is beyond any window.
  DEVICE bool is_seen(int age) const {
    static_assert(NO_WINDOW <= 0x7fffffff);
    return HAS_WINDOW ? static_cast<u32>(age) < window_ : age >= 0;
  }

  // For one of the lane's queries. The scale is positive, so the highest score is found without it,
  // and the others get it in the multiply-add that subtracts the highest.
  DEVICE void softmax(const float (&scores)[2 * PAGES][4], int half) {
    static_assert(SCORE_SCALE > 0);
    float tile_max = scores[0][2 * half];
#pragma unroll
    for (int i = 1; i < 4 * PAGES; i++) {
      tile_max = fmaxf(tile_max, scores[i / 2][2 * half + i % 2]);
    }
    tile_max = reduce_lanes<LANES_PER_ROW>(tile_max, Max{});
    const float new_max = fmaxf(max_[half], tile_max * SCORE_SCALE);
    const float shrink = fast_exp2(max_[half] - new_max);
    max_[half] = new_max;
    total_[half] *= shrink;
#pragma unroll
    for (int i = 0; i < 2 * HEAD_VECTORS; i++) {
      sums_[i / 2][2 * half + i % 2] *= shrink;
    }
    // Two results of an mma, side by side, have the layout of the next one's left operand.
#pragma unroll
    for (int i = 0; i < 2 * PAGES; i++) {
      const float left = fast_exp2(scores[i][2 * half] * SCORE_SCALE - new_max);
      const float right = fast_exp2(scores[i][2 * half + 1] * SCORE_SCALE - new_max);
      total_[half] += left + right;
      weights_[i / 2][i % 2 * 2 + half] = pack_bf16(left, right);
    }
  }

  int first_page_;
  u32 window_;
  u32 position_[2];
  Queries<QUERIES_IN_SHARED_MEMORY> queries_;
  u32 weights_[PAGES][4];
  float sums_[HEAD_VECTORS][4] = {};
  float max_[2] = {LOWEST_SCORE, LOWEST_SCORE};
  // Until the end, this sums only the lane's own columns.
  float total_[2] = {};
};

// One vector of a query's partials, combined.
struct Combined {
  Vector values = {};
  float max = LOWEST_SCORE;
  float total = 0;

  // Takes in the first `count` of AT_ONCE partials, whose loads all go out together.
  template <int AT_ONCE>
  DEVICE void add(const Partial* partials, u32 count, u32 stride, int dimension) {
    Combined parts[AT_ONCE];
    float new_max = max;
#pragma unroll
    for (u32 index = 0; index < AT_ONCE; index++) {
      const Partial& partial = partials[min(index, count - 1) * stride];
      parts[index] = {load(partial.values + dimension), partial.max, partial.total};
      new_max = fmaxf(new_max, partial.max);
    }
    const Combined before = *this;
    *this = {{}, new_max, 0};
    add_weighted(before, fast_exp2(before.max - max));
#pragma unroll
    for (u32 index = 0; index < AT_ONCE; index++) {
      add_weighted(parts[index], index < count ? fast_exp2(parts[index].max - max) : 0);
    }
  }

  DEVICE void add_weighted(const Combined& part, float weight) {
    total += part.total * weight;
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
      values.at[i] += part.values.at[i] * weight;
    }
  }

  DEVICE void finish(u32 query, int kv_head, int dimension, const float* sinks, bf16* out) const {
    const float sink = HAS_SINKS ? fast_exp2(sinks[head_of(query, kv_head)] * LOG2_E - max) : 0;
    const float scale = __fdividef(1, total + sink);
    Vector result;
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
      result.at[i] = values.at[i] * scale;
    }
    store(out + query_offset(query, kv_head, Q_WIDTH) + dimension, result);
  }
};

// Leaves 16 partials of each warp in shared memory.
template <bool NARROW>
DEVICE void attend(const WorkItem& item, const u32* tables, const bf16* qkv, const bf16* cache,
                   int kv_head) {
  const int warp = threadIdx.x / WARP;
  const u32 first_query = NARROW ? 0 : warp * MMA_ROWS;
  Ring ring(item, tables, cache, kv_head);
  WarpAttention<NARROW ? 1 : ATTENTION_WARPS> mine(item, qkv, kv_head, first_query,
                                                   NARROW ? warp : 0);
  // The loop's test lies between the two GEMMs, which makes the assembler finish the softmax
  // before it loads any values. Where it is free to mix them, it spills registers.
  for (u32 key = item.first_key;; key += TILE_KEYS) {
    mine.weigh(ring.next_keys(), key, is_edge(item, key));
    if (key + TILE_KEYS >= item.end_key) {
      break;
    }
    mine.accumulate(ring.next_values());
  }
  mine.accumulate(ring.next_values());
  __syncthreads();  // The partials take the ring's place.
  mine.write(reinterpret_cast<Partial*>(shared_memory()) + warp * MMA_ROWS);
  __syncthreads();  // Other warps combine them.
}

// `table_start` says where in the step's lists the layer's cache group has its block tables.
extern "C" __global__ void __launch_bounds__(ATTENTION_THREADS, ATTENTION_BLOCKS_PER_SM)
    attention(const WorkItem* __restrict__ items, const u32* __restrict__ lists,
              const u32* __restrict__ table_start, const bf16* __restrict__ qkv,
              const bf16* __restrict__ cache, double value_scale, const float* __restrict__ sinks,
              Partial* __restrict__ partials, bf16* __restrict__ out) {
  const WorkItem item = items[blockIdx.x / KV_HEADS];
  const u32* tables = lists + *table_start;
  const int kv_head = blockIdx.x % KV_HEADS;
  if (item.num_queries == 0) {
    return;
  }
  const bool is_narrow = item.num_queries <= MMA_ROWS;
  if (is_narrow) {
    attend<true>(item, tables, qkv, cache, kv_head);
  } else {
    attend<false>(item, tables, qkv, cache, kv_head);
  }

  const Partial* of_warps = reinterpret_cast<const Partial*>(shared_memory());
  for (u32 i = threadIdx.x; i < item.num_queries * HEAD_VECTORS; i += ATTENTION_THREADS) {
    const u32 query = i / HEAD_VECTORS;
    const int dimension = i % HEAD_VECTORS * VECTOR;
    Combined combined;
    if (is_narrow) {
      combined.add<ATTENTION_WARPS>(of_warps + query, ATTENTION_WARPS, MMA_ROWS, dimension);
    } else {
      combined.add<1>(of_warps + query, 1, 0, dimension);
    }
    if (KV_IS_FP8) {
      multiply(combined.values, static_cast<float>(value_scale));
    }
    if (item.partial == NONE) {
      combined.finish(item.first_query + query, kv_head, dimension, sinks, out);
      continue;
    }
    Partial& partial = partials[partial_offset(item.partial, kv_head) + query];
    store(partial.values + dimension, combined.values);
    if (dimension == 0) {
      partial.max = combined.max;
      partial.total = combined.total;
    }
  }
}

extern "C" __global__ void __launch_bounds__(ATTENTION_THREADS, 1)
    merge_attention(const Merge* __restrict__ merges, const Partial* __restrict__ partials,
                    const float* __restrict__ sinks, bf16* __restrict__ out) {
  constexpr int AT_ONCE = 8;
  const Merge merge = merges[blockIdx.x / KV_HEADS];
  const int kv_head = blockIdx.x % KV_HEADS;
  for (u32 i = threadIdx.x; i < merge.num_queries * HEAD_VECTORS; i += ATTENTION_THREADS) {
    const u32 query = i / HEAD_VECTORS;
    const int dimension = i % HEAD_VECTORS * VECTOR;
    Combined combined;
    for (u32 done = 0; done < merge.num_partials; done += AT_ONCE) {
      const Partial* next = partials + partial_offset(merge.first_partial + done, kv_head) + query;
      combined.add<AT_ONCE>(next, merge.num_partials - done, KV_HEADS * TILE_QUERIES, dimension);
    }
    combined.finish(merge.first_query + query, kv_head, dimension, sinks, out);
  }
}
