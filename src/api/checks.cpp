#include "api/checks.h"

#include <algorithm>
#include <array>
#include <cinttypes>

namespace bitroof {
namespace {

Status check_dtype(const char* name, int32_t dtype, Types types) {
  if (types == Types::kIndices) return require_dtype(name, dtype, BITROOF_I32);
  if (types == Types::kCodes) {
    REQUIRE(dtype == BITROOF_I8 || dtype == BITROOF_E4M3, "%s must be int8 or e4m3, got %s", name,
            dtype_name(dtype));
  } else if (types == Types::kFloats) {
    REQUIRE(dtype >= BITROOF_F32 && dtype <= BITROOF_BF16, "%s must be f32, f16 or bf16, got %s",
            name, dtype_name(dtype));
  } else {
    REQUIRE(dtype >= BITROOF_F32 && dtype <= BITROOF_U8,
            "%s must be f32, f16, bf16, e4m3, e8m0, int8 or uint8, got %s", name,
            dtype_name(dtype));
  }
  return BITROOF_OK;
}

bool is_empty(const Matrix& matrix) { return matrix.rows == 0 || matrix.cols == 0; }

int64_t span_bytes(const Matrix& matrix) {
  return (offset_of(matrix, matrix.rows - 1, matrix.cols - 1) + 1) * dtype_bytes(matrix.dtype);
}

// Column ranges of one buffer interleave in memory without sharing any of it.
bool are_side_by_side(const Matrix& first, const Matrix& second, int64_t distance) {
  const int64_t pitch = first.row_stride * dtype_bytes(first.dtype);
  if (pitch == 0 || pitch != second.row_stride * dtype_bytes(second.dtype)) return false;
  const int64_t start = distance % pitch;
  return start >= span_bytes(row_slice(first, 0, 1)) &&
         start + span_bytes(row_slice(second, 0, 1)) <= pitch;
}

}  // namespace

const char* dtype_name(int32_t dtype) {
  constexpr std::array kNames{"f32", "f16", "bf16", "e4m3", "e8m0", "int8", "uint8", "int32"};
  const bool known = dtype >= BITROOF_F32 && dtype <= BITROOF_I32;
  return known ? kNames[static_cast<size_t>(dtype - BITROOF_F32)] : "an unknown dtype";
}

Status check_view(const char* name, const Matrix& matrix, Types types) {
  BITROOF_TRY(check_dtype(name, matrix.dtype, types));
  REQUIRE(matrix.rows >= 0 && matrix.rows <= BITROOF_MAX_ROWS && matrix.cols >= 0 &&
              matrix.cols <= BITROOF_MAX_FEATURES,
          "%s must have 0 to %" PRId64 " rows and 0 to %" PRId64 " columns, got %" PRId64
          " x %" PRId64,
          name, BITROOF_MAX_ROWS, BITROOF_MAX_FEATURES, matrix.rows, matrix.cols);
  REQUIRE(matrix.row_stride >= 0 && matrix.col_stride >= 0 && matrix.row_stride <= kMaxSpan &&
              matrix.col_stride <= kMaxSpan && span_fits(matrix.rows, matrix.row_stride) &&
              span_fits(matrix.cols, matrix.col_stride),
          "%s must have strides that are not negative and stay within memory, got (%" PRId64
          ", %" PRId64 ")",
          name, matrix.row_stride, matrix.col_stride);
  REQUIRE(is_aligned(matrix.data, dtype_bytes(matrix.dtype)),
          "%s must be aligned to its %d-byte elements, got address %p", name,
          dtype_bytes(matrix.dtype), matrix.data);
  return BITROOF_OK;
}

Status check_optional_vector(const char* name, const Vector& vector, Types types, int64_t length,
                             const char* rule) {
  if (vector.data == nullptr) return BITROOF_OK;
  REQUIRE(vector.length == length, "%s must have %" PRId64 " values, %s, got %" PRId64, name,
          length, rule, vector.length);
  return check_view(name, {vector.data, vector.dtype, 1, length, 0, vector.stride}, types);
}

Status require_dtype(const char* name, int32_t dtype, int32_t expected) {
  REQUIRE(dtype == expected, "%s must be %s, got %s", name, dtype_name(expected),
          dtype_name(dtype));
  return BITROOF_OK;
}

Status check_descriptor(const char* name, const void* descriptor, size_t least_size,
                        size_t full_size) {
  REQUIRE(descriptor != nullptr, "%s must not be NULL", name);
  const size_t size = *static_cast<const size_t*>(descriptor);
  REQUIRE(size >= least_size && size <= full_size && size % alignof(size_t) == 0,
          "%s.size must be %zu in ABI version %d, got %zu", name, full_size, BITROOF_ABI_VERSION,
          size);
  return BITROOF_OK;
}

Status check_has_data(const char* name, const Matrix& matrix) {
  REQUIRE(matrix.data != nullptr || is_empty(matrix), "%s must not be NULL", name);
  return BITROOF_OK;
}

Status check_context(const bitroof_context* given, Context& context) {
  BITROOF_TRY(read_descriptor("context", given, offsetof(Context, plan_as), context));
  REQUIRE(context.backend == BITROOF_CPU || context.backend == BITROOF_CUDA,
          "context.backend must be a bitroof_backend, got %d", context.backend);
  REQUIRE(context.threads >= 0, "context.threads must not be negative, got %d", context.threads);
  REQUIRE(context.scratch_bytes >= 0, "context.scratch_bytes must not be negative, got %" PRId64,
          context.scratch_bytes);
  REQUIRE(context.scratch != nullptr || context.scratch_bytes == 0,
          "context.scratch must not be NULL when scratch_bytes is %" PRId64, context.scratch_bytes);
  REQUIRE(context.plan_as >= 0, "context.plan_as must not be negative, got %d", context.plan_as);
  return BITROOF_OK;
}

Status check_input(const char* name, const Matrix& matrix) {
  BITROOF_TRY(check_view(name, matrix, Types::kFloats));
  return check_has_data(name, matrix);
}

Status check_output(const char* name, const Matrix& matrix, int64_t rows, int64_t cols,
                    Types types) {
  REQUIRE(matrix.rows == rows && matrix.cols == cols,
          "%s must be %" PRId64 " x %" PRId64 ", got %" PRId64 " x %" PRId64, name, rows, cols,
          matrix.rows, matrix.cols);
  BITROOF_TRY(check_view(name, matrix, types));
  if (is_empty(matrix)) return BITROOF_OK;
  const bool rows_apart = rows == 1 || matrix.row_stride > (cols - 1) * matrix.col_stride;
  const bool cols_apart = cols == 1 || matrix.col_stride > (rows - 1) * matrix.row_stride;
  REQUIRE((rows_apart && (cols == 1 || matrix.col_stride > 0)) ||
              (cols_apart && (rows == 1 || matrix.row_stride > 0)),
          "%s must not overlap itself, got strides (%" PRId64 ", %" PRId64 ") for %" PRId64
          " x %" PRId64,
          name, matrix.row_stride, matrix.col_stride, rows, cols);
  return BITROOF_OK;
}

Status check_disjoint(const char* name, const Matrix& out, const char* input_name,
                      const Matrix& input) {
  if (out.data == nullptr || input.data == nullptr || is_empty(out) || is_empty(input))
    return BITROOF_OK;
  const auto out_start = reinterpret_cast<uintptr_t>(out.data);
  const auto input_start = reinterpret_cast<uintptr_t>(input.data);
  const Matrix& first = out_start < input_start ? out : input;
  const Matrix& second = out_start < input_start ? input : out;
  const uintptr_t distance = std::max(out_start, input_start) - std::min(out_start, input_start);
  REQUIRE(distance >= static_cast<uintptr_t>(span_bytes(first)) ||
              are_side_by_side(first, second, static_cast<int64_t>(distance)),
          "%s must not overlap %s, got addresses %p and %p", name, input_name, out.data,
          input.data);
  return BITROOF_OK;
}

}  // namespace bitroof
