// Reads any case of the weight model straight from global memory, eight weights at a time.
#pragma once

#include "cuda/pairs.cuh"
#include "format/activations.h"

namespace bitroof::cuda {

inline constexpr int kRunLength = 8;

struct Run {
  float values[kRunLength];
};

// code_value for every code, or for a product with x, code_level times `factor`. The whole block
// calls it.
BITROOF_DEVICE void fill_code_values(const Weight& w, float* code_values, const Matrix& x = {},
                                     float step = 1, float factor = 1) {
  for (int code = threadIdx.x; code < 1 << w.bits; code += blockDim.x) {
    code_values[code] = code_level(w, x, code, step) * factor;
  }
  __syncthreads();
}

// The aligned words that hold a run's codes, which begin `skip` bits in.
struct Window {
  uint32_t words[3];
  uint32_t skip;

  [[nodiscard]] BITROOF_DEVICE uint2 bits() const {
    return {__funnelshift_r(words[0], words[1], skip), __funnelshift_r(words[1], words[2], skip)};
  }
};

// Byte by byte, with zeros outside the buffer. Out of line, as it is long and seldom needed.
inline __device__ __noinline__ uint32_t load_word_at_edge(const Weight& w, int64_t first) {
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) {
    if (first + i >= 0 && first + i < w.code_bytes) {
      word |= uint32_t{static_cast<const uint8_t*>(w.codes)[first + i]} << 8 * i;
    }
  }
  return word;
}

// For kCount runs, `step` weights apart, from bit `bit` on. The loads are in flight together.
template <int kCount>
BITROOF_DEVICE void load_windows(const Weight& w, int64_t bit, int step,
                                 Window (&windows)[kCount]) {
  const auto* codes = static_cast<const uint8_t*>(w.codes);
  const auto misalignment = static_cast<int>(reinterpret_cast<uintptr_t>(codes + (bit >> 3)) % 4);
  const int64_t first = (bit >> 3) - misalignment;
  const int step_bytes = step / 8 * w.bits;  // whole words, as steps are multiples of 32
  const auto load_all = [&](auto load_word) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      windows[i].skip = 8 * misalignment + static_cast<int>(bit & 7);
#pragma unroll
      for (int j = 0; j < 3; ++j) windows[i].words[j] = load_word(first + i * step_bytes + 4 * j);
    }
  };
  if (first >= 0 && first + (kCount - 1) * step_bytes + 12 <= w.code_bytes) {
    load_all([&](int64_t at) { return *reinterpret_cast<const uint32_t*>(codes + at); });
  } else {
    load_all([&](int64_t at) { return load_word_at_edge(w, at); });
  }
}

// Not fused, so that a code equal to its zero point gives exactly 0.
BITROOF_DEVICE float apply(Affine affine, float value) {
  return __fmul_rn(affine.scale, value) + affine.shift;
}

// Out of line, as it is long and its callers are unrolled.
inline __device__ __noinline__ Affine load_affine(const Weight& w, int n, int k) {
  return affine_at(w, n, k);
}

inline __device__ __noinline__ float scaled_alone(const Weight& w, int n, int k, float value,
                                                  bool unscaled) {
  if (unscaled) return value;
  const Affine affine = load_affine(w, n, k);
  return apply(affine, value);
}

// Walks along one row, keeping the current group's scale and shift.
class RowReader {
 public:
  // Weights come out multiplied by `factor`; `unscaled` leaves out the scale and shift.
  BITROOF_DEVICE void start(const Weight& w, int n, float factor, bool unscaled) {
    n_ = n;
    factor_ = factor;
    unscaled_ = unscaled;
    affine_ = {factor, 0.0F};
    group_end_ = unscaled ? static_cast<int>(w.k) : 0;
  }

  template <int kCount>
  BITROOF_DEVICE void request(const Weight& w, int k, int step, Window (&windows)[kCount]) const {
    load_windows(w, n_ * w.row_stride_bits + int64_t{k} * w.bits, step, windows);
  }

  // Weights k to k + 7 from their window, and zeros past the row's end. k never goes back.
  BITROOF_DEVICE Run decode(const Weight& w, const float* code_values, const Window& window,
                            int k) {
    const auto row_length = static_cast<int>(w.k);
    const auto [low, high] = window.bits();
    const uint32_t halves[2] = {low, __funnelshift_rc(low, high, 4 * w.bits)};
    Run run;
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) {
      run.values[i] = code_values[halves[i / 4] >> i % 4 * w.bits & ((1U << w.bits) - 1)];
    }
    if (k >= group_end_ && k < row_length) enter_group(w, k);
    if (k + kRunLength <= group_end_) {
      for (float& value : run.values) value = apply(affine_, value);
      return run;
    }
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) {
      run.values[i] = k + i < row_length
                          ? factor_ * scaled_alone(w, n_, k + i, run.values[i], unscaled_)
                          : 0.0F;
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
  bool unscaled_;
  Affine affine_;
};

// Eight values of a row of any matrix of floats, with zeros past its end.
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

// The same for a bias, which may be absent.
BITROOF_DEVICE Run load_bias_run(const Vector& bias, int n) {
  if (bias.data == nullptr) return {};
  return load_run({bias.data, bias.dtype, 1, bias.length, 0, bias.stride}, 0, n);
}

// The same for quantized x.
BITROOF_DEVICE Run load_code_run(const Matrix& x, int64_t row, int col) {
  const uint8_t* start = static_cast<const uint8_t*>(x.data) + offset_of(x, row, col);
  uint8_t codes[kRunLength];
#pragma unroll
  for (int i = 0; i < kRunLength; ++i) codes[i] = col + i < x.cols ? start[i * x.col_stride] : 0;
  Run run;
#pragma unroll
  for (int i = 0; i < kRunLength; ++i)
    run.values[i] =
        x.dtype == BITROOF_I8 ? to_float(BITROOF_I8, codes[i]) : e4m3_to_float(codes[i]);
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
      if (col + i < matrix.cols)
        store_float(start, matrix.dtype, i * matrix.col_stride, run.values[i]);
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
