// AWQ's and Marlin's tiles as sources of the wgmma kernel. Each warpgroup's codes arrive as one
// box, in their own order, and a lane reads only the words that hold its pairs.
#pragma once

#include "cuda/decoders/integers.cuh"
#include "cuda/tiled/loaders.cuh"
#include "cuda/wgmma/ring.cuh"

namespace bitroof::cuda::tiled {

using wgmma::kGroupRows;

// A word's nibbles i and i + 4, as the decoder of rows would give them, if `turn` is turn_for(i).
template <class T>
BITROOF_DEVICE uint32_t nibble_pair(const Decoder<T, Codes::kInt4>& decoder, uint32_t word,
                                    uint32_t turn) {
  constexpr int kPlace = Decoder<T, Codes::kInt4>::kPlace;
  return ptx::mask_and_flip(__funnelshift_r(word, word, turn), 0x000F000F << kPlace,
                            decoder.offset_pair);
}

template <class T>
BITROOF_DEVICE constexpr uint32_t turn_for(uint32_t nibble) {
  return 4 * nibble - Decoder<T, Codes::kInt4>::kPlace;
}

// Source::box(layout, step, n) gives the coordinates of a warpgroup's box.
template <class Source>
struct InBoxes : wgmma::InRows {
  template <auto kCodes, int kTileM>
  static BITROOF_DEVICE uint32_t code_offset(const wgmma::Layout& layout, int row) {
    return wgmma::variant_of(kCodes, kTileM).x_stage_bytes() +
           row / kGroupRows * kGroupRows * layout.code_bytes +
           Source::offset_in_box(layout, row % kGroupRows);
  }

  static BITROOF_DEVICE void copy_codes(const wgmma::Block& block, uint32_t to, int step, int n,
                                        uint32_t filled) {
    const wgmma::Layout& layout = block.layout;
#pragma unroll 1
    for (int row = 0; row < layout.n_shares.count(0); row += kGroupRows) {
      const int2 box = Source::box(layout, step, n + row);
      ptx::copy_box(to + row * layout.code_bytes, block.maps.codes, box.x, box.y, filled,
                    layout.m_tiles == 1);
    }
  }
};

struct AwqSource : InBoxes<AwqSource> {
  template <class T, Codes kCodes>
  struct CodeDecoder : Decoder<T, kCodes> {
    using Decoder<T, kCodes>::Decoder;

    template <class Row>
    BITROOF_DEVICE uint32_t read(Row row, int index) const {
      return ptx::shared_at<uint32_t>(row.address + index / 2 * 128 + index % 2 * 16);
    }

    BITROOF_DEVICE Unit decode(uint32_t word) const {
      const auto pair = [&](int i) { return nibble_pair<T>(*this, word, turn_for<T>(i)); };
      return {pair(0), pair(1), pair(2), pair(3)};
    }
  };

  static BITROOF_DEVICE int2 box(const wgmma::Layout& layout, int step, int n) {
    return {step * kAwqTileRows * layout.code_bytes, n / kAwqTileRows};
  }

  static BITROOF_DEVICE int offset_in_box(const wgmma::Layout& layout, int row) {
    return (row - row % kAwqTileRows) * layout.code_bytes + row % kAwqTileRows * 32 +
           4 * lane_in_quad();
  }
};

// Rows 8q + 2j and 8q + 2j + 1 of a tile go to quad q of warp j. A warp then reads 128 bytes, or
// two runs of them, from each tile, where rows in order would crowd into a quarter of the banks.
template <int kBits>
struct MarlinSource : InBoxes<MarlinSource<kBits>> {
  template <class T, Codes kCodes>
  struct CodeDecoder : Decoder<T, kCodes> {
    using Decoder<T, kCodes>::Decoder;
    // A 4-bit word serves two quads.
    uint32_t turns[2] = {kept(turn_for<T>(quad_index() % 2 * 2)),
                         kept(turn_for<T>(quad_index() % 2 * 2 + 1))};

    template <class Row>
    BITROOF_DEVICE uint2 read(Row row, int index) const {
      constexpr int kTileBytes = MarlinCopier<kBits>::kTileBytes;
      const uint32_t first = row.address + 2 * index * kTileBytes;
      return {ptx::shared_at<uint32_t>(first), ptx::shared_at<uint32_t>(first + kTileBytes)};
    }

    BITROOF_DEVICE Unit decode(uint2 words) const {
      const auto pair = [&](uint32_t word, int half) {
        if constexpr (kBits == 4) {
          return nibble_pair<T>(*this, word, turns[half]);
        } else {
          return marlin_e4m3_pair<T>(word, half);
        }
      };
      return {pair(words.x, 0), pair(words.x, 1), pair(words.y, 0), pair(words.y, 1)};
    }
  };

  static BITROOF_DEVICE int own_pair() {
    const auto warp = static_cast<int>(threadIdx.x) / kWarpSize;
    return warp / 4 * (kGroupRows / 2) + 4 * quad_index() + warp % 4;
  }

  static BITROOF_DEVICE uint32_t factor_row(const Weight& w, uint32_t n) {
    return bitroof::factor_row(w, static_cast<int>(n));
  }

  // Columns count words.
  static BITROOF_DEVICE int2 box(const wgmma::Layout& layout, int step, int n) {
    return {n * (kBits / 2), step * layout.code_bytes / (2 * kBits)};
  }

  static BITROOF_DEVICE int offset_in_box(const wgmma::Layout& /*layout*/, int row) {
    return (4 * (row % 8) + lane_in_quad()) * (4 * kBits) + row * kBits / 64 * 4;
  }
};

}  // namespace bitroof::cuda::tiled
