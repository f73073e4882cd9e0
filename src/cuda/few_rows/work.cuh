// What a block and a warp of the few-row kernel are responsible for.
#pragma once

#include "cuda/few_rows/layout.h"
#include "cuda/tiles.cuh"

namespace bitroof::cuda::few_rows {

struct Work : BlockShare {
  int rank;  // in the cluster
};

template <int kTileM>
BITROOF_DEVICE Work find_work(const Problem& p, const Layout& layout) {
  const auto tile =
      tile_position<uint32_t>(blockIdx.x >> layout.parts_log2, layout.m_tiles, layout.n_tiles, 32);
  Work work;
  work.part = static_cast<int>(blockIdx.x) & ((1 << layout.parts_log2) - 1);
  work.rank = static_cast<int>(blockIdx.x) & ((1 << layout.split_log2) - 1);
  work.first_m = int64_t{tile.m} * kTileM;
  work.first_n = layout.shares.first(tile.n);
  work.rows_m = static_cast<int>(min(p.x.rows - work.first_m, int64_t{kTileM}));
  work.rows_n = layout.shares.count(tile.n);
  work.first_step = work.part * layout.steps >> layout.parts_log2;
  work.steps = ((work.part + 1) * layout.steps >> layout.parts_log2) - work.first_step;
  return work;
}

// A warp's sums: rows 8 · i + quad_index() of W, for i from 0 to 3, against kTileM rows of x.
template <int kTileM>
struct Sums {
  float tiles[2][kTileM / 8][4] = {};

  // Column j is x's row j / 2 · 8 + 2 · lane_in_quad() + j % 2.
  BITROOF_DEVICE float& at(int i, int j) { return tiles[i / 2][j / 2][i % 2 * 2 + j % 2]; }
};

}  // namespace bitroof::cuda::few_rows
