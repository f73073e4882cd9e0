// The wgmma kernels' ring of stages, the thread that fills it, and the start of a block.
#pragma once

#include "cuda/decoders/decoder.cuh"
#include "cuda/ptx_hopper.cuh"
#include "cuda/tiles.cuh"
#include "cuda/wgmma/layout.h"

namespace bitroof::cuda::wgmma {

struct Tile {
  int m, n;
  int rows_m, rows_n;
};

BITROOF_DEVICE Tile tile_at(uint32_t index, const Layout& layout) {
  const auto [m, pair] = tile_position(index, layout.m_tiles, layout.n_tiles, layout.band);
  const uint32_t n = pair << layout.paired | (blockIdx.x & layout.paired);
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
  const Maps& maps;
  uint32_t table, ring, barriers;
  int threads;  // that multiply
  int warp;
  uint32_t first_tile;
  int part;  // of K
  int first_step, end_step;
};

// A copy that the compiler keeps in uniform registers, rather than work it out in the inner loop.
BITROOF_DEVICE Block made_uniform(Block block) {
  const auto share = [](auto&... values) { ((values = __shfl_sync(kAllLanes, values, 0)), ...); };
  share(block.barriers, block.threads, block.first_tile, block.part, block.first_step,
        block.end_step);
  __builtin_assume(block.first_step < block.end_step);
  return block;
}

BITROOF_DEVICE uint32_t sums_barrier(const Block& block, uint32_t warp) {
  return block.barriers + (2 * block.layout.stages + warp) * ptx::kBarrierBytes;
}

BITROOF_DEVICE uint32_t factors_filled(const Block& block) {
  return sums_barrier(block, block.threads / kWarpSize);
}

BITROOF_DEVICE uint32_t factors_free(const Block& block) {
  return factors_filled(block) + ptx::kBarrierBytes;
}

// Frees each stage for the loader, or for both loaders of a pair, once the products that read it
// end.
template <int kTileM>
class HeldStage {
 public:
  BITROOF_DEVICE explicit HeldStage(const Block& block) : barriers_(block.barriers) {
    if (kTileM < kTallTile || block.layout.paired == 0) return;
    barriers_ = ptx::in_block(barriers_, lane_index() % 2);
  }

  BITROOF_DEVICE void hold(Cursor cursor) { held_ = cursor.free(barriers_); }

  BITROOF_DEVICE void release(const Layout& layout) const {
    if constexpr (kTileM < kTallTile) {
      if (held_ != 0 && lane_index() == 0) ptx::barrier_arrive(held_);
    } else {
      if (held_ != 0 && lane_index() <= layout.paired) ptx::barrier_arrive_in_cluster(held_);
    }
  }

 private:
  uint32_t barriers_;
  uint32_t held_ = 0;
};

// Where a row of codes lies in a stage, with its pattern if it is swizzled.
template <auto kCodes, int kTileM>
BITROOF_DEVICE uint32_t code_row_offset(const Layout& layout, int row) {
  constexpr Variant kVariant = variant_of(kCodes, kTileM);
  constexpr int kSwizzle = kVariant.swizzle_bytes();
  const uint32_t offset = row * layout.code_pitch;
  // The swizzle flips the address's bits from 4 up with its bits from 7 up.
  return kVariant.x_stage_bytes() +
         (kSwizzle == 0 ? offset : offset ^ (offset >> 3 & (kSwizzle - 16)));
}

// The source of a weight in rows. Those of other layouts are in tiled/sources.cuh.
struct InRows {
  template <class T, Codes kCodes>
  using CodeDecoder = Decoder<T, kCodes>;

  // The pair of the tile's rows that this quad takes, among its own warpgroup's.
  static BITROOF_DEVICE int own_pair() { return ptx::thread_index_anew() >> 2; }

  // The row of scale and of shift that serves row n.
  static BITROOF_DEVICE uint32_t factor_row(const Weight& /*w*/, uint32_t n) { return n; }

  // Where the decoder starts to read a row of the tile, in each stage.
  template <auto kCodes, int kTileM>
  static BITROOF_DEVICE uint32_t code_offset(const Layout& layout, int row) {
    return code_row_offset<kCodes, kTileM>(layout, row);
  }

  static BITROOF_DEVICE void copy_codes(const Block& block, uint32_t to, int step, int n,
                                        uint32_t filled) {
    const Layout& layout = block.layout;
    ptx::copy_box(to, block.maps.codes, step * layout.code_bytes, n, filled, layout.m_tiles == 1);
  }
};

// Run by one thread: keeps the ring full until the block's last tile.
template <auto kCodes, int kTileM, class Source>
BITROOF_DEVICE void load_tiles(const Block& block) {
  constexpr Variant kVariant = variant_of(kCodes, kTileM);
  constexpr int kRowBytes = kVariant.columns * kVariant.x_bytes;
  const Layout& layout = block.layout;
  const bool paired = kTileM >= kTallTile && layout.paired != 0;
  const int first_row = paired && blockIdx.x % 2 != 0 ? layout.x_box_rows : 0;
  ptx::prefetch_map(block.maps.codes);
  ptx::prefetch_map(block.maps.x);
  Cursor cursor;
#pragma unroll 1
  for (uint32_t index = block.first_tile; index < layout.m_tiles * layout.n_tiles;
       index += layout.clusters) {
    const Tile tile = tile_at(index, layout);
    if (index == block.first_tile) ptx::wait_for_previous_kernel();
    const int lora_steps = kVariant.x_bytes == 1 && kTileM >= kTallTile ? layout.lora_steps : 0;
#pragma unroll 1
    for (int step = block.first_step; step < block.end_step + lora_steps;
         ++step, cursor.advance(layout)) {
      const uint32_t stage = block.ring + cursor.slot * layout.stage_bytes;
      const uint32_t filled = cursor.filled(block.barriers);
      const bool is_lora = lora_steps > 0 && step >= block.end_step;
      // On a new barrier, the lap before the first counts as complete.
      ptx::barrier_wait(cursor.free(block.barriers), cursor.lap ^ 1);
      ptx::barrier_arrive_expecting(
          filled, is_lora ? (layout.x_box_rows << layout.paired) * kBoxBytes : layout.copied_bytes);
      if (!is_lora)
        Source::copy_codes(block, stage + kVariant.x_stage_bytes(), step, tile.n, filled);
      const CUtensorMap& map = is_lora ? block.maps.lora_hidden : block.maps.x;
#pragma unroll
      for (int byte = 0; byte < kRowBytes; byte += kBoxBytes) {
        const uint32_t to = stage + kTileM * byte + first_row * kBoxBytes;
        const int col = (is_lora ? step - block.end_step : step) * kRowBytes + byte;
        if (paired) {
          ptx::copy_box_to_pair(to, map, col, tile.m + first_row, filled);
        } else {
          ptx::copy_box(to, map, col, tile.m, filled, false);
        }
      }
    }
  }
  // The block must outlive the other's last arrivals at its barriers.
#pragma unroll 1
  for (int i = 0; paired && i < layout.stages; ++i, cursor.advance(layout))
    ptx::barrier_wait(cursor.free(block.barriers), cursor.lap ^ 1);
}

// The whole of a kernel: sets up the barriers, sends the warpgroups to multiply(block), one warp to
// load, and the next to assist(block).
template <auto kCodes, int kTileM, class Source = InRows, class Multiply,
          class Assist = std::nullptr_t>
BITROOF_DEVICE void run_block(const Layout& layout, const Maps& maps, Multiply multiply,
                              Assist assist = nullptr) {
  constexpr bool kAssists = !std::is_null_pointer_v<Assist>;
  constexpr Variant kVariant = variant_of(kCodes, kTileM);
  extern __shared__ __align__(1024) uint4 shared_memory[];
  const uint32_t table = ptx::shared_address(shared_memory);
  const int warp = warp_index();
  const uint32_t paired = kTileM >= kTallTile ? layout.paired : 0;
  const uint32_t first_tile = layout.by_parts.divide(blockIdx.x >> paired);
  const auto part = static_cast<int>((blockIdx.x >> paired) - first_tile * layout.parts);
  const Block block{
      .layout = layout,
      .maps = maps,
      .table = table,
      .ring = table + kVariant.codes.table_bytes,
      .barriers = table + layout.barrier_offset,
      .threads = layout.tile_n * (kGroupThreads / kGroupRows),
      .warp = warp,
      .first_tile = first_tile,
      .part = part,
      .first_step = static_cast<int>(layout.by_parts.divide(part * layout.steps)),
      .end_step = static_cast<int>(layout.by_parts.divide((part + 1) * layout.steps))};
  __builtin_assume(block.first_step < block.end_step);
  const int warps = block.threads / kWarpSize;
  if (warp < layout.stages && ptx::elect_one_lane()) {
    for (Cursor cursor{warp}; cursor.slot < layout.stages;
         cursor.slot += warps + kVariant.loader_threads() / kWarpSize) {
      ptx::barrier_init(cursor.filled(block.barriers), 1);
      ptx::barrier_init(cursor.free(block.barriers), warps << paired);
    }
  }
  if (layout.split > 1 && warp < warps && ptx::elect_one_lane())
    ptx::barrier_init(sums_barrier(block, warp), 1);
  if (kAssists && warp == warps && ptx::elect_one_lane()) {
    ptx::barrier_init(factors_filled(block), kWarpSize);
    ptx::barrier_init(factors_free(block), block.threads);
  }
  __syncthreads();
  if (paired != 0) {
    ptx::cluster_arrive();
    ptx::cluster_wait();
  }

  // An assistant gets more registers than the loader needs, where the sums can spare them.
  constexpr int kSpare = kVariant.max_groups() == 2 ? 8 : 24;
  constexpr int kFew = kAssists && kTileM * kVariant.max_groups() < 3 * 192 ? 32 + kSpare : 32;
  constexpr int kMany = kVariant.max_groups() == 2 ? 232 : (512 - kFew) / 3;
  if (warp >= warps) {
    if constexpr (kVariant.moves_registers()) ptx::lower_registers<kFew>();
    if (warp == warps && ptx::elect_one_lane()) load_tiles<kCodes, kTileM, Source>(block);
    if constexpr (kAssists) {
      if (warp == warps + 1) assist(block);
    }
  } else {
    if constexpr (kVariant.moves_registers()) ptx::raise_registers<kMany>();
    multiply(kAssists ? made_uniform(block) : block);
  }
}

}  // namespace bitroof::cuda::wgmma
