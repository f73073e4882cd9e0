// What the many-row kernel's host and device sides share.
#pragma once

#include "cuda/byte_codes.h"
#include "cuda/indexing.h"
#include "cuda/launch.h"

namespace bitroof::cuda::many_rows {

inline constexpr int kMaxStages = 4;
// Parts of K begin on multiples of this, and so with a stage and a span.
inline constexpr int kPartColumns = 256;

// Rows of x (m) and of W (n) for a block and for each of its warps.
struct TileShape {
  int m, n;
  int warp_m, warp_n;
  int columns;   // of a stage
  int resident;  // blocks that a processor has registers for

  [[nodiscard]] BITROOF_HOST_DEVICE constexpr int threads() const {
    return m / warp_m * (n / warp_n) * 32;
  }
};

enum Shapes : uint8_t { kTile16, kTile32, kTile64, kTile128, kSquareWarps, kHalfWarps };

inline constexpr std::array kTileShapes{
    TileShape{16, 128, 16, 32, 128, 4}, TileShape{32, 128, 32, 32, 128, 3},
    TileShape{64, 128, 64, 32, 64, 2},  TileShape{128, 256, 128, 32, 64, 1},
    TileShape{128, 256, 64, 64, 64, 1}, TileShape{128, 128, 64, 32, 64, 1},
};

// Every weight has the middle tile. Each further one costs a second of build time.
constexpr bool has_tile(Instance instance, int shape) {
  if (shape == kTile128) return traits_of(instance.codes).bits != 0 && instance.span != 16;
  return shape == kTile64 || (instance.common && shape < kTile64);
}

// Square warps read shared memory least, but two of them would decode each weight.
constexpr bool has_tile(ByteCodes codes, int shape) {
  if (shape == kSquareWarps) return codes == ByteCodes::kInt8;
  if (shape == kHalfWarps) return is_fp8(codes);
  if (shape == kTile128) return traits_of(codes).bits % 8 != 0;
  return shape == kTile64 || shape == kTile16;
}

// The bytes from one row to the next in a stage, for `columns` values of `bits` bits (0: any).
// Powers of two are swizzled, and the rest padded to an odd multiple of 16 bytes. Either way eight
// rows fall in different banks.
BITROOF_HOST_DEVICE constexpr bool is_swizzled(int bits) {
  return bits != 0 && (bits & (bits - 1)) == 0;
}

BITROOF_HOST_DEVICE constexpr int row_pitch(int columns, int bits) {
  const int bytes = columns * (bits == 0 ? 8 : bits) / 8;
  return is_swizzled(bits) ? bytes : round_up(bytes, 16) | 16;
}

// Shared memory holds the decoder's table, then the ring of stages. A stage holds x, then codes.
struct Layout {
  uint32_t m_tiles, n_tiles;
  uint32_t band;  // see tile_position
  // K is cut into parts. Each stores its sums part_rows rows of y further down than the last.
  int parts, part_rows;
  Divisor by_parts;
  uint32_t items;  // tiles times parts; each block takes every gridDim.x-th
  int pieces;      // of kPartColumns, in all
  int ring_offset;
  int stages;             // in the ring; two where copies are not asynchronous
  bool stores_runs;       // four neighbours along N can be stored together, in f32 or x's dtype
  const float* row_sums;  // of x, if the weight needs_row_sums
  FactorLayout factors;
};

// Each is defined by its own source file, so that they compile side by side.
template <int32_t kInputDtype>
Entry& find_entry(int instance, int shape);
Entry& find_entry(ByteCodes codes, int shape);

}  // namespace bitroof::cuda::many_rows
