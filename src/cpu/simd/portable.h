// The vector operations in plain C++. This file defines what every other header here must provide.
#pragma once

#include "cpu/kernels/prelude.h"

namespace bitroof::cpu::BITROOF_ISA {

inline constexpr int kLanes = 4;
inline constexpr int kRegisters = 16;

struct Floats {
  Quad lanes;
};

using Block = std::array<Floats, kBlock / kLanes>;

template <class Lane>
BITROOF_INLINE Floats from_lanes(const Lane& lane) {
  return {Quad{lane(0), lane(1), lane(2), lane(3)}};
}

BITROOF_INLINE Floats splat(float value) { return {Quad{value, value, value, value}}; }

BITROOF_INLINE Floats operator+(Floats a, Floats b) { return {a.lanes + b.lanes}; }
BITROOF_INLINE Floats operator-(Floats a, Floats b) { return {a.lanes - b.lanes}; }
BITROOF_INLINE Floats operator*(Floats a, Floats b) { return {a.lanes * b.lanes}; }

// a · b + c, rounded once or twice.
BITROOF_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return a * b + c; }

BITROOF_INLINE float sum_lanes(Floats a) {
  return (a.lanes[0] + a.lanes[2]) + (a.lanes[1] + a.lanes[3]);
}

// Lane i takes lane i ^ kDistance, a power of two below kLanes.
template <int kDistance>
BITROOF_INLINE Floats swap_lanes(Floats a) {
  return from_lanes([&](int i) { return a.lanes[i ^ kDistance]; });
}

BITROOF_INLINE void transpose(std::array<Floats, kLanes>& square) {
  const auto old = square;
  for (int row = 0; row < kLanes; ++row) {
    square[row] = from_lanes([&](int i) { return old[i].lanes[row]; });
  }
}

// Loads and stores touch exactly kLanes elements, with any alignment.
BITROOF_INLINE Floats load_f32(const float* source) {
  Floats a;
  std::memcpy(&a, source, sizeof(a));
  return a;
}
BITROOF_INLINE Floats load_f16(const uint16_t* source) {
  return from_lanes([&](int i) { return f16_to_float(source[i]); });
}
BITROOF_INLINE Floats load_bf16(const uint16_t* source) {
  return from_lanes([&](int i) { return bf16_to_float(source[i]); });
}

BITROOF_INLINE void store_f32(float* out, Floats a) { std::memcpy(out, &a, sizeof(a)); }
BITROOF_INLINE void store_f16(uint16_t* out, Floats a) {
  for (int i = 0; i < kLanes; ++i) out[i] = float_to_f16(a.lanes[i]);
}
BITROOF_INLINE void store_bf16(uint16_t* out, Floats a) {
  for (int i = 0; i < kLanes; ++i) out[i] = float_to_bf16(a.lanes[i]);
}

// The rest works on the bits of floats too. Ints has a wrapping 32-bit integer in each lane.
struct Ints {
  std::array<int32_t, kLanes> lanes;
};

template <class Lane>
BITROOF_INLINE Ints ints_from(const Lane& lane) {
  Ints a;
  BITROOF_UNROLL
  for (int i = 0; i < kLanes; ++i) a.lanes[i] = static_cast<int32_t>(lane(i));
  return a;
}

BITROOF_INLINE Ints as_ints(Floats a) { return std::bit_cast<Ints>(a); }
BITROOF_INLINE Floats as_floats(Ints a) { return std::bit_cast<Floats>(a); }
BITROOF_INLINE Floats to_floats(Ints a) {
  return from_lanes([&](int i) { return static_cast<float>(a.lanes[i]); });
}
BITROOF_INLINE Ints splat_int(int32_t value) { return {{value, value, value, value}}; }

BITROOF_INLINE Ints operator+(Ints a, Ints b) {
  return ints_from([&](int i) { return int64_t{a.lanes[i]} + b.lanes[i]; });
}
BITROOF_INLINE Ints operator-(Ints a, Ints b) {
  return ints_from([&](int i) { return int64_t{a.lanes[i]} - b.lanes[i]; });
}
BITROOF_INLINE Ints operator&(Ints a, Ints b) {
  return ints_from([&](int i) { return a.lanes[i] & b.lanes[i]; });
}
BITROOF_INLINE Ints operator^(Ints a, Ints b) {
  return ints_from([&](int i) { return a.lanes[i] ^ b.lanes[i]; });
}
BITROOF_INLINE Ints load_bytes(const void* source) {
  return read_unaligned<Ints>(static_cast<const uint8_t*>(source));
}
template <int kBits>
BITROOF_INLINE Ints shift_left(Ints a) {
  return ints_from([&](int i) { return static_cast<uint32_t>(a.lanes[i]) << kBits; });
}
// Zeros come in.
template <int kBits>
BITROOF_INLINE Ints shift_right(Ints a) {
  return ints_from([&](int i) { return static_cast<uint32_t>(a.lanes[i]) >> kBits; });
}
BITROOF_INLINE Ints max(Ints a, Ints b) {
  return ints_from([&](int i) { return std::max(a.lanes[i], b.lanes[i]); });
}

// With a NaN, either operand may come back.
BITROOF_INLINE Floats max(Floats a, Floats b) {
  return from_lanes([&](int i) { return a.lanes[i] > b.lanes[i] ? a.lanes[i] : b.lanes[i]; });
}
BITROOF_INLINE Floats min(Floats a, Floats b) {
  return from_lanes([&](int i) { return a.lanes[i] < b.lanes[i] ? a.lanes[i] : b.lanes[i]; });
}
BITROOF_INLINE Floats operator/(Floats a, Floats b) {
  return from_lanes([&](int i) { return a.lanes[i] / b.lanes[i]; });
}

// -1 where a > b, else 0.
BITROOF_INLINE Ints greater(Floats a, Floats b) {
  return ints_from([&](int i) { return a.lanes[i] > b.lanes[i] ? -1 : 0; });
}

// Lane i takes table[index[i]]. For permute(), each index is below kLanes.
BITROOF_INLINE Floats permute(Floats table, Ints index) {
  return from_lanes([&](int i) { return table.lanes[index.lanes[i]]; });
}
BITROOF_INLINE Floats gather(const float* table, Ints index) {
  return from_lanes([&](int i) { return table[index.lanes[i]]; });
}

// Writes the low byte of each lane of a block.
BITROOF_INLINE void store_low_bytes(uint8_t* out, const Block& block) {
  for (int i = 0; i < kBlock; ++i) {
    out[i] = static_cast<uint8_t>(as_ints(block[i / kLanes]).lanes[i % kLanes]);
  }
}

// Inlining this much scalar code into every kernel would double the time to compile them.
template <class Slot>
BITROOF_NOINLINE Block from_slots(Slot slot) {
  Block block;
  BITROOF_UNROLL
  for (int v = 0; v < kBlock / kLanes; ++v) {
    block[v] = from_lanes([&](int i) { return slot(v * kLanes + i); });
  }
  return block;
}

template <bool kSigned>
BITROOF_INLINE Block decode_bytes(const uint8_t* codes) {
  using Code = std::conditional_t<kSigned, int8_t, uint8_t>;
  return from_slots([=](int i) { return static_cast<float>(static_cast<Code>(codes[i])); });
}

template <float (*kToFloat)(uint8_t), int kDivisor>
const std::array<float, 256>& fp8_values() {
  static const auto kValues = [] {
    std::array<float, 256> values{};
    for (int code = 0; code < 256; ++code) {
      values[code] = kToFloat(static_cast<uint8_t>(code)) / kDivisor;
    }
    return values;
  }();
  return kValues;
}

// A block of FP8 codes. E4M3 comes out as 2^-8 of its value, which is what its bits mean in f16.
BITROOF_INLINE Block decode_e4m3(const uint8_t* codes) {
  const auto& values = fp8_values<e4m3_to_float, 256>();
  return from_slots([codes, &values](int i) { return values[codes[i]]; });
}
BITROOF_INLINE Block decode_e5m2(const uint8_t* codes) {
  const auto& values = fp8_values<e5m2_to_float, 1>();
  return from_slots([codes, &values](int i) { return values[codes[i]]; });
}

// Looks up a block of codes of 1 to 4 bits, and reads only its bytes, unless it has a kOverreach.
template <int kBits, bool kExactInBf16>
class SmallTable {
 public:
  static constexpr Order kOrder = kNaturalOrder;

  explicit SmallTable(const CodeTable& table) : values_(table.values.data()) {}

  BITROOF_INLINE Block decode(const uint8_t* codes) const {
    return from_slots([this, codes](int i) {
      const int bit = i * kBits;
      const int window = codes[bit / 8] | codes[(bit + kBits - 1) / 8] << 8;
      return values_[window >> bit % 8 & 15];
    });
  }

 private:
  const float* values_;
};

// A codec for unsigned 4-bit codes that beats the table in the few-row kernel, or void.
using MaskedNibbles = void;
// The same for any 4-bit codes, several blocks at a time.
using LineNibbles = void;
// A quicker way to FP8's values divided by CodeTable::input_gain(), or void. On x86 it is
// in simd/tiny_fp8.h.
template <int kFractionBits>
using TinyFp8 = void;

// Decodes a block of codes of 5 to 8 bits. It may read 16 bytes past the block.
template <bool kLookUp>
class WideCodes {
 public:
  explicit WideCodes(const CodeTable& table) : table_(&table) {}

  BITROOF_INLINE Block decode(const uint8_t* codes) const {
    return from_slots([this, codes](int i) {
      const int bit = i * table_->bits;
      const int window = codes[bit / 8] | codes[bit / 8 + 1] << 8;
      const int code = window >> bit % 8 & ((1 << table_->bits) - 1);
      return kLookUp ? table_->values[code]
                     : static_cast<float>((code ^ table_->sign_bit) - table_->sign_bit);
    });
  }

 private:
  const CodeTable* table_;
};

}  // namespace bitroof::cpu::BITROOF_ISA
