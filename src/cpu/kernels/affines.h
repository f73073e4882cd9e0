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

}  // namespace bitroof::cpu::BITROOF_ISA
