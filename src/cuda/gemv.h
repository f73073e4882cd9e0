// What the matrix-vector kernel's host and device sides share.
#pragma once

#include "cuda/instances.h"
#include "cuda/launch.h"

namespace bitroof::cuda::gemv {

inline constexpr int kMaxRows = 2;  // of x
inline constexpr int kTileRows = 16;  // of W
inline constexpr int kMaxThreads = 320;
inline constexpr int kResidentWarps = 20;  // on each processor, at 96 registers a thread
inline constexpr int kItemSumBytes = kTileRows * kMaxRows * 4;

// The weights that one lane loads from one row at a time: at most 16 bytes.
BITROOF_HOST_DEVICE constexpr int run_length(Codes codes) { return traits_of(codes).bits == 8 ? 16 : 32; }

// A chunk is a run for each lane of a quad, and an item is four chunks of one tile.
BITROOF_HOST_DEVICE constexpr int item_columns(Codes codes) { return 16 * run_length(codes); }

// Each chunk must lie within one span.
BITROOF_HOST_DEVICE constexpr bool serves(Instance instance) {
  return traits_of(instance.codes).bits != 0 && instance.span % (4 * run_length(instance.codes)) == 0;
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
