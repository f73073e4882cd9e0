// The operations of simd/dot_defaults.h in AVX-512 with VNNI and VBMI.
#pragma once

#include "cpu/simd/avx512.h"
// After the vectors that it works on.
#include "cpu/simd/dot_defaults.h"

namespace bitroof::cpu::BITROOF_ISA {

inline constexpr int kLeastWeightByte = 0;

struct WideDot : DotDefaults {
  static BITROOF_INLINE Ints multiply_add(Ints weights, Ints inputs, Ints partial) {
    return {_mm512_dpbusd_epi32(partial.raw, weights.raw, inputs.raw)};
  }
};

using NarrowDot = WideDot;

template <bool kWide>
class ByteTable {
 public:
  explicit ByteTable(const LevelTable& table) {
    std::memcpy(quarters_.data(), table.bytes.data(), sizeof(quarters_));
  }

  BITROOF_INLINE Ints look_up(Ints codes) const {
    if constexpr (!kWide) return {_mm512_permutexvar_epi8(codes.raw, quarters_[0].raw)};
    return {_mm512_mask_blend_epi8(
        _mm512_movepi8_mask(codes.raw),
        _mm512_permutex2var_epi8(quarters_[0].raw, codes.raw, quarters_[1].raw),
        _mm512_permutex2var_epi8(quarters_[2].raw, codes.raw, quarters_[3].raw))};
  }

 private:
  std::array<Ints, 4> quarters_;
};

// Each 64 bits get the bytes of 8 codes, and then each byte its own window of those.
class ByteSpreader {
 public:
  explicit ByteSpreader(int bits)
      : bytes_(_mm512_add_epi8(
            _mm512_mullo_epi64(_mm512_setr_epi64(0, 1, 2, 3, 4, 5, 6, 7),
                               _mm512_set1_epi64(bits * int64_t{0x0101010101010101})),
            _mm512_set1_epi64(kCounting))),
        windows_(_mm512_set1_epi64(bits * kCounting)) {}

  BITROOF_INLINE Ints spread(const uint8_t* codes) const {
    return {_mm512_multishift_epi64_epi8(
        windows_, _mm512_permutexvar_epi8(bytes_, _mm512_loadu_si512(codes)))};
  }

 private:
  static constexpr int64_t kCounting = 0x0706050403020100;

  __m512i bytes_, windows_;
};

}  // namespace bitroof::cpu::BITROOF_ISA
