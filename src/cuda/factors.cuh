// Loads of scales, shifts and biases for the tuned kernels. Each is requested long before it is
// converted, since converting waits for the load.
#pragma once

#include "cuda/indexing.h"
#include "cuda/pairs.cuh"
#include "format/kernel.h"

namespace bitroof::cuda {

// One test of the run-time dtype serves all kCount values.
template <int kCount>
class PendingFloats {
 public:
  // The grid's values in the given rows of one column.
  BITROOF_DEVICE void request(const Grid& grid, const GridPitch& pitch,
                              const uint32_t (&rows)[kCount], uint32_t col) {
    const char* column = static_cast<const char*>(grid.values.data) + uint64_t{col} * pitch.col;
    const auto load_all = [&](auto element) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        raw_[i] =
            *reinterpret_cast<const decltype(element)*>(column + uint64_t{rows[i]} * pitch.row);
      }
    };
    const int32_t dtype = grid.values.dtype;
    if (dtype == BITROOF_BF16 || dtype == BITROOF_F16) {
      load_all(uint16_t{});
    } else if (dtype == BITROOF_F32) {
      load_all(uint32_t{});
    } else {
      load_all(uint8_t{});
    }
  }

  BITROOF_DEVICE void get(int32_t dtype, float (&values)[kCount]) const {
    const auto convert_all = [&](int32_t known_dtype) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = to_float(known_dtype, raw_[i]);
    };
    if (__builtin_expect(dtype == BITROOF_BF16, 1)) {
      convert_all(BITROOF_BF16);
    } else if (__builtin_expect(dtype == BITROOF_F16, 1)) {
      convert_all(BITROOF_F16);
    } else if (__builtin_expect(dtype == BITROOF_F32, 1)) {
      convert_all(BITROOF_F32);
    } else {
      convert_all(dtype);
    }
  }

 private:
  uint32_t raw_[kCount] = {};
};

template <int kRows>
class PendingBias {
 public:
  BITROOF_DEVICE void request(const Problem& p, const uint32_t (&rows)[kRows]) {
    if (p.bias.data == nullptr) return;
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      raw_[i] = load_raw(p.bias.data, p.bias.dtype, rows[i] * p.bias.stride);
  }

  [[nodiscard]] BITROOF_DEVICE float get(const Problem& p, int i) const {
    return to_wide_float(p.bias.dtype, raw_[i]);
  }

 private:
  uint32_t raw_[kRows] = {};
};

// The scale and shift of one group, for each of kRows rows of W.
template <int kRows>
class PendingAffines {
 public:
  BITROOF_DEVICE PendingAffines(const FactorLayout& layout, const uint32_t (&rows)[kRows]) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) grid_rows_[i] = layout.group_rows.divide(rows[i]);
  }

  // Without the loads in flight, which a copy would wait for.
  [[nodiscard]] BITROOF_DEVICE PendingAffines for_same_rows() const {
    PendingAffines fresh = *this;
    fresh.scales_ = fresh.shifts_ = {};
    return fresh;
  }

  // The group that holds column k, or the last one for the zeros past the row's end.
  static BITROOF_DEVICE uint32_t group_of(const Weight& w, const FactorLayout& layout, int k) {
    return layout.group_cols.divide(min(k, static_cast<int>(w.k) - 1));
  }

  BITROOF_DEVICE void request_scales(const Weight& w, const FactorLayout& layout, uint32_t group) {
    scales_.request(w.scale, layout.scale, grid_rows_, group);
  }

  BITROOF_DEVICE void get_scales(const Weight& w, float (&scales)[kRows]) const {
    scales_.get(w.scale.values.dtype, scales);
  }

  BITROOF_DEVICE void request(const Weight& w, const FactorLayout& layout, uint32_t group) {
    request_scales(w, layout, group);
    if (has_shift(w)) shifts_.request(w.shift, layout.shift, grid_rows_, group);
  }

  BITROOF_DEVICE void get(const Weight& w, Affine (&affines)[kRows]) const {
    float scales[kRows];
    float shifts[kRows] = {};
    get_scales(w, scales);
    if (has_shift(w)) shifts_.get(w.shift.values.dtype, shifts);
#pragma unroll
    for (int i = 0; i < kRows; ++i) affines[i] = make_affine(w, scales[i], shifts[i]);
  }

 private:
  uint32_t grid_rows_[kRows];
  PendingFloats<kRows> scales_, shifts_;
};

// What finishes one row's sums: its bias and, if kScales, its one scale.
template <bool kScales>
class RowFactors {
 public:
  BITROOF_DEVICE RowFactors(const FactorLayout& layout, uint32_t n) : n_(n), scale_(layout, {n}) {}

  // Called ahead of a loop, this makes the compiler copy the results into the loop's registers,
  // which waits for them. Call it in the first round instead.
  BITROOF_DEVICE void request(const Problem& p, const FactorLayout& layout) {
    bias_.request(p, {n_});
    if constexpr (kScales) scale_.request(p.w, layout, 0);
  }

  // `unit` is the decoder's.
  [[nodiscard]] BITROOF_DEVICE float apply(const Problem& p, float sum, float unit) const {
    if constexpr (kScales) {
      Affine affine[1];
      scale_.get(p.w, affine);
      sum *= affine[0].scale * unit;
    }
    return sum + bias_.get(p, 0);
  }

 private:
  uint32_t n_;
  PendingBias<1> bias_;
  PendingAffines<1> scale_;
};

// Adds each column of a B operand to `sums`, in every row.
template <class T>
BITROOF_DEVICE void add_columns(float (&sums)[4], uint32_t b0, uint32_t b1) {
  constexpr uint32_t kOnes = kIsBf16<T> ? 0x3F803F80 : 0x3C003C00;
  ptx::mma<T>(sums, {kOnes, kOnes, kOnes, kOnes}, b0, b1);
}

// sum + Σ x · (scale · value + shift) over one span, from Σ x · value and Σ x. With kOffset the
// values in `product` still have `offset` added.
template <bool kOffset>
BITROOF_DEVICE float add_span(float sum, float product, float x_sum, Affine affine, float offset,
                              bool shifted) {
  sum += affine.scale * (kOffset ? product - offset * x_sum : product);
  // Without a shift, an infinite input must not meet a factor of zero.
  return shifted ? sum + affine.shift * x_sum : sum;
}

}  // namespace bitroof::cuda
