#include "api/checks.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cinttypes>

#define REQUIRE(condition, ...)                                           \
  do {                                                                    \
    if (!(condition)) return fail(BITROOF_INVALID_ARGUMENT, __VA_ARGS__); \
  } while (false)

namespace bitroof {
namespace {

// No buffer is this large, and sums of a few such offsets, even in bits, fit in 64 bits.
constexpr int64_t kMaxSpan = int64_t{1} << 56;

enum class Types : uint8_t { kFloats, kFactors, kIndices };

const char* dtype_name(int32_t dtype) {
  constexpr std::array kNames{"f32", "f16", "bf16", "e4m3", "e8m0", "int8", "uint8", "int32"};
  const bool known = dtype >= BITROOF_F32 && dtype <= BITROOF_I32;
  return known ? kNames[static_cast<size_t>(dtype - BITROOF_F32)] : "an unknown dtype";
}

Status check_dtype(const char* name, int32_t dtype, Types types) {
  if (types == Types::kIndices) {
    REQUIRE(dtype == BITROOF_I32, "%s must be int32, got %s", name, dtype_name(dtype));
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

bool span_fits(int64_t count, int64_t stride) { return count <= 1 || stride <= kMaxSpan / count; }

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
    BITROOF_TRY(check_optional_vector("table", w.table, Types::kFloats, int64_t{1} << w.bits,
                                      "one for each code"));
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
  const int64_t needed = ceil_div<int64_t>((w.n - 1) * w.row_stride_bits + row_bits, 8);
  REQUIRE(w.code_bytes >= needed,
          "codes must hold %" PRId64 " bytes for %" PRId64 " x %" PRId64
          " codes of %d bits, got %" PRId64,
          needed, w.n, w.k, w.bits, w.code_bytes);
  REQUIRE(w.codes != nullptr, "codes must not be NULL");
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

Status check_descriptor(const char* name, const void* descriptor, size_t expected_size) {
  REQUIRE(descriptor != nullptr, "%s must not be NULL", name);
  const size_t size = *static_cast<const size_t*>(descriptor);
  REQUIRE(size == expected_size, "%s.size must be %zu in ABI version %d, got %zu", name,
          expected_size, BITROOF_ABI_VERSION, size);
  return BITROOF_OK;
}

Status check_has_data(const char* name, const Matrix& matrix) {
  REQUIRE(matrix.data != nullptr || is_empty(matrix), "%s must not be NULL", name);
  return BITROOF_OK;
}

Status check_context(const bitroof_context* context) {
  BITROOF_TRY(check_descriptor("context", context, sizeof(*context)));
  REQUIRE(context->backend == BITROOF_CPU || context->backend == BITROOF_CUDA,
          "context.backend must be a bitroof_backend, got %d", context->backend);
  REQUIRE(context->threads >= 0, "context.threads must not be negative, got %d", context->threads);
  REQUIRE(context->scratch_bytes >= 0, "context.scratch_bytes must not be negative, got %" PRId64,
          context->scratch_bytes);
  REQUIRE(context->scratch != nullptr || context->scratch_bytes == 0,
          "context.scratch must not be NULL when scratch_bytes is %" PRId64,
          context->scratch_bytes);
  return BITROOF_OK;
}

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
  BITROOF_TRY(check_descriptor("weight", given, sizeof(*given)));
  weight = *given;
  REQUIRE(weight.n >= 0 && weight.n <= BITROOF_MAX_FEATURES && weight.k >= 1 &&
              weight.k <= BITROOF_MAX_FEATURES,
          "the weight's shape must have 0 <= N <= %" PRId64 " and 1 <= K <= %" PRId64
          ", got %" PRId64 " x %" PRId64,
          BITROOF_MAX_FEATURES, BITROOF_MAX_FEATURES, weight.n, weight.k);
  BITROOF_TRY(check_codes(weight));
  BITROOF_TRY(check_grids(weight));
  return check_transform(weight.transform, weight.k);
}

Status check_input(const char* name, const Matrix& matrix) {
  BITROOF_TRY(check_view(name, matrix, Types::kFloats));
  return check_has_data(name, matrix);
}

Status check_output(const char* name, const Matrix& matrix, int64_t rows, int64_t cols) {
  REQUIRE(matrix.rows == rows && matrix.cols == cols,
          "%s must be %" PRId64 " x %" PRId64 ", got %" PRId64 " x %" PRId64, name, rows, cols,
          matrix.rows, matrix.cols);
  BITROOF_TRY(check_view(name, matrix, Types::kFloats));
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

Status check_linear(const bitroof_weight* weight, const bitroof_linear_args* args,
                    Problem& problem) {
  BITROOF_TRY(check_weight(weight, problem.w));
  BITROOF_TRY(check_descriptor("args", args, sizeof(*args)));
  const Weight& w = problem.w;
  REQUIRE(args->x.cols == w.k,
          "x must have K = %" PRId64 " features for a %" PRId64 " x %" PRId64
          " weight, got %" PRId64,
          w.k, w.n, w.k, args->x.cols);
  BITROOF_TRY(check_input("x", args->x));
  BITROOF_TRY(check_output("the output", args->y, args->x.rows, w.n));
  BITROOF_TRY(check_disjoint("the output", args->y, "x", args->x));
  BITROOF_TRY(check_optional_vector("bias", args->bias, Types::kFloats, w.n,
                                    "one for each output feature"));
  const Vector& bias = args->bias;
  BITROOF_TRY(check_disjoint("the output", args->y, "bias",
                             {bias.data, bias.dtype, 1, w.n, args->y.row_stride, bias.stride}));
  problem.x = args->x;
  problem.y = args->y;
  problem.bias = args->bias;
  return BITROOF_OK;
}

}  // namespace bitroof
