// Brings whole rows of any weight to a float type.
#pragma once

#include "cuda/any_weight.cuh"
#include "cuda/decoders/code_unit.cuh"

namespace bitroof::cuda {

// A row with one scale and no shift enters the product as exact codes, and is scaled at the end.
BITROOF_DEVICE bool scales_after_sum(const Weight& w) { return !is_grouped(w) && !has_shift(w); }

// What row n's weights are divided by before they are rounded to T. Whole warps call it, with
// kLanes lanes to each row.
template <class T, int kLanes>
BITROOF_DEVICE float find_row_unit(const Weight& w, int n) {
  if constexpr (std::is_floating_point_v<T>) {
    return 1.0F;
  } else {
    if (scales_after_sum(w)) return code_unit<T>(w);
    if (kIsBf16<T>) return 1.0F;
    const float largest = largest_code_value(w);
    float bound = 0;
    for (int64_t group = threadIdx.x % kLanes; group < w.scale.values.cols; group += kLanes) {
      const Affine affine = load_affine(w, n, static_cast<int>(group * w.scale.group_cols));
      bound = fmaxf(bound, fabsf(affine.scale) * largest + fabsf(affine.shift));
    }
    return f16_row_unit(max_over_lanes<kLanes>(bound));
  }
}

inline constexpr int kSegmentRuns = 4;  // for each lane
inline constexpr int kSegment = kSegmentRuns * kWarpSize * kRunLength;

// A warp stores the kSegment weights from column `first` on, in that place of out's row `row`.
BITROOF_DEVICE void store_segment(const Weight& w, const float* code_values, RowReader& reader,
                                  int first, const Matrix& out, int64_t row) {
  constexpr int kStep = kWarpSize * kRunLength;
  const int k = first + lane_index() * kRunLength;
  Window windows[kSegmentRuns];
  reader.request(w, k, kStep, windows);
#pragma unroll
  for (int i = 0; i < kSegmentRuns; ++i) {
    const int col = k + i * kStep;
    if (col < w.k) store_run(out, row, col, reader.decode(w, code_values, windows[i], col));
  }
}

}  // namespace bitroof::cuda
