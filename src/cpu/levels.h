// How a weight's codes become the bytes of an 8-bit dot product, whatever the instruction set.
#pragma once

#include <array>

#include "format/kernel.h"

namespace bitroof::cpu {

enum class LevelCodec : uint8_t {
  kBytes,
  // These two split each byte where it lies, which is quickest but permutes the codes.
  kNibbles,
  kCrumbs,       // 2 bits
  kSmallTable,   // up to 4 bits
  kWideInteger,  // 5 to 7 bits
  kWideTable,    // 5 to 8 bits
};

// A codec decodes a unit of this many vectors at a time. Byte p of vector j holds the unit's code
// p · unit_vectors + j, so that a lane of all the vectors covers consecutive codes.
constexpr int unit_vectors(LevelCodec codec) {
  if (codec == LevelCodec::kCrumbs) return 4;
  return codec == LevelCodec::kNibbles ? 2 : 1;
}

constexpr int64_t unit_codes(LevelCodec codec, int lanes) {
  return 4 * lanes * unit_vectors(codec);
}

// The quickest codec whose order fits(codec) accepts, if any.
template <class Fits>
std::optional<LevelCodec> choose_level_codec(const Weight& w, const Fits& fits) {
  const LevelCodec split = w.bits == 4 ? LevelCodec::kNibbles : LevelCodec::kCrumbs;
  if ((w.bits == 4 || w.bits == 2) && fits(split)) return split;
  LevelCodec in_order = w.bits <= 4 ? LevelCodec::kSmallTable : LevelCodec::kWideTable;
  if (w.bits > 4 && is_integer(w)) {
    in_order = w.bits == 8 ? LevelCodec::kBytes : LevelCodec::kWideInteger;
  }
  return fits(in_order) ? std::optional(in_order) : std::nullopt;
}

// Whether every byte is below 16, so that several products fit in 16 bits.
inline bool has_narrow_levels(const Weight& w) { return is_integer(w) && w.bits <= 4; }

// The longest row whose sum of products always fits in 32 bits.
inline constexpr int64_t kLongestIntegerSum = INT32_MAX / (255 * 128);

// A code's byte is its level plus `bias`. Sums start at -bias · Σ x, which takes that out exactly.
struct LevelTable {
  // `least` is the least byte that the dot product takes for a weight: 0 or -128.
  LevelTable(const Problem& problem, int least);

  int bits;
  int bias;
  float step;  // that every scale is to be multiplied by
  // Repeats, so that a lookup may ignore the bits above its code. An integer's byte is also its
  // code ^ bytes[0].
  alignas(64) std::array<uint8_t, 256> bytes;
};

}  // namespace bitroof::cpu
