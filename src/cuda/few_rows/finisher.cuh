// From the few-row kernel's partial sums to y.
#pragma once

#include "cuda/factors.cuh"
#include "cuda/few_rows/work.cuh"

namespace bitroof::cuda::few_rows {

// Gathers the partial sums. Each block of the cluster finishes an equal share of the tile's rows.
template <bool kScales>
class Finisher {
 public:
  BITROOF_DEVICE Finisher(const Layout& layout, const Work& work, uint32_t partial_sums)
      : share_log2_(kThreadsLog2 - layout.k_warps_log2 - layout.split_log2),
        row_(static_cast<int>(threadIdx.x) & ((1 << share_log2_) - 1)),
        exists_((work.rank << share_log2_) + row_ < work.rows_n),
        n_(work.first_n + (exists_ ? (work.rank << share_log2_) + row_ : 0)),
        partial_sums_(partial_sums),
        factors_(layout.factors, n_) {
    static_assert(kWarps * kWarpRows == kThreads);
    if constexpr (ptx::kHasClusters) {
      if (layout.split_log2 == 0) return;
      if (threadIdx.x == 0) {
        const int remote_parts = ((1 << layout.split_log2) - 1) << layout.k_warps_log2;
        ptx::barrier_init(barrier(), 1);
        ptx::barrier_arrive_expecting(barrier(), remote_parts * work.rows_m * 4 << share_log2_);
      }
      ptx::cluster_arrive();
    }
  }

  BITROOF_DEVICE void request(const Problem& p, const Layout& layout) {
    factors_.request(p, layout.factors);
  }

  template <int kTileM>
  BITROOF_DEVICE void hand_over(Sums<kTileM>& sums, const Layout& layout, const Work& work,
                                int first_row, int k_warp) const {
    const bool split = ptx::kHasClusters && layout.split_log2 > 0;
    const int part = (work.rank << layout.k_warps_log2) + k_warp;
    const uint32_t own_part =
        partial_sums_ + (part * work.rows_m + 2 * lane_in_quad()) * layout.sum_pitch;
    if (!split) __syncthreads();  // the sums take the ring's place
    if constexpr (ptx::kHasClusters) {
      if (split) ptx::cluster_wait();
    }
#pragma unroll
    for (int j = 0; j < kTileM / 4; ++j) {
      const int m = j / 2 * 8 + j % 2;
      if (m + 2 * lane_in_quad() >= work.rows_m) continue;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = first_row + 8 * i + quad_index();
        const uint32_t to = own_part + m * layout.sum_pitch + 4 * (row & ((1 << share_log2_) - 1));
        if (row >> share_log2_ == work.rank) {
          ptx::shared_at<float>(to) = sums.at(i, j);
        } else if constexpr (ptx::kHasClusters) {
          ptx::send(to, row >> share_log2_, barrier(), sums.at(i, j));
        }
      }
    }
    __syncthreads();
    if constexpr (ptx::kHasClusters) {
      if (split) ptx::barrier_wait<true>(barrier(), 0);
    }
  }

  BITROOF_DEVICE void finish(const Problem& p, const Layout& layout, const Work& work,
                             float unit) const {
    const int first_m = static_cast<int>(threadIdx.x) >> share_log2_;
    if (!exists_ || first_m >= work.rows_m) return;
    const int parts = 1 << (layout.k_warps_log2 + layout.split_log2);
#pragma unroll 1
    for (int m = first_m; m < work.rows_m; m += kThreads >> share_log2_) {
      float sum = 0;
#pragma unroll 4
      for (int part = 0; part < parts; ++part) {
        sum += ptx::shared_at<float>(partial_sums_ + (part * work.rows_m + m) * layout.sum_pitch +
                                     4 * row_);
      }
      store(p.y, work.first_m + work.part * layout.part_rows + m, n_, factors_.apply(p, sum, unit));
    }
  }

 private:
  [[nodiscard]] BITROOF_DEVICE uint32_t barrier() const {
    return partial_sums_ - ptx::kBarrierBytes;
  }

  int share_log2_, row_;
  bool exists_;
  uint32_t n_;
  uint32_t partial_sums_;
  RowFactors<kScales> factors_;
};

}  // namespace bitroof::cuda::few_rows
