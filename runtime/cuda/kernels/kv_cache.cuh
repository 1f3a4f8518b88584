// A layer's heads, and where their keys and values lie in the KV cache.
#pragma once

#include "common.cuh"

constexpr int Q_WIDTH = HEADS * HEAD_DIM;
constexpr int QKV_WIDTH = Q_WIDTH + 2 * KV_HEADS * HEAD_DIM;

// In the kernels, a page is one head's keys or values for one block of tokens. A layer has
// [key or value][KV head] pages for each block, and its blocks lie BLOCK_STRIDE values apart.
//
// A page is [vector of the head][token][value]. The 8x8 matrices that ldmatrix reads are then 128
// bytes in a row, so attention copies pages to shared memory as they are, and reads them there
// without a bank conflict.
constexpr int PAGE_SIZE = BLOCK_SIZE * HEAD_DIM;
static_assert(BLOCK_STRIDE >= 2 * KV_HEADS * PAGE_SIZE);

DEVICE u64 page_offset(u32 block, int is_value, int kv_head) {
  return static_cast<u64>(block) * BLOCK_STRIDE + (is_value * KV_HEADS + kv_head) * PAGE_SIZE;
}

// `dimension` is the first of a vector.
DEVICE int offset_in_page(int token, int dimension) {
  return dimension * BLOCK_SIZE + token * VECTOR;
}
