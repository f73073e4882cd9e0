// What the matrix-vector kernel's host and device sides share.
#pragma once

#include "cuda/indexing.h"
#include "cuda/instances.h"
#include "cuda/launch.h"

namespace bitroof::cuda::gemv {

inline constexpr int kMaxRows = 2;    // of x
inline constexpr int kTileRows = 16;  // of W
inline constexpr int kMaxThreads = 320;
inline constexpr int kResidentWarps = 20;  // on each processor, at 96 registers a thread
inline constexpr int kItemSumBytes = kTileRows * kMaxRows * 4;

// The weights that one lane loads from one row at a time: at most 16 bytes, and half a span.
BITROOF_HOST_DEVICE constexpr int run_length(Instance instance) {
  return traits_of(instance.codes).bits == 8 || instance.span == 32 ? 16 : 32;
}

// A chunk is a run for each lane of a quad, and an item is four chunks of one tile.
BITROOF_HOST_DEVICE constexpr int item_columns(Instance instance) {
  return 16 * run_length(instance);
}

// A second span takes the place of a second row of x.
BITROOF_HOST_DEVICE constexpr int spans_per_chunk(Instance instance) {
  return instance.span == 0 ? 1 : ceil_div(4 * run_length(instance), instance.span);
}

BITROOF_HOST_DEVICE constexpr bool serves(Instance instance) {
  return traits_of(instance.codes).bits != 0 && spans_per_chunk(instance) <= kMaxRows;
}

// Shared memory holds the decoder's table, then each item's sums.
struct Layout {
  RowShares shares;
  int tile_items;  // along K
  Divisor by_tile_items;
  FactorLayout factors;
};

Entry& find_entry(int32_t input_dtype, int instance);

}  // namespace bitroof::cuda::gemv
