// From the wgmma kernels' sums to y.
#pragma once

#include "cuda/factors.cuh"
#include "cuda/wgmma/ring.cuh"

namespace bitroof::cuda::wgmma {

// A quad takes two neighbouring rows of W, so that its results are neighbours in y. The upper quads
// take them in reverse, which spreads each load over all banks.
BITROOF_DEVICE bool rows_are_swapped() { return (ptx::thread_index_anew() & 16) != 0; }

template <class Source = InRows>
BITROOF_DEVICE int own_row(int i) {
  return 2 * Source::own_pair() + (i ^ static_cast<int>(rows_are_swapped()));
}

BITROOF_DEVICE uint32_t in_order(uint32_t pair, bool swapped) {
  return ptx::permute(pair, pair, swapped ? 0x1032 : 0x3210);
}

// As a TileWriter's type: y's dtype is known only at run time, and the sums already hold the bias.
struct Finished {};

// Writes one thread's share of a tile: for each eight rows of x, two of them by two rows of W.
template <class T>
class TileWriter {
 public:
  BITROOF_DEVICE TileWriter(const Problem& p, Tile tile, const PendingBias<2>& bias, int pair) {
    const int own_m = 2 * (ptx::thread_index_anew() & 3);
    swapped_ = rows_are_swapped();
    first_m_ = tile.m + own_m;
    first_n_ = tile.n + 2 * pair;
    rows_left_ = first_n_ < tile.n + tile.rows_n ? tile.rows_m - own_m : 0;
    pairs_ = static_cast<uint16_t*>(p.y.data) + first_m_ * p.y.row_stride + first_n_;
    for (int i = 0; i < 2; ++i) bias_[i] = bias.get(p, i);
  }

  // Both of the thread's results for row j of an eighth, in the order of y.
  BITROOF_DEVICE uint32_t pair(const Problem& p, const float* sums, int j) const {
    uint32_t both;
    if constexpr (std::is_same_v<T, Finished>) {
      both = p.y.dtype == BITROOF_BF16 ? Pairs<Bf16>::make(sums[j], sums[2 + j])
                                       : Pairs<F16>::make(sums[j], sums[2 + j]);
    } else {
      both = Pairs<T>::make(sums[j] + bias_[0], sums[2 + j] + bias_[1]);
    }
    return in_order(both, swapped_);
  }

  BITROOF_DEVICE void store_pairs(const Problem& p, int eighth, const float* sums) const {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const uint32_t both = pair(p, sums, j);
      if (8 * eighth + j < rows_left_)
        *reinterpret_cast<uint32_t*>(pairs_ + (8 * eighth + j) * p.y.row_stride) = both;
    }
  }

  BITROOF_DEVICE void store_singly(const Problem& p, int eighth, const float* sums,
                                   int rows_down) const {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int n = first_n_ + (j / 2 ^ static_cast<int>(swapped_));
      if (8 * eighth + j % 2 < rows_left_ && n < p.w.n) {
        store(p.y, rows_down + first_m_ + 8 * eighth + j % 2, n, sums[j] + bias_[j / 2]);
      }
    }
  }

 private:
  int first_m_, first_n_, rows_left_;
  bool swapped_;
  uint16_t* pairs_;
  float bias_[2];
};

// All blocks finish their tiles together, and L2 takes microseconds to absorb them. So each
// warpgroup leaves its results in a buffer, which the copy engine drains during the next tile.
// results(eighth) gives the thread's two pairs of 16-bit results.
template <int kTileM, class Results>
BITROOF_DEVICE void store_through_buffer(const Block& block, Tile tile, int pair, bool is_last,
                                         Results results) {
  const int group = block.warp / 4;
  const int capacity = block.layout.buffered_rows;
  const uint32_t buffer = block.table + block.layout.buffer_offset + group * capacity * kBoxBytes;
  const int row = 2 * lane_in_quad();
  const uint32_t own_place = buffer + row * kBoxBytes + (4 * pair & 124 ^ row * 16);
  const int rows = group * kGroupRows < tile.rows_n ? tile.rows_m : 0;
  int filled = 0;
#pragma unroll
  for (int first = 0; first < kTileM; first += kStoredRows) {
    if (filled == 0) {
      ptx::wait_for_stored_boxes();
      ptx::sync_warpgroup(group);
    }
    const uint32_t place = own_place + filled * kBoxBytes;
#pragma unroll
    for (int eighth = 0; eighth < kStoredRows / 8; ++eighth) {
      const uint2 pairs = results(first / 8 + eighth);
      ptx::shared_at<uint32_t>(place + 8 * eighth * kBoxBytes) = pairs.x;
      ptx::shared_at<uint32_t>((place ^ 16) + (8 * eighth + 1) * kBoxBytes) = pairs.y;
    }
    filled += kStoredRows;
    if (filled < capacity && first + kStoredRows < kTileM) continue;
    ptx::publish_to_copy_engine();
    ptx::sync_warpgroup(group);
    const int start = first + kStoredRows - filled;
#pragma unroll 1
    for (int box = block.warp % 4 * kStoredRows; box < min(filled, rows - start);
         box += 4 * kStoredRows) {
      ptx::store_box(lane_index() == 0, buffer + box * kBoxBytes, block.maps.y,
                     2 * tile.n + group * kBoxBytes, tile.m + start + box);
    }
    ptx::commit_stored_boxes();
    filled = 0;
  }
  if (is_last) ptx::wait_for_stored_boxes();
}

// The blocks of a cluster deal out each warp's runs of eight rows of x in turn. Each sends its
// partial sums to the owner's ring, and the owner adds them in rank order.
template <class T, int kTileM>
BITROOF_DEVICE void store_through_ring(const Problem& p, const Block& block,
                                       const TileWriter<T>& writer,
                                       const float (&sums)[kTileM / 2]) {
  const int split = block.layout.split;
  const int own_rank = split == 1 ? 0 : block.part;
  const int part_bytes = block.threads * static_cast<int>(sizeof(float4));
  const uint32_t own_place = block.ring + ptx::thread_index_anew() * sizeof(float4);
  const int first_owner =
      split == 1 ? 0
                 : block.warp - static_cast<int>(block.layout.by_parts.divide(block.warp)) * split;
  const int first_own = own_rank - first_owner + (own_rank < first_owner ? split : 0);
  const uint32_t arrived = sums_barrier(block, block.warp);
  // No block may write to a ring that is still being read.
  if (split > 1) {
    ptx::cluster_arrive();
    const int owned = (kTileM / 8 - first_own + split - 1) / split;
    if (lane_index() == 0)
      ptx::barrier_arrive_expecting(arrived, owned * (split - 1) * kWarpSize * 16);
    ptx::cluster_wait();
  } else {
    ptx::sync_first(block.threads);
  }
  int owner = first_owner;
  int turn = 0;  // within the round
  uint32_t place = own_place + own_rank * part_bytes;
#pragma unroll
  for (int eighth = 0; eighth < kTileM / 8; ++eighth) {
    const float4 four{sums[4 * eighth], sums[4 * eighth + 1], sums[4 * eighth + 2],
                      sums[4 * eighth + 3]};
    if (owner == own_rank) {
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
  if (split > 1) ptx::barrier_wait<true>(arrived, 0);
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
      writer.store_singly(p, eighth, total, block.part * block.layout.part_rows);
    }
  }
}

// Returns whether the block goes on to another tile.
template <class T, int kTileM, class Source = InRows>
BITROOF_DEVICE bool store_tile(const Problem& p, const Block& block, Tile tile,
                               const PendingBias<2>& bias, const float (&sums)[kTileM / 2],
                               bool is_last) {
  const TileWriter<T> writer(p, tile, bias, Source::own_pair());
  if constexpr (kTileM >= kTallTile) {
    if (block.layout.buffered_rows > 0) {
      store_through_buffer<kTileM>(block, tile, Source::own_pair(), is_last, [&](int eighth) {
        return uint2{writer.pair(p, sums + 4 * eighth, 0), writer.pair(p, sums + 4 * eighth, 1)};
      });
      return !is_last;
    }
  }
  if (block.layout.split > 1 || !block.layout.stores_pairs) {
    store_through_ring<T, kTileM>(p, block, writer, sums);
    return false;
  }
#pragma unroll
  for (int eighth = 0; eighth < kTileM / 8; ++eighth)
    writer.store_pairs(p, eighth, sums + 4 * eighth);
  return !is_last;
}

}  // namespace bitroof::cuda::wgmma
