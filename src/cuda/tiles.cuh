// Where a tile of the output lies, and the range that a row's weights are given in f16.
#pragma once

#include "cuda/pairs.cuh"
#include "format/kernel.h"

namespace bitroof::cuda {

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

// What to divide a row by so that `bound`, its largest |weight|, lands near the top of f16's range.
// Scales far outside that range are common, and a power of two costs no accuracy.
BITROOF_DEVICE float f16_row_unit(float bound) {
  const float power = bit_cast<float>(bit_cast<uint32_t>(bound) & 0x7F800000);
  return fminf(fmaxf(power * 0x1p-14F, 0x1p-126F), 0x1p113F);
}

}  // namespace bitroof::cuda
