// From the tiled kernel's partial sums to y: first across a block's warps, then across the blocks
// of a cluster, each in a fixed order.
#pragma once

#include "cuda/factors.cuh"
#include "cuda/ptx_hopper.cuh"
#include "cuda/tiled/layout.h"
#include "cuda/tiles.cuh"

namespace bitroof::cuda::tiled {

using Work = BlockShare;

template <int kTileM>
BITROOF_DEVICE Work find_work(const Problem& p, const Layout& layout) {
  const uint32_t index = layout.by_parts.divide(blockIdx.x);
  const auto tile = tile_position<uint32_t>(index, layout.m_tiles, layout.n_tiles, 8);
  Work work;
  work.part = static_cast<int>(blockIdx.x - index * layout.parts);
  work.first_m = int64_t{tile.m} * kTileM;
  work.first_n = static_cast<int>(tile.n) * layout.tile_n;
  work.rows_m = static_cast<int>(min(p.x.rows - work.first_m, int64_t{kTileM}));
  work.rows_n = min(static_cast<int>(p.w.n) - work.first_n, layout.tile_n);
  work.first_step = static_cast<int>(layout.by_parts.divide(work.part * layout.steps));
  work.steps =
      static_cast<int>(layout.by_parts.divide((work.part + 1) * layout.steps)) - work.first_step;
  return work;
}

// A warp's sums: four tiles of 16 rows of W against kTileM rows of x.
template <int kTileM>
using Sums = float[4][kTileM / 8][4];

// Works on runs of four neighbours along N. kScales: each row's one scale is still to be applied.
template <class T, int kTileM, bool kScales>
class Finisher {
 public:
  BITROOF_DEVICE Finisher(const Problem& p, const Layout& layout, const Work& work, uint32_t shared)
      : p_(p), layout_(layout), work_(work), shared_(shared) {
    if constexpr (ptx::kHasClusters) {
      if (layout.split == 1) return;
      if (threadIdx.x == 0) {
        ptx::barrier_init(barrier(), 1);
        ptx::barrier_arrive_expecting(barrier(), layout.split * work.rows_m * own_runs() * 16);
      }
      ptx::cluster_arrive();
    }
  }

  // A block has at least half as many threads as rows.
  BITROOF_DEVICE void request_factors() {
    uint32_t rows[2];
    for (int i = 0; i < 2; ++i) {
      rows[i] = work_.first_n + min(2 * static_cast<int>(threadIdx.x) + i, work_.rows_n - 1);
      if constexpr (kScales) {
        const Matrix& scale = p_.w.scale.values;
        const int row = has_permuted_factors(p_.w) ? factor_row(p_.w, rows[i]) : 0;
        scales_[i] = load_raw(scale.data, scale.dtype, offset_of(scale, row, 0));
      }
    }
    bias_.request(p_, rows);
  }

  BITROOF_DEVICE void keep_factors() const {
    if (2 * static_cast<int>(threadIdx.x) >= work_.rows_n) return;
    const int32_t dtype = p_.w.scale.values.dtype;
    ptx::shared_at<float4>(shared_ + layout_.factor_offset + 16 * threadIdx.x) = {
        kScales ? to_float(dtype, scales_[0]) : 1.0F, bias_.get(p_, 0),
        kScales ? to_float(dtype, scales_[1]) : 1.0F, bias_.get(p_, 1)};
  }

  BITROOF_DEVICE void finish(const Sums<kTileM>& sums, int first_row, int k_warp) const {
    constexpr int kRows = kTileM < kPassRows ? kTileM : kPassRows;
    const bool split = ptx::kHasClusters && layout_.split > 1;
    if constexpr (ptx::kHasClusters) {
      if (split) ptx::cluster_wait();
    }
    const uint32_t own_part = shared_ + (k_warp * kRows + 2 * lane_in_quad()) * layout_.sum_pitch +
                              4 * (first_row + quad_index());
#pragma unroll
    for (int first_m = 0; first_m < kTileM; first_m += kRows) {
      if (first_m >= work_.rows_m) break;
      __syncthreads();  // the sums take the place of the ring, or of the last pass
#pragma unroll
      for (int j = 0; j < kRows / 4; ++j) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          ptx::shared_at<float>(own_part + (j / 2 * 8 + j % 2) * layout_.sum_pitch + 32 * i) =
              sums[i / 2][first_m / 8 + j / 2][i % 2 * 2 + j % 2];
        }
      }
      __syncthreads();
      gather_warps(first_m, min(kRows, work_.rows_m - first_m), kRows * layout_.sum_pitch, split);
    }
    if constexpr (ptx::kHasClusters) {
      if (split) gather_blocks();
    }
  }

 private:
  [[nodiscard]] BITROOF_DEVICE uint32_t inbox() const { return shared_ + layout_.inbox_offset; }
  [[nodiscard]] BITROOF_DEVICE uint32_t barrier() const { return inbox() - ptx::kBarrierBytes; }

  [[nodiscard]] BITROOF_DEVICE int own_runs() const {
    return max(0, min(layout_.share, work_.rows_n / 4 - work_.part * layout_.share));
  }

  static BITROOF_DEVICE float4 add_up(uint32_t first, int pitch, int count) {
    auto sum = ptx::shared_at<float4>(first);
#pragma unroll 4
    for (int i = 1; i < count; ++i) {
      const auto part = ptx::shared_at<float4>(first + i * pitch);
      sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
    return sum;
  }

  BITROOF_DEVICE void gather_warps(int first_m, int rows, int part_pitch, bool split) const {
    const auto own_m = static_cast<int>(layout_.by_runs.divide(threadIdx.x));
    const int run = static_cast<int>(threadIdx.x) - own_m * (layout_.tile_n / 4);
    if (4 * run >= work_.rows_n) return;
    const auto owner = static_cast<int>(layout_.by_share.divide(run));
#pragma unroll 2
    for (int m = own_m; m < rows; m += 2 << layout_.k_warps_log2) {
      const float4 sum =
          add_up(shared_ + m * layout_.sum_pitch + 16 * run, part_pitch, 1 << layout_.k_warps_log2);
      if (!split) {
        store_run(first_m + m, run, sum);
      } else if constexpr (ptx::kHasClusters) {
        const int row = work_.part * work_.rows_m + first_m + m;
        ptx::send(inbox() + 16 * ((row - owner) * layout_.share + run), owner, barrier(), sum);
      }
    }
  }

  BITROOF_DEVICE void gather_blocks() const {
    const int slots = work_.rows_m * layout_.share;
    ptx::barrier_wait<true>(barrier(), 0);
#pragma unroll 2
    for (int slot = static_cast<int>(threadIdx.x); slot < slots; slot += blockDim.x) {
      const auto m = static_cast<int>(layout_.by_share.divide(slot));
      const int run = slot - m * layout_.share;
      if (run >= own_runs()) continue;
      store_run(m, work_.part * layout_.share + run,
                add_up(inbox() + 16 * slot, 16 * slots, layout_.split));
    }
  }

  BITROOF_DEVICE void store_run(int m, int run, float4 sum) const {
    const auto low = ptx::shared_at<float4>(shared_ + layout_.factor_offset + 32 * run);
    const auto high = ptx::shared_at<float4>(shared_ + layout_.factor_offset + 32 * run + 16);
    const float4 y{sum.x * low.x + low.y, sum.y * low.z + low.w, sum.z * high.x + high.y,
                   sum.w * high.z + high.w};
    const int64_t row = work_.first_m + work_.part * layout_.part_rows + m;
    const int n = work_.first_n + 4 * run;
    if (!layout_.stores_runs) return store_apart(p_.y, row, n, y);
    const int64_t offset = row * p_.y.row_stride + n;
    if (p_.y.dtype == BITROOF_F32) {
      *reinterpret_cast<float4*>(static_cast<float*>(p_.y.data) + offset) = y;
      return;
    }
    *reinterpret_cast<uint2*>(static_cast<T*>(p_.y.data) + offset) = {Pairs<T>::make(y.x, y.y),
                                                                      Pairs<T>::make(y.z, y.w)};
  }

  // A loop, as it is long and seldom needed.
  static BITROOF_DEVICE void store_apart(const Matrix& y, int64_t m, int n, float4 run) {
#pragma unroll 1
    for (int i = 0; i < 4; ++i, run = {run.y, run.z, run.w, 0}) store(y, m, n + i, run.x);
  }

  const Problem& p_;
  const Layout& layout_;
  const Work& work_;
  uint32_t shared_;
  uint32_t scales_[2] = {};
  PendingBias<2> bias_;
};

}  // namespace bitroof::cuda::tiled
