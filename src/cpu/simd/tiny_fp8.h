// FP8 on x86 without conversions from f16, which are slow. Include it after the vectors.
//
// A lookup turns each magnitude into a normal number with one more bit of exponent, and that and
// the sign are moved to their places in an f32. The top bits of its exponent stay zero, so the
// value is tiny; but it is never subnormal, which would be slow on Intel's cores, or flushed.
#pragma once

namespace bitroof::cpu::BITROOF_ISA {

template <int kFractionBits>
class TinyFp8 {
 public:
  static constexpr int64_t kBlocks = sizeof(Ints) / kBlock;
  static constexpr int64_t kOverreach = 0;
  static constexpr auto kOrder = [] {
    std::array<uint8_t, sizeof(Ints)> order{};
    for (int i = 0; i < 4 * kLanes; ++i) {
      const int vector = i / kLanes;
      const int lane = i % kLanes;
      order[i] = static_cast<uint8_t>(lane / 4 * 16 + vector / 2 * 8 + lane % 4 * 2 + vector % 2);
    }
    return order;
  }();

  explicit TinyFp8(const CodeTable& /*table*/)
      : rises_(load_bytes(kRises.data())),
        magnitude_mask_(splat_bytes(0x7F)),
        least_normal_(splat_bytes(kLeastNormal)),
        odd_factor_(splat_int(1 << kShift)) {}

  BITROOF_INLINE std::array<Floats, 4> decode(const uint8_t* codes) const {
    const Ints bytes = load_bytes(codes);
    const Ints magnitudes = bytes & magnitude_mask_;
    greatest_ = max_bytes(greatest_, magnitudes);
    const Ints rise = shuffle_bytes(rises_, min_bytes(magnitudes, least_normal_));
    // The shuffle gives zero for a negative code, so each sign comes out inverted.
    const Ints signs = shuffle_bytes(least_normal_, bytes);
    const auto pairs = interleave_bytes(add_bytes(magnitudes, rise), signs);
    // In this order, four registers are enough.
    std::array<Floats, 2> odds{odd(pairs[0]), odd(pairs[1])};
    BITROOF_PIN(odds[0].raw);
    BITROOF_PIN(odds[1].raw);
    return {even(pairs[0]), odds[0], even(pairs[1]), odds[1]};
  }

  // Whether any code so far was infinite or NaN, and so has been decoded wrongly.
  bool has_failed() const {
    constexpr char kNotFinite = kFractionBits == 3 ? 1 : 4;  // the last so many magnitudes
    return has_negative_byte(add_bytes(greatest_, splat_bytes(kNotFinite)));
  }

 private:
  static constexpr int kLeastNormal = 1 << kFractionBits;
  static constexpr int kShift = 23 - kFractionBits;

  // What to add to each subnormal magnitude, and then to all the normal ones; in each 16 bytes.
  static constexpr auto kRises = [] {
    std::array<uint8_t, sizeof(Ints)> table{};
    for (int code = 1; code <= kLeastNormal; ++code) {
      int shift = 0;
      while (code << shift < kLeastNormal) ++shift;
      const int normal = 128 + (code << shift) - shift * kLeastNormal;
      for (size_t i = code; i < table.size(); i += 16)
        table[i] = static_cast<uint8_t>(normal - code);
    }
    return table;
  }();

  static BITROOF_INLINE Floats even(Ints pairs) { return as_floats(shift_left<kShift>(pairs)); }
  // One multiplication shifts the high half and clears the low one.
  BITROOF_INLINE Floats odd(Ints pairs) const {
    return as_floats(multiply_halves(pairs, odd_factor_));
  }

  Ints rises_, magnitude_mask_, least_normal_, odd_factor_;
  mutable Ints greatest_{};
};

}  // namespace bitroof::cpu::BITROOF_ISA
