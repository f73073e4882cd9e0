// Rounding, reductions and the sigmoid, built from the vector operations.
#pragma once

#include "cpu/kernels/convert.h"

namespace bitroof::cpu::BITROOF_ISA {

// Adding this rounds a small number to the nearest even integer, which the sum's low bits hold.
inline constexpr float kRounder = 0x1.8p23F;

BITROOF_INLINE Floats abs(Floats a) { return as_floats(as_ints(a) & splat_int(INT32_MAX)); }

BITROOF_INLINE Floats clamp(Floats a, float low, float high) {
  return min(max(a, splat(low)), splat(high));
}

// Every lane becomes the combination of them all.
template <int kDistance = kLanes / 2, class Combine>
BITROOF_INLINE Floats across_lanes(Floats a, const Combine& combine) {
  const Floats combined = combine(a, swap_lanes<kDistance>(a));
  if constexpr (kDistance > 1) return across_lanes<kDistance / 2>(combined, combine);
  return combined;
}

BITROOF_INLINE float first_lane(Floats a) {
  std::array<float, kLanes> lanes;
  store_f32(lanes.data(), a);
  return lanes[0];
}

// Folds term(v) over whole blocks of values, from zero.
template <class Term, class Combine>
BITROOF_INLINE float reduce(const float* values, int64_t count, const Term& term,
                            const Combine& combine) {
  Block partial{};
  for (int64_t i = 0; i < count; i += kBlock) {
    BITROOF_UNROLL
    for (int64_t v = 0; v < kBlockVectors; ++v) {
      partial[v] = combine(partial[v], term(load_f32(values + i + v * kLanes)));
    }
  }
  BITROOF_UNROLL
  for (int v = 1; v < kBlockVectors; ++v) partial[0] = combine(partial[0], partial[v]);
  return first_lane(across_lanes(partial[0], combine));
}

// These read whole blocks, so the padding must be zero.
inline float sum_of(const float* values, int64_t count) {
  return reduce(
      values, count, [](Floats v) { return v; }, [](Floats a, Floats b) { return a + b; });
}

// NaN if there is one: as integers, NaNs are above infinity.
inline float greatest_magnitude(const float* values, int64_t count) {
  return reduce(
      values, count, [](Floats v) { return abs(v); },
      [](Floats a, Floats b) { return as_floats(max(as_ints(a), as_ints(b))); });
}

// Not finite if a value is not.
inline double sum_of_squares(const float* values, int64_t count) {
  const auto scaled_by = [&](float gain) {
    const auto square = [gain](Floats v) { return (v * splat(gain)) * (v * splat(gain)); };
    return reduce(values, count, square, [](Floats a, Floats b) { return a + b; });
  };
  const float sum = scaled_by(1);
  if (sum > 0x1p-80F && sum < 0x1p120F) [[likely]]
    return sum;
  const float gain = sum < 1 ? 0x1p90F : 0x1p-80F;
  return double{scaled_by(gain)} / gain / gain;
}

inline float inner_product(const float* a, const float* b, int64_t count) {
  Block lanes{};
  int64_t i = 0;
  for (; i + kBlock <= count; i += kBlock) {
    BITROOF_UNROLL
    for (int64_t v = 0; v < kBlockVectors; ++v) {
      lanes[v] = mul_add(load_f32(a + i + v * kLanes), load_f32(b + i + v * kLanes), lanes[v]);
    }
  }
  for (; i + kLanes <= count; i += kLanes)
    lanes[0] = mul_add(load_f32(a + i), load_f32(b + i), lanes[0]);
  BITROOF_UNROLL
  for (int v = 1; v < kBlockVectors; ++v) lanes[0] = lanes[0] + lanes[v];
  float sum = sum_lanes(lanes[0]);
  for (; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

// e^x within 2 units in the last place; at least 2^-124, and infinite where it overflows.
BITROOF_INLINE Floats exponential(Floats x) {
  constexpr float kLn2High = 0x1.62e4p-1F;  // short enough that its multiples are exact
  constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
  x = clamp(x, -86, 89);
  const Floats rounded = mul_add(x, splat(std::numbers::log2e_v<float>), splat(kRounder));
  const Floats power = rounded - splat(kRounder);
  const Floats rest = mul_add(power, splat(-kLn2Low), mul_add(power, splat(-kLn2High), x));
  // Half of Taylor's series, so that the exponent has room for a power of 128.
  Floats half = splat(0.5F / 5040);
  BITROOF_UNROLL
  for (const float factorial : {720.0F, 120.0F, 24.0F, 6.0F, 2.0F, 1.0F, 1.0F}) {
    half = mul_add(half, rest, splat(0.5F / factorial));
  }
  return as_floats(as_ints(half) + shift_left<23>(as_ints(rounded))) * splat(2);
}

// value · sigmoid(gate)
BITROOF_INLINE Floats gated(Floats value, Floats gate) {
  return value / (splat(1) + exponential(Floats{} - gate));
}

}  // namespace bitroof::cpu::BITROOF_ISA
