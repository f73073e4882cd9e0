// What the many-row kernel's host and device sides share.
#pragma once

#include "cuda/byte_codes.h"
#include "cuda/indexing.h"
#include "cuda/launch.h"

namespace bitroof::cuda::many_rows {

// Parts of K begin on multiples of this, and so with a stage and a span.
inline constexpr int kPartColumns = 256;

// A weight of this width holds values of x's dtype, with one f32 scale for each row.
inline constexpr int kDenseBits = 16;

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

// Rows of x (m) and of W (n) for a block and for each of its warps.
struct TileShape {
  int m, n;
  int warp_m, warp_n;
  int columns;   // of a step
  int resident;  // blocks that a processor has registers for
  int stages = 2;

  [[nodiscard]] constexpr int threads() const { return m / warp_m * (n / warp_n) * 32; }
  // Otherwise copies pass through registers, which hold one step at best.
  [[nodiscard]] constexpr bool needs_async_copies() const {
    return stages > 2 || warp_m > 64 || columns > 128;
  }
  [[nodiscard]] constexpr int stage_bytes(int input_bits, int code_bits) const {
    return m * row_pitch(columns, input_bits) + n * row_pitch(columns, code_bits);
  }
};

// Tall warps decode each weight once for the block; groups' scales and tables leave
// them registers for only 112 rows. Square warps read shared memory least. FP8 keeps two sets of
// sums.
enum TileName : uint8_t {
  k16Rows,
  k32Rows,
  k64Rows,
  k64RowsLongSteps,
  k112Rows,
  k112RowsWide,
  kTall,
  kTallLongSteps,
  kSquare,
  kSquareWide,
  kTwoSums,
  kSquareWideDeep,
};

inline constexpr std::array kTileShapes{
    TileShape{16, 128, 16, 32, 256, 3},     // k16Rows
    TileShape{32, 128, 32, 32, 128, 3},     // k32Rows
    TileShape{64, 128, 64, 32, 64, 2},      // k64Rows
    TileShape{64, 128, 64, 32, 128, 2},     // k64RowsLongSteps
    TileShape{112, 128, 112, 32, 64, 2},    // k112Rows
    TileShape{112, 256, 112, 32, 64, 1},    // k112RowsWide
    TileShape{128, 128, 128, 32, 64, 2},    // kTall
    TileShape{128, 128, 128, 32, 128, 2},   // kTallLongSteps
    TileShape{128, 128, 64, 64, 64, 2, 3},  // kSquare
    TileShape{128, 256, 64, 64, 64, 1},     // kSquareWide
    TileShape{128, 128, 64, 32, 64, 1},     // kTwoSums
    TileShape{128, 256, 64, 64, 64, 1, 4},  // kSquareWideDeep
};

// Each costs a second of build time. Of two that are alike, a weight gets the narrower or longer if
// two of its blocks fit the 100 KiB of most GPUs, so that one multiplies while the other waits.
constexpr bool has_tile(Instance instance, int tile) {
  const CodeTraits codes = traits_of(instance.codes);
  const auto fits_twice = [&](int name) {
    return codes.table_bytes + 2 * kTileShapes[name].stage_bytes(16, codes.bits) <= 49 << 10;
  };
  if (tile == k16Rows || tile == k64RowsLongSteps) return instance.common && fits_twice(tile);
  // Beside a 4-bit table, the few-row kernel's stages hardly fit Turing.
  if (tile == k32Rows)
    return instance.common || (instance.codes == Codes::kLookup4 && instance.span != 16);
  if (tile == k64Rows) return !has_tile(instance, k64RowsLongSteps);
  // The taller tiles go by what their registers hold.
  if (codes.bits == 0 || instance.span == 16 || (codes.bits == 3 && instance.span != 0))
    return false;
  if (codes.bits == 8 && instance.span == 0) return tile == kTall;
  return tile == (fits_twice(k112Rows) ? k112Rows : k112RowsWide);
}

constexpr bool has_tile(ByteCodes codes, int tile) {
  if (is_fp8(codes)) return tile == k64Rows || tile == kTwoSums;
  if (tile == k32Rows || tile == k64RowsLongSteps) return true;
  if (codes == ByteCodes::kInt8) return tile == kSquare || tile == kSquareWide;
  return tile == kTallLongSteps && codes != ByteCodes::kLevelsAnyWidth;
}

constexpr bool has_dense_tile(int tile) {
  return tile == kSquare || tile == kSquareWide || tile == kSquareWideDeep;
}

// Shared memory holds the decoder's table, then the stages. A stage holds x, then codes.
struct Layout {
  uint32_t m_tiles, n_tiles;
  uint32_t band;  // see tile_position
  // K is cut into parts. Each stores its sums part_rows rows of y further down than the last.
  int parts, part_rows;
  Divisor by_parts;
  int pieces;  // of kPartColumns, in all
  int stage_offset;
  bool stores_runs;       // four neighbours along N can be stored together, in f32 or x's dtype
  const float* row_sums;  // of x, if the weight needs_row_sums
  FactorLayout factors;
};

// Each is defined by its own source file, so that they compile side by side.
template <int32_t kInputDtype>
Entry& find_entry(int instance, int shape);
Entry& find_entry(ByteCodes codes, int shape);
Entry& find_dense_entry(int32_t dtype, int shape);

}  // namespace bitroof::cuda::many_rows
