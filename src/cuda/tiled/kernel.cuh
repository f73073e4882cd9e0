// The tiled kernel: streams AWQ's or Marlin's tiles once, in place, against up to 64 rows of x.
//
// Each warp copies its own chunk of each stage into a ring, and all of them copy x. A warp then
// multiplies 64 rows by its chunk. Groups are scaled before the product, in 16 bits, and rows
// after.
#pragma once

#include "cuda/tiled/finisher.cuh"
#include "cuda/tiled/loaders.cuh"

namespace bitroof::cuda::tiled {

// This thread's part in copying x: the same 16-byte piece of every few rows, or zeros past K.
class InputCopier {
 public:
  BITROOF_DEVICE InputCopier(const Matrix& x, const Layout& layout, const Work& work) {
    const int pieces_log2 = layout.k_warps_log2 + 3;
    const int row = static_cast<int>(threadIdx.x) >> pieces_log2;
    const int row_step = static_cast<int>(blockDim.x) >> pieces_log2;
    column_ = 8 * (static_cast<int>(threadIdx.x) & ((1 << pieces_log2) - 1));
    from_ = static_cast<const char*>(x.data) + 2 * ((work.first_m + row) * x.row_stride + column_);
    from_step_ = 2 * row_step * x.row_stride;
    to_ = layout.x_offset + row * layout.x_pitch + 2 * column_;
    to_step_ = row_step * layout.x_pitch;
    end_ = layout.x_offset + work.rows_m * layout.x_pitch;
  }

  BITROOF_DEVICE void copy(uint32_t stage, int k, int columns_left) const {
    const char* from = from_ + 2 * k;
    const int bytes = column_ < columns_left ? 16 : 0;
#pragma unroll 1
    for (uint32_t to = stage + to_; to < stage + end_; to += to_step_, from += from_step_)
      ptx::copy_async<16>(to, from, bytes);
  }

 private:
  const char* from_;
  int64_t from_step_;
  int column_, to_, to_step_, end_;
};

BITROOF_DEVICE void wait_for_oldest_stage(int stages) {
  ptx::wait_for_copies<kMaxStages - 2>();
  if (stages < kMaxStages) ptx::wait_for_copies<0>();
}

// `x` is this lane's address for ldmatrix, in each eight rows.
template <class T, int kTileM, class Unit, class Factors>
BITROOF_DEVICE void multiply_unit(Sums<kTileM>& sums, const Unit& unit, const Factors& factors,
                                  uint32_t stage, const int (&x)[kTileM / 8]) {
  uint32_t inputs[kTileM / 8][4];
#pragma unroll
  for (int j = 0; j < kTileM / 8; ++j) ptx::load_tiles(inputs[j], stage + x[j]);
#pragma unroll
  for (int pair = 0; pair < 4; pair += 2) {
#pragma unroll
    for (int tile = 0; tile < 4; ++tile) {
      uint32_t weights[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) weights[i] = unit.pair(factors, 2 * tile + i % 2, pair + i / 2);
#pragma unroll
      for (int j = 0; j < kTileM / 8; ++j)
        ptx::mma<T>(sums[tile][j], weights, inputs[j][pair], inputs[j][pair + 1]);
    }
  }
}

template <class T, Tiles kTiles, int kTileM>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, resident_blocks(kTileM))
    kernel(const __grid_constant__ Problem p, const __grid_constant__ Layout layout) {
  const uint32_t ring = ptx::dynamic_shared();
  const Work work = find_work<kTileM>(p, layout);
  const int warp = warp_index();
  const int own_k = (warp & ((1 << layout.k_warps_log2) - 1)) * kChunk;
  const int first_row = (warp >> layout.k_warps_log2) * kWarpRows;
  const bool has_rows = first_row < work.rows_n;
  const int chunk = warp * chunk_bytes(kTiles);

  const Loader<T, kTiles> loader(p.w, work.first_n + first_row);
  const InputCopier inputs(p.x, layout, work);
  const int stage_columns = kChunk << layout.k_warps_log2;
  int next_k = work.first_step * stage_columns;
  const int end_k = min(next_k + work.steps * stage_columns, static_cast<int>(p.w.k));
  const auto fill_stage = [&](uint32_t stage) {
    if (next_k < end_k) {
      if (has_rows) loader.copy(layout, stage + chunk, next_k + own_k, end_k - next_k - own_k);
      inputs.copy(stage, next_k, end_k - next_k);
      next_k += stage_columns;
    }
    ptx::commit_copies();
  };
  int x[kTileM / 8];
#pragma unroll
  for (int j = 0; j < kTileM / 8; ++j) {
    // Rows past the last repeat it; their sums are dropped.
    const int row = min(8 * j + lane_index() % 8, work.rows_m - 1);
    x[j] = kept(layout.x_offset + row * layout.x_pitch + 2 * own_k + 16 * (lane_index() / 8));
  }
  Finisher<T, kTileM, kTiles == Tiles::kMarlinE4m3> finisher(p, layout, work, ring);

  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  // Loads return in order, so the small ones must not queue behind the whole ring.
  fill_stage(ring);
  finisher.request_factors();
  const uint32_t last_stage = ring + (layout.stages - 1) * layout.stage_bytes;
  static_assert(kMaxStages == 3);
  if (layout.stages == kMaxStages) fill_stage(ring + layout.stage_bytes);
  finisher.keep_factors();

  Sums<kTileM> sums = {};
  uint32_t stage = ring;
  uint32_t free_stage = last_stage;
#pragma unroll 1
  for (int step = 0; step < work.steps; ++step) {
    wait_for_oldest_stage(layout.stages);
    __syncthreads();
    // Half of the warps copy first and half last, so that the tensor cores always have work.
    const bool copies_first = kTileM < 32 || warp < kMaxWarps / 2;
    if (copies_first) fill_stage(free_stage);
    if (has_rows) {
      const auto factors = loader.read_factors(stage + chunk);
#pragma unroll
      for (int unit = 0; unit < kChunk / 32; ++unit) {
        multiply_unit<T, kTileM>(sums, loader.read(stage + chunk, unit), factors, stage + 64 * unit,
                                 x);
      }
    }
    if (!copies_first) fill_stage(free_stage);
    free_stage = stage;
    stage = stage == last_stage ? ring : stage + layout.stage_bytes;
  }
  finisher.finish(sums, first_row, own_k / kChunk);
}

template <int32_t kInputDtype>
Entry& find_entry(Tiles tiles, int tile_m) {
  using T = std::conditional_t<kInputDtype == BITROOF_BF16, Bf16, F16>;
  constexpr size_t kHeights = 4;  // 8, 16, 32 and 64
  const size_t index =
      static_cast<size_t>(tiles) * kHeights + std::countr_zero(static_cast<unsigned>(tile_m / 8));
  return *select_entry<3 * kHeights>(index, []<class Index>(Index /*index*/) {
    constexpr auto kTiles = static_cast<Tiles>(Index::value / kHeights);
    return &entry_of<
        kernel<T, kTiles, std::min(8 << Index::value % kHeights, tallest_tile(kTiles))>>();
  });
}

}  // namespace bitroof::cuda::tiled
