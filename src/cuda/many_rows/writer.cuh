// From the many-row kernel's sums to y.
#pragma once

#include "cuda/byte_codes.h"
#include "cuda/factors.cuh"
#include "cuda/many_rows/work.cuh"

namespace bitroof::cuda::many_rows {

// Writes one thread's share of a tile, straight from its registers. Its loads start when it is made.
template <class Product>
class TileWriter {
  using Tile = typename Product::Tile;
  using TileSums = Sums<typename Product::Sum, Tile>;
  static constexpr bool kQuantized = Product::kInputBits == 8;
  static constexpr int kRows = Tile::kQuadRows;     // of W
  static constexpr int kColumns = Tile::kWarpM / 4;  // rows of x

 public:
  BITROOF_DEVICE TileWriter(const Problem& p, const Layout& layout, const Work& work) {
    first_m_ = work.first_m + Tile::warp_first_m() + 2 * lane_in_quad();
    y_row_ = first_m_ + work.part * layout.part_rows;
    first_n_ = Tile::own_row(work, 0);
    rows_left_ = static_cast<int>(p.x.rows) - first_m_;
    uint32_t rows[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) rows[i] = Tile::nearest_row(p.w, work, i);
    bias_.request(p, rows);
    if constexpr (kQuantized) {
      const float* scales = static_cast<const float*>(p.x_scale.data) + first_m_ * p.x_scale.stride;
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        if (row_of(j) < rows_left_) x_scales_[j] = scales[row_of(j) * p.x_scale.stride];
      }
    }
  }

  BITROOF_DEVICE void write(const Problem& p, const Layout& layout, const TileSums& sums,
                            const float (&units)[kRows]) const {
    float values[kColumns][kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) values[j][i] = static_cast<float>(sums.at(i, j)) * units[i];
    }
    if constexpr (std::is_integral_v<typename Product::Sum>) {
      if (layout.row_sums != nullptr && y_row_ == first_m_) add_shifts(p, layout, values);
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const float bias = bias_.get(p, i);
#pragma unroll
      for (int j = 0; j < kColumns; ++j)
        values[j][i] = (kQuantized ? values[j][i] * x_scales_[j] : values[j][i]) + bias;
    }
    if (!layout.stores_runs) {
      store_singly(p, values);
    } else if (p.y.dtype == BITROOF_F32) {
      store_runs<float>(p, values);
    } else if constexpr (!kQuantized) {
      store_runs<typename Product::Input>(p, values);
    } else if (p.y.dtype == BITROOF_F16) {
      store_runs<F16>(p, values);
    } else {
      store_runs<Bf16>(p, values);
    }
  }

 private:
  static BITROOF_DEVICE int row_of(int column) { return column / 2 * 8 + column % 2; }
  [[nodiscard]] BITROOF_DEVICE int n_of(int i) const { return first_n_ + row_in_place(8 * i); }

  // The first part of K adds shift · Σx for them all.
  BITROOF_DEVICE void add_shifts(const Problem& p, const Layout& layout,
                                 float (&values)[kColumns][kRows]) const {
    uint32_t rows[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) rows[i] = min(n_of(i), static_cast<int>(p.w.n) - 1);
    PendingAffines<kRows> pending(layout.factors, rows);
    pending.request(p.w, layout.factors, 0);
    Affine affines[kRows];
    pending.get(p.w, affines);
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
      const float x_sum = row_of(j) < rows_left_ ? layout.row_sums[first_m_ + row_of(j)] : 0.0F;
#pragma unroll
      for (int i = 0; i < kRows; ++i)
        values[j][i] += (affines[i].shift + affines[i].scale * level_offset(p.w)) * x_sum;
    }
  }

  template <class Out>
  BITROOF_DEVICE void store_runs(const Problem& p, const float (&values)[kColumns][kRows]) const {
    Out* first = static_cast<Out*>(p.y.data) + y_row_ * p.y.row_stride + first_n_;
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
#pragma unroll
      for (int i = 0; i < kRows; i += 4) {
        if (row_of(j) >= rows_left_ || n_of(i) >= static_cast<int>(p.w.n)) continue;
        Out* to = first + row_of(j) * p.y.row_stride + row_in_place(8 * i);
        const float* run = values[j] + i;
        if constexpr (std::is_same_v<Out, float>) {
          *reinterpret_cast<float4*>(to) = {run[0], run[1], run[2], run[3]};
        } else {
          *reinterpret_cast<uint2*>(to) = {Pairs<Out>::make(run[0], run[1]),
                                           Pairs<Out>::make(run[2], run[3])};
        }
      }
    }
  }

  // Registers cannot be indexed, so the values move past a loop, which keeps this rare path short.
  BITROOF_DEVICE void store_singly(const Problem& p, float (&values)[kColumns][kRows]) const {
#pragma unroll 1
    for (int j = 0; j < kColumns && row_of(j) < rows_left_; ++j) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (n_of(i) < p.w.n) store(p.y, y_row_ + row_of(j), n_of(i), values[0][i]);
#pragma unroll
        for (int later = 1; later < kColumns; ++later) values[later - 1][i] = values[later][i];
      }
    }
  }

  int first_m_, y_row_, first_n_, rows_left_;
  PendingBias<kRows> bias_;
  float x_scales_[kColumns] = {};
};

}  // namespace bitroof::cuda::many_rows
