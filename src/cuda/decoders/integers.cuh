// Decoders that write integers of under 8 bits into a float's mantissa.
#pragma once

#include "cuda/decoders/decoder.cuh"

namespace bitroof::cuda {

// Integers of 2 or 4 bits. One dot product takes the byte that begins with a pair's codes and
// multiplies it so that each lands in the mantissa of its own half, at the bit that is worth 1.
template <class T, int kBits>
struct SpreadDecoder : DecoderBase {
  static constexpr bool kHasOffset = true;
  static constexpr bool kOffsetIsSmall = kIsBf16<T>;
  static constexpr int kPlace = kBits - 1;
  static constexpr uint32_t kSpread = 0x8000 | 1U << kPlace;
  using Words = std::conditional_t<kBits == 4, uint4, uint2>;
  uint32_t offset_pair;
  uint32_t own_place = kept(kBits == 4 ? 0x40U + 0x11 * lane_in_quad() : 4U * lane_in_quad());

  BITROOF_DEVICE explicit SpreadDecoder(const Weight& w) {
    largest = 1 << kBits;
    // Flipping a signed code's top bit adds half the range, so the offset is also the mask to flip.
    offset = static_cast<float>((kIsBf16<T> ? 128 : 1024) >> kPlace) +
             (w.code_type == BITROOF_CODE_SIGNED ? largest / 2 : 0.0F);
    offset_pair = kept(Pairs<T>::both(offset));
  }

  template <class Row>
  BITROOF_DEVICE Words read(Row row, int index) const {
    return row.template read<Words>(4 * kBits * index);
  }

  BITROOF_DEVICE Unit decode(uint4 words) const {
    const uint32_t low = ptx::permute(words.x, words.y, own_place);
    const uint32_t high = ptx::permute(words.z, words.w, own_place);
    return {pair(low, 0), pair(low, 1), pair(high, 0), pair(high, 1)};
  }

  BITROOF_DEVICE Unit decode(uint2 words) const {
    const uint32_t low = words.x >> own_place;
    const uint32_t high = words.y >> own_place;
    return {pair(low, 0), pair(low, 2), pair(high, 0), pair(high, 2)};
  }

  BITROOF_DEVICE uint32_t pair_of(const uint32_t* words, int index) const {
    const int bit = 2 * kBits * index;
    return pair(words[bit / 32] >> bit % 8, bit % 32 / 8);
  }

  BITROOF_DEVICE uint32_t pair(uint32_t word, int byte) const {
    const uint32_t factors = kSpread << 16 * (byte % 2);
    const uint32_t spread = byte < 2 ? __dp2a_lo(factors, word, 0U) : __dp2a_hi(factors, word, 0U);
    return ptx::mask_and_flip(spread, ((1U << kBits) - 1) * 0x10001 << kPlace, offset_pair);
  }
};

template <class T>
struct Decoder<T, Codes::kInt2> : SpreadDecoder<T, 2> {
  using SpreadDecoder<T, 2>::SpreadDecoder;
};

template <class T>
struct Decoder<T, Codes::kInt4> : SpreadDecoder<T, 4> {
  using SpreadDecoder<T, 4>::SpreadDecoder;
};

// Integers of up to 7 bits go into the mantissa of the power of two whose last place is 1.
template <class T>
struct Decoder<T, Codes::kIntAnyWidth> : DecoderBase, AnyWidthReader {
  static constexpr bool kHasOffset = true;
  uint32_t mask, offset_pair;

  BITROOF_DEVICE explicit Decoder(const Weight& w) : AnyWidthReader(w) {
    largest = static_cast<float>(1 << bits);
    offset =
        (kIsBf16<T> ? 128.0F : 1024.0F) + (w.code_type == BITROOF_CODE_SIGNED ? largest / 2 : 0.0F);
    offset_pair = kept(Pairs<T>::both(offset));
    mask = kept(((1U << bits) - 1) * 0x10001);
  }

  BITROOF_DEVICE Unit decode(Unit codes) const {
    for (uint32_t& pair : codes.pairs) {
      pair = ptx::mask_and_flip(ptx::permute(pair, pair << (16 - bits), 0x7610), mask, offset_pair);
    }
    return codes;
  }
};

}  // namespace bitroof::cuda
