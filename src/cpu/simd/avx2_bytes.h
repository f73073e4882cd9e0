// The lookups and unpacking of simd/dot_defaults.h, which AVX2 and AVX-VNNI share.
#pragma once

#include "cpu/simd/avx2.h"
// After the vectors that it works on.
#include "cpu/simd/dot_defaults.h"

namespace bitroof::cpu::BITROOF_ISA {

inline constexpr int kLeastWeightByte = 0;

template <bool kWide>
class ByteTable {
 public:
  explicit ByteTable(const LevelTable& table)
      : first_(repeat_16_bytes(table.bytes.data())), table_(&table) {}

  BITROOF_INLINE Ints look_up(Ints codes) const {
    if constexpr (!kWide) return {_mm256_shuffle_epi8(first_, (codes & splat_int(0x0F0F0F0F)).raw)};
    // Sixteen entries at a time. The addition sets the top bit, which gives zero, for the others.
    const int size = 1 << table_->bits;
    __m256i index = _mm256_and_si256(codes.raw, _mm256_set1_epi8(static_cast<char>(size - 1)));
    __m256i found = _mm256_setzero_si256();
    for (int first = 0; first < size; first += 16) {
      const __m256i own = _mm256_adds_epu8(index, _mm256_set1_epi8(0x70));
      found =
          _mm256_or_si256(found, _mm256_shuffle_epi8(repeat_16_bytes(&table_->bytes[first]), own));
      index = _mm256_sub_epi8(index, _mm256_set1_epi8(16));
    }
    return {found};
  }

 private:
  __m256i first_;
  const LevelTable* table_;
};

class ByteSpreader {
 public:
  explicit ByteSpreader(int bits) : bits_(bits), even_(bits, 0), odd_(bits, 1) {}

  BITROOF_INLINE Ints spread(const uint8_t* codes) const {
    if (bits_ == 4) {
      const __m256i pairs = _mm256_cvtepu8_epi16(load_16_bytes(codes));
      return {_mm256_or_si256(pairs, _mm256_slli_epi16(_mm256_srli_epi16(pairs, 4), 8))};
    }
    const __m256i halves = _mm256_set_m128i(load_16_bytes(codes + 2 * bits_), load_16_bytes(codes));
    return {_mm256_or_si256(_mm256_srli_epi16(even_.to_high_bytes(halves), 8),
                            _mm256_and_si256(odd_.to_high_bytes(halves), _mm256_set1_epi16(-256)))};
  }

 private:
  // Every second code of each half. A multiplication stands in for a variable shift of 16 bits.
  struct Alternate {
    Alternate(int bits, int first) {
      std::array<uint16_t, 8> bytes;
      std::array<uint16_t, 8> powers;
      for (int i = 0; i < 8; ++i) {
        const int bit = (2 * i + first) * bits;
        bytes[i] = static_cast<uint16_t>(bit / 8 * 0x0101 + 0x0100);
        powers[i] = static_cast<uint16_t>(256 >> bit % 8);
      }
      windows = repeat_16_bytes(bytes.data());
      factors = repeat_16_bytes(powers.data());
    }

    BITROOF_INLINE __m256i to_high_bytes(__m256i halves) const {
      return _mm256_mullo_epi16(_mm256_shuffle_epi8(halves, windows), factors);
    }

    __m256i windows, factors;
  };

  int64_t bits_;
  Alternate even_, odd_;
};

}  // namespace bitroof::cpu::BITROOF_ISA
