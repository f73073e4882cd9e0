// The checks of a weight and its transform.
#include <algorithm>
#include <bit>
#include <cinttypes>

#include "api/checks.h"
#include "format/layouts.h"

namespace bitroof {
namespace {

int64_t whole_if_zero(int64_t group, int64_t dimension) {
  const int64_t whole = std::max<int64_t>(dimension, 1);
  return group == 0 ? whole : std::min(group, whole);
}

Status check_grid(const char* name, const Weight& w, Grid& grid) {
  REQUIRE(grid.group_rows >= 0 && grid.group_cols >= 0,
          "%s must not have negative group sizes, got %" PRId64 " x %" PRId64, name,
          grid.group_rows, grid.group_cols);
  grid.group_rows = whole_if_zero(grid.group_rows, w.n);
  grid.group_cols = whole_if_zero(grid.group_cols, w.k);
  if (w.n == 0) return BITROOF_OK;
  const int64_t rows = ceil_div(w.n, grid.group_rows);
  const int64_t cols = ceil_div(w.k, grid.group_cols);
  REQUIRE(grid.values.rows == rows && grid.values.cols == cols,
          "%s must be %" PRId64 " x %" PRId64 ", one value for each %" PRId64 " x %" PRId64
          " group of a %" PRId64 " x %" PRId64 " weight, got %" PRId64 " x %" PRId64,
          name, rows, cols, grid.group_rows, grid.group_cols, w.n, w.k, grid.values.rows,
          grid.values.cols);
  BITROOF_TRY(check_view(name, grid.values, Types::kFactors));
  return check_has_data(name, grid.values);
}

Status check_coarse_grid(const char* name, const Weight& w, Grid& grid) {
  if (grid.values.data == nullptr) return BITROOF_OK;
  BITROOF_TRY(check_grid(name, w, grid));
  REQUIRE((grid.group_rows >= w.n || grid.group_rows % w.scale.group_rows == 0) &&
              (grid.group_cols >= w.k || grid.group_cols % w.scale.group_cols == 0),
          "%s must have groups that are multiples of scale's %" PRId64 " x %" PRId64
          ", got %" PRId64 " x %" PRId64,
          name, w.scale.group_rows, w.scale.group_cols, grid.group_rows, grid.group_cols);
  return BITROOF_OK;
}

Status check_grids(Weight& w) {
  BITROOF_TRY(check_grid("scale", w, w.scale));
  if (has_shift(w)) {
    BITROOF_TRY(check_grid("shift", w, w.shift));
    REQUIRE(w.shift.group_rows == w.scale.group_rows && w.shift.group_cols == w.scale.group_cols,
            "shift must have scale's groups of %" PRId64 " x %" PRId64 ", got %" PRId64
            " x %" PRId64,
            w.scale.group_rows, w.scale.group_cols, w.shift.group_rows, w.shift.group_cols);
  } else {
    REQUIRE(w.coarse_shift.values.data == nullptr, "coarse_shift needs a shift, got none");
  }
  BITROOF_TRY(check_coarse_grid("coarse_scale", w, w.coarse_scale));
  return check_coarse_grid("coarse_shift", w, w.coarse_shift);
}

Status check_codes(Weight& w) {
  REQUIRE(w.bits >= 1 && w.bits <= 8, "bits must be 1 to 8, got %d", w.bits);
  REQUIRE(w.code_type >= BITROOF_CODE_SIGNED && w.code_type <= BITROOF_CODE_TABLE,
          "code_type must be a bitroof_code_type, got %d", w.code_type);
  if (w.code_type == BITROOF_CODE_TABLE) {
    REQUIRE(w.table.data != nullptr, "table must be given for table codes, got none");
    BITROOF_TRY(check_optional_vector(
        "table", w.table, w.table.dtype == BITROOF_I8 ? Types::kFactors : Types::kFloats,
        int64_t{1} << w.bits, "one for each code"));
  } else {
    REQUIRE(is_integer(w) || w.bits == 8, "bits must be 8 for FP8 codes, got %d", w.bits);
    REQUIRE(w.table.data == nullptr, "table needs table codes, got code_type %d", w.code_type);
  }
  const int64_t row_bits = w.k * w.bits;
  if (w.row_stride_bits == 0) w.row_stride_bits = row_bits;
  REQUIRE(w.row_stride_bits >= row_bits && span_fits(w.n + 1, w.row_stride_bits),
          "row_stride_bits must cover a row of %" PRId64
          " bits and stay within memory, got %" PRId64,
          row_bits, w.row_stride_bits);
  if (w.n == 0) return BITROOF_OK;
  const int64_t needed = is_in_rows(w)
                             ? ceil_div<int64_t>((w.n - 1) * w.row_stride_bits + row_bits, 8)
                             : w.n * ceil_div<int64_t>(row_bits, 8);
  REQUIRE(w.code_bytes >= needed,
          "codes must hold %" PRId64 " bytes for %" PRId64 " x %" PRId64
          " codes of %d bits, got %" PRId64,
          needed, w.n, w.k, w.bits, w.code_bytes);
  REQUIRE(w.codes != nullptr, "codes must not be NULL");
  return BITROOF_OK;
}

Status check_tiles(const char* name, const Weight& w, int rows, int columns) {
  REQUIRE(w.n % rows == 0 && w.k % columns == 0,
          "the %s layout needs N to be a multiple of %d and K of %d, got %" PRId64 " x %" PRId64,
          name, rows, columns, w.n, w.k);
  return BITROOF_OK;
}

Status check_layout(const Weight& w) {
  if (is_in_rows(w)) return BITROOF_OK;
  if (w.layout == BITROOF_LAYOUT_AWQ) {
    REQUIRE(w.bits == 4, "bits must be 4 in the AWQ layout, got %d", w.bits);
    BITROOF_TRY(check_tiles("AWQ", w, kAwqTileRows, kAwqTileColumns));
  } else if (w.layout == BITROOF_LAYOUT_MARLIN) {
    REQUIRE(w.bits == 4 || w.bits == 8, "bits must be 4 or 8 in the Marlin layout, got %d", w.bits);
    BITROOF_TRY(check_tiles("Marlin", w, kMarlinTileRows, kMarlinTileColumns));
  } else {
    REQUIRE(w.layout == BITROOF_LAYOUT_TRANSPOSED, "layout must be a bitroof_layout, got %d",
            w.layout);
    REQUIRE(8 % w.bits == 0, "bits must be 1, 2, 4 or 8 in the transposed layout, got %d", w.bits);
  }
  REQUIRE(w.row_stride_bits == w.k * w.bits,
          "row_stride_bits must be 0 in a layout other than rows, got %" PRId64, w.row_stride_bits);
  REQUIRE(w.scale.group_rows == 1 || w.scale.group_rows == w.n,
          "scale's groups must span one row or all in a layout other than rows, got %" PRId64,
          w.scale.group_rows);
  REQUIRE(!has_coarse_factors(w),
          "coarse_scale and coarse_shift need the layout of rows, got layout %d", w.layout);
  return BITROOF_OK;
}

}  // namespace

Status check_transform(const Transform& transform, int64_t k) {
  constexpr const char* kRule = "one for each input feature";
  BITROOF_TRY(check_optional_vector("gather", transform.gather, Types::kIndices, k, kRule));
  BITROOF_TRY(
      check_optional_vector("column_scale", transform.column_scale, Types::kFactors, k, kRule));
  if (transform.rotation == BITROOF_ROTATION_NONE) return BITROOF_OK;
  const bool convrot = transform.rotation == BITROOF_ROTATION_CONVROT;
  REQUIRE(convrot || transform.rotation == BITROOF_ROTATION_HADAMARD,
          "rotation must be a bitroof_rotation, got %d", transform.rotation);
  const auto block = static_cast<uint64_t>(transform.block);
  const int64_t largest = convrot ? BITROOF_MAX_CONVROT_BLOCK : BITROOF_MAX_HADAMARD_BLOCK;
  REQUIRE(transform.block >= 1 && transform.block <= largest && std::has_single_bit(block) &&
              (!convrot || std::countr_zero(block) % 2 == 0),
          "the rotation's block must be a power of %d up to %" PRId64 ", got %" PRId64,
          convrot ? 4 : 2, largest, transform.block);
  REQUIRE(k % transform.block == 0,
          "the rotation's block must divide K = %" PRId64 ", got %" PRId64, k, transform.block);
  return BITROOF_OK;
}

Status check_weight(const bitroof_weight* given, Weight& weight) {
  BITROOF_TRY(
      read_descriptor("weight", given, offsetof(Weight, transform) + sizeof(Transform), weight));
  REQUIRE(weight.n >= 0 && weight.n <= BITROOF_MAX_FEATURES && weight.k >= 1 &&
              weight.k <= BITROOF_MAX_FEATURES,
          "the weight's shape must have 0 <= N <= %" PRId64 " and 1 <= K <= %" PRId64
          ", got %" PRId64 " x %" PRId64,
          BITROOF_MAX_FEATURES, BITROOF_MAX_FEATURES, weight.n, weight.k);
  BITROOF_TRY(check_codes(weight));
  BITROOF_TRY(check_grids(weight));
  BITROOF_TRY(check_layout(weight));
  return check_transform(weight.transform, weight.k);
}

}  // namespace bitroof
