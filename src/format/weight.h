// The weight model, one element at a time. Tuned kernels must agree with these functions. They are
// for weights in rows; layouts.h has the others.
//
// Below the API a Weight is validated and normalized: row_stride_bits is set, and every group size
// lies between 1 and its dimension.
#pragma once

#include "format/view.h"

namespace bitroof {

using Grid = bitroof_grid;
using Transform = bitroof_transform;
using Weight = bitroof_weight;

BITROOF_HOST_DEVICE bool is_integer(const Weight& w) {
  return w.code_type == BITROOF_CODE_SIGNED || w.code_type == BITROOF_CODE_UNSIGNED;
}

BITROOF_HOST_DEVICE bool has_shift(const Weight& w) { return w.shift.values.data != nullptr; }

BITROOF_HOST_DEVICE bool has_coarse_factors(const Weight& w) {
  return w.coarse_scale.values.data != nullptr || w.coarse_shift.values.data != nullptr;
}

// Whether scale and shift change along K.
BITROOF_HOST_DEVICE bool is_grouped(const Weight& w) { return w.scale.group_cols < w.k; }

BITROOF_HOST_DEVICE bool has_aligned_rows(const Weight& w, int64_t bytes) {
  return is_aligned(w.codes, bytes) && w.row_stride_bits % (8 * bytes) == 0;
}

BITROOF_HOST_DEVICE bool is_identity(const Transform& transform) {
  return transform.gather.data == nullptr && transform.column_scale.data == nullptr &&
         transform.rotation == BITROOF_ROTATION_NONE;
}

// The column of x that the transform's column `col` comes from, of `cols` in all.
BITROOF_HOST_DEVICE int64_t source_column(const Transform& transform, int64_t col, int64_t cols) {
  if (transform.gather.data == nullptr) return col;
  const int64_t index =
      static_cast<const int32_t*>(transform.gather.data)[col * transform.gather.stride];
  if (index < 0) return 0;
  return index < cols ? index : cols - 1;
}

BITROOF_HOST_DEVICE uint32_t code_at(const Weight& w, int64_t n, int64_t k) {
  const int64_t bit = n * w.row_stride_bits + k * w.bits;
  const uint8_t* bytes = static_cast<const uint8_t*>(w.codes) + bit / 8;
  const auto skip = static_cast<int>(bit % 8);
  uint32_t window = bytes[0];
  if (skip + w.bits > 8) window |= uint32_t{bytes[1]} << 8;
  return window >> skip & ((1U << w.bits) - 1);
}

BITROOF_HOST_DEVICE float integer_value(const Weight& w, uint32_t code) {
  const uint32_t sign = w.code_type == BITROOF_CODE_SIGNED ? 1U << (w.bits - 1) : 0;
  return static_cast<float>(code ^ sign) - static_cast<float>(sign);
}

BITROOF_HOST_DEVICE float code_value(const Weight& w, uint32_t code) {
  switch (w.code_type) {
    case BITROOF_CODE_SIGNED:
    case BITROOF_CODE_UNSIGNED: return integer_value(w, code);
    case BITROOF_CODE_E4M3: return e4m3_to_float(static_cast<uint8_t>(code));
    case BITROOF_CODE_E5M2: return e5m2_to_float(static_cast<uint8_t>(code));
    default: return load(w.table, code);
  }
}

// The grid's number for weight (n, k). Dimensions fit in 32 bits, where division is much cheaper.
BITROOF_HOST_DEVICE float grid_value(const Grid& grid, int64_t n, int64_t k) {
  return load(grid.values, static_cast<uint32_t>(n) / static_cast<uint32_t>(grid.group_rows),
              static_cast<uint32_t>(k) / static_cast<uint32_t>(grid.group_cols));
}

// W = scale · value + shift, throughout one group.
struct Affine {
  float scale;
  float shift;
};

BITROOF_HOST_DEVICE Affine make_affine(const Weight& w, float scale, float stored_shift) {
  return {scale, w.shift_is_zero_point != 0 ? -scale * stored_shift : stored_shift};
}

BITROOF_HOST_DEVICE Affine affine_at(const Weight& w, int64_t n, int64_t k) {
  float scale = grid_value(w.scale, n, k);
  if (w.coarse_scale.values.data != nullptr) scale *= grid_value(w.coarse_scale, n, k);
  if (!has_shift(w)) return {scale, 0.0F};
  float shift = grid_value(w.shift, n, k);
  if (w.coarse_shift.values.data != nullptr) shift *= grid_value(w.coarse_shift, n, k);
  return make_affine(w, scale, shift);
}

}  // namespace bitroof
