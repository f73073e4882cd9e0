// The weights that the kernels for quantized activations multiply as 8-bit operands.
#pragma once

#include "cuda/instances.h"
#include "format/kernel.h"

namespace bitroof::cuda {

// The levels are int8 values looked up by code, for tables and narrow integers alike.
enum class ByteCodes : uint8_t {
  kInt8,
  kE4m3,
  kE5m2,
  kLevels2,
  kLevels3,
  kLevels4,
  kLevelsAnyWidth
};
inline constexpr size_t kByteCodeCount = 7;

// FP8 sums are promoted to f32 after this many products, so a scale may change as often.
inline constexpr int kPromotionColumns = 128;

// So many products of -128 and -128 still fit an int32.
inline constexpr int64_t kMostIntegerColumns = 131071;

BITROOF_HOST_DEVICE constexpr bool is_fp8(ByteCodes codes) {
  return codes == ByteCodes::kE4m3 || codes == ByteCodes::kE5m2;
}

BITROOF_HOST_DEVICE constexpr CodeTraits traits_of(ByteCodes codes) {
  switch (codes) {
    case ByteCodes::kLevels2: return {2, 0, 1.3};
    case ByteCodes::kLevels3: return {3, 0, 2.0};
    case ByteCodes::kLevels4: return {4, 0, 1.9};
    case ByteCodes::kLevelsAnyWidth: return {0, 1024, 4.8};  // 256 bytes, and aligned stages
    default: return {8, 0, 0.1};
  }
}

// Unsigned 8-bit codes do not fit an int8, so their levels are this much lower.
BITROOF_HOST_DEVICE float level_offset(const Weight& w) {
  return w.code_type == BITROOF_CODE_UNSIGNED && w.bits == 8 ? 128.0F : 0.0F;
}

// Whether y has a term (shift + scale · level_offset) · Σx, with the sums from sum_rows.
BITROOF_HOST_DEVICE bool needs_row_sums(const Weight& w) {
  return has_shift(w) || level_offset(w) != 0;
}

// Nothing, if x is not quantized or the operands cannot be read in place.
inline std::optional<ByteCodes> find_byte_codes(const Weight& w, const Matrix& x) {
  if (!is_quantized(x) || !has_aligned_rows(x, 16) || !has_aligned_rows(w, 16) ||
      has_coarse_factors(w) || !has_short_strides(w.scale) || !has_short_strides(w.shift)) {
    return std::nullopt;
  }
  if (x.dtype == BITROOF_E4M3) {
    if (has_shift(w) || (is_grouped(w) && w.scale.group_cols % kPromotionColumns != 0))
      return std::nullopt;
    return w.code_type == BITROOF_CODE_E4M3 ? ByteCodes::kE4m3 : ByteCodes::kE5m2;
  }
  if (is_grouped(w)) return std::nullopt;
  if (w.bits == 8 && w.code_type == BITROOF_CODE_SIGNED) return ByteCodes::kInt8;
  if (w.bits == 2) return ByteCodes::kLevels2;
  if (w.bits == 3) return ByteCodes::kLevels3;
  return w.bits == 4 ? ByteCodes::kLevels4 : ByteCodes::kLevelsAnyWidth;
}

}  // namespace bitroof::cuda
