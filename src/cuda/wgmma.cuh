// The Hopper kernel, for any number of rows: yᵀ = W · xᵀ, with W decoded into wgmma's register
// operand and x read by the tensor cores from shared memory.
//
// A block is one to four warpgroups, each with 64 rows of W, against 16 to 256 rows of x. The copy
// engine fills a ring of stages, which runs on from one tile into the next.
#pragma once

#include <bit>
#include <utility>

#include "cuda/group_scaler.cuh"
#include "cuda/ptx_hopper.cuh"
#include "cuda/tiles.cuh"
#include "cuda/wgmma.h"

namespace bitroof::cuda::wgmma {

struct Tile {
  int m, n;
  int rows_m, rows_n;
};

BITROOF_DEVICE Tile tile_at(uint32_t index, const Layout& layout) {
  const auto [m, n] = tile_position(index, layout.m_tiles, layout.n_tiles, layout.band);
  return {layout.m_shares.first(m), layout.n_shares.first(n), layout.m_shares.count(m), layout.n_shares.count(n)};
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
  int rank;  // in the cluster
  int first_step, end_step;
};

BITROOF_DEVICE uint32_t sums_barrier(const Block& block, uint32_t warp) {
  return block.barriers + (2 * block.layout.stages + warp) * ptx::kBarrierBytes;
}

// Run by one thread: keeps the ring full until the block's last tile.
template <int kTileM, int kColumns>
BITROOF_DEVICE void load_tiles(const Block& block, const CUtensorMap& x_map, const CUtensorMap& code_map) {
  const Layout& layout = block.layout;
  ptx::prefetch_map(code_map);
  ptx::prefetch_map(x_map);
  Cursor cursor;
#pragma unroll 1
  for (uint32_t index = block.first_tile; index < layout.m_tiles * layout.n_tiles; index += layout.clusters) {
    const Tile tile = tile_at(index, layout);
    if (index == block.first_tile) ptx::wait_for_previous_kernel();
#pragma unroll 1
    for (int step = block.first_step; step < block.end_step; ++step, cursor.advance(layout)) {
      const uint32_t stage = block.ring + cursor.slot * layout.stage_bytes;
      const uint32_t filled = cursor.filled(block.barriers);
      // On a new barrier, the lap before the first counts as complete.
      ptx::barrier_wait(cursor.free(block.barriers), cursor.lap ^ 1);
      ptx::barrier_arrive_expecting(filled, layout.copied_bytes);
      ptx::copy_box(stage + 2 * kTileM * kColumns, code_map, step * layout.code_bytes, tile.n, filled, layout.m_tiles == 1);
#pragma unroll
      for (int col = 0; col < kColumns; col += kBoxColumns) {
        ptx::copy_box(stage + 2 * kTileM * col, x_map, step * kColumns + col, tile.m, filled, false);
      }
    }
  }
}

// A quad takes two neighbouring rows of W, so that its results are neighbours in y. The upper quads
// take them in reverse, which spreads each load over all banks.
BITROOF_DEVICE bool rows_are_swapped() { return quad_index() >= 4; }

BITROOF_DEVICE int own_row(int i) {
  return static_cast<int>(threadIdx.x) / 4 * 2 + (i ^ static_cast<int>(rows_are_swapped()));
}

// Writes one thread's share of a tile: for each eight rows of x, two of them by two rows of W.
template <class T>
class TileWriter {
 public:
  BITROOF_DEVICE TileWriter(const Problem& p, Tile tile, const PendingBias<2>& bias) {
    first_m_ = tile.m + 2 * lane_in_quad();
    first_n_ = tile.n + static_cast<int>(threadIdx.x) / 4 * 2;
    rows_left_ = first_n_ < tile.n + tile.rows_n ? tile.rows_m - 2 * lane_in_quad() : 0;
    pairs_ = static_cast<T*>(p.y.data) + first_m_ * p.y.row_stride + first_n_;
    for (int i = 0; i < 2; ++i) bias_[i] = bias.get(p, i);
  }

  BITROOF_DEVICE void store_pairs(const Problem& p, int eighth, const float* sums) const {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const uint32_t pair = Pairs<T>::make(sums[j] + bias_[0], sums[2 + j] + bias_[1]);
      if (8 * eighth + j >= rows_left_) continue;
      *reinterpret_cast<uint32_t*>(pairs_ + (8 * eighth + j) * p.y.row_stride) =
          ptx::permute(pair, pair, rows_are_swapped() ? 0x1032 : 0x3210);
    }
  }

  BITROOF_DEVICE void store_singly(const Problem& p, int eighth, const float* sums) const {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int n = first_n_ + (j / 2 ^ static_cast<int>(rows_are_swapped()));
      if (8 * eighth + j % 2 < rows_left_ && n < p.w.n) {
        store(p.y, first_m_ + 8 * eighth + j % 2, n, sums[j] + bias_[j / 2]);
      }
    }
  }

 private:
  int first_m_, first_n_, rows_left_;
  T* pairs_;
  float bias_[2];
};

// The blocks of a cluster deal out each warp's runs of eight rows of x in turn. Each sends its
// partial sums to the owner's ring, and the owner adds them in rank order.
template <class T, int kTileM>
BITROOF_DEVICE void store_through_ring(const Problem& p, const Block& block, const TileWriter<T>& writer,
                                       const float (&sums)[kTileM / 2]) {
  const int split = block.layout.split;
  const int part_bytes = block.threads * static_cast<int>(sizeof(float4));
  const uint32_t own_place = block.ring + threadIdx.x * sizeof(float4);
  const int first_owner = block.warp - static_cast<int>(block.layout.by_split.divide(block.warp)) * split;
  const int first_own = block.rank - first_owner + (block.rank < first_owner ? split : 0);
  const uint32_t arrived = sums_barrier(block, block.warp);
  // No block may write to a ring that is still being read.
  if (split > 1) {
    ptx::cluster_arrive();
    const int owned = (kTileM / 8 - first_own + split - 1) / split;
    if (lane_index() == 0) ptx::barrier_arrive_expecting(arrived, owned * (split - 1) * kWarpSize * 16);
    ptx::cluster_wait();
  } else {
    ptx::sync_first(block.threads);
  }
  int owner = first_owner;
  int turn = 0;  // within the round
  uint32_t place = own_place + block.rank * part_bytes;
#pragma unroll
  for (int eighth = 0; eighth < kTileM / 8; ++eighth) {
    const float4 four{sums[4 * eighth], sums[4 * eighth + 1], sums[4 * eighth + 2], sums[4 * eighth + 3]};
    if (owner == block.rank) {
      ptx::shared_at<float4>(place) = four;
    } else {
      ptx::send(place, owner, arrived, four);
    }
    if (++owner == split) owner = 0;
    if (++turn == split) {
      turn = 0;
      place += split * part_bytes;
    }
  }
  if (split > 1) ptx::barrier_wait(arrived, 0);
  place = own_place;
#pragma unroll 1
  for (int eighth = first_own; eighth < kTileM / 8; eighth += split) {
    float total[4] = {};
#pragma unroll 2
    for (int rank = 0; rank < split; ++rank, place += part_bytes) {
      const auto part = ptx::shared_at<float4>(place);
      total[0] += part.x;
      total[1] += part.y;
      total[2] += part.z;
      total[3] += part.w;
    }
    if (block.layout.stores_pairs) {
      writer.store_pairs(p, eighth, total);
    } else {
      writer.store_singly(p, eighth, total);
    }
  }
}

template <class T, Codes kCodes, int kInstanceSpan, int kTileM>
BITROOF_DEVICE void multiply_tiles(const Problem& p, const Block& block) {
  constexpr int kColumns = stage_columns(kCodes, kTileM);
  constexpr int kSwizzle = swizzle_bytes(kCodes, kTileM);
  constexpr int kSpan = kInstanceSpan == 0 || kInstanceSpan > kColumns ? kColumns : kInstanceSpan;
  // Where the registers allow it.
  constexpr bool kReadsAhead = traits_of(kCodes).bits != 8 || kTileM != 64;
  using Scaler = std::conditional_t<kInstanceSpan == 0, RowScaler<T, kCodes>, GroupScaler<T, kCodes, kSpan>>;
  const Layout& layout = block.layout;
  const Weight& w = p.w;
  uint32_t own_codes[2];
  for (int i = 0; i < 2; ++i) {
    const uint32_t offset = own_row(i) * layout.code_pitch;
    // The swizzle flips the address's bits from 4 up with its bits from 7 up.
    own_codes[i] = kept(2 * kTileM * kColumns + (kSwizzle == 0 ? offset : offset ^ (offset >> 3 & (kSwizzle - 16))));
  }
  const int first_k = block.first_step * kColumns;
  Tile tile = tile_at(block.first_tile, layout);
  const auto row_in = [&](int i) -> uint32_t { return min(tile.n + own_row(i), static_cast<int>(w.n) - 1); };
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
          scaler.enter_span(w, layout.factors, decoder, (step - block.first_step) * (kColumns / kSpan) + col / kSpan, step * kColumns + col);
        }
      };
      const auto read = [&](int i, int unit) { return decoder.read(SharedRow<kSwizzle != 0>{stage + own_codes[i]}, unit); };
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
          ptx::wgmma<T>(sums, weights[half], x + (col / kBoxColumns * kBoxColumns * kTileM + col % kBoxColumns) / 8);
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
      for (int eighth = 0; eighth < kTileM / 8; ++eighth) writer.store_pairs(p, eighth, sums + 4 * eighth);
    } else {
      store_through_ring<T, kTileM>(p, block, writer, sums);
      return;
    }
  }
}

template <class T, Codes kCodes, int kInstanceSpan, int kTileM>
__global__ void __launch_bounds__(max_groups(kTileM) * kGroupThreads + loader_threads(kTileM), 1)
    kernel(const __grid_constant__ Problem p, const __grid_constant__ Layout layout,
           const __grid_constant__ CUtensorMap x_map, const __grid_constant__ CUtensorMap code_map) {
  constexpr bool kMovesRegisters = loader_threads(kTileM) == kGroupThreads;
  extern __shared__ __align__(1024) uint4 shared_memory[];
  const uint32_t table = ptx::shared_address(shared_memory);
  const int warp = warp_index();
  const uint32_t cluster = layout.by_split.divide(blockIdx.x);
  const auto rank = static_cast<int>(blockIdx.x - cluster * layout.split);
  const Block block{.layout = layout,
                    .table = table,
                    .ring = table + traits_of(kCodes).table_bytes,
                    .barriers = table + layout.barrier_offset,
                    .threads = layout.tile_n * (kGroupThreads / kGroupRows),
                    .warp = warp,
                    .first_tile = cluster,
                    .rank = rank,
                    .first_step = static_cast<int>(layout.by_split.divide(rank * layout.steps)),
                    .end_step = static_cast<int>(layout.by_split.divide((rank + 1) * layout.steps))};
  const int warps = block.threads / kWarpSize;
  if (warp < layout.stages && ptx::elect_one_lane()) {
    for (Cursor cursor{warp}; cursor.slot < layout.stages; cursor.slot += warps + loader_threads(kTileM) / kWarpSize) {
      ptx::barrier_init(cursor.filled(block.barriers), 1);
      ptx::barrier_init(cursor.free(block.barriers), warps);
    }
  }
  if (layout.split > 1 && warp < warps && ptx::elect_one_lane()) ptx::barrier_init(sums_barrier(block, warp), 1);
  __syncthreads();

  if (warp >= warps) {
    if constexpr (kMovesRegisters) ptx::lower_registers<40>();
    if (warp == warps && ptx::elect_one_lane()) load_tiles<kTileM, stage_columns(kCodes, kTileM)>(block, x_map, code_map);
  } else {
    if constexpr (kMovesRegisters) ptx::raise_registers<232>();
    multiply_tiles<T, kCodes, kInstanceSpan, kTileM>(p, block);
  }
}

template <int32_t kInputDtype>
Entry& find_entry(int instance, int tile_m) {
  using T = std::conditional_t<kInputDtype == BITROOF_BF16, Bf16, F16>;
  return [&]<size_t... kLines>(std::index_sequence<kLines...>) -> Entry& {
    static constexpr Entry& (*kEntries[][5])() = {
        {entry_of<kernel<T, kInstances[kLines].codes, kInstances[kLines].span, 16>>, entry_of<kernel<T, kInstances[kLines].codes, kInstances[kLines].span, 32>>,
         entry_of<kernel<T, kInstances[kLines].codes, kInstances[kLines].span, 64>>, entry_of<kernel<T, kInstances[kLines].codes, kInstances[kLines].span, 128>>,
         entry_of<kernel<T, kInstances[kLines].codes, kInstances[kLines].span, 256>>}...};
    return kEntries[instance][std::countr_zero(static_cast<unsigned>(tile_m / 16))]();
  }(std::make_index_sequence<kInstances.size()>());
}

}  // namespace bitroof::cuda::wgmma
