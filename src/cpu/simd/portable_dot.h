// The operations on bytes, in plain C++. This file defines what the other *_dot.h must provide.
// An Ints holds 4 · kLanes bytes.
#pragma once

#include "cpu/simd/portable.h"
// After the vectors that it works on.
#include "cpu/simd/dot_defaults.h"

namespace bitroof::cpu::BITROOF_ISA {

using ByteArray = std::array<uint8_t, sizeof(Ints)>;

// A weight's byte counts as unsigned, or with -128 here as signed. The bytes of x are signed.
inline constexpr int kLeastWeightByte = 0;

template <class Byte>
BITROOF_INLINE Ints bytes_from(const Byte& byte) {
  ByteArray bytes;
  for (int i = 0; i < std::ssize(bytes); ++i) bytes[i] = static_cast<uint8_t>(byte(i));
  return std::bit_cast<Ints>(bytes);
}

// Multiplies the bytes of each lane, and adds the products to that lane of a sum, modulo 2^32.
struct WideDot : DotDefaults {
  static BITROOF_NOINLINE Ints multiply_add(Ints weights, Ints inputs, Ints partial) {
    const auto w = std::bit_cast<ByteArray>(weights);
    const auto x = std::bit_cast<std::array<int8_t, sizeof(Ints)>>(inputs);
    return partial + ints_from([&](int lane) {
             int sum = 0;
             for (int i = 4 * lane; i < 4 * lane + 4; ++i) sum += w[i] * x[i];
             return sum;
           });
  }
};

// The same for weights below 16 and at most 8 calls of multiply_add between begin and end.
using NarrowDot = WideDot;

// Replaces each byte by its entry in LevelTable::bytes, for codes of up to 4 bits or of any width.
template <bool kWide>
class ByteTable {
 public:
  explicit ByteTable(const LevelTable& table) : bytes_(table.bytes.data()) {}

  BITROOF_NOINLINE Ints look_up(Ints codes) const {
    const auto index = std::bit_cast<ByteArray>(codes);
    return bytes_from([&](int i) { return bytes_[index[i]]; });
  }

 private:
  const uint8_t* bytes_;
};

// Brings consecutive codes to the low bits of each byte. It may read a whole vector.
class ByteSpreader {
 public:
  explicit ByteSpreader(int bits) : bits_(bits) {}

  BITROOF_NOINLINE Ints spread(const uint8_t* codes) const {
    return bytes_from([&](int i) {
      const int bit = i * bits_;
      return (codes[bit / 8] | codes[(bit + bits_ - 1) / 8] << 8) >> bit % 8;
    });
  }

 private:
  int bits_;
};

}  // namespace bitroof::cpu::BITROOF_ISA
