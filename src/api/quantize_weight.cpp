// bitroof_quantize_weight, which only the CPU backend has.
#include <cinttypes>

#include "api/checks.h"
#include "cpu/backend.h"

namespace bitroof {
namespace {

Status check_fillable(const Weight& w, const Matrix& dense) {
  REQUIRE(w.code_type == BITROOF_CODE_UNSIGNED && has_shift(w) && w.shift_is_zero_point == 0 &&
              !has_coarse_factors(w),
          "weight must have unsigned codes and a shift, with no zero point or coarse factor, got "
          "code_type %d %s a shift",
          w.code_type, has_shift(w) ? "with" : "without");
  REQUIRE(w.row_stride_bits % 8 == 0, "row_stride_bits must be a multiple of 8, got %" PRId64,
          w.row_stride_bits);
  REQUIRE(w.scale.group_rows == 1, "scale must have groups of one row, got %" PRId64,
          w.scale.group_rows);
  const Matrix& scale = w.scale.values;
  const Matrix& shift = w.shift.values;
  BITROOF_TRY(check_output("scale", scale, w.n, scale.cols));
  BITROOF_TRY(check_output("shift", shift, w.n, scale.cols));
  BITROOF_TRY(require_dtype("shift", shift.dtype, scale.dtype));
  const Matrix codes{
      const_cast<void*>(w.codes), BITROOF_U8, w.n, ceil_div<int64_t>(w.k * w.bits, 8),
      w.row_stride_bits / 8,      1};
  BITROOF_TRY(check_disjoint("scale", scale, "shift", shift));
  BITROOF_TRY(check_disjoint("scale", scale, "codes", codes));
  BITROOF_TRY(check_disjoint("shift", shift, "codes", codes));
  BITROOF_TRY(check_disjoint("scale", scale, "dense", dense));
  BITROOF_TRY(check_disjoint("shift", shift, "dense", dense));
  return check_disjoint("codes", codes, "dense", dense);
}

}  // namespace
}  // namespace bitroof

using namespace bitroof;

bitroof_status bitroof_quantize_weight(const bitroof_context* context, const bitroof_matrix* dense,
                                       const bitroof_weight* weight) {
  Context checked;
  Weight w;
  BITROOF_TRY(check_context(context, checked));
  BITROOF_TRY(check_weight(weight, w));
  REQUIRE(dense != nullptr, "dense must not be NULL");
  BITROOF_TRY(check_input("dense", *dense));
  REQUIRE(dense->rows == w.n && dense->cols == w.k,
          "dense must be %" PRId64 " x %" PRId64 ", as the weight is, got %" PRId64 " x %" PRId64,
          w.n, w.k, dense->rows, dense->cols);
  if (checked.backend != BITROOF_CPU) {
    return fail(BITROOF_UNSUPPORTED, "context.backend must be the CPU to quantize a weight");
  }
  if (w.n == 0) return BITROOF_OK;
  BITROOF_TRY(check_fillable(w, *dense));
  Device device;
  BITROOF_TRY(cpu::backend().describe(checked, device));
  cpu::quantize_weight(*dense, w, device, checked);
  return BITROOF_OK;
}
