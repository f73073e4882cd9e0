// Where a tile of the output lies.
#pragma once

#include "cuda/ptx.cuh"

namespace bitroof::cuda {

// One block's share of the problem.
struct BlockShare {
  int64_t first_m;
  int first_n;
  int rows_m, rows_n;  // that exist
  int first_step, steps;
  int part;  // of K
};

template <class Index>
struct TilePosition {
  Index m;
  Index n;
};

// Tiles are numbered in bands of `band` tiles of x's rows, each crossing all of W, so that the
// blocks that run together share both operands in L2.
template <class Index>
BITROOF_DEVICE TilePosition<Index> tile_position(Index tile, Index m_tiles, Index n_tiles,
                                                 Index band) {
  if (m_tiles == 1) return {0, tile};
  const Index first_m = tile / (band * n_tiles) * band;
  const Index in_band = tile - first_m * n_tiles;
  const Index height = min(band, m_tiles - first_m);
  return {first_m + in_band % height, in_band / height};
}

}  // namespace bitroof::cuda
