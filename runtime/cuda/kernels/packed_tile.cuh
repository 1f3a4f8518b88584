// Packed weights as the loader lays them out (src/tiles.rs), and how they are widened to bf16.
//
// A strip is 32 rows of a matrix, and is stored as tiles of 64 inputs each:
//
//   tile   | codes: [vector][lane] | scales: [group][row] | zero points: [group][row] |
//
// A lane's codes are its own fragments of `mma`'s left operand: those of four adjacent rows, in
// four steps of 16 inputs. So the lane also ends up with four adjacent outputs.
//
// No code is converted. Its bits are moved to where they make a tiny bf16, often a subnormal one,
// that is proportional to its value. One multiplication by a huge scale then gives the weight, up
// to a power of two that the row's scale takes out again.
#pragma once

#include "common.cuh"
#include "fp8.cuh"

enum class Code { E4m3, Int8, Int4, E2m1 };
// A byte holds the five low bits of a bf16's exponent and the three high bits of its mantissa.
enum class Scales { None, Byte, Bf16 };

constexpr Code CODE = Code::PACKED_CODE;
constexpr Scales SCALES = Scales::PACKED_SCALES;
constexpr int CODE_BITS = CODE == Code::Int4 || CODE == Code::E2m1 ? 4 : 8;
constexpr int SCALE_BYTES = SCALES == Scales::None ? 0 : SCALES == Scales::Byte ? 1 : 2;

constexpr int STRIP_ROWS = 32;
constexpr int LANE_ROWS = 4;
constexpr int TILE_INPUTS = 64;
constexpr int TILE_STEPS = TILE_INPUTS / SQUARE;
constexpr int TILE_GROUPS = TILE_INPUTS / GROUP_INPUTS;
constexpr int SCALES_START = STRIP_ROWS * TILE_INPUTS * CODE_BITS / 8;
constexpr int ZERO_POINTS_START = SCALES_START + TILE_GROUPS * STRIP_ROWS * SCALE_BYTES;
static_assert(PACKED_TILE_BYTES == ZERO_POINTS_START + HAS_ZERO_POINTS * TILE_GROUPS * STRIP_ROWS);

// A byte of a word in the low byte of both halves, below `high`.
DEVICE u32 byte_twice(u32 word, int byte, u32 high) {
  return __byte_perm(word, high, 0x4040 + 0x0101 * byte);
}

// One of the two or four pairs of codes in a word, as tiny bf16 values. Up to 255, the bits of a
// bf16 count in steps of 2^-133, which makes an unsigned integer its own tiny value.
DEVICE u32 tiny_pair(u32 word, int pair) {
  if (CODE == Code::E4m3) {
    return tiny_e4m3_pair(word, pair);
  }
  if (CODE == Code::Int8) {
    return __byte_perm(word, 0, 0x4240 + 0x0101 * pair);
  }
  if (CODE == Code::Int4) {
    return word >> 4 * pair & 0x000f000f;
  }
  // Each half has four signs above four magnitudes. Two of the pairs need one shift for both.
  const u32 signs = word << (pair == 0 ? 1 : pair == 1 ? 3 : pair == 2 ? 0 : 2);
  const u32 magnitudes = pair == 3 ? word >> 3 : word << (6 - 3 * pair);
  return (signs & 0x80008000) | (magnitudes & 0x01c001c0);
}

// What the codes of one row share in one group. Both halves of each word are the same.
class Group {
 public:
  Group() = default;

  DEVICE Group(u32 scale, u32 zero_point) : scale_(scale) {
    constexpr u32 NEGATIVE = 0x80008000;
    // Signed bytes are stored with 128 added. Both zero points are powers of two, so their products
    // with the scale are exact, and the multiply-add rounds only once.
    constexpr u32 FIXED_ZERO_POINT = CODE == Code::Int8 ? 0x00800080 : 0x00080008;
    offset_ = HAS_ZERO_POINTS ? zero_point : multiply_bf16(FIXED_ZERO_POINT | NEGATIVE, scale);
  }

  DEVICE u32 weights(u32 tiny) const {
    constexpr u32 ONE = 0x3f803f80;
    if (CODE == Code::E4m3 || CODE == Code::E2m1) {
      return multiply_bf16(tiny, scale_);
    }
    return HAS_ZERO_POINTS ? multiply_bf16(multiply_add_bf16(tiny, ONE, offset_), scale_)
                           : multiply_add_bf16(tiny, scale_, offset_);
  }

 private:
  u32 scale_;
  // With zero points it is the negated one, and else the weight of the code 0.
  u32 offset_;
};

// One lane's part of a tile, which may lie in shared or in global memory.
class LaneTile {
 public:
  DEVICE LaneTile(const char* tile, u32 lane) : tile_(tile), lane_(lane) {}

  // Fills in the left operands of the lane's first two rows and of its last two. The steps must be
  // taken in order, from the first.
  DEVICE void widen(int step, u32 (&operands)[2][4]) {
    constexpr int WORD_PAIRS = 16 / CODE_BITS;
    constexpr int VECTOR_STEPS = WORD_PAIRS / 2;
    if (step * SQUARE % GROUP_INPUTS == 0) {
      read_groups(step * SQUARE / GROUP_INPUTS);
    }
    if (step % VECTOR_STEPS == 0) {
      codes_ = reinterpret_cast<const uint4*>(tile_)[step / VECTOR_STEPS * WARP + lane_];
    }
    const u32 words[] = {codes_.x, codes_.y, codes_.z, codes_.w};
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const int pair = step % VECTOR_STEPS * 8 + i;
      const u32 tiny = tiny_pair(words[pair / WORD_PAIRS], pair % WORD_PAIRS);
      operands[i / 4][i % 4] = groups_[i / 4 * 2 + i % 2].weights(tiny);
    }
  }

 private:
  // What the lane's four rows have in an array of [group][row].
  template <class Four>
  DEVICE Four read(int start, int group) const {
    return reinterpret_cast<const Four*>(tile_ + start)[group * STRIP_ROWS / LANE_ROWS + lane_ / 4];
  }

  DEVICE u32 scale_of(int group, int row) const {
    constexpr u32 TWO_TO_THE_126 = 0x7e807e80;
    if (SCALES == Scales::None) {
      return TWO_TO_THE_126;
    }
    if (SCALES == Scales::Byte) {
      return byte_twice(read<u32>(SCALES_START, group), row, 0x07) << 4;
    }
    const uint2 scales = read<uint2>(SCALES_START, group);
    return __byte_perm(row < 2 ? scales.x : scales.y, 0, row % 2 == 0 ? 0x1010 : 0x3232);
  }

  DEVICE void read_groups(int group) {
    const u32 zero_points = HAS_ZERO_POINTS ? read<u32>(ZERO_POINTS_START, group) : 0;
#pragma unroll
    for (int row = 0; row < LANE_ROWS; row++) {
      groups_[row] = Group(scale_of(group, row), byte_twice(zero_points, row, 0x80));
    }
  }

  const char* tile_;
  u32 lane_;
  uint4 codes_;
  Group groups_[LANE_ROWS];
};
