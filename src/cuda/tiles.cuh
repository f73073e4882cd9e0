// Where a tile of the output lies, and how a finished sum reaches it.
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

// A number whose load has been issued. Converting it waits for the load, so that is left for later.
struct PendingFloat {
  uint32_t raw = 0;  // zero in every dtype but e8m0

  BITROOF_DEVICE float get(int32_t dtype) const { return to_float(dtype, raw); }
};

BITROOF_DEVICE PendingFloat request_bias(const Problem& p, int64_t n) {
  if (p.bias.data == nullptr) return {};
  return {load_raw(p.bias.data, p.bias.dtype, n * p.bias.stride)};
}

BITROOF_DEVICE float bias_value(const Problem& p, PendingFloat bias) {
  return p.bias.data == nullptr ? 0.0F : bias.get(p.bias.dtype);
}

BITROOF_DEVICE int grid_row(const Weight& w, int n) {
  return w.scale.group_rows == 1 ? n : n / static_cast<int>(w.scale.group_rows);
}

BITROOF_DEVICE PendingFloat request_factor(const Grid& grid, int row, int group) {
  return {load_raw(grid.values.data, grid.values.dtype, offset_of(grid.values, row, group))};
}

// The group that holds column k, or the last one for the zeros past the row's end.
BITROOF_DEVICE int group_of(const Weight& w, int k) {
  return static_cast<int>(static_cast<uint32_t>(min(k, static_cast<int>(w.k) - 1)) /
                          static_cast<uint32_t>(w.scale.group_cols));
}

// What to divide a row by so that `bound`, its largest |weight|, lands near the top of f16's range.
// Scales far outside that range are common, and a power of two costs no accuracy.
BITROOF_DEVICE float f16_row_unit(float bound) {
  const float power = bit_cast<float>(bit_cast<uint32_t>(bound) & 0x7F800000);
  return fminf(fmaxf(power * 0x1p-14F, 0x1p-126F), 0x1p113F);
}

}  // namespace bitroof::cuda
