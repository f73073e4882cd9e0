// Runs of elements, between the caller's dtypes and strides and contiguous floats.
#pragma once

#include "cpu/kernels/prelude.h"

namespace bitroof::cpu::BITROOF_ISA {

inline constexpr int kBlockVectors = kBlock / kLanes;

// An uninitialized array on the stack, in which no vector straddles a cache line.
template <int64_t kFloats>
struct alignas(64) Buffer : std::array<float, static_cast<size_t>(kFloats)> {};

// Calls step(i) for vectors that cover [0, count); count ≥ kLanes. The last may overlap another.
template <class Step>
BITROOF_INLINE void cover_with_vectors(int64_t count, const Step& step) {
  for (int64_t i = 0; i + kLanes < count; i += kLanes) step(i);
  step(count - kLanes);
}

template <class Lanes>
BITROOF_INLINE Lanes pinned(Lanes a) {
  if constexpr (requires { a.raw; }) BITROOF_PIN(a.raw);
  return a;
}

// Calls body(i, j) for a tile of sums that is to stay in registers.
template <int kRows, int kCols, class Body>
BITROOF_INLINE void for_each_sum(const Body& body) {
  BITROOF_UNROLL
  for (int i = 0; i < kRows; ++i) {
    BITROOF_UNROLL
    for (int j = 0; j < kCols; ++j) body(i, j);
  }
}

// Element i of `source` is at i · stride.
inline BITROOF_NOINLINE void load_floats(const void* source, int32_t dtype, int64_t stride,
                                         int64_t count, float* out) {
  const auto* singles = static_cast<const float*>(source);
  const auto* halves = static_cast<const uint16_t*>(source);
  const bool in_vectors = stride == 1 && count >= kLanes;
  if (in_vectors && dtype == BITROOF_F32) {
    cover_with_vectors(count, [&](int64_t i) { store_f32(out + i, load_f32(singles + i)); });
  } else if (in_vectors && dtype == BITROOF_BF16) {
    cover_with_vectors(count, [&](int64_t i) { store_f32(out + i, load_bf16(halves + i)); });
  } else if (in_vectors && dtype == BITROOF_F16) {
    cover_with_vectors(count, [&](int64_t i) { store_f32(out + i, load_f16(halves + i)); });
  } else if (stride == 0 && count > 0) {
    std::fill_n(out, count, load_float(source, dtype, 0));
  } else {
    int64_t i = 0;
    const auto* bytes = static_cast<const uint8_t*>(source);
    const bool is_e4m3 = dtype == BITROOF_E4M3;
    const bool in_blocks = stride == 1 && (is_e4m3 || dtype == BITROOF_I8 || dtype == BITROOF_U8);
    for (; in_blocks && i + kBlock <= count; i += kBlock) {
      Block block =
          dtype == BITROOF_I8 ? decode_bytes<true>(bytes + i) : decode_bytes<false>(bytes + i);
      if (is_e4m3) block = decode_e4m3(bytes + i);
      for (int64_t v = 0; v < kBlockVectors; ++v) {
        store_f32(out + i + v * kLanes, block[v] * splat(is_e4m3 ? 256 : 1));
      }
    }
    for (; i < count; ++i) out[i] = load_float(source, dtype, i * stride);
  }
}

inline void load_floats(const Vector& vector, int64_t first, int64_t count, float* out) {
  const int64_t skip = first * vector.stride * dtype_bytes(vector.dtype);
  load_floats(static_cast<const char*>(vector.data) + skip, vector.dtype, vector.stride, count,
              out);
}

inline void load_floats(const Matrix& matrix, int64_t row, int64_t col, int64_t count, float* out) {
  load_floats(address_of(matrix, row, col), matrix.dtype, matrix.col_stride, count, out);
}

inline BITROOF_NOINLINE void store_floats(const Matrix& matrix, int64_t row, int64_t col,
                                          int64_t count, const float* values) {
  void* out = address_of(matrix, row, col);
  auto* singles = static_cast<float*>(out);
  auto* halves = static_cast<uint16_t*>(out);
  if (matrix.col_stride != 1 || count < kLanes) {
    for (int64_t i = 0; i < count; ++i) store(matrix, row, col + i, values[i]);
  } else if (matrix.dtype == BITROOF_F32) {
    cover_with_vectors(count, [&](int64_t i) { store_f32(singles + i, load_f32(values + i)); });
  } else if (matrix.dtype == BITROOF_BF16) {
    cover_with_vectors(count, [&](int64_t i) { store_bf16(halves + i, load_f32(values + i)); });
  } else {
    cover_with_vectors(count, [&](int64_t i) { store_f16(halves + i, load_f32(values + i)); });
  }
}

// Applies x's scale and the bias to `sums`, and writes them to y[m, n .. n + count).
inline void store_outputs(const Problem& problem, int64_t m, int64_t n, int64_t count,
                          float* sums) {
  constexpr int64_t kPiece = 128;
  if (is_quantized(problem.x)) {
    const float scale = load(problem.x_scale, m);
    for (int64_t i = 0; i < count; ++i) sums[i] *= scale;
  }
  for (int64_t first = 0; problem.bias.data != nullptr && first < count; first += kPiece) {
    Buffer<kPiece> bias;
    const int64_t size = std::min(kPiece, count - first);
    load_floats(problem.bias, n + first, size, bias.data());
    for (int64_t i = 0; i < size; ++i) sums[first + i] += bias[i];
  }
  store_floats(problem.y, m, n, count, sums);
}

}  // namespace bitroof::cpu::BITROOF_ISA
