// Decoders from packed codes in shared memory to the int8 operands of tensor cores.
//
// Of a unit of 32 weights, lane t of a quad gets weights 4t to 4t + 3 in `low`, and the four that
// are 16 further on in `high`: the A operand's own order. Each is code_level less level_offset.
//
// After the wait for the previous kernel, the block's first `threads` threads call prepare(), and
// synchronize if the decoder has table_bytes. Sums must then be multiplied by `step`.
#pragma once

#include "cuda/byte_codes.h"
#include "cuda/decoders/decoder.cuh"

namespace bitroof::cuda {

struct ByteUnit {
  uint32_t low, high;
};

// level_step, found by a whole warp.
BITROOF_DEVICE float warp_level_step(const Problem& p) {
  if (!has_rounded_table(p.w, p.x)) return 1;
  float greatest = 0;
  for (int code = lane_index(); code < 1 << p.w.bits; code += kWarpSize)
    greatest = fmaxf(greatest, fabsf(load(p.w.table, code)));
  return table_step(max_over_lanes<kWarpSize>(greatest));
}

BITROOF_DEVICE uint32_t level_byte(const Problem& p, uint32_t code, float step) {
  return static_cast<uint8_t>(
      static_cast<int>(code_level(p.w, p.x, code, step) - level_offset(p.w)));
}

// Up to sixteen levels stay in registers, where one permutation looks up four.
template <int kBits>
class RegisterLevels {
 public:
  float step;

  BITROOF_DEVICE void prepare(const Problem& p, uint32_t /*table*/, int /*threads*/) {
    step = warp_level_step(p);
    uint32_t word = level_byte(p, lane_index() % (1 << kBits), step) << 8 * lane_in_quad();
    word |= __shfl_xor_sync(kAllLanes, word, 1);
    word |= __shfl_xor_sync(kAllLanes, word, 2);
#pragma unroll
    for (int i = 0; i < kWords; ++i) words_[i] = __shfl_sync(kAllLanes, word, 4 * i);
  }

 protected:
  // Each half of `codes` begins with four codes of under four bits.
  [[nodiscard]] BITROOF_DEVICE ByteUnit look_up_narrow(uint32_t codes) const {
    codes = blend(0x00FF00FF, codes, codes << (8 - 2 * kBits));
    codes = blend(0x0F0F0F0F, codes, codes << (4 - kBits)) & 0x11111111 * ((1 << kBits) - 1);
    return {ptx::permute(words_[0], words_[kWords - 1], codes),
            ptx::permute(words_[0], words_[kWords - 1], codes >> 16)};
  }

  [[nodiscard]] BITROOF_DEVICE uint32_t look_up_nibbles(uint32_t codes) const {
    const uint32_t among_eight = codes & 0x7777;
    // Each code's highest bit, spread over its byte.
    const uint32_t upper = ptx::permute(codes * 16, codes, 0xD9C8);
    return blend(upper, ptx::permute(words_[2], words_[3], among_eight),
                 ptx::permute(words_[0], words_[1], among_eight));
  }

 private:
  static constexpr int kWords = (1 << kBits) / 4;

  static BITROOF_DEVICE uint32_t blend(uint32_t mask, uint32_t inside, uint32_t outside) {
    return (inside & mask) | (outside & ~mask);
  }

  uint32_t words_[kWords];
};

// Bytes are operands as they are.
template <ByteCodes kCodes>
struct ByteDecoder {
  static constexpr float step = 1;

  BITROOF_DEVICE void prepare(const Problem& /*p*/, uint32_t /*table*/, int /*threads*/) {}
};

template <>
struct ByteDecoder<ByteCodes::kLevels2> : RegisterLevels<2> {
  template <class Row>
  BITROOF_DEVICE ByteUnit decode(Row row, int unit) const {
    const auto words = row.template read<uint2>(8 * unit);
    return look_up_narrow(ptx::permute(words.x, words.y, 0x0400 + 0x0101 * lane_in_quad()));
  }
};

template <>
struct ByteDecoder<ByteCodes::kLevels3> : RegisterLevels<3> {
  template <class Row>
  BITROOF_DEVICE ByteUnit decode(Row row, int unit) const {
    uint32_t words[3];
#pragma unroll
    for (int i = 0; i < 3; ++i) words[i] = row.template read<uint32_t>(12 * unit + 4 * i);
    // Twelve bits lie within two bytes, and start in the middle of one for odd lanes.
    const uint32_t bytes = 0x10 + 0x11 * (3 * lane_in_quad() / 2);
    const uint32_t both = ptx::permute(ptx::permute(words[0], words[1], bytes),
                                       ptx::permute(words[1], words[2], bytes + 0x22), 0x5410);
    return look_up_narrow(both >> lane_in_quad() % 2 * 4);
  }
};

template <>
struct ByteDecoder<ByteCodes::kLevels4> : RegisterLevels<4> {
  template <class Row>
  BITROOF_DEVICE ByteUnit decode(Row row, int unit) const {
    const int first = 16 * unit + 2 * lane_in_quad();
    return {look_up_nibbles(row.template read<uint16_t>(first)),
            look_up_nibbles(row.template read<uint16_t>(first, 8))};
  }
};

// Reads up to a word past the unit.
template <>
struct ByteDecoder<ByteCodes::kLevelsAnyWidth> {
  float step;

  BITROOF_DEVICE void prepare(const Problem& p, uint32_t table, int threads) {
    step = warp_level_step(p);
    bits_ = p.w.bits;
    table_ = table;
    for (auto code = static_cast<int>(threadIdx.x); code < 1 << bits_; code += threads)
      ptx::shared_at<uint8_t>(table + code) = static_cast<uint8_t>(level_byte(p, code, step));
  }

  BITROOF_DEVICE ByteUnit decode(SharedRow<false> row, int unit) const {
    uint32_t levels[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t bit = (16 * half + 4 * lane_in_quad()) * bits_;
      const int word = 4 * (unit * bits_ + static_cast<int>(bit / 32));
      const uint32_t codes =
          __funnelshift_r(row.read<uint32_t>(word), row.read<uint32_t>(word + 4), bit);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t code = codes >> i * bits_ & ((1U << bits_) - 1);
        levels[half] += uint32_t{ptx::shared_at<uint8_t>(table_ + code)} << 8 * i;
      }
    }
    return {levels[0], levels[1]};
  }

 private:
  int bits_;
  uint32_t table_;
};

}  // namespace bitroof::cuda
