// The Hopper kernel, for any number of rows: yᵀ = W · xᵀ, with W decoded into wgmma's register
// operand and x read by the tensor cores from shared memory.
//
// A block is one to four warpgroups, each with 64 rows of W, against 16 to 256 rows of x. The copy
// engine fills a ring of stages, which runs on from one tile into the next.
#pragma once

#include <algorithm>

#include "cuda/scalers.cuh"
#include "cuda/wgmma/epilogue.cuh"

namespace bitroof::cuda::wgmma {

template <class T, Codes kCodes, int kInstanceSpan, int kTileM>
BITROOF_DEVICE void multiply_tiles(const Problem& p, const Block& block) {
  constexpr int kColumns = stage_columns(kCodes, kTileM);
  constexpr int kSwizzle = swizzle_bytes(kCodes, kTileM);
  constexpr int kSpan = kInstanceSpan == 0 || kInstanceSpan > kColumns ? kColumns : kInstanceSpan;
  // Where the registers allow it.
  constexpr bool kReadsAhead = traits_of(kCodes).bits != 8 || (kTileM != 64 && kTileM != 192);
  using Scaler =
      std::conditional_t<kInstanceSpan == 0, RowScaler<T, kCodes>, GroupScaler<T, kCodes, kSpan>>;
  const Layout& layout = block.layout;
  const Weight& w = p.w;
  uint32_t own_codes[2];
  for (int i = 0; i < 2; ++i) {
    const uint32_t offset = own_row(i) * layout.code_pitch;
    // The swizzle flips the address's bits from 4 up with its bits from 7 up.
    own_codes[i] = kept(2 * kTileM * kColumns +
                        (kSwizzle == 0 ? offset : offset ^ (offset >> 3 & (kSwizzle - 16))));
  }
  const int first_k = block.first_step * kColumns;
  Tile tile = tile_at(block.first_tile, layout);
  const auto row_in = [&](int i) -> uint32_t {
    return min(tile.n + own_row(i), static_cast<int>(w.n) - 1);
  };
  Scaler scaler(layout.factors, {row_in(0), row_in(1)});
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  Decoder<T, kCodes> decoder(w);
  decoder.request(w);
  scaler.request(w, layout.factors, first_k);
  if constexpr (traits_of(kCodes).table_bytes > 0) {
    decoder.prepare(w, block.table, block.threads);
    ptx::sync_first(block.threads);
  }

  Cursor cursor;
#pragma unroll 1
  for (uint32_t index = block.first_tile; index < layout.m_tiles * layout.n_tiles;) {
    PendingBias<2> bias;
    bias.request(p, {row_in(0), row_in(1)});
    scaler.fit_range(w, layout.factors, decoder, first_k, block.end_step * kColumns);

    float sums[kTileM / 2] = {};
    uint32_t held = 0;  // the barrier of the stage that the product in flight reads
#pragma unroll 1
    for (int step = block.first_step; step < block.end_step; ++step) {
      const uint32_t stage = block.ring + cursor.slot * layout.stage_bytes;
      const uint64_t x = ptx::swizzled_operand(stage);
      const auto enter_span_at = [&](int col) {
        if constexpr (kInstanceSpan > 0) {
          if (col % kSpan != 0) return;
          scaler.enter_span(w, layout.factors, decoder,
                            (step - block.first_step) * (kColumns / kSpan) + col / kSpan,
                            step * kColumns + col);
        }
      };
      const auto read = [&](int i, int unit) {
        return decoder.read(SharedRow<kSwizzle != 0>{stage + own_codes[i]}, unit);
      };
      enter_span_at(0);
      ptx::barrier_wait(cursor.filled(block.barriers), cursor.lap);
      decltype(read(0, 0)) codes[2] = {read(0, 0), read(1, 0)};
      const auto read_unit = [&](int unit) {
        if (unit == kColumns / kUnitWeights) return;
        for (int i = 0; i < 2; ++i) codes[i] = read(i, unit);
      };
#pragma unroll
      for (int unit = 0; unit < kColumns / kUnitWeights; ++unit) {
        // This unit is decoded while the last one's products run.
        if (!kReadsAhead && unit > 0) read_unit(unit);
        const Unit decoded[2] = {decoder.decode(codes[0]), decoder.decode(codes[1])};
        if (kReadsAhead) read_unit(unit + 1);
        uint32_t weights[2][4];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          if (unit + half > 0) enter_span_at(unit * kUnitWeights + 16 * half);
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            weights[half][i] = scaler.apply(decoded[i % 2].pairs[2 * half + i / 2], i % 2);
            ptx::pin(weights[half][i]);
          }
        }
        ptx::wgmma_fence();
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int col = unit * kUnitWeights + 16 * half;
          ptx::wgmma<T>(sums, weights[half],
                        x + (col / kBoxColumns * kBoxColumns * kTileM + col % kBoxColumns) / 8);
        }
        ptx::wgmma_commit();
        ptx::wgmma_wait<1>();
        if (unit == 0 && held != 0 && lane_index() == 0) ptx::barrier_arrive(held);
      }
      held = cursor.free(block.barriers);
      cursor.advance(layout);
    }
    ptx::wgmma_wait<0>();
    if (lane_index() == 0) ptx::barrier_arrive(held);

    float units[2];
    scaler.get_row_units(w, units);
#pragma unroll
    for (int i = 0; i < kTileM / 2; ++i) {
      ptx::pin(sums[i]);
      sums[i] *= units[i / 2 % 2];
    }
    const TileWriter<T> writer(p, tile, bias);
    // The next tile's factors travel while this one is stored.
    index += layout.clusters;
    if (index < layout.m_tiles * layout.n_tiles) {
      tile = tile_at(index, layout);
      scaler = Scaler(layout.factors, {row_in(0), row_in(1)});
      scaler.request(w, layout.factors, first_k);
    }
    if (layout.split == 1 && layout.stores_pairs) {
#pragma unroll
      for (int eighth = 0; eighth < kTileM / 8; ++eighth)
        writer.store_pairs(p, eighth, sums + 4 * eighth);
    } else {
      store_through_ring<T, kTileM>(p, block, writer, sums);
      return;
    }
  }
}

template <class T, Codes kCodes, int kInstanceSpan, int kTileM>
__global__ void __launch_bounds__(max_groups(kTileM) * kGroupThreads + loader_threads(kTileM), 1)
    kernel(const __grid_constant__ Problem p, const __grid_constant__ Layout layout,
           const __grid_constant__ CUtensorMap x_map,
           const __grid_constant__ CUtensorMap code_map) {
  constexpr bool kMovesRegisters = loader_threads(kTileM) == kGroupThreads;
  extern __shared__ __align__(1024) uint4 shared_memory[];
  const uint32_t table = ptx::shared_address(shared_memory);
  const int warp = warp_index();
  const uint32_t first_tile = layout.by_parts.divide(blockIdx.x);
  const auto part = static_cast<int>(blockIdx.x - first_tile * layout.parts);
  const Block block{
      .layout = layout,
      .table = table,
      .ring = table + traits_of(kCodes).table_bytes,
      .barriers = table + layout.barrier_offset,
      .threads = layout.tile_n * (kGroupThreads / kGroupRows),
      .warp = warp,
      .first_tile = first_tile,
      .part = part,
      .first_step = static_cast<int>(layout.by_parts.divide(part * layout.steps)),
      .end_step = static_cast<int>(layout.by_parts.divide((part + 1) * layout.steps))};
  const int warps = block.threads / kWarpSize;
  if (warp < layout.stages && ptx::elect_one_lane()) {
    for (Cursor cursor{warp}; cursor.slot < layout.stages;
         cursor.slot += warps + loader_threads(kTileM) / kWarpSize) {
      ptx::barrier_init(cursor.filled(block.barriers), 1);
      ptx::barrier_init(cursor.free(block.barriers), warps);
    }
  }
  if (layout.split > 1 && warp < warps && ptx::elect_one_lane())
    ptx::barrier_init(sums_barrier(block, warp), 1);
  __syncthreads();

  if (warp >= warps) {
    if constexpr (kMovesRegisters) ptx::lower_registers<32>();
    if (warp == warps && ptx::elect_one_lane())
      load_tiles<kTileM, stage_columns(kCodes, kTileM)>(block, x_map, code_map);
  } else {
    if constexpr (kMovesRegisters) ptx::raise_registers<max_groups(kTileM) == 2 ? 232 : 160>();
    multiply_tiles<T, kCodes, kInstanceSpan, kTileM>(p, block);
  }
}

template <int32_t kInputDtype>
Entry& find_entry(int instance, int tile_m) {
  using T = std::conditional_t<kInputDtype == BITROOF_BF16, Bf16, F16>;
  constexpr size_t kHeights = kTileHeights.size();
  const size_t height =
      std::find(kTileHeights.begin(), kTileHeights.end(), tile_m) - kTileHeights.begin();
  return *select_entry<kInstances.size() * kHeights>(
      instance * kHeights + height, []<class Index>(Index /*index*/) -> Entry* {
        constexpr Instance kInstance = kInstances[Index::value / kHeights];
        constexpr int kTileM = kTileHeights[Index::value % kHeights];
        if constexpr (has_tile(kInstance, kTileM)) {
          return &entry_of<kernel<T, kInstance.codes, kInstance.span, kTileM>>();
        } else {
          return nullptr;
        }
      });
}

}  // namespace bitroof::cuda::wgmma
