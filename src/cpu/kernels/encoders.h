// From floats to 8-bit codes. An encoder leaves each lane's code in its low byte.
#pragma once

#include "cpu/kernels/math.h"

namespace bitroof::cpu::BITROOF_ISA {

// For values of at most 127.5 in magnitude.
struct Int8Encoder {
  BITROOF_INLINE void operator()(Block& block) const {
    BITROOF_UNROLL
    for (Floats& v : block) v = v + splat(kRounder);
  }
};

// To the nearest FP8 value, ties to even, for values that do not round past the largest.
template <int kFractionBits>
struct Fp8Encoder {
  BITROOF_INLINE void operator()(Block& block) const {
    constexpr int kDropped = 23 - kFractionBits;
    constexpr int32_t kLeastNormal = (127 + 2 - (1 << (6 - kFractionBits))) << 23;
    BITROOF_UNROLL
    for (Floats& v : block) {
      const Ints power = max(as_ints(v) & splat_int(0xFF << 23), splat_int(kLeastNormal));
      // The last place of this number is FP8's step there, so the addition does the rounding.
      const Ints rounder = power + splat_int(kDropped << 23);
      const Ints steps = as_ints(abs(v) + as_floats(rounder));
      const Ints sign = shift_right<24>(as_ints(v)) & splat_int(0x80);
      v = as_floats(steps + shift_right<kDropped>(power - splat_int(kLeastNormal)) + sign);
    }
  }
};

// To levels[the number of boundaries below the value], by binary search.
class LevelEncoder {
 public:
  // boundary(i) and level(i) give the 2^bits - 1 ascending boundaries and the 2^bits levels.
  template <class Boundary, class Level>
  LevelEncoder(int bits, const Boundary& boundary, const Level& level) : bits_(bits) {
    for (int depth = 0; depth < bits; ++depth) {
      for (int node = 0; node < 1 << depth; ++node) {
        tree_[(1 << depth) + node] = boundary(((2 * node + 1) << (bits - 1 - depth)) - 1);
      }
    }
    for (int node = 0; node < 1 << (bits - 1); ++node) {
      const auto lower = static_cast<uint8_t>(level(2 * node));
      const auto rise = static_cast<uint8_t>(level(2 * node + 1) - lower);
      leaves_[node] = std::bit_cast<float>(rise << 8 | lower);
    }
  }

  BITROOF_INLINE void operator()(Block& block) const {
    std::array<Ints, kBlockVectors> nodes{};
    std::array<Ints, kBlockVectors> above;
    BITROOF_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) above[v] = greater(block[v], splat(tree_[1]));
    for (int width = 2; width < 1 << bits_; width *= 2) {
      BITROOF_UNROLL
      for (int v = 0; v < kBlockVectors; ++v) {
        nodes[v] = nodes[v] + nodes[v] - above[v];
        above[v] = greater(block[v], look_up(&tree_[width], width, nodes[v]));
      }
    }
    BITROOF_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      const Ints leaf = as_ints(look_up(leaves_.data(), 1 << (bits_ - 1), nodes[v]));
      block[v] = as_floats(leaf + (shift_right<8>(leaf) & above[v]));
    }
  }

 private:
  static BITROOF_INLINE Floats look_up(const float* table, int size, Ints index) {
    return size <= kLanes ? permute(load_f32(table), index) : gather(table, index);
  }

  int bits_;
  Buffer<kMostLevels> tree_{};  // the nodes of depth d start at 2^d
  Buffer<kMostLevels / 2> leaves_{};
};

// Writes the codes of values / divisor, `stride` bytes apart. Reads whole blocks.
template <class Encoder>
void encode(const Encoder& encoder, const float* values, int64_t count, float divisor, uint8_t* out,
            int64_t stride) {
  for (int64_t i = 0; i < count; i += kBlock) {
    Block block;
    BITROOF_UNROLL
    for (int64_t v = 0; v < kBlockVectors; ++v) {
      block[v] = load_f32(values + i + v * kLanes) / splat(divisor);
    }
    encoder(block);
    if (stride == 1 && i + kBlock <= count) [[likely]] {
      store_low_bytes(out + i, block);
      continue;
    }
    std::array<uint8_t, kBlock> codes;
    store_low_bytes(codes.data(), block);
    for (int64_t j = 0; j < std::min(kBlock, count - i); ++j) out[(i + j) * stride] = codes[j];
  }
}

}  // namespace bitroof::cpu::BITROOF_ISA
