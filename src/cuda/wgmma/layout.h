// What the wgmma kernel's host and device sides share.
#pragma once

#include "cuda/indexing.h"
#include "cuda/instances.h"
#include "cuda/launch.h"

namespace bitroof::cuda::wgmma {

inline constexpr int kGroupThreads = 128;  // a warpgroup
inline constexpr int kGroupRows = 64;      // of W
inline constexpr int kBoxColumns = 64;     // of x: the 128 bytes that the swizzle spans

// Rows of x in a tile. Those between the powers of two waste less of the last wave of blocks.
inline constexpr std::array kTileHeights{16, 32, 64, 96, 112, 128, 160, 192, 224, 256};

constexpr bool has_tile(Instance instance, int tile_m) {
  return instance.common || (tile_m & (tile_m - 1)) == 0;
}

// What the register budget allows.
BITROOF_HOST_DEVICE constexpr int max_groups(int tile_m) {
  if (tile_m > 192) return 2;
  return tile_m > 64 ? 3 : 4;
}

// One warp issues the copies. The tallest tiles need its registers, which only a whole warpgroup
// can give up.
BITROOF_HOST_DEVICE constexpr int loader_threads(int tile_m) {
  return tile_m > 128 ? kGroupThreads : 32;
}

// Long stages read memory best, but the ring needs several.
BITROOF_HOST_DEVICE constexpr int stage_columns(Codes codes, int tile_m) {
  const bool crowded = traits_of(codes).bits == 8 || traits_of(codes).table_bytes > 0;
  return crowded && traits_of(codes).bits * tile_m >= 1024 ? 64 : 128;
}

// The bytes of each row of codes in a stage, if the copy engine swizzles them; otherwise 0, and
// rows are an odd multiple of 16 bytes apart. Either way eight rows fall in different banks.
BITROOF_HOST_DEVICE constexpr int swizzle_bytes(Codes codes, int tile_m) {
  const int bytes = stage_columns(codes, tile_m) * traits_of(codes).bits / 8;
  return bytes % 32 == 0 ? bytes : 0;
}

// Offsets are bytes of shared memory. The decoder's table comes first, then the ring of stages,
// then its barriers, then one for each warp's split sums. A stage holds x, then codes.
struct Layout {
  uint32_t m_tiles, n_tiles;
  int tile_n;
  // The copy engine is slow to fill rows past a tensor's end, so tiles are all but equal and its
  // boxes no taller than they. The rest of a stage holds anything; those sums are dropped.
  RowShares m_shares, n_shares;
  int copied_bytes;   // of each stage
  uint32_t band;      // see tile_position
  uint32_t clusters;  // in the grid; each takes every `clusters`th tile
  // K is cut into parts, with a block for each. Either they are one cluster (split == parts), or
  // each block is alone and stores its sums part_rows rows of y further down than the last.
  int parts, split, part_rows;
  Divisor by_parts;
  int steps;       // stages of K in all
  int stages;      // in the ring
  int code_bytes;  // of one row in one stage
  int code_pitch;
  int stage_bytes;
  int barrier_offset;
  int shared_bytes;
  // y has x's dtype, and neighbours along N can be stored together. Other outputs, and split sums,
  // pass through the ring, so each cluster then takes one tile.
  bool stores_pairs;
  FactorLayout factors;
};

// Defined for each 16-bit dtype by its own source file, so that they compile side by side.
template <int32_t kInputDtype>
Entry& find_entry(int instance, int tile_m);

}  // namespace bitroof::cuda::wgmma
