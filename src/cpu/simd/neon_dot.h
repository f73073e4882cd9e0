// The operations of simd/dot_defaults.h in NEON with the dot product extension.
#pragma once

#include "cpu/simd/neon.h"
// After the vectors that it works on.
#include "cpu/simd/dot_defaults.h"

namespace bitroof::cpu::BITROOF_ISA {

inline constexpr int kLeastWeightByte = -128;

struct WideDot : DotDefaults {
  static BITROOF_INLINE Ints multiply_add(Ints weights, Ints inputs, Ints partial) {
    return {vdotq_s32(partial.raw, vreinterpretq_s8_s32(weights.raw),
                      vreinterpretq_s8_s32(inputs.raw))};
  }
};

using NarrowDot = WideDot;

template <bool kWide>
class ByteTable {
 public:
  explicit ByteTable(const LevelTable& table)
      : first_(vld1q_u8(table.bytes.data())), table_(&table) {}

  BITROOF_INLINE Ints look_up(Ints codes) const {
    const int size = kWide ? 1 << table_->bits : 16;
    uint8x16_t index =
        vandq_u8(vreinterpretq_u8_s32(codes.raw), vdupq_n_u8(static_cast<uint8_t>(size - 1)));
    uint8x16_t found = vqtbl1q_u8(first_, index);
    for (int first = 0; kWide && first < size; first += 64) {
      found = vqtbx4q_u8(found, vld1q_u8_x4(&table_->bytes[first]), index);
      index = vsubq_u8(index, vdupq_n_u8(64));
    }
    return {vreinterpretq_s32_u8(found)};
  }

 private:
  uint8x16_t first_;
  const LevelTable* table_;
};

class ByteSpreader {
 public:
  explicit ByteSpreader(int bits) : bits_(bits), spreader_(bits) {}

  BITROOF_INLINE Ints spread(const uint8_t* codes) const {
    const uint8x16_t bytes = vld1q_u8(codes);
    return {vreinterpretq_s32_u8(vuzp1q_u8(vreinterpretq_u8_u16(spreader_.spread(bytes, 0)),
                                           vreinterpretq_u8_u16(spreader_.spread(bytes, bits_))))};
  }

 private:
  int bits_;
  Spreader spreader_;
};

}  // namespace bitroof::cpu::BITROOF_ISA
