// The operands of the 8-bit dot products: one codec for each LevelCodec, and x in its order.
#pragma once

#include "cpu/kernels/math.h"

namespace bitroof::cpu::BITROOF_ISA::int8 {

inline constexpr int64_t kVectorBytes = sizeof(Ints);

// Scratch is typed as floats, and these copy their bits.
BITROOF_INLINE Ints load_words(const float* source) { return as_ints(load_f32(source)); }
BITROOF_INLINE void store_words(float* out, Ints words) { store_f32(out, as_floats(words)); }

BITROOF_INLINE Ints splat_byte(int value) {
  return splat_int(static_cast<int32_t>(static_cast<uint8_t>(value) * 0x01010101U));
}

BITROOF_INLINE int32_t sum_lanes(Ints a) {
  const auto add = [](Floats x, Floats y) { return as_floats(as_ints(x) + as_ints(y)); };
  return std::bit_cast<int32_t>(first_lane(across_lanes(as_floats(a), add)));
}

// With kIntegers, a small code needs no lookup.
template <LevelCodec kKind, bool kIntegers = false>
class Codec {
 public:
  static constexpr int kVectors = unit_vectors(kKind);
  static constexpr int64_t kCodes = unit_codes(kKind, kLanes);
  static constexpr bool kIsSpread = kVectors == 1 && kKind != LevelCodec::kBytes;
  static constexpr int64_t kOverreach = kIsSpread ? kVectorBytes : 0;  // bytes read past the unit

  explicit Codec(const LevelTable& table)
      : bits_(table.bits),
        mask_(splat_byte((1 << table.bits) - 1)),
        flip_(splat_byte(table.bytes[0] * kEachCode)),
        spreader_(table.bits),
        table_(table) {}

  int64_t unit_bytes() const { return kIsSpread ? kCodes / 8 * bits_ : kVectorBytes; }

  BITROOF_INLINE std::array<Ints, kVectors> decode(const uint8_t* codes) const {
    Ints bytes = kIsSpread ? spreader_.spread(codes) : load_bytes(codes);
    if constexpr (kKind == LevelCodec::kBytes) return {bytes ^ flip_};
    if constexpr (kKind == LevelCodec::kWideInteger) return {(bytes & mask_) ^ flip_};
    if constexpr (kIntegers) bytes = bytes ^ flip_;
    std::array<Ints, kVectors> levels;
    BITROOF_UNROLL
    for (Ints& vector : levels) {
      vector = kIntegers ? bytes & mask_ : table_.look_up(bytes);
      bytes = shift_right<8 / kVectors>(bytes);
    }
    return levels;
  }

 private:
  static constexpr int kEachCode = 0xFF / ((1 << 8 / kVectors) - 1);  // of a byte

  int64_t bits_;
  Ints mask_, flip_;
  ByteSpreader spreader_;
  ByteTable<kKind == LevelCodec::kWideTable> table_;
};

// Calls visit.operator()<Codec, Dot>().
template <class Visitor>
auto with_operands(const Weight& w, LevelCodec kind, const Visitor& visit) {
  const auto small = [&]<LevelCodec kKind>() {
    // Only where the dot products differ is that worth a second copy of the kernel.
    constexpr bool kIntegers = !std::is_same_v<NarrowDot, WideDot>;
    return has_narrow_levels(w) ? visit.template operator()<Codec<kKind, kIntegers>, NarrowDot>()
                                : visit.template operator()<Codec<kKind>, WideDot>();
  };
  using enum LevelCodec;
  switch (kind) {
    case kNibbles: return small.template operator()<kNibbles>();
    case kCrumbs: return small.template operator()<kCrumbs>();
    case kSmallTable: return small.template operator()<kSmallTable>();
    case kWideInteger: return visit.template operator()<Codec<kWideInteger>, WideDot>();
    case kWideTable: return visit.template operator()<Codec<kWideTable>, WideDot>();
    default: return visit.template operator()<Codec<kBytes>, WideDot>();
  }
}

// Writes x[m, k .. k + count) as Dot's operands, padded with zeros to whole units. Those are
// `pitch` words apart.
template <int kVectors, class Dot>
BITROOF_NOINLINE void stage_inputs(const Matrix& x, int64_t m, int64_t k, int64_t count, float* out,
                                   int64_t pitch) {
  constexpr int64_t kCodes = kVectors * kVectorBytes;
  for (int64_t first = 0; first < count; first += kCodes, out += pitch) {
    const auto* unit = reinterpret_cast<const uint8_t*>(address_of(x, m, k + first));
    std::array<uint8_t, kCodes> copy;
    if (x.col_stride != 1 || first + kCodes > count) {
      for (int64_t i = 0; i < kCodes; ++i) copy[i] = first + i < count ? unit[i * x.col_stride] : 0;
      unit = copy.data();
    }
    std::array<std::array<uint8_t, kVectorBytes>, kVectors> bytes;
    for (int p = 0; p < kVectorBytes; ++p) {
      for (int j = 0; j < kVectors; ++j) bytes[j][p] = unit[p * kVectors + j];
    }
    for (int j = 0; j < kVectors; ++j) {
      const auto parts = Dot::split_inputs(load_bytes(bytes[j].data()));
      for (int i = 0; i < Dot::kParts; ++i) {
        store_words(out + (j * Dot::kParts + i) * kLanes, parts[i]);
      }
    }
  }
}

// sum + byte · Σ inputs in each lane, over `count` vectors of Dot's operands.
template <class Dot>
Ints add_multiple(Ints sum, int byte, const float* inputs, int64_t count) {
  const Ints weights = Dot::split_weights(splat_byte(byte))[0];
  for (int64_t i = 0; i < count; ++i) {
    sum =
        Dot::end(Dot::multiply_add(weights, load_words(inputs + i * kLanes), Dot::begin(sum)), sum);
  }
  return sum;
}

}  // namespace bitroof::cpu::BITROOF_ISA::int8
