// Element access through the ABI's strided views.
#pragma once

#include "format/scalar.h"

namespace bitroof {

using Vector = bitroof_vector;
using Matrix = bitroof_matrix;

BITROOF_HOST_DEVICE float load(const Vector& vector, int64_t index) {
  return load_float(vector.data, vector.dtype, index * vector.stride);
}

BITROOF_HOST_DEVICE int64_t offset_of(const Matrix& matrix, int64_t row, int64_t col) {
  return row * matrix.row_stride + col * matrix.col_stride;
}

BITROOF_HOST_DEVICE float load(const Matrix& matrix, int64_t row, int64_t col) {
  return load_float(matrix.data, matrix.dtype, offset_of(matrix, row, col));
}

BITROOF_HOST_DEVICE void store(const Matrix& matrix, int64_t row, int64_t col, float value) {
  store_float(matrix.data, matrix.dtype, offset_of(matrix, row, col), value);
}

BITROOF_HOST_DEVICE char* address_of(const Matrix& matrix, int64_t row, int64_t col) {
  return static_cast<char*>(matrix.data) + offset_of(matrix, row, col) * dtype_bytes(matrix.dtype);
}

BITROOF_HOST_DEVICE bool is_aligned(const void* pointer, int64_t bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % static_cast<uintptr_t>(bytes) == 0;
}

// Whether every row is contiguous and starts on a multiple of `bytes`.
BITROOF_HOST_DEVICE bool has_aligned_rows(const Matrix& matrix, int64_t bytes) {
  return matrix.col_stride == 1 && is_aligned(matrix.data, bytes) &&
         (matrix.rows == 1 || matrix.row_stride * dtype_bytes(matrix.dtype) % bytes == 0);
}

// For a matrix with contiguous rows.
inline bool has_overlapping_rows(const Matrix& matrix) {
  return matrix.rows > 1 && matrix.row_stride < matrix.cols;
}

inline Matrix row_slice(Matrix matrix, int64_t first, int64_t rows) {
  matrix.data = address_of(matrix, first, 0);
  matrix.rows = rows;
  return matrix;
}

}  // namespace bitroof
