// Cutting rows into slabs that fit scratch.
#pragma once

#include <bit>

#include "format/kernel.h"

namespace bitroof {

// The tallest slab of at most `most` rows that cuts `all` into even parts of whole tiles. Given its
// own result as `most`, it gives the same.
inline int64_t slab_rows(int64_t all, int64_t most) {
  constexpr int64_t kTallestTile = 256;
  if (all <= most) return all;
  if (most < kTallestTile) return static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(most)));
  return round_up(ceil_div(all, ceil_div(all, most - most % kTallestTile)), kTallestTile);
}

}  // namespace bitroof
