// Argument checks. Each message names the argument, the rule and the value given.
#pragma once

#include <cstddef>
#include <cstring>

#include "format/kernel.h"

#define REQUIRE(condition, ...)                                           \
  do {                                                                    \
    if (!(condition)) return fail(BITROOF_INVALID_ARGUMENT, __VA_ARGS__); \
  } while (false)

namespace bitroof {

// No buffer is this large, and sums of a few such offsets, even in bits, fit in 64 bits.
inline constexpr int64_t kMaxSpan = int64_t{1} << 56;

inline bool span_fits(int64_t count, int64_t stride) {
  return count <= 1 || stride <= kMaxSpan / count;
}

enum class Types : uint8_t { kFloats, kFactors, kIndices, kCodes };

const char* dtype_name(int32_t dtype);

Status require_dtype(const char* name, int32_t dtype, int32_t expected);

Status check_view(const char* name, const Matrix& matrix, Types types);

Status check_optional_vector(const char* name, const Vector& vector, Types types, int64_t length,
                             const char* rule);

// A matrix of F32, F16 or BF16 that is read.
Status check_input(const char* name, const Matrix& matrix);

// A rows × cols matrix that is written.
Status check_output(const char* name, const Matrix& matrix, int64_t rows, int64_t cols,
                    Types types = Types::kFloats);

Status check_disjoint(const char* name, const Matrix& out, const char* input_name,
                      const Matrix& input);

Status check_has_data(const char* name, const Matrix& matrix);

Status check_descriptor(const char* name, const void* descriptor, size_t least_size,
                        size_t full_size);

// Copies a descriptor, whose fields past `least_size` are optional.
template <class Descriptor>
Status read_descriptor(const char* name, const Descriptor* given, size_t least_size,
                       Descriptor& copy) {
  BITROOF_TRY(check_descriptor(name, given, least_size, sizeof(copy)));
  copy = {};
  std::memcpy(&copy, given, given->size);
  return BITROOF_OK;
}

Status check_context(const bitroof_context* given, Context& context);

// Fills `weight` with the normalized form that kernels expect.
Status check_weight(const bitroof_weight* given, Weight& weight);

Status check_transform(const Transform& transform, int64_t k);

// Fills `problem`. Planning comes before the output exists, so y.data may be null.
Status check_linear(const bitroof_weight* weight, const bitroof_linear_args* given,
                    Problem& problem);

Status check_quantize(const Transform* transform, const bitroof_quantize_args* given,
                      Preparation& preparation);

}  // namespace bitroof
