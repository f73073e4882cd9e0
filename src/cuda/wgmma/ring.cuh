// The wgmma kernel's ring of stages, and the thread that fills it.
#pragma once

#include "cuda/ptx_hopper.cuh"
#include "cuda/tiles.cuh"
#include "cuda/wgmma/layout.h"

namespace bitroof::cuda::wgmma {

struct Tile {
  int m, n;
  int rows_m, rows_n;
};

BITROOF_DEVICE Tile tile_at(uint32_t index, const Layout& layout) {
  const auto [m, n] = tile_position(index, layout.m_tiles, layout.n_tiles, layout.band);
  return {layout.m_shares.first(m), layout.n_shares.first(n), layout.m_shares.count(m),
          layout.n_shares.count(n)};
}

// A place in the ring. Each stage has a barrier for "filled", then one for "free".
struct Cursor {
  int slot = 0;
  uint32_t lap = 0;

  BITROOF_DEVICE void advance(const Layout& layout) {
    if (++slot < layout.stages) return;
    slot = 0;
    lap ^= 1;
  }
  [[nodiscard]] BITROOF_DEVICE uint32_t filled(uint32_t barriers) const {
    return barriers + 2 * ptx::kBarrierBytes * slot;
  }
  [[nodiscard]] BITROOF_DEVICE uint32_t free(uint32_t barriers) const {
    return filled(barriers) + ptx::kBarrierBytes;
  }
};

// What stays the same for a block throughout.
struct Block {
  const Layout& layout;
  uint32_t table, ring, barriers;
  int threads;  // that multiply
  int warp;
  uint32_t first_tile;
  int part;  // of K
  int first_step, end_step;
};

BITROOF_DEVICE uint32_t sums_barrier(const Block& block, uint32_t warp) {
  return block.barriers + (2 * block.layout.stages + warp) * ptx::kBarrierBytes;
}

// Run by one thread: keeps the ring full until the block's last tile.
template <int kTileM, int kColumns>
BITROOF_DEVICE void load_tiles(const Block& block, const CUtensorMap& x_map,
                               const CUtensorMap& code_map) {
  const Layout& layout = block.layout;
  ptx::prefetch_map(code_map);
  ptx::prefetch_map(x_map);
  Cursor cursor;
#pragma unroll 1
  for (uint32_t index = block.first_tile; index < layout.m_tiles * layout.n_tiles;
       index += layout.clusters) {
    const Tile tile = tile_at(index, layout);
    if (index == block.first_tile) ptx::wait_for_previous_kernel();
#pragma unroll 1
    for (int step = block.first_step; step < block.end_step; ++step, cursor.advance(layout)) {
      const uint32_t stage = block.ring + cursor.slot * layout.stage_bytes;
      const uint32_t filled = cursor.filled(block.barriers);
      // On a new barrier, the lap before the first counts as complete.
      ptx::barrier_wait(cursor.free(block.barriers), cursor.lap ^ 1);
      ptx::barrier_arrive_expecting(filled, layout.copied_bytes);
      ptx::copy_box(stage + 2 * kTileM * kColumns, code_map, step * layout.code_bytes, tile.n,
                    filled, layout.m_tiles == 1);
#pragma unroll
      for (int col = 0; col < kColumns; col += kBoxColumns) {
        ptx::copy_box(stage + 2 * kTileM * col, x_map, step * kColumns + col, tile.m, filled,
                      false);
      }
    }
  }
}

}  // namespace bitroof::cuda::wgmma
