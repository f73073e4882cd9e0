// Fits a weight's code values into 16 bits. The whole warp calls these functions.
#pragma once

#include "cuda/pairs.cuh"
#include "format/weight.h"

namespace bitroof::cuda {

// Divided by its unit, no entry of a table is larger than this.
inline constexpr float kTableTop = 256;

// The largest finite |value| of any code.
BITROOF_DEVICE float largest_code_value(const Weight& w) {
  float largest = 0;
  for (int code = lane_index(); code < 1 << w.bits; code += kWarpSize) {
    const float value = code_value(w, code);
    if (!isinf(value)) largest = fmaxf(largest, fabsf(value));
  }
  return max_over_lanes<kWarpSize>(largest);
}

BITROOF_DEVICE float power_of_two_unit(float largest) {
  return fmaxf(bit_cast<float>(bit_cast<uint32_t>(largest) & 0x7F800000) * (2 / kTableTop),
               0x1p-126F);
}

// What to divide a table of `count` entries by, where lane i holds entry i % count.
//
// The rounding errors of a few entries repeat in every weight instead of averaging out, so each
// lane tries a unit and the best wins. Lane 0 tries a power of two, which keeps an exact table
// exact; the others each put the largest entry on a different integer.
template <class T>
BITROOF_DEVICE float small_table_unit(float own_value, int count) {
  const float largest = max_over_lanes<kWarpSize>(fabsf(own_value));
  const float base = power_of_two_unit(largest);
  const float own_scaled = own_value * invert_power_of_two(base);
  const float top = kTableTop + 4 - 4 * static_cast<float>(lane_index());
  const float stretch =
      lane_index() == 0
          ? 1.0F
          : __fdividef(top, fmaxf(largest * invert_power_of_two(base), kTableTop / 2));
  float error = 0;
#pragma unroll
  for (int i = 0; i < count; ++i) {
    const float value = __shfl_sync(kAllLanes, own_scaled, i) * stretch;
    const float miss = static_cast<float>(static_cast<T>(value)) - value;
    error += miss * miss;
  }
  // The lane's number takes the place of the last bits, so that ties go to the first.
  const uint32_t rank =
      (bit_cast<uint32_t>(__fdividef(error, stretch * stretch)) & ~31U) | lane_index();
  const uint32_t best = min_over_lanes(rank) % kWarpSize;
  return best == 0 ? base : base / __shfl_sync(kAllLanes, stretch, best);
}

// What to divide any weight's values by. Integers and FP8 are exact as they are.
template <class T>
BITROOF_DEVICE float code_unit(const Weight& w) {
  constexpr int kSmallTableBits = 4;
  if (w.code_type != BITROOF_CODE_TABLE) return 1.0F;
  if (w.bits > kSmallTableBits) return power_of_two_unit(largest_code_value(w));
  return small_table_unit<T>(load(w.table, lane_index() % (1 << w.bits)), 1 << w.bits);
}

// What to divide a row by so that `bound`, its largest |weight|, lands near the top of f16's range.
// Scales far outside that range are common, and a power of two costs no accuracy.
BITROOF_DEVICE float f16_row_unit(float bound) {
  const float power = bit_cast<float>(bit_cast<uint32_t>(bound) & 0x7F800000);
  return fminf(fmaxf(power * 0x1p-14F, 0x1p-126F), 0x1p113F);
}

}  // namespace bitroof::cuda
