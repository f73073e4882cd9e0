// The scales and shifts of a rectangle of groups, as floats.
#pragma once

#include "cpu/kernels/convert.h"

namespace bitroof::cpu::BITROOF_ISA {

// Rows [n, n + rows) of W, and groups [group, group + groups) of each.
struct GroupRange {
  int64_t n = 0;
  int64_t rows = 0;
  int64_t group = 0;
  int64_t groups = 0;
};

inline void load_grid(const Grid& grid, const GroupRange& range, float* out) {
  const Matrix& values = grid.values;
  // One long run converts much faster than many short rows.
  if (grid.group_rows == 1 &&
      (range.groups == 1 || values.row_stride == range.groups * values.col_stride)) {
    load_floats(address_of(values, range.n, range.group), values.dtype,
                range.groups == 1 ? values.row_stride : values.col_stride,
                range.rows * range.groups, out);
    return;
  }
  for (int64_t row = 0; row < range.rows;) {
    const int64_t grid_row = (range.n + row) / grid.group_rows;
    const int64_t end = std::min(range.rows, (grid_row + 1) * grid.group_rows - range.n);
    load_floats(values, grid_row, range.group, range.groups, out + row * range.groups);
    for (int64_t i = (row + 1) * range.groups; i < end * range.groups; ++i) {
      out[i] = out[i - range.groups];
    }
    row = end;
  }
}

inline void multiply_by_coarse_grid(const Grid& coarse, int64_t group_cols, const GroupRange& range,
                                    float* out) {
  if (coarse.values.data == nullptr) return;
  const int64_t span = ceil_div(coarse.group_cols, group_cols);
  const int64_t first_col = range.group / span;
  for (int64_t row = 0; row < range.rows; ++row, out += range.groups) {
    const int64_t coarse_row = (range.n + row) / coarse.group_rows;
    for (int64_t i = 0, col = first_col; i < range.groups; ++col) {
      const float factor = load(coarse.values, coarse_row, col);
      const int64_t end = std::min(range.groups, (col + 1) * span - range.group);
      for (; i < end; ++i) out[i] *= factor;
    }
  }
}

// Writes affine_at() of each group, row after row, with the scale times `step`. Leaves `shifts`
// alone if W has none.
inline BITROOF_NOINLINE void load_affines(const Weight& w, float step, const GroupRange& range,
                                          float* scales, float* shifts) {
  const int64_t count = range.rows * range.groups;
  load_grid(w.scale, range, scales);
  multiply_by_coarse_grid(w.coarse_scale, w.scale.group_cols, range, scales);
  if (has_shift(w)) {
    load_grid(w.shift, range, shifts);
    multiply_by_coarse_grid(w.coarse_shift, w.scale.group_cols, range, shifts);
    for (int64_t i = 0; w.shift_is_zero_point != 0 && i < count; ++i) shifts[i] *= -scales[i];
  }
  for (int64_t i = 0; step != 1 && i < count; ++i) scales[i] *= step;
}

// For row n of W, if its scales are adjacent and its own. The row need not exist.
inline BITROOF_NOINLINE void prefetch_affines(const Weight& w, int64_t n) {
  for (const Grid* grid : {&w.scale, &w.shift}) {
    const Matrix& values = grid->values;
    if (values.data == nullptr || grid->group_rows != 1 || values.col_stride != 1 || n >= w.n)
      continue;
    const char* row = address_of(values, n, 0);
    for (int64_t i = 0; i < values.cols * dtype_bytes(values.dtype); i += 64) prefetch(row, i);
  }
}

// The affines of the rows of a patch, read ahead for the patches that follow it along K.
class HeldAffines {
  // Groups of 16 for the largest patch: 24 rows of 1024 codes.
  static constexpr int64_t kMostGroups = 1536;

 public:
  // From a scale to its shift, which is zero if W has none.
  static constexpr int64_t kToShifts = kMostGroups + kLineFloats;

  HeldAffines(const Weight& w, float step) : w_(w), step_(step) {}

  // Reads no further than column `k_end`. Rows after the patch's, up to `rows`, get zeros.
  void hold(const Patch& patch, int64_t k_end, int64_t rows) {
    const int64_t group_cols = w_.scale.group_cols;
    if (patch.n == held_.n && patch.rows == held_.rows && patch.k >= held_.group * group_cols &&
        patch.k + patch.count <= (held_.group + held_.groups) * group_cols) {
      return;
    }
    const int64_t group = patch.k / group_cols;
    held_ = {patch.n, patch.rows, group,
             std::min(ceil_div(k_end, group_cols) - group, kMostGroups / rows)};
    float* shifts = factors_.data() + kToShifts;
    load_affines(w_, step_, held_, factors_.data(), shifts);
    // A patch's padding may reach one group further.
    const int64_t held = held_.rows * held_.groups;
    const int64_t end = rows * held_.groups + 1;
    std::fill(factors_.data() + held, factors_.data() + end, 0.0F);
    std::fill(shifts + (has_shift(w_) ? held : 0), shifts + end, 0.0F);
  }

  // The first row's, from the group of column k on.
  const float* scales(int64_t k) const { return &factors_[k / w_.scale.group_cols - held_.group]; }
  int64_t row_step() const { return held_.groups; }

 private:
  const Weight& w_;
  float step_;
  GroupRange held_;
  Buffer<2 * kToShifts> factors_;
};

}  // namespace bitroof::cpu::BITROOF_ISA
