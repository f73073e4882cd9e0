// The dot products of simd/dot_defaults.h in AVX2, whose product of bytes saturates at 16 bits.
#pragma once

#include "cpu/simd/avx2_bytes.h"

namespace bitroof::cpu::BITROOF_ISA {

// Widens both operands, so that nothing can saturate.
struct WideDot : DotDefaults {
  static constexpr int kParts = 2;

  static BITROOF_INLINE std::array<Ints, kParts> split_weights(Ints bytes) {
    return {{bytes & splat_int(0x00FF00FF), {_mm256_srli_epi16(bytes.raw, 8)}}};
  }
  static BITROOF_INLINE std::array<Ints, kParts> split_inputs(Ints bytes) {
    return {{{_mm256_srai_epi16(_mm256_slli_epi16(bytes.raw, 8), 8)},
             {_mm256_srai_epi16(bytes.raw, 8)}}};
  }
  static BITROOF_INLINE Ints multiply_add(Ints weights, Ints inputs, Ints partial) {
    return partial + Ints{_mm256_madd_epi16(weights.raw, inputs.raw)};
  }
};

// Twice as fast: 16 products of at most 15 · 128 fit in 16 bits.
struct NarrowDot : DotDefaults {
  static BITROOF_INLINE Ints begin(Ints /*sum*/) { return splat_int(0); }
  static BITROOF_INLINE Ints end(Ints partial, Ints sum) {
    return sum + Ints{_mm256_madd_epi16(partial.raw, _mm256_set1_epi16(1))};
  }
  static BITROOF_INLINE Ints multiply_add(Ints weights, Ints inputs, Ints partial) {
    return {_mm256_add_epi16(partial.raw, _mm256_maddubs_epi16(weights.raw, inputs.raw))};
  }
};

}  // namespace bitroof::cpu::BITROOF_ISA
