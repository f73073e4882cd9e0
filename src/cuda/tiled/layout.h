// What the tiled kernel's host and device sides share.
#pragma once

#include "cuda/indexing.h"
#include "cuda/launch.h"
#include "format/layouts.h"

namespace bitroof::cuda::tiled {

enum class Tiles : uint8_t { kAwq, kMarlinInt4, kMarlinE4m3 };

inline constexpr int kMaxWarps = 8;
inline constexpr int kMaxStages = 3;               // a deeper ring only delays its own first stage
inline constexpr int kWarpRows = kMarlinTileRows;  // of W
inline constexpr int kChunk = 64;                  // the columns that a warp takes from one stage
inline constexpr int kPassRows = 16;               // of x, whose sums the warps gather at once
inline constexpr int kTableBytes = 2 * kWarpRows;  // a warp's scales, or its shifts

BITROOF_HOST_DEVICE constexpr int chunk_code_bytes(Tiles tiles) {
  return kWarpRows * kChunk / (tiles == Tiles::kMarlinE4m3 ? 1 : 2);
}

// The codes, then any scales and shifts.
BITROOF_HOST_DEVICE constexpr int chunk_bytes(Tiles tiles) {
  return chunk_code_bytes(tiles) + (tiles == Tiles::kMarlinE4m3 ? 0 : 2 * kTableBytes);
}

// AWQ's factors leave too few registers for 64 rows of x.
constexpr int tallest_tile(Tiles tiles) { return tiles == Tiles::kAwq ? 32 : 64; }

// On each processor, of kMaxWarps warps: the sums take 2 · tile_m registers.
BITROOF_HOST_DEVICE constexpr int resident_blocks(int tile_m) { return tile_m > 16 ? 1 : 2; }

// Offsets are bytes of shared memory. The ring of stages comes first; a stage holds each warp's
// chunk, then x. The warps' sums later take its place. Then come each row's scale and bias, and, in
// a cluster, a barrier and the sums that the blocks send to this one.
struct Layout {
  uint32_t m_tiles, n_tiles;
  int tile_n;
  int k_warps_log2;  // warps side by side along K; the others are stacked along N
  // K is cut into parts, with a block for each. Either they are one cluster (split == parts), or
  // each block is alone and stores its sums part_rows rows of y further down than the last.
  int parts, split, part_rows;
  int share;   // runs of four rows of the tile that each block of a cluster finishes
  int steps;   // stages of K in all; no fewer than the parts
  int stages;  // in the ring
  int x_offset, x_pitch, stage_bytes;
  int sum_pitch, factor_offset, inbox_offset, shared_bytes;
  // y has x's dtype or f32, and four neighbours along N can be stored together.
  bool stores_runs;
  Divisor by_group, by_parts, by_share, by_runs;
};

// Defined for each 16-bit dtype by its own source file, so that they compile side by side.
template <int32_t kInputDtype>
Entry& find_entry(Tiles tiles, int tile_m);

}  // namespace bitroof::cuda::tiled
