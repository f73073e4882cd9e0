// What the wgmma kernel's host side needs to read AWQ's and Marlin's tiles.
#pragma once

#include "cuda/wgmma/layout.h"
#include "cuda/wgmma/tensor_map.h"
#include "format/layouts.h"

namespace bitroof::cuda::tiled {

// Fewer than rows have, to spare build time.
constexpr bool has_wgmma_tile(int tile_m) { return tile_m <= 32 || tile_m % 64 == 0; }

// The two lines of kInstances that are compiled for tiles.
inline constexpr Instance kNibbles{Codes::kInt4, 128};
inline constexpr Instance kBytes{Codes::kE4m3, 0};

inline bool suits_wgmma(const Weight& w, const Instance& instance) {
  const Instance& own = w.bits == 4 ? kNibbles : kBytes;
  return w.layout != BITROOF_LAYOUT_TRANSPOSED && w.n % wgmma::kGroupRows == 0 &&
         instance.codes == own.codes && instance.span == own.span;
}

// A box is one warpgroup's rows by `columns`.
inline BoxedMatrix tile_boxes(const Weight& w, int columns) {
  if (w.layout == BITROOF_LAYOUT_AWQ) {
    return {w.codes,
            w.n / kAwqTileRows,
            2 * w.k,
            2 * w.k,
            wgmma::kGroupRows / kAwqTileRows,
            2 * columns,
            0,
            true};
  }
  const int64_t pitch = 2 * w.n * w.bits;
  return {w.codes,
          w.k / kMarlinTileColumns,
          pitch,
          pitch,
          columns / kMarlinTileColumns,
          2 * wgmma::kGroupRows * w.bits,
          0,
          true,
          true};
}

Entry& find_wgmma_entry(const Problem& p, int tile_m);

}  // namespace bitroof::cuda::tiled
