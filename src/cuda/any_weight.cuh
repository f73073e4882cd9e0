// Reads any case of the weight model straight from global memory, eight weights at a time.
#pragma once

#include "cuda/tiles.cuh"

namespace bitroof::cuda {

inline constexpr int kRunLength = 8;

struct Run {
  float values[kRunLength];
};

// code_value for every code. The whole block calls it.
BITROOF_DEVICE void fill_code_values(const Weight& w, float* code_values) {
  for (int code = threadIdx.x; code < 1 << w.bits; code += blockDim.x) {
    code_values[code] = code_value(w, code);
  }
  __syncthreads();
}

// The 64 bits of the stream from `bit` on, with zeros past the buffer's end.
BITROOF_DEVICE uint64_t code_window(const Weight& w, int64_t bit) {
  const auto* codes = static_cast<const uint8_t*>(w.codes);
  const auto misalignment = static_cast<int>(reinterpret_cast<uintptr_t>(codes + bit / 8) % 4);
  const int64_t first = bit / 8 - misalignment;
  uint32_t words[3] = {};
  if (first >= 0 && first + 12 <= w.code_bytes) {
#pragma unroll
    for (int i = 0; i < 3; ++i) words[i] = reinterpret_cast<const uint32_t*>(codes + first)[i];
  } else {
#pragma unroll
    for (int i = 0; i < 12; ++i) {
      if (first + i >= 0 && first + i < w.code_bytes) {
        words[i / 4] |= uint32_t{codes[first + i]} << 8 * (i % 4);
      }
    }
  }
  const auto skip = static_cast<uint32_t>(8 * misalignment + bit % 8);
  return uint64_t{__funnelshift_r(words[1], words[2], skip)} << 32 |
         __funnelshift_r(words[0], words[1], skip);
}

// Out of line, as it is long and its callers are unrolled.
inline __device__ __noinline__ Affine load_affine(const Weight& w, int n, int k) {
  return affine_at(w, n, k);
}

// Walks along one row, keeping the current group's scale and shift.
class RowReader {
 public:
  // Weights come out multiplied by `factor`; `unscaled` leaves out the scale and shift.
  BITROOF_DEVICE void start(const Weight& w, int n, float factor, bool unscaled) {
    n_ = n;
    factor_ = factor;
    affine_ = {factor, 0.0F};
    group_end_ = unscaled ? static_cast<int>(w.k) : 0;
  }

  [[nodiscard]] BITROOF_DEVICE uint64_t request(const Weight& w, int k) const {
    return code_window(w, n_ * w.row_stride_bits + int64_t{k} * w.bits);
  }

  // Weights k to k + 7 from their window, and zeros past the row's end. k never goes back.
  BITROOF_DEVICE Run decode(const Weight& w, const float* code_values, uint64_t window, int k) {
    const auto row_length = static_cast<int>(w.k);
    Run run;
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) {
      run.values[i] = code_values[static_cast<uint32_t>(window >> i * w.bits) & ((1U << w.bits) - 1)];
    }
    if (k >= group_end_ && k < row_length) enter_group(w, k);
    if (k + kRunLength <= group_end_) {
      for (float& value : run.values) value = affine_.scale * value + affine_.shift;
      return run;
    }
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) {
      if (k + i >= group_end_ && k + i < row_length) enter_group(w, k + i);
      run.values[i] = k + i < row_length ? affine_.scale * run.values[i] + affine_.shift : 0.0F;
    }
    return run;
  }

 private:
  BITROOF_DEVICE void enter_group(const Weight& w, int k) {
    const Affine affine = load_affine(w, n_, k);
    affine_ = {affine.scale * factor_, affine.shift * factor_};
    group_end_ = min(round_up(k + 1, static_cast<int>(w.scale.group_cols)), static_cast<int>(w.k));
  }

  int n_;
  int group_end_;
  float factor_;
  Affine affine_;
};

// Eight values of a row of any matrix, with zeros past its end.
BITROOF_DEVICE Run load_run(const Matrix& matrix, int64_t row, int col) {
  Run run;
  const char* start = address_of(matrix, row, col);
  if (matrix.col_stride != 1 || col + kRunLength > matrix.cols || !is_aligned(start, 16)) {
    uint32_t raw[kRunLength];
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) {
      raw[i] = col + i < matrix.cols ? load_raw(start, matrix.dtype, i * matrix.col_stride) : 0;
    }
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) run.values[i] = to_wide_float(matrix.dtype, raw[i]);
  } else if (matrix.dtype == BITROOF_F32) {
    const uint4 halves[2] = {reinterpret_cast<const uint4*>(start)[0],
                             reinterpret_cast<const uint4*>(start)[1]};
    memcpy(&run, halves, sizeof(run));
  } else {
    const uint4 loaded = *reinterpret_cast<const uint4*>(start);
    const uint32_t pairs[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) {
      const auto bits = static_cast<uint16_t>(pairs[i / 2] >> 16 * (i % 2));
      run.values[i] = matrix.dtype == BITROOF_BF16 ? bf16_to_float(bits) : f16_to_float(bits);
    }
  }
  return run;
}

template <class T>
BITROOF_DEVICE uint4 pack_run(const Run& run) {
  const float* v = run.values;
  return {Pairs<T>::make(v[0], v[1]), Pairs<T>::make(v[2], v[3]), Pairs<T>::make(v[4], v[5]),
          Pairs<T>::make(v[6], v[7])};
}

// Stores as many of the eight values as the row has room for.
BITROOF_DEVICE void store_run(const Matrix& matrix, int64_t row, int col, const Run& run) {
  char* start = address_of(matrix, row, col);
  auto* pieces = reinterpret_cast<uint4*>(start);
  if (matrix.col_stride != 1 || col + kRunLength > matrix.cols || !is_aligned(start, 16)) {
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) {
      if (col + i < matrix.cols) store_float(start, matrix.dtype, i * matrix.col_stride, run.values[i]);
    }
  } else if (matrix.dtype == BITROOF_F32) {
    uint4 halves[2];
    memcpy(halves, &run, sizeof(run));
    pieces[0] = halves[0];
    pieces[1] = halves[1];
  } else {
    pieces[0] = matrix.dtype == BITROOF_BF16 ? pack_run<Bf16>(run) : pack_run<F16>(run);
  }
}

}  // namespace bitroof::cuda
