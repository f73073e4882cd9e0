// From the many-row kernel's sums to y.
#pragma once

#include "cuda/factors.cuh"
#include "cuda/many_rows/work.cuh"

namespace bitroof::cuda::many_rows {

// A number for each of a warp's kRows rows of x. Its lanes hold them in turn, to spare registers.
template <int kRows>
class InputFactors {
 public:
  BITROOF_DEVICE void request(const float* values, int64_t stride, int first_m, int rows) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int m = first_m + kWarpSize * i + lane_index();
      if (m < rows) held_[i] = values[m * stride];
    }
  }

  // For the lane's column of Sums. The whole warp calls this.
  [[nodiscard]] BITROOF_DEVICE float get(int column) const {
    const int row = row_of_column(column);
    return __shfl_sync(kAllLanes, held_[row / kWarpSize], row % kWarpSize + 2 * lane_in_quad());
  }

 private:
  static constexpr int kHeld = ceil_div(kRows, kWarpSize);
  float held_[kHeld] = {};
};

// Writes one thread's share of a tile, straight from its registers. Its loads start when it is
// made.
template <class Product>
class TileWriter {
  using Tile = typename Product::Tile;
  static constexpr bool kQuantized = sizeof(typename Product::Input) == 1;
  static constexpr int kRows = Tile::kQuadRows;      // of W
  static constexpr int kColumns = Tile::kWarpM / 4;  // rows of x
  using Values = float[kColumns][kRows];

 public:
  BITROOF_DEVICE TileWriter(const Problem& p, const Work& work)
      : first_m_(work.first_m + Tile::warp_first_m()),
        first_n_(Tile::own_row(work, 0)),
        part_(work.part) {
    uint32_t rows[kRows];
    find_rows(p.w, rows);
    bias_.request(p, rows);
    if constexpr (kQuantized) {
      x_scales_.request(static_cast<const float*>(p.x_scale.data), p.x_scale.stride, first_m_,
                        static_cast<int>(p.x.rows));
    }
  }

  BITROOF_DEVICE void write(const Problem& p, const Layout& layout,
                            const Sums<typename Product::Sum, Tile>& sums,
                            const float (&units)[kRows]) const {
    Values values;
    float biases[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      biases[i] = bias_.get(p, i);
#pragma unroll
      for (int j = 0; j < kColumns; ++j)
        values[j][i] = static_cast<float>(sums.at(i, j)) * units[i];
    }
    if constexpr (std::is_integral_v<typename Product::Sum>) {
      if (layout.row_sums != nullptr && part_ == 0) add_shifts(p, layout, values);
    }
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
      const float x_scale = kQuantized ? x_scales_.get(j) : 1.0F;
#pragma unroll
      for (int i = 0; i < kRows; ++i) values[j][i] = values[j][i] * x_scale + biases[i];
    }
    if (!layout.stores_runs) {
      store_singly(p, layout, values);
    } else if (p.y.dtype == BITROOF_F32) {
      store_runs<float>(p, layout, values);
    } else if constexpr (!kQuantized) {
      store_runs<typename Product::Input>(p, layout, values);
    } else if (p.y.dtype == BITROOF_F16) {
      store_runs<F16>(p, layout, values);
    } else {
      store_runs<Bf16>(p, layout, values);
    }
  }

 private:
  [[nodiscard]] BITROOF_DEVICE int n_of(int i) const { return first_n_ + row_in_place(8 * i); }
  [[nodiscard]] BITROOF_DEVICE int own_m() const { return first_m_ + 2 * lane_in_quad(); }
  [[nodiscard]] BITROOF_DEVICE bool has_column(const Problem& p, int j) const {
    return row_of_column(j) < static_cast<int>(p.x.rows) - own_m();
  }
  [[nodiscard]] BITROOF_DEVICE int y_row(const Layout& layout) const {
    return own_m() + part_ * layout.part_rows;
  }

  BITROOF_DEVICE void find_rows(const Weight& w, uint32_t (&rows)[kRows]) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) rows[i] = min(n_of(i), static_cast<int>(w.n) - 1);
  }

  // The first part of K adds shift · Σx for them all.
  BITROOF_DEVICE void add_shifts(const Problem& p, const Layout& layout, Values& values) const {
    InputFactors<Tile::kWarpM> x_sums;
    x_sums.request(layout.row_sums, 1, first_m_, static_cast<int>(p.x.rows));
    uint32_t rows[kRows];
    find_rows(p.w, rows);
    PendingAffines<kRows> pending(layout.factors, rows);
    pending.request(p.w, layout.factors, 0);
    Affine affines[kRows];
    pending.get(p.w, affines);
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
      const float x_sum = x_sums.get(j);
#pragma unroll
      for (int i = 0; i < kRows; ++i)
        values[j][i] += (affines[i].shift + affines[i].scale * level_offset(p.w)) * x_sum;
    }
  }

  template <class Out>
  BITROOF_DEVICE void store_runs(const Problem& p, const Layout& layout,
                                 const Values& values) const {
    Out* first = static_cast<Out*>(p.y.data) + y_row(layout) * p.y.row_stride + first_n_;
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
#pragma unroll
      for (int i = 0; i < kRows; i += 4) {
        if (!has_column(p, j) || n_of(i) >= static_cast<int>(p.w.n)) continue;
        Out* to = first + row_of_column(j) * p.y.row_stride + row_in_place(8 * i);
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
  BITROOF_DEVICE void store_singly(const Problem& p, const Layout& layout, Values& values) const {
#pragma unroll 1
    for (int j = 0; j < kColumns && has_column(p, j); ++j) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (n_of(i) < p.w.n) store(p.y, y_row(layout) + row_of_column(j), n_of(i), values[0][i]);
#pragma unroll
        for (int later = 1; later < kColumns; ++later) values[later - 1][i] = values[later][i];
      }
    }
  }

  int first_m_;  // the warp's
  int first_n_;  // the quad's
  int part_;
  PendingBias<kRows> bias_;
  InputFactors<Tile::kWarpM> x_scales_;
};

}  // namespace bitroof::cuda::many_rows
