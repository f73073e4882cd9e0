// How a weight's codes are decoded, whatever the instruction set.
#pragma once

#include <array>
#include <cstddef>

#include "cpu/compiler.h"
#include "format/kernel.h"

namespace bitroof::cpu {

// Codes are decoded a block at a time. A block of b-bit codes fills exactly 4·b bytes.
inline constexpr int64_t kBlock = 32;
inline constexpr int64_t kHalfBlock = kBlock / 2;

// Putting values in order costs shuffles, so a codec may permute each half block, and x is permuted
// to match. Slot i of a half block then holds its code order[i]. A codec that is never given groups
// of half a block may permute whole blocks instead.
using Order = std::array<uint8_t, kHalfBlock>;
inline constexpr Order kNaturalOrder{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

// Integers of up to 4 bits are decoded as tables.
enum class CodecKind : uint8_t {
  kInt8,
  kUint8,
  kE4m3,
  kE5m2,
  // Quicker where an instruction set has them, but the values are tiny, and x makes up for that.
  kTinyE4m3,
  kTinyE5m2,
  kTable1,
  kTable2,
  kTable3,
  kTable4,
  kTable4Bf16,   // every entry is exact in bf16
  kWideInteger,  // 5 to 7 bits
  kWideTable,    // 5 to 8 bits
};

// Such scales can wait for the end of a sum.
inline bool has_only_row_scales(const Weight& w) { return !is_grouped(w) && !has_shift(w); }

// Whether a whole row's sum is an integer, which floats would round along the way.
inline bool has_integer_sums(const Problem& problem) {
  return problem.x.dtype == BITROOF_I8 && !is_grouped(problem.w);
}

// What a codec needs to know of one weight. Tables of under 16 entries repeat up to 16, so that a
// lookup may ignore the bits above its code.
struct CodeTable {
  // For a product with x. Unsigned integers of up to 4 bits decode to code - center.
  explicit CodeTable(const Weight& w, const Matrix& x = {}, float center = 0);

  // What the codec's values are still to be multiplied by.
  float gain() const { return kind == CodecKind::kE4m3 ? 256 : 1; }

  // What x is to be multiplied by first.
  float input_gain() const {
    if (kind == CodecKind::kTinyE4m3) return -0x1p104F;
    return kind == CodecKind::kTinyE5m2 ? -0x1p80F : 1;
  }

  CodecKind kind;
  float step;  // that every scale is to be multiplied by
  int bits;
  int sign_bit;  // of a signed integer code, else 0
  alignas(64) std::array<float, 256> values;
  // planes[b][code] is byte b of values[code], for lookups by byte shuffles.
  std::array<std::array<uint8_t, 16>, 4> planes;
};

// Copies `count` codes, from code k of row n on, to the start of `out`, and zeroes the rest of it.
void copy_codes(const Weight& w, int64_t n, int64_t k, int64_t count, uint8_t* out,
                int64_t out_bytes);

// Rows [n, n + rows) and columns [k, k + count) of W. k is a multiple of kBlock.
struct Patch {
  int64_t n, rows, k, count;
};

// Gives `reach` bytes from the start of each row of a patch: in place if that is allowed and
// possible for them all, or else in `copy`, padded with zeros.
class PatchReader {
 public:
  PatchReader(const Weight& w, const Patch& patch, int64_t reach, uint8_t* copy,
              bool allow_in_place)
      : w_(w), patch_(patch), reach_(reach), copy_(copy), row_bytes_(w.row_stride_bits / 8) {
    const int64_t bit = patch.n * w.row_stride_bits + patch.k * w.bits;
    const bool on_bytes = bit % 8 == 0 && (patch.rows == 1 || w.row_stride_bits % 8 == 0);
    if (allow_in_place && on_bytes &&
        bit / 8 + (patch.rows - 1) * row_bytes_ + reach <= w.code_bytes) {
      first_ = static_cast<const uint8_t*>(w.codes) + bit / 8;
    }
  }

  bool is_in_place() const { return first_ != nullptr; }
  const uint8_t* row_in_place(int64_t i) const {
    return static_cast<const uint8_t*>(offset_address(first_, i * row_bytes_));
  }

  const uint8_t* row(int64_t i) const {
    if (is_in_place()) [[likely]]
      return row_in_place(i);
    copy_codes(w_, patch_.n + i, patch_.k, patch_.count, copy_, reach_);
    return copy_;
  }

 private:
  const Weight& w_;
  Patch patch_;
  int64_t reach_;
  uint8_t* copy_;
  int64_t row_bytes_;
  const uint8_t* first_ = nullptr;
};

// The row need not exist.
inline void prefetch_codes(const Weight& w, int64_t n, int64_t k, int64_t count) {
  const int64_t first = (n * w.row_stride_bits + k * w.bits) / 8;
  for (int64_t i = 0; i < count * w.bits / 8 + 63; i += 64) prefetch(w.codes, first + i);
}

// Whether each half block has one scale, and a block of two scales is two whole groups.
inline bool groups_fit_blocks(const Weight& w) {
  return !is_grouped(w) || w.scale.group_cols % kBlock == 0 || w.scale.group_cols == kHalfBlock;
}

template <class T>
T read_unaligned(const uint8_t* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof(T));
  return value;
}

}  // namespace bitroof::cpu
