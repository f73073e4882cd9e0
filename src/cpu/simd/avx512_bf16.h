// AVX-512 with BF16 dot products, which multiply two values in each lane and add them in f32.
#pragma once

#include "cpu/simd/avx512.h"

namespace bitroof::cpu::BITROOF_ISA {

// Both instructions treat subnormals as zero.
struct Bf16Operands {
  static constexpr int kPack = 2;

  static BITROOF_INLINE void store(float* out, const Floats* block) {
    const __m512bh pairs = _mm512_cvtne2ps_pbh(block[1].raw, block[0].raw);
    std::memcpy(out, &pairs, sizeof(pairs));
  }

  static BITROOF_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
    return {_mm512_dpbf16_ps(sum.raw, as_pairs(a), as_pairs(b))};
  }

 private:
  static BITROOF_INLINE __m512bh as_pairs(Floats words) {
    __m512bh pairs;
    std::memcpy(&pairs, &words.raw, sizeof(pairs));
    return pairs;
  }
};

}  // namespace bitroof::cpu::BITROOF_ISA
