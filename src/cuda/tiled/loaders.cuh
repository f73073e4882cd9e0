// One loader for each kind of tile. It copies a warp's chunk, 64 rows by 64 columns, into shared
// memory, and decodes it from there a unit of 32 columns at a time.
//
// Tiles are tensor-core fragments already: each word holds the pairs of one lane. pair(row, i) is
// pair i of the unit, in row 8 · row + quad_index(), which is the A operand's own order.
#pragma once

#include "cuda/decoders/bytes.cuh"
#include "cuda/tiled/layout.h"

namespace bitroof::cuda::tiled {

inline constexpr int kQuadRows = kWarpRows / 8;
inline constexpr int kWarpPieceBytes = 16 * kWarpSize;

template <int kWords>
BITROOF_DEVICE void read_piece(uint32_t (&words)[kWords], int first, uint32_t address) {
  const auto piece = ptx::shared_at<uint4>(address);
  memcpy(words + first, &piece, sizeof(piece));
}

// Where lanes read pieces 32 bytes apart, each two change places in every second line of 128 bytes,
// so that eight lanes meet different banks. A copy that split up a sector would fetch it twice.
BITROOF_DEVICE int swapped_piece(int piece) { return piece ^ piece / 8 % 2; }

// Pair `half` of the two that a word of Marlin's holds.
template <class T>
BITROOF_DEVICE uint32_t marlin_e4m3_pair(uint32_t word, int half) {
  using Bytes = Decoder<T, Codes::kE4m3>;
  // The decoder's pattern takes bytes 0 and 1; here a pair's bytes are two apart.
  constexpr uint32_t kPattern = Bytes::kPattern + (Bytes::kPattern & 0x1111);
  return Bytes::convert(ptx::permute(word, 0, kPattern + 0x1111 * half));
}

// Marlin's tiles of one chunk lie a row of tiles apart. Past the end of K it writes zeros.
template <int kBits>
class MarlinCopier {
 public:
  static constexpr int kTileBytes = kMarlinTileRows * kMarlinTileColumns * kBits / 8;

  BITROOF_DEVICE MarlinCopier(const Weight& w, int n) : pitch_(w.n * (2 * kBits)) {
    from_ = static_cast<const char*>(w.codes) + int64_t{n} * (2 * kBits) + 16 * lane_index();
    to_ = 16 * (kBits == 4 ? lane_index() : swapped_piece(lane_index()));
  }

  BITROOF_DEVICE void copy(uint32_t chunk, int k, int columns_left) const {
    const char* from = from_ + (k / kMarlinTileColumns) * pitch_;
#pragma unroll
    for (int tile = 0; tile < kChunk / kMarlinTileColumns; ++tile, from += pitch_) {
#pragma unroll
      for (int i = 0; i < kBits / 4; ++i) {
        ptx::copy_async<16>(chunk + to_ + tile * kTileBytes + i * kWarpPieceBytes,
                            from + i * kWarpPieceBytes,
                            tile * kMarlinTileColumns < columns_left ? 16 : 0);
      }
    }
  }

 private:
  const char* from_;
  int64_t pitch_;
  int to_;
};

template <class T>
BITROOF_DEVICE T half_of(uint32_t pair, int half) {
  const auto both = bit_cast<typename Pairs<T>::Native>(pair);
  return half == 0 ? both.x : both.y;
}

// Turns 4-bit codes into weights, with one rounding. A chunk lies within one group.
template <class T>
class NibbleScaler {
  using P = Pairs<T>;
  using Native = typename P::Native;

 public:
  // Eight lanes copy the scales, and eight the shifts.
  BITROOF_DEVICE NibbleScaler(const Weight& w, int n) {
    const bool is_shift = lane_index() >= 8 && has_shift(w);
    const Matrix& table = is_shift ? w.shift.values : w.scale.values;
    from_ = static_cast<const char*>(table.data) + 2 * n + 16 * (lane_index() % 8);
    pitch_ = 2 * table.col_stride;
    bytes_ = lane_index() < 8 || is_shift ? 16 : 0;
  }

  BITROOF_DEVICE void copy(uint32_t tables, uint32_t group, bool exists) const {
    if (lane_index() < 16)
      ptx::copy_async<16>(tables + 16 * lane_index(), from_ + group * pitch_, exists ? bytes_ : 0);
  }

  // From the pair of codes at nibbles `nibble` and `nibble + 4`.
  static BITROOF_DEVICE uint32_t weights(uint32_t word, int nibble, T scale, T shift) {
    // f16's mantissa has room for a byte's upper nibble where it lies, under a smaller exponent.
    const bool upper = !kIsBf16<T> && nibble % 2 == 1;
    const uint32_t offset = kIsBf16<T> ? 0x43004300 : upper ? 0x54005400 : 0x64006400;
    const uint32_t codes =
        ptx::mask_and_flip(word >> 4 * (nibble - upper), upper ? 0x00F000F0 : 0x000F000F, offset);
    return P::multiply_add(P::subtract(codes, offset), bit_cast<uint32_t>(Native{scale, scale}),
                           bit_cast<uint32_t>(Native{shift, shift}));
  }

 private:
  const char* from_;
  int64_t pitch_;
  int bytes_;
};

template <class T, Tiles kTiles>
class Loader;

template <class T>
class Loader<T, Tiles::kMarlinInt4> {
  static constexpr int kTables = chunk_code_bytes(Tiles::kMarlinInt4);

 public:
  struct Factors {
    uint32_t scales[4], shifts[4];
  };
  struct Unit {
    uint32_t words[8];

    [[nodiscard]] BITROOF_DEVICE uint32_t pair(const Factors& factors, int row, int i) const {
      return NibbleScaler<T>::weights(words[i / 2 * 4 + row / 2], row % 2 * 2 + i % 2,
                                      half_of<T>(factors.scales[row / 2], row % 2),
                                      half_of<T>(factors.shifts[row / 2], row % 2));
    }
  };

  BITROOF_DEVICE Loader(const Weight& w, int n) : codes_(w, n), scaler_(w, n) {}

  BITROOF_DEVICE void copy(const Layout& layout, uint32_t chunk, int k, int columns_left) const {
    codes_.copy(chunk, k, columns_left);
    scaler_.copy(chunk + kTables, layout.by_group.divide(k), columns_left > 0);
  }

  // Marlin's permutation has put a quad's eight factors side by side.
  static BITROOF_DEVICE Factors read_factors(uint32_t chunk) {
    Factors factors;
    read_piece(factors.scales, 0, chunk + kTables + 16 * quad_index());
    read_piece(factors.shifts, 0, chunk + kTables + kTableBytes + 16 * quad_index());
    return factors;
  }

  static BITROOF_DEVICE Unit read(uint32_t chunk, int index) {
    Unit unit;
#pragma unroll
    for (int tile = 0; tile < 2; ++tile) {
      read_piece(unit.words, 4 * tile,
                 chunk + (2 * index + tile) * kWarpPieceBytes + 16 * lane_index());
    }
    return unit;
  }

 private:
  MarlinCopier<4> codes_;
  NibbleScaler<T> scaler_;
};

template <class T>
class Loader<T, Tiles::kMarlinE4m3> {
 public:
  struct Factors {};  // the finisher applies each row's one scale
  struct Unit {
    uint32_t words[16];

    [[nodiscard]] BITROOF_DEVICE uint32_t pair(Factors /*factors*/, int row, int i) const {
      return marlin_e4m3_pair<T>(words[i / 2 * 8 + row], i % 2);
    }
  };

  BITROOF_DEVICE Loader(const Weight& w, int n) : codes_(w, n) {}

  BITROOF_DEVICE void copy(const Layout& /*layout*/, uint32_t chunk, int k,
                           int columns_left) const {
    codes_.copy(chunk, k, columns_left);
  }

  static BITROOF_DEVICE Factors read_factors(uint32_t /*chunk*/) { return {}; }

  static BITROOF_DEVICE Unit read(uint32_t chunk, int index) {
    Unit unit;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      read_piece(unit.words, 4 * i,
                 chunk + (2 * index + i / 2) * MarlinCopier<8>::kTileBytes +
                     16 * swapped_piece(2 * lane_index() + i % 2));
    }
    return unit;
  }

 private:
  MarlinCopier<8> codes_;
};

// A chunk is 16 lines of 128 bytes, each with both units of four rows.
template <class T>
class Loader<T, Tiles::kAwq> {
  static constexpr int kTables = chunk_code_bytes(Tiles::kAwq);

 public:
  struct Factors {
    uint32_t rows[kQuadRows];  // scale, then shift
  };
  struct Unit {
    uint32_t words[2][4];

    [[nodiscard]] BITROOF_DEVICE uint32_t pair(const Factors& factors, int row, int i) const {
      return NibbleScaler<T>::weights(words[row / 4][row % 4], i, half_of<T>(factors.rows[row], 0),
                                      half_of<T>(factors.rows[row], 1));
    }
  };

  BITROOF_DEVICE Loader(const Weight& w, int n) : pitch_(8 * w.k), scaler_(w, n) {
    const int line = lane_index() / 8;
    from_ = static_cast<const char*>(w.codes) + (n / kAwqTileRows + line) * (2 * w.k) +
            16 * (lane_index() % 8);
    to_ = 16 * swapped_piece(lane_index());
  }

  BITROOF_DEVICE void copy(const Layout& layout, uint32_t chunk, int k, int columns_left) const {
    const char* from = from_ + 2 * k;
#pragma unroll
    for (int i = 0; i < 4; ++i, from += pitch_)
      ptx::copy_async<16>(chunk + to_ + i * kWarpPieceBytes, from, columns_left > 0 ? 16 : 0);
    scaler_.copy(chunk + kTables, layout.by_group.divide(k), columns_left > 0);
  }

  static BITROOF_DEVICE Factors read_factors(uint32_t chunk) {
    Factors factors;
#pragma unroll
    for (int row = 0; row < kQuadRows; ++row) {
      const uint32_t scale = chunk + kTables + 2 * (8 * row + quad_index());
      factors.rows[row] = ptx::permute(ptx::shared_at<uint16_t>(scale),
                                       ptx::shared_at<uint16_t>(scale + kTableBytes), 0x5410);
    }
    return factors;
  }

  static BITROOF_DEVICE Unit read(uint32_t chunk, int index) {
    Unit unit;
    const uint32_t row = chunk + 16 * swapped_piece(2 * lane_index() + index);
#pragma unroll
    for (int i = 0; i < 2; ++i) ptx::load_tiles(unit.words[i], row + i * 32 * kWarpSize);
    return unit;
  }

 private:
  const char* from_;
  int64_t pitch_;  // of four lines
  int to_;
  NibbleScaler<T> scaler_;
};

}  // namespace bitroof::cuda::tiled
