// The layouts other than rows, one element at a time. Tuned code must agree with these functions.
#pragma once

#include "format/kernel.h"

namespace bitroof {

// A Marlin tile, and the part of an AWQ row of four that one 128-byte line holds.
inline constexpr int kMarlinTileRows = 64;
inline constexpr int kMarlinTileColumns = 16;
inline constexpr int kAwqTileRows = 4;
inline constexpr int kAwqTileColumns = 64;

BITROOF_HOST_DEVICE bool is_in_rows(const Weight& w) { return w.layout == BITROOF_LAYOUT_ROWS; }

// Where code (n, k) begins. No code straddles two bytes.
BITROOF_HOST_DEVICE int64_t code_bit(const Weight& w, int64_t n, int64_t k) {
  if (w.layout == BITROOF_LAYOUT_TRANSPOSED) return (k * w.bits / 8 * w.n + n) * 8 + k * w.bits % 8;
  const int64_t pair = k / 2 % 4;
  if (w.layout == BITROOF_LAYOUT_AWQ) {
    const int64_t piece = n / 4 * (w.k / 8) + k / 64 * 8 + n % 4 * 2 + k / 32 % 2;
    return piece * 128 + pair * 32 + k % 2 * 16 + k / 8 % 4 * 4;
  }
  const int64_t tile = k / kMarlinTileColumns * (w.n / kMarlinTileRows) + n / kMarlinTileRows;
  const int64_t lane = n % 8 * 4 + pair;
  const int64_t row = n / 8 % 8;
  const int64_t field = w.bits == 4 ? row / 2 * 8 + k % 2 * 4 + row % 2 * 2 : row * 4 + k % 2 * 2;
  return ((tile * 32 + lane) * 32 + field + k / 8 % 2) * w.bits;
}

BITROOF_HOST_DEVICE uint32_t code_in_layout(const Weight& w, int64_t n, int64_t k) {
  const int64_t bit = code_bit(w, n, k);
  return static_cast<const uint8_t*>(w.codes)[bit / 8] >> bit % 8 & ((1U << w.bits) - 1);
}

BITROOF_HOST_DEVICE bool has_permuted_factors(const Weight& w) {
  return w.layout == BITROOF_LAYOUT_MARLIN && w.scale.group_rows == 1;
}

// The row of scale and of shift that serves row n.
BITROOF_HOST_DEVICE int factor_row(const Weight& w, int n) {
  if (!has_permuted_factors(w)) return n;
  if (is_grouped(w)) return (n & ~63) + n % 8 * 8 + n / 8 % 8;
  return (n & ~31) + n / 2 % 4 * 8 + n / 8 % 4 * 2 + n % 2;
}

// As affine_at, for a code's `value`. Rounds twice, as dequantize does.
BITROOF_HOST_DEVICE float scaled_in_layout(const Weight& w, int64_t n, int64_t k, float value) {
  const Affine affine = affine_at(w, factor_row(w, static_cast<int>(n)), k);
#if defined(__CUDA_ARCH__)
  return __fmul_rn(affine.scale, value) + affine.shift;
#else
  return affine.scale * value + affine.shift;
#endif
}

BITROOF_HOST_DEVICE float weight_in_layout(const Weight& w, int64_t n, int64_t k) {
  return scaled_in_layout(w, n, k, code_value(w, code_in_layout(w, n, k)));
}

// Every `stride`th term of the product of two rows, from `first` on. `step` is level_step.
BITROOF_HOST_DEVICE double dot_in_layout(const Problem& p, int64_t m, int64_t n, float step,
                                         int first, int stride) {
  double sum = 0;
  for (int64_t k = first; k < p.w.k; k += stride) {
    const float value = code_level(p.w, p.x, code_in_layout(p.w, n, k), step) * step;
    sum += static_cast<double>(load(p.x, m, k)) * scaled_in_layout(p.w, n, k, value);
  }
  return sum;
}

BITROOF_HOST_DEVICE void store_product(const Problem& p, int64_t m, int64_t n, double sum) {
  if (is_quantized(p.x)) sum *= load(p.x_scale, m);
  store(p.y, m, n, static_cast<float>(p.bias.data != nullptr ? sum + load(p.bias, n) : sum));
}

}  // namespace bitroof
