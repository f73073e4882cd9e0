// What a block and a warp of the many-row kernel are responsible for.
#pragma once

#include "cuda/decoders/decoder.cuh"
#include "cuda/many_rows/layout.h"
#include "cuda/tiles.cuh"

namespace bitroof::cuda::many_rows {

// One part of K, for one tile of y.
struct Work {
  int first_m, first_n;
  int part;
  int first_k, end_k;
};

// Tensor cores give a quad every eighth row of a stage. Rows of W are dealt to those places so that
// its results are runs of four neighbours in y. This permutes bits, so it distributes over sums of
// places that have none in common.
BITROOF_HOST_DEVICE constexpr int row_in_place(int place) {
  return place / 32 * 32 + place % 8 * 4 + place % 32 / 8;
}

// A line of kTileShapes, as constants that device code can use.
template <int kShape>
struct Tile {
  static constexpr int kM = kTileShapes[kShape].m;
  static constexpr int kN = kTileShapes[kShape].n;
  static constexpr int kWarpM = kTileShapes[kShape].warp_m;
  static constexpr int kWarpN = kTileShapes[kShape].warp_n;
  static constexpr int kColumns = kTileShapes[kShape].columns;
  static constexpr int kThreads = kTileShapes[kShape].threads();
  static constexpr int kResident = kTileShapes[kShape].resident;
  static constexpr int kStages = kTileShapes[kShape].stages;
  static constexpr bool kNeedsAsyncCopies = kTileShapes[kShape].needs_async_copies();
  static constexpr int kQuadRows = kWarpN / 8;  // of W

  static BITROOF_DEVICE int warp_first_m() {
    return kM == kWarpM ? 0 : static_cast<int>(threadIdx.x) / (kN / kWarpN * kWarpSize) * kWarpM;
  }
  static BITROOF_DEVICE int warp_first_n() {
    return static_cast<int>(threadIdx.x) / kWarpSize % (kN / kWarpN) * kWarpN;
  }

  static BITROOF_DEVICE Work find_work(const Problem& p, const Layout& layout) {
    const uint32_t tile = layout.by_parts.divide(blockIdx.x);
    const auto part = static_cast<int>(blockIdx.x - tile * layout.parts);
    const auto position = tile_position(tile, layout.m_tiles, layout.n_tiles, layout.band);
    const auto first_k = [&](int of_part) {
      return static_cast<int>(layout.by_parts.divide(of_part * layout.pieces)) * kPartColumns;
    };
    return {static_cast<int>(position.m) * kM, static_cast<int>(position.n) * kN, part,
            first_k(part), min(first_k(part + 1), static_cast<int>(p.w.k))};
  }

  // The quad's row i of W, which may lie past the last.
  static BITROOF_DEVICE int own_row(const Work& work, int i) {
    return work.first_n + warp_first_n() + 4 * quad_index() + row_in_place(8 * i);
  }
  static BITROOF_DEVICE uint32_t nearest_row(const Weight& w, const Work& work, int i) {
    return min(own_row(work, i), static_cast<int>(w.n) - 1);
  }
};

// The swizzle flips the highest bits of a piece's number with the lowest bits of its row's, so that
// neither eight rows of one piece nor fewer rows of several pieces share a bank.
template <int kColumns, int kBits>
BITROOF_DEVICE uint32_t swizzle_of(int row) {
  const int flips = (row & 1) << 6 | (row & 2) << 4 | (row & 4) << 2;
  return is_swizzled(kBits) ? flips & (row_pitch(kColumns, kBits) - 1) : 0;
}

// Where a row's byte `offset` lies among an operand's rows in a stage.
template <int kColumns, int kBits>
BITROOF_DEVICE uint32_t place_in_stage(int row, int offset) {
  return row * row_pitch(kColumns, kBits) + (offset ^ swizzle_of<kColumns, kBits>(row));
}

// A SharedRow that lies `distance` bytes after another with the same swizzle, so that they share
// the arithmetic of their addresses.
struct SwizzledRow {
  uint32_t address;
  int distance;

  template <class Value>
  BITROOF_DEVICE Value read(int offset, int further = 0) const {
    return ptx::shared_at<Value>(at(offset) + further);
  }

  [[nodiscard]] BITROOF_DEVICE uint32_t at(int offset) const {
    return (address ^ offset) + distance;
  }
};

// The row that is `rows`, a multiple of eight, after the one at `address`.
template <int kColumns, int kBits>
BITROOF_DEVICE auto stage_row(uint32_t address, int rows) {
  const int distance = rows * row_pitch(kColumns, kBits);
  if constexpr (is_swizzled(kBits)) {
    return SwizzledRow{address, distance};
  } else {
    return SharedRow<false>{address + distance};
  }
}

// A lane's column of Sums is this row of x, counted from the warp's row 2 · lane_in_quad().
BITROOF_DEVICE int row_of_column(int column) { return column / 2 * 8 + column % 2; }

// A warp's sums, for the quad's row i of W and the lane's column j.
template <class Sum, class Tile>
struct Sums {
  Sum tiles[Tile::kWarpN / 16][Tile::kWarpM / 8][4] = {};

  [[nodiscard]] BITROOF_DEVICE Sum at(int i, int j) const {
    return tiles[i / 2][j / 2][i % 2 * 2 + j % 2];
  }
};

}  // namespace bitroof::cuda::many_rows
