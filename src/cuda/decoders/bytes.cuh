// Decoders for int8 and FP8.
#pragma once

#include "cuda/decoders/decoder.cuh"

namespace bitroof::cuda {

// For f16 values with few enough mantissa bits that cutting their f32 form gives the exact bf16.
template <class T>
BITROOF_DEVICE uint32_t from_short_f16(uint32_t halves) {
  if constexpr (!kIsBf16<T>) return halves;
  const float2 values = __half22float2(bit_cast<__half2>(halves));
  return ptx::permute(bit_cast<uint32_t>(values.x), bit_cast<uint32_t>(values.y), 0x7632);
}

// Self::convert turns two codes, arranged by the permutation Self::kPattern, into their values.
template <class Self>
struct WideningDecoder : DecoderBase {
  static BITROOF_DEVICE uint32_t selector(int pair) { return Self::kPattern + 0x2222 * pair; }
  uint32_t own_selector = kept(selector(lane_in_quad()));

  struct Bytes {
    uint4 first, second;
  };

  template <class Row>
  BITROOF_DEVICE Bytes read(Row row, int index) const {
    return {row.template read<uint4>(32 * index), row.template read<uint4>(32 * index + 16)};
  }

  BITROOF_DEVICE Unit decode(const Bytes& bytes) const {
    const auto own = [&](uint32_t low, uint32_t high) {
      return Self::convert(ptx::permute(low, high, own_selector));
    };
    const auto& [first, second] = bytes;
    return {own(first.x, first.y), own(first.z, first.w), own(second.x, second.y),
            own(second.z, second.w)};
  }

  BITROOF_DEVICE uint32_t pair_of(const uint32_t* words, int index) const {
    return Self::convert(ptx::permute(words[index / 2], 0, selector(index % 2)));
  }
};

template <class T>
struct Decoder<T, Codes::kInt8> : WideningDecoder<Decoder<T, Codes::kInt8>> {
  static constexpr bool kHasOffset = !kIsBf16<T>;
  static constexpr uint32_t kPattern = 0x1100;

  BITROOF_DEVICE explicit Decoder(const Weight& /*w*/) {
    this->offset = kHasOffset ? 1024 + 128 : 0;
    this->largest = 128;
  }

  static BITROOF_DEVICE uint32_t convert(uint32_t codes) {
    if constexpr (kIsBf16<T>) {
      // Seven mantissa bits hold 128 + the low seven; the sign bit turns another 128 into 256.
      return Pairs<T>::subtract(ptx::mask_and_flip(codes, 0x007F007F, 0x43004300),
                                ptx::mask_and_flip(codes, 0x00800080, 0x43004300));
    } else {
      return ptx::mask_and_flip(codes, 0x00FF00FF, 0x64806480);
    }
  }
};

template <class T>
struct Decoder<T, Codes::kE4m3> : WideningDecoder<Decoder<T, Codes::kE4m3>> {
  static constexpr bool kInHardware = ptx::kConvertsFp8;
  static constexpr uint32_t kPattern = kInHardware ? 0x0010 : 0x9180;

  BITROOF_DEVICE explicit Decoder(const Weight& /*w*/) { this->largest = 448; }

  static BITROOF_DEVICE uint32_t convert(uint32_t codes) {
    using P = Pairs<T>;
    if constexpr (kInHardware) {
      return from_short_f16<T>(ptx::e4m3_pair_to_f16(static_cast<uint16_t>(codes)));
    } else {
      // The sign-extended code, moved under T's exponent, is its value times a power of two.
      const uint32_t fields = kIsBf16<T> ? codes << 4 & 0x87F087F0 : codes << 7 & 0xBF80BF80;
      const uint32_t values = P::multiply(fields, kIsBf16<T> ? 0x7B807B80 : 0x5C005C00);
      // The NaN code has come out as 480. This product overflows for it alone, and inf · 0 is NaN.
      const uint32_t probe = P::multiply(values, kIsBf16<T> ? 0x7B0C7B0C : 0x58605860);
      return P::multiply_add(probe, 0, values);
    }
  }
};

template <class T>
struct Decoder<T, Codes::kE5m2> : WideningDecoder<Decoder<T, Codes::kE5m2>> {
  static constexpr uint32_t kPattern = 0x1100;

  BITROOF_DEVICE explicit Decoder(const Weight& /*w*/) { this->largest = 57344; }

  static BITROOF_DEVICE uint32_t convert(uint32_t codes) {
    return from_short_f16<T>(codes & 0xFF00FF00);
  }
};

}  // namespace bitroof::cuda
