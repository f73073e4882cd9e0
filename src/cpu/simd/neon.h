// The vector operations of simd/portable.h, in AArch64's NEON.
#pragma once

#include "cpu/kernels/prelude.h"

namespace bitroof::cpu::BITROOF_ISA {

inline constexpr int kLanes = 4;
inline constexpr int kRegisters = 32;

struct Floats {
  float32x4_t raw;
};

using Block = std::array<Floats, kBlock / kLanes>;

BITROOF_INLINE Floats splat(float value) { return {vdupq_n_f32(value)}; }
BITROOF_INLINE Floats operator+(Floats a, Floats b) { return {vaddq_f32(a.raw, b.raw)}; }
BITROOF_INLINE Floats operator-(Floats a, Floats b) { return {vsubq_f32(a.raw, b.raw)}; }
BITROOF_INLINE Floats operator*(Floats a, Floats b) { return {vmulq_f32(a.raw, b.raw)}; }
BITROOF_INLINE Floats mul_add(Floats a, Floats b, Floats c) {
  return {vfmaq_f32(c.raw, a.raw, b.raw)};
}

BITROOF_INLINE float sum_lanes(Floats a) { return vaddvq_f32(a.raw); }

template <int kDistance>
BITROOF_INLINE Floats swap_lanes(Floats a) {
  return {kDistance == 1 ? vrev64q_f32(a.raw) : vextq_f32(a.raw, a.raw, 2)};
}

BITROOF_INLINE void transpose(std::array<Floats, kLanes>& square) {
  BITROOF_UNROLL
  for (int round = 0; round < 2; ++round) {
    square = {{{vzip1q_f32(square[0].raw, square[2].raw)},
               {vzip2q_f32(square[0].raw, square[2].raw)},
               {vzip1q_f32(square[1].raw, square[3].raw)},
               {vzip2q_f32(square[1].raw, square[3].raw)}}};
  }
}

BITROOF_INLINE Floats widen_f16(uint16x4_t bits) {
  return {vcvt_f32_f16(vreinterpret_f16_u16(bits))};
}
BITROOF_INLINE uint8x8_t repeat_4_bytes(const uint8_t* source) {
  return vreinterpret_u8_u32(vdup_n_u32(read_unaligned<uint32_t>(source)));
}

BITROOF_INLINE Floats load_f32(const float* source) { return {vld1q_f32(source)}; }
BITROOF_INLINE Floats load_f16(const uint16_t* source) { return widen_f16(vld1_u16(source)); }
BITROOF_INLINE Floats load_bf16(const uint16_t* source) {
  return {vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(source), 16))};
}

BITROOF_INLINE void store_f32(float* out, Floats a) { vst1q_f32(out, a.raw); }
BITROOF_INLINE void store_f16(uint16_t* out, Floats a) {
  vst1_u16(out, vreinterpret_u16_f16(vcvt_f16_f32(a.raw)));
}
BITROOF_INLINE void store_bf16(uint16_t* out, Floats a) {
  const uint32x4_t bits = vreinterpretq_u32_f32(a.raw);
  const uint32x4_t odd = vandq_u32(vshrq_n_u32(bits, 16), vdupq_n_u32(1));
  const uint32x4_t rounded = vaddq_u32(vaddq_u32(bits, vdupq_n_u32(0x7FFF)), odd);
  const uint32x4_t is_number = vceqq_f32(a.raw, a.raw);
  vst1_u16(out, vshrn_n_u32(vbslq_u32(is_number, rounded, vdupq_n_u32(kFloatNan)), 16));
}

struct Ints {
  int32x4_t raw;
};

BITROOF_INLINE Ints as_ints(Floats a) { return {vreinterpretq_s32_f32(a.raw)}; }
BITROOF_INLINE Floats as_floats(Ints a) { return {vreinterpretq_f32_s32(a.raw)}; }
BITROOF_INLINE Floats to_floats(Ints a) { return {vcvtq_f32_s32(a.raw)}; }
BITROOF_INLINE Ints splat_int(int32_t value) { return {vdupq_n_s32(value)}; }
BITROOF_INLINE uint32x4_t as_words(Ints a) { return vreinterpretq_u32_s32(a.raw); }
BITROOF_INLINE Ints from_words(uint32x4_t words) { return {vreinterpretq_s32_u32(words)}; }
BITROOF_INLINE Ints operator+(Ints a, Ints b) {
  return from_words(vaddq_u32(as_words(a), as_words(b)));
}
BITROOF_INLINE Ints operator-(Ints a, Ints b) {
  return from_words(vsubq_u32(as_words(a), as_words(b)));
}
BITROOF_INLINE Ints operator&(Ints a, Ints b) { return {vandq_s32(a.raw, b.raw)}; }
BITROOF_INLINE Ints operator^(Ints a, Ints b) { return {veorq_s32(a.raw, b.raw)}; }
BITROOF_INLINE Ints load_bytes(const void* source) {
  return {vreinterpretq_s32_u8(vld1q_u8(static_cast<const uint8_t*>(source)))};
}
template <int kBits>
BITROOF_INLINE Ints shift_left(Ints a) {
  return {vshlq_n_s32(a.raw, kBits)};
}
template <int kBits>
BITROOF_INLINE Ints shift_right(Ints a) {
  return from_words(vshrq_n_u32(as_words(a), kBits));
}
BITROOF_INLINE Ints max(Ints a, Ints b) { return {vmaxq_s32(a.raw, b.raw)}; }
BITROOF_INLINE Floats max(Floats a, Floats b) { return {vmaxq_f32(a.raw, b.raw)}; }
BITROOF_INLINE Floats min(Floats a, Floats b) { return {vminq_f32(a.raw, b.raw)}; }
BITROOF_INLINE Floats operator/(Floats a, Floats b) { return {vdivq_f32(a.raw, b.raw)}; }
BITROOF_INLINE Ints greater(Floats a, Floats b) { return from_words(vcgtq_f32(a.raw, b.raw)); }

BITROOF_INLINE Floats permute(Floats table, Ints index) {
  const uint32x4_t bytes = vmlaq_n_u32(vdupq_n_u32(0x03020100), as_words(index), 0x04040404);
  return {vreinterpretq_f32_u8(
      vqtbl1q_u8(vreinterpretq_u8_f32(table.raw), vreinterpretq_u8_u32(bytes)))};
}
BITROOF_INLINE Floats gather(const float* table, Ints index) {
  const auto at = std::bit_cast<std::array<int32_t, kLanes>>(index);
  return std::bit_cast<Floats>(std::array{table[at[0]], table[at[1]], table[at[2]], table[at[3]]});
}

BITROOF_INLINE void store_low_bytes(uint8_t* out, const Block& block) {
  BITROOF_UNROLL
  for (int64_t i = 0; i < kBlock / 8; ++i) {
    const uint16x8_t halves = vuzp1q_u16(vreinterpretq_u16_f32(block[2 * i].raw),
                                         vreinterpretq_u16_f32(block[2 * i + 1].raw));
    vst1_u8(out + 8 * i, vmovn_u16(halves));
  }
}

// A block, from a function that gives its i-th eight codes as 16-bit integers or as f16.
template <bool kFromF16, class Eight>
BITROOF_INLINE Block widen(const Eight& eight) {
  Block block;
  BITROOF_UNROLL
  for (int64_t i = 0; i < kBlock / 8; ++i) {
    const int16x8_t words = eight(i);
    if constexpr (kFromF16) {
      block[2 * i] = widen_f16(vreinterpret_u16_s16(vget_low_s16(words)));
      block[2 * i + 1] = widen_f16(vreinterpret_u16_s16(vget_high_s16(words)));
    } else {
      block[2 * i] = {vcvtq_f32_s32(vmovl_s16(vget_low_s16(words)))};
      block[2 * i + 1] = {vcvtq_f32_s32(vmovl_high_s16(words))};
    }
  }
  return block;
}

BITROOF_INLINE int8x8_t load_8_bytes(const uint8_t* source) {
  return vreinterpret_s8_u8(vld1_u8(source));
}

template <bool kSigned>
BITROOF_INLINE Block decode_bytes(const uint8_t* codes) {
  return widen<false>([&](int64_t i) {
    return kSigned ? vmovl_s8(load_8_bytes(codes + 8 * i))
                   : vreinterpretq_s16_u16(vmovl_u8(vld1_u8(codes + 8 * i)));
  });
}

// As e4m3_as_f16() in simd/avx2.h.
BITROOF_INLINE Block decode_e4m3(const uint8_t* codes) {
  return widen<true>([&](int64_t i) {
    const int16x8_t fields = vshll_n_s8(load_8_bytes(codes + 8 * i), 7);
    return veorq_s16(fields, vandq_s16(vaddq_s16(fields, vdupq_n_s16(0x80)), vdupq_n_s16(0x4000)));
  });
}

BITROOF_INLINE Block decode_e5m2(const uint8_t* codes) {
  return widen<true>([&](int64_t i) { return vshll_n_s8(load_8_bytes(codes + 8 * i), 8); });
}

// Brings each of 8 codes to the low bits of a 16-bit lane.
class Spreader {
 public:
  explicit Spreader(int bits) {
    static constexpr std::array<uint16_t, 8> kLane{0, 1, 2, 3, 4, 5, 6, 7};
    const uint16x8_t bit = vmulq_n_u16(vld1q_u16(kLane.data()), static_cast<uint16_t>(bits));
    bytes_ = vreinterpretq_u8_u16(vmlaq_n_u16(vdupq_n_u16(0x0100), vshrq_n_u16(bit, 3), 0x0101));
    skip_ = vnegq_s16(vreinterpretq_s16_u16(vandq_u16(bit, vdupq_n_u16(7))));
  }

  // The codes start at byte `first`.
  BITROOF_INLINE uint16x8_t spread(uint8x16_t codes, int first) const {
    const uint8x16_t bytes = vaddq_u8(bytes_, vdupq_n_u8(static_cast<uint8_t>(first)));
    return vshlq_u16(vreinterpretq_u16_u8(vqtbl1q_u8(codes, bytes)), skip_);
  }

 private:
  uint8x16_t bytes_;
  int16x8_t skip_;
};

// Each byte of the value is looked up on its own, for 16 codes at once.
template <int kBits, bool kExactInBf16>
class SmallTable {
 public:
  static constexpr Order kOrder = kNaturalOrder;

  explicit SmallTable(const CodeTable& table)
      : planes_{{vld1q_u8(table.planes[0].data()), vld1q_u8(table.planes[1].data()),
                 vld1q_u8(table.planes[2].data()), vld1q_u8(table.planes[3].data())}} {}

  BITROOF_INLINE Block decode(const uint8_t* codes) const {
    const uint8x16_t bytes = load_block(codes);
    Block block;
    BITROOF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const uint8x16_t index = vandq_u8(indices(bytes, half), vdupq_n_u8(0x0F));
      const uint8x16x2_t tops =
          vzipq_u8(vqtbl1q_u8(planes_.val[2], index), vqtbl1q_u8(planes_.val[3], index));
      const uint8x16x2_t bottoms = kExactInBf16 ? uint8x16x2_t{{vdupq_n_u8(0), vdupq_n_u8(0)}}
                                                : vzipq_u8(vqtbl1q_u8(planes_.val[0], index),
                                                           vqtbl1q_u8(planes_.val[1], index));
      BITROOF_UNROLL
      for (int i = 0; i < 2; ++i) {
        const uint16x8x2_t words =
            vzipq_u16(vreinterpretq_u16_u8(bottoms.val[i]), vreinterpretq_u16_u8(tops.val[i]));
        block[4 * half + 2 * i] = {vreinterpretq_f32_u16(words.val[0])};
        block[4 * half + 2 * i + 1] = {vreinterpretq_f32_u16(words.val[1])};
      }
    }
    return block;
  }

 private:
  static BITROOF_INLINE uint8x16_t load_block(const uint8_t* codes) {
    if constexpr (kBits == 4) return vld1q_u8(codes);
    const uint8x8_t low = kBits == 1 ? repeat_4_bytes(codes) : vld1_u8(codes);
    return vcombine_u8(low, kBits == 3 ? repeat_4_bytes(codes + 8) : low);
  }

  BITROOF_INLINE uint8x16_t indices(uint8x16_t bytes, int half) const {
    if constexpr (kBits == 4) return vzipq_u8(bytes, vshrq_n_u8(bytes, 4)).val[half];
    return vuzp1q_u8(vreinterpretq_u8_u16(spreader_.spread(bytes, 2 * half * kBits)),
                     vreinterpretq_u8_u16(spreader_.spread(bytes, (2 * half + 1) * kBits)));
  }

  uint8x16x4_t planes_;
  Spreader spreader_{kBits};
};

using MaskedNibbles = void;
using LineNibbles = void;
template <int kFractionBits>
using TinyFp8 = void;

template <bool kLookUp>
class WideCodes {
 public:
  explicit WideCodes(const CodeTable& table) : table_(&table), spreader_(table.bits) {}

  BITROOF_INLINE Block decode(const uint8_t* codes) const {
    if constexpr (kLookUp) {
      std::array<int16_t, kBlock> indices;
      for (int64_t i = 0; i < kBlock / 8; ++i) vst1q_s16(&indices[8 * i], eight(codes, i));
      std::array<float, kBlock> values;
      for (int64_t i = 0; i < kBlock; ++i) values[i] = table_->values[indices[i]];
      return std::bit_cast<Block>(values);
    }
    const int16x8_t sign = vdupq_n_s16(static_cast<int16_t>(table_->sign_bit));
    return widen<false>(
        [&](int64_t i) { return vsubq_s16(veorq_s16(eight(codes, i), sign), sign); });
  }

 private:
  BITROOF_INLINE int16x8_t eight(const uint8_t* codes, int64_t index) const {
    const uint16x8_t mask = vdupq_n_u16(static_cast<uint16_t>((1 << table_->bits) - 1));
    const uint16x8_t windows = spreader_.spread(vld1q_u8(codes + index * table_->bits), 0);
    return vreinterpretq_s16_u16(vandq_u16(windows, mask));
  }

  const CodeTable* table_;
  Spreader spreader_;
};

}  // namespace bitroof::cpu::BITROOF_ISA
