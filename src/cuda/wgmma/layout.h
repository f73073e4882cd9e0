// What the wgmma kernels' host and device sides share.
#pragma once

#include <cuda.h>

#include "cuda/byte_codes.h"
#include "cuda/indexing.h"
#include "cuda/launch.h"

namespace bitroof::cuda::wgmma {

inline constexpr int kGroupThreads = 128;  // a warpgroup
inline constexpr int kGroupRows = 64;      // of W
inline constexpr int kBoxBytes = 128;      // of a row of x or y: what the swizzle spans

// Tiles at least this tall can share x with a second block, and store y by the copy engine in boxes
// of kStoredRows.
inline constexpr int kTallTile = 160;
inline constexpr int kStoredRows = 32;

// Rows of x in a tile. Those between the powers of two waste less of the last wave of blocks.
inline constexpr std::array kTileHeights{16, 32, 64, 96, 112, 128, 160, 192, 224, 256};

constexpr bool has_tile(Instance instance, int tile_m) {
  const bool lacks_registers =
      traits_of(instance.codes).bits == 0 && instance.span != 0 && tile_m == 128;
  if (lacks_registers) return false;
  return instance.common || (tile_m & (tile_m - 1)) == 0;
}

constexpr bool has_tile(ByteCodes codes, int tile_m) {
  const bool common = codes == ByteCodes::kInt8 || codes == ByteCodes::kE4m3 ||
                      codes == ByteCodes::kLevels2 || codes == ByteCodes::kLevels4;
  return common ? tile_m == 16 || tile_m % 32 == 0 : (tile_m & (tile_m - 1)) == 0;
}

// Whether a block can take one tile after another. Short tiles of grouped weights lack the
// registers.
BITROOF_HOST_DEVICE constexpr bool can_stay(int span, int tile_m) {
  return span == 0 || tile_m > 128;
}

// What is fixed when a kernel is compiled.
struct Variant {
  CodeTraits codes;
  int tile_m;
  int x_bytes;
  int columns;   // of a stage
  int sum_rows;  // tile_m, and more for a second set of sums or a hungry decoder

  // What the register budget allows.
  [[nodiscard]] BITROOF_HOST_DEVICE constexpr int max_groups() const {
    if (sum_rows > 192) return 2;
    return sum_rows > 64 ? 3 : 4;
  }

  // One warp issues the copies, and for quantized x a second fetches factors. The tallest tiles
  // need their registers, which only a whole warpgroup can give up.
  [[nodiscard]] BITROOF_HOST_DEVICE constexpr bool moves_registers() const {
    return sum_rows > 128;
  }
  [[nodiscard]] BITROOF_HOST_DEVICE constexpr int loader_threads() const {
    if (moves_registers()) return kGroupThreads;
    return x_bytes == 1 ? 64 : 32;
  }
  [[nodiscard]] BITROOF_HOST_DEVICE constexpr int max_threads() const {
    return max_groups() * kGroupThreads + loader_threads();
  }

  [[nodiscard]] BITROOF_HOST_DEVICE constexpr int x_stage_bytes() const {
    return tile_m * columns * x_bytes;
  }

  // The bytes of each row of codes in a stage, if the copy engine swizzles them; otherwise 0, and
  // rows are an odd multiple of 16 bytes apart. Either way eight rows fall in different banks.
  [[nodiscard]] BITROOF_HOST_DEVICE constexpr int swizzle_bytes() const {
    const int bytes = columns * codes.bits / 8;
    return bytes % 32 == 0 ? bytes : 0;
  }
};

// Long stages read memory best, but the ring needs several.
BITROOF_HOST_DEVICE constexpr Variant variant_of(Codes codes, int tile_m) {
  const CodeTraits traits = traits_of(codes);
  const bool crowded = traits.bits == 8 || traits.table_bytes > 0;
  return {traits, tile_m, 2, crowded && traits.bits * tile_m >= 1024 ? 64 : 128, tile_m};
}

// The rows of x whose FP8 sums wait for promotion at one time.
BITROOF_HOST_DEVICE constexpr int promoted_rows(int tile_m) {
  return tile_m > 128 ? tile_m / 2 : tile_m;
}

BITROOF_HOST_DEVICE constexpr Variant variant_of(ByteCodes codes, int tile_m) {
  const bool decodes_much = traits_of(codes).decode_cost > 1.5;
  const int decoding = decodes_much && tile_m >= 128 ? 32 : 0;
  return {traits_of(codes), tile_m, 1, kPromotionColumns,
          tile_m + (is_fp8(codes) ? promoted_rows(tile_m) : decoding)};
}

// Offsets are bytes of shared memory. The decoder's table comes first, then the ring of stages,
// then for each warpgroup its buffered rows of y, then the TileFactors of quantized x. The barriers
// follow: the ring's, one for each warp's split sums, and two for the factors. A stage holds x,
// then codes.
struct Layout {
  // If `paired` is 1, a cluster of two blocks takes two neighbours along N, which count as one
  // tile, and each fetches half of their x.
  uint32_t m_tiles, n_tiles;
  uint32_t paired;
  int tile_n;
  // The copy engine is slow to fill rows past a tensor's end, so tiles are all but equal and its
  // boxes no taller than they. The rest of a stage holds anything; those sums are dropped.
  RowShares m_shares, n_shares;
  int x_box_rows;
  int copied_bytes;   // of each stage
  uint32_t band;      // see tile_position
  uint32_t clusters;  // in the grid; each takes every `clusters`th tile
  // K is cut into parts, with a block for each. Either they are one cluster (split == parts), or
  // each block is alone and stores its sums part_rows rows of y further down than the last.
  int parts, split, part_rows;
  Divisor by_parts;
  int steps;       // stages of K in all
  int lora_steps;  // stages that follow them, each with only a box of lora_hidden
  int stages;      // in the ring
  int code_bytes;  // of one row in one stage
  int code_pitch;
  int stage_bytes;
  int buffered_rows;
  int buffer_offset;
  int factor_offset;
  int barrier_offset;
  int shared_bytes;
  // y has the kernel's 16-bit dtype, and neighbours along N can be stored together. Other outputs,
  // and split sums, pass through the ring, so each cluster then takes one tile.
  bool stores_pairs;
  FactorLayout factors;
  const float* row_sums;  // of quantized x, if the weight needs_row_sums
};

struct Maps {
  CUtensorMap x, codes, y, lora_hidden;
};

// Defined for each 16-bit dtype by its own source file, so that they compile side by side.
template <int32_t kInputDtype>
Entry& find_entry(int instance, int tile_m);

Entry& find_entry(ByteCodes codes, int tile_m);

// Calls select(std::integral_constant for the line, the same for the height).
template <size_t kLines, class Select>
Entry& select_tile(size_t line, int tile_m, Select select) {
  constexpr size_t kHeights = kTileHeights.size();
  const size_t height =
      std::find(kTileHeights.begin(), kTileHeights.end(), tile_m) - kTileHeights.begin();
  return *select_entry<kLines * kHeights>(
      line * kHeights + height, [&]<class Index>(Index /*index*/) {
        return select(std::integral_constant<size_t, Index::value / kHeights>{},
                      std::integral_constant<int, kTileHeights[Index::value % kHeights]>{});
      });
}

}  // namespace bitroof::cuda::wgmma
