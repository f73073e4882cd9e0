// The dot product of simd/dot_defaults.h in AVX-VNNI.
#pragma once

#include "cpu/simd/avx2_bytes.h"

namespace bitroof::cpu::BITROOF_ISA {

struct WideDot : DotDefaults {
  static BITROOF_INLINE Ints multiply_add(Ints weights, Ints inputs, Ints partial) {
    return {_mm256_dpbusd_avx_epi32(partial.raw, weights.raw, inputs.raw)};
  }
};

using NarrowDot = WideDot;

}  // namespace bitroof::cpu::BITROOF_ISA
