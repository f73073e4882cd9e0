// All that finishes a tile of quantized x: its place, and the scales and biases of its rows.
//
// Tensor cores idle while a warpgroup finds and converts these, so a warp of its own leaves them in
// shared memory while the tile is multiplied.
#pragma once

#include "cuda/decoders/to_bytes.cuh"
#include "cuda/wgmma/epilogue.cuh"

namespace bitroof::cuda::wgmma {

// What one thread needs for its two rows of W.
struct OwnFactors {
  uint32_t x_scales;
  float2 rows[2];  // scale and bias

  // For the four sums of each eight rows of x. They are kept here, or the compiler would start on
  // all of them before it knows how the tile ends.
  template <class Sum>
  BITROOF_DEVICE void finish(int eighth, const Sum* sums, float* results) const {
    const auto two = ptx::shared_at<float2>(x_scales + 32 * eighth);
#pragma unroll
    for (int j = 0; j < 4; ++j)
      results[j] =
          static_cast<float>(kept(sums[j])) * rows[j / 2].x * (j % 2 == 0 ? two.x : two.y) +
          rows[j / 2].y;
  }
};

// In order: the Tile, x_scale, each row of W's scale and bias, and if the weight needs_row_sums,
// those sums and each row of W's shift.
template <int kTileM>
class TileFactors {
 public:
  BITROOF_DEVICE explicit TileFactors(const Block& block) : block_(block) {}

  // Run by one warp, until the block's last tile.
  BITROOF_DEVICE void fetch_all(const Problem& p) const {
    const Layout& layout = block_.layout;
#pragma unroll 1
    for (uint32_t index = block_.first_tile, lap = 0; index < layout.m_tiles * layout.n_tiles;
         index += layout.clusters, lap ^= 1) {
      const Tile tile = tile_at(index, layout);
      ptx::wait_for_previous_kernel();
      ptx::barrier_wait(factors_free(block_), lap ^ 1);
      if (lane_index() == 0) ptx::shared_at<Tile>(start()) = tile;
      request_rows_of_x(p, tile);
      fetch_rows_of_w(p, tile);
      ptx::wait_for_copies<0>();
      ptx::barrier_arrive(factors_filled(block_));
    }
  }

  // The rest is for the warps that multiply. `lap` alternates from tile to tile.
  BITROOF_DEVICE void wait(uint32_t lap) const { ptx::barrier_wait(factors_filled(block_), lap); }

  // Every thread arrives, as racecheck cannot follow one lane that speaks for its warp.
  BITROOF_DEVICE void release() const { ptx::barrier_arrive(factors_free(block_)); }

  // Through shuffles, so that the compiler knows it is the same throughout the warp.
  [[nodiscard]] BITROOF_DEVICE Tile tile() const {
    const int own = ptx::shared_at<int>(start() + 4 * lane_in_quad());
    const auto field = [&](int index) { return __shfl_sync(kAllLanes, own, index); };
    return {field(0), field(1), field(2), field(3)};
  }

  [[nodiscard]] BITROOF_DEVICE OwnFactors of_thread() const {
    const auto row = [&](int i) { return ptx::shared_at<float2>(w_factors() + 8 * own_row(i)); };
    return {x_scales() + 8 * lane_in_quad(), {row(0), row(1)}};
  }

  BITROOF_DEVICE void add_shifts(float (&results)[kTileM / 2]) const {
    const auto shift = [&](int i) { return ptx::shared_at<float>(shifts() + 4 * own_row(i)); };
    const float own[2] = {shift(0), shift(1)};
#pragma unroll
    for (int i = 0; i < kTileM / 2; ++i) {
      const int row = 4 * (i / 4 * 8 + 2 * lane_in_quad() + i % 2);
      results[i] += ptx::shared_at<float>(row_sums() + row) *
                    ptx::shared_at<float>(x_scales() + row) * own[i / 2 % 2];
    }
  }

 private:
  [[nodiscard]] BITROOF_DEVICE uint32_t start() const {
    return block_.table + block_.layout.factor_offset;
  }
  [[nodiscard]] BITROOF_DEVICE uint32_t x_scales() const { return start() + sizeof(Tile); }
  [[nodiscard]] BITROOF_DEVICE uint32_t w_factors() const { return x_scales() + 4 * kTileM; }
  [[nodiscard]] BITROOF_DEVICE uint32_t row_sums() const {
    return w_factors() + 8 * block_.layout.tile_n;
  }
  [[nodiscard]] BITROOF_DEVICE uint32_t shifts() const { return row_sums() + 4 * kTileM; }

  BITROOF_DEVICE void request_rows_of_x(const Problem& p, Tile tile) const {
    const float* sums = block_.layout.row_sums;
#pragma unroll 1
    for (int row = lane_index(); row < tile.rows_m; row += kWarpSize) {
      const int m = tile.m + row;
      ptx::copy_async<4>(x_scales() + 4 * row,
                         static_cast<const float*>(p.x_scale.data) + m * p.x_scale.stride, 4);
      if (sums != nullptr) ptx::copy_async<4>(row_sums() + 4 * row, sums + m, 4);
    }
    ptx::commit_copies();
  }

  // A grouped weight's sums are already scaled. Only the first part of K adds the bias.
  BITROOF_DEVICE void fetch_rows_of_w(const Problem& p, Tile tile) const {
    const Weight& w = p.w;
    const Layout& layout = block_.layout;
    const float step = warp_level_step(p);
#pragma unroll 1
    for (int first = 2 * lane_index(); first < tile.rows_n; first += 2 * kWarpSize) {
      const auto row = [&](int i) -> uint32_t {
        return min(tile.n + first + i, static_cast<int>(w.n) - 1);
      };
      PendingAffines<2> pending(layout.factors, {row(0), row(1)});
      PendingBias<2> bias;
      pending.request(w, layout.factors, 0);
      if (block_.part == 0) bias.request(p, {row(0), row(1)});
      Affine affines[2];
      pending.get(w, affines);
      for (int i = 0; i < 2; ++i) {
        const auto [scale, shift] = affines[i];
        ptx::shared_at<float2>(w_factors() + 8 * (first + i)) = {is_grouped(w) ? 1 : scale * step,
                                                                 bias.get(p, i)};
        if (layout.row_sums != nullptr)
          ptx::shared_at<float>(shifts() + 4 * (first + i)) = shift + scale * level_offset(w);
      }
    }
  }

  const Block& block_;
};

}  // namespace bitroof::cuda::wgmma
