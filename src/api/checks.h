// Argument checks. Each message names the argument, the rule and the value given.
#pragma once

#include "format/kernel.h"

namespace bitroof {

Status check_context(const bitroof_context* context);

// Fills `weight` with the normalized form that kernels expect.
Status check_weight(const bitroof_weight* given, Weight& weight);

Status check_transform(const Transform& transform, int64_t k);

// A matrix of F32, F16 or BF16 that is read.
Status check_input(const char* name, const Matrix& matrix);

// A rows × cols matrix of F32, F16 or BF16 that is written.
Status check_output(const char* name, const Matrix& matrix, int64_t rows, int64_t cols);

Status check_disjoint(const char* name, const Matrix& out, const char* input_name,
                      const Matrix& input);

// Fills `problem`. Planning comes before the output exists, so y.data may be null.
Status check_linear(const bitroof_weight* weight, const bitroof_linear_args* args,
                    Problem& problem);

Status check_has_data(const char* name, const Matrix& matrix);

Status check_descriptor(const char* name, const void* descriptor, size_t expected_size);

}  // namespace bitroof
