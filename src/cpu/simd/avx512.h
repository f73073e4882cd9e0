// The vector operations of simd/portable.h, in AVX-512 F, BW, DQ and VL.
#pragma once

#include "cpu/kernels/prelude.h"

namespace bitroof::cpu::BITROOF_ISA {

inline constexpr int kLanes = 16;
inline constexpr int kRegisters = 32;

struct Floats {
  __m512 raw;
};

using Block = std::array<Floats, kBlock / kLanes>;

BITROOF_INLINE Floats splat(float value) { return {_mm512_set1_ps(value)}; }
BITROOF_INLINE Floats operator+(Floats a, Floats b) { return {_mm512_add_ps(a.raw, b.raw)}; }
BITROOF_INLINE Floats operator-(Floats a, Floats b) { return {_mm512_sub_ps(a.raw, b.raw)}; }
BITROOF_INLINE Floats operator*(Floats a, Floats b) { return {_mm512_mul_ps(a.raw, b.raw)}; }
BITROOF_INLINE Floats mul_add(Floats a, Floats b, Floats c) {
  return {_mm512_fmadd_ps(a.raw, b.raw, c.raw)};
}

BITROOF_INLINE float sum_lanes(Floats a) { return _mm512_reduce_add_ps(a.raw); }

template <int kDistance>
BITROOF_INLINE Floats swap_lanes(Floats a) {
  if constexpr (kDistance < 4) {
    return {_mm512_shuffle_ps(a.raw, a.raw, kDistance == 1 ? 0xB1 : 0x4E)};
  }
  return {_mm512_shuffle_f32x4(a.raw, a.raw, kDistance == 4 ? 0xB1 : 0x4E)};
}

// Four perfect shuffles rotate the 8-bit index of each element by half its length.
BITROOF_INLINE void transpose(std::array<Floats, kLanes>& square) {
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
  BITROOF_UNROLL
  for (int round = 0; round < 4; ++round) {
    const auto old = square;
    BITROOF_UNROLL
    for (size_t i = 0; i < kLanes / 2; ++i) {
      square[2 * i] = {_mm512_permutex2var_ps(old[i].raw, low, old[i + 8].raw)};
      square[2 * i + 1] = {_mm512_permutex2var_ps(old[i].raw, high, old[i + 8].raw)};
    }
  }
}

BITROOF_INLINE __m128i load_16_bytes(const void* source) {
  return _mm_loadu_si128(static_cast<const __m128i*>(source));
}
BITROOF_INLINE __m256i load_32_bytes(const void* source) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(source));
}

BITROOF_INLINE Floats load_f32(const float* source) { return {_mm512_loadu_ps(source)}; }
BITROOF_INLINE Floats load_f16(const uint16_t* source) {
  return {_mm512_cvtph_ps(load_32_bytes(source))};
}
BITROOF_INLINE Floats load_bf16(const uint16_t* source) {
  return {_mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_32_bytes(source)), 16))};
}

BITROOF_INLINE void store_f32(float* out, Floats a) { _mm512_storeu_ps(out, a.raw); }
BITROOF_INLINE void store_f16(uint16_t* out, Floats a) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(out),
                      _mm512_cvtps_ph(a.raw, _MM_FROUND_TO_NEAREST_INT));
}
BITROOF_INLINE void store_bf16(uint16_t* out, Floats a) {
  const __m512i bits = _mm512_castps_si512(a.raw);
  const __m512i odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
  const __m512i rounded = _mm512_mask_add_epi32(
      _mm512_set1_epi32(kFloatNan), _mm512_cmp_ps_mask(a.raw, a.raw, _CMP_ORD_Q),
      _mm512_add_epi32(bits, _mm512_set1_epi32(0x7FFF)), odd);
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(out),
                      _mm512_cvtepi32_epi16(_mm512_srli_epi32(rounded, 16)));
}

struct Ints {
  __m512i raw;
};

BITROOF_INLINE Ints as_ints(Floats a) { return {_mm512_castps_si512(a.raw)}; }
BITROOF_INLINE Floats as_floats(Ints a) { return {_mm512_castsi512_ps(a.raw)}; }
BITROOF_INLINE Floats to_floats(Ints a) { return {_mm512_cvtepi32_ps(a.raw)}; }
BITROOF_INLINE Ints splat_int(int32_t value) { return {_mm512_set1_epi32(value)}; }
BITROOF_INLINE Ints operator+(Ints a, Ints b) { return {_mm512_add_epi32(a.raw, b.raw)}; }
BITROOF_INLINE Ints operator-(Ints a, Ints b) { return {_mm512_sub_epi32(a.raw, b.raw)}; }
BITROOF_INLINE Ints operator&(Ints a, Ints b) { return {_mm512_and_si512(a.raw, b.raw)}; }
BITROOF_INLINE Ints operator^(Ints a, Ints b) { return {_mm512_xor_si512(a.raw, b.raw)}; }
BITROOF_INLINE Ints load_bytes(const void* source) { return {_mm512_loadu_si512(source)}; }
template <int kBits>
BITROOF_INLINE Ints shift_left(Ints a) {
  return {_mm512_slli_epi32(a.raw, kBits)};
}
template <int kBits>
BITROOF_INLINE Ints shift_right(Ints a) {
  return {_mm512_srli_epi32(a.raw, kBits)};
}
BITROOF_INLINE Ints max(Ints a, Ints b) { return {_mm512_max_epi32(a.raw, b.raw)}; }
BITROOF_INLINE Floats max(Floats a, Floats b) { return {_mm512_max_ps(a.raw, b.raw)}; }
BITROOF_INLINE Floats min(Floats a, Floats b) { return {_mm512_min_ps(a.raw, b.raw)}; }
BITROOF_INLINE Floats operator/(Floats a, Floats b) { return {_mm512_div_ps(a.raw, b.raw)}; }
BITROOF_INLINE Ints greater(Floats a, Floats b) {
  return {_mm512_movm_epi32(_mm512_cmp_ps_mask(a.raw, b.raw, _CMP_GT_OQ))};
}
BITROOF_INLINE Floats permute(Floats table, Ints index) {
  return {_mm512_permutexvar_ps(index.raw, table.raw)};
}
BITROOF_INLINE Floats gather(const float* table, Ints index) {
  return {_mm512_i32gather_ps(index.raw, table, sizeof(float))};
}

BITROOF_INLINE void store_low_bytes(uint8_t* out, const Block& block) {
  auto* halves = reinterpret_cast<__m128i*>(out);
  _mm_storeu_si128(halves, _mm512_cvtepi32_epi8(as_ints(block[0]).raw));
  _mm_storeu_si128(halves + 1, _mm512_cvtepi32_epi8(as_ints(block[1]).raw));
}

template <bool kSigned>
BITROOF_INLINE Floats widen_bytes(const uint8_t* codes) {
  const __m128i bytes = load_16_bytes(codes);
  return {_mm512_cvtepi32_ps(kSigned ? _mm512_cvtepi8_epi32(bytes) : _mm512_cvtepu8_epi32(bytes))};
}

template <bool kSigned>
BITROOF_INLINE Block decode_bytes(const uint8_t* codes) {
  return {widen_bytes<kSigned>(codes), widen_bytes<kSigned>(codes + 16)};
}

// A conversion from memory needs none of the shuffles that one from a register does.
BITROOF_INLINE Block widen_f16(__m512i halves) {
  alignas(64) std::array<uint16_t, kBlock> stored;
  _mm512_store_si512(stored.data(), halves);
  BITROOF_SPILL(stored);
  return {load_f16(stored.data()), load_f16(&stored[kLanes])};
}

// As e4m3_as_f16() in simd/avx2.h.
BITROOF_INLINE Block decode_e4m3(const uint8_t* codes) {
  constexpr int kFirstXorBothOthers = 0x78;
  const __m512i fields = _mm512_slli_epi16(_mm512_cvtepi8_epi16(load_32_bytes(codes)), 7);
  const __m512i carried = _mm512_add_epi16(fields, _mm512_set1_epi16(0x80));
  return widen_f16(
      _mm512_ternarylogic_epi32(fields, carried, _mm512_set1_epi16(0x4000), kFirstXorBothOthers));
}

BITROOF_INLINE Block decode_e5m2(const uint8_t* codes) {
  return widen_f16(_mm512_slli_epi16(_mm512_cvtepu8_epi16(load_32_bytes(codes)), 8));
}

// Brings 16 codes, which each 128 bits start with, to the low bits of the lanes. The 16 after them,
// if they are there too, go to bit 16.
class Spreader {
 public:
  explicit Spreader(int bits) {
    const __m512i lane = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    const __m512i bit = _mm512_mullo_epi32(lane, _mm512_set1_epi32(bits));
    bytes_ = _mm512_add_epi32(
        _mm512_mullo_epi32(_mm512_srli_epi32(bit, 3), _mm512_set1_epi32(0x01010101)),
        _mm512_set1_epi32(0x01000100 + 2 * bits * 0x01010000));
    skip_ = _mm512_and_si512(bit, _mm512_set1_epi32(7));
  }

  BITROOF_INLINE __m512i spread(const uint8_t* codes) const {
    const __m512i repeated = _mm512_broadcast_i32x4(load_16_bytes(codes));
    return _mm512_srlv_epi32(_mm512_shuffle_epi8(repeated, bytes_), skip_);
  }

 private:
  __m512i bytes_, skip_;
};

template <int kBits, bool kExactInBf16>
class SmallTable {
 public:
  static constexpr Order kOrder =
      kBits == 4 ? Order{0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15} : kNaturalOrder;
  static constexpr int64_t kOverreach = kBits == 3 ? 4 : 0;

  explicit SmallTable(const CodeTable& table) : values_(_mm512_loadu_ps(table.values.data())) {}

  BITROOF_INLINE Block decode(const uint8_t* codes) const {
    return {{{_mm512_permutexvar_ps(indices<0>(codes), values_)},
             {_mm512_permutexvar_ps(indices<1>(codes), values_)}}};
  }

 private:
  template <int kHalf>
  BITROOF_INLINE __m512i indices(const uint8_t* codes) const {
    if constexpr (kBits == 4) {
      return _mm512_srlv_epi32(
          _mm512_set1_epi64(read_unaligned<int64_t>(codes + ptrdiff_t{8} * kHalf)),
          _mm512_setr_epi32(0, 0, 4, 4, 8, 8, 12, 12, 16, 16, 20, 20, 24, 24, 28, 28));
    } else if constexpr (kBits == 3) {
      return _mm512_srli_epi32(spreader_.spread(codes), 16 * kHalf);
    } else if constexpr (kBits == 2) {
      return _mm512_srlv_epi32(
          _mm512_set1_epi32(read_unaligned<int32_t>(codes + ptrdiff_t{4} * kHalf)),
          _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30));
    } else {
      return _mm512_srlv_epi32(
          _mm512_set1_epi16(read_unaligned<int16_t>(codes + ptrdiff_t{2} * kHalf)),
          _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15));
    }
  }

  __m512 values_;
  Spreader spreader_{kBits};
};

// A line of 4-bit codes at a time. Each load starts a byte later, so half of them need no shift.
class LineNibbles {
 public:
  static constexpr int64_t kBlocks = 4;
  static constexpr int64_t kOverreach = 3;
  static constexpr auto kOrder = [] {
    std::array<uint8_t, kBlocks * kBlock> order{};
    for (size_t i = 0; i < order.size(); ++i)
      order[i] = static_cast<uint8_t>(i % kLanes * 8 + i / kLanes);
    return order;
  }();

  explicit LineNibbles(const CodeTable& table) : values_(_mm512_loadu_ps(table.values.data())) {}

  BITROOF_INLINE std::array<Floats, 8> decode(const uint8_t* codes) const {
    std::array<Floats, 8> values;
    BITROOF_UNROLL
    for (size_t i = 0; i < 4; ++i) {
      __m512i bytes = _mm512_loadu_si512(codes + i);
      BITROOF_PIN(bytes);
      values[2 * i] = {_mm512_permutexvar_ps(bytes, values_)};
      values[2 * i + 1] = {_mm512_permutexvar_ps(_mm512_srli_epi32(bytes, 4), values_)};
    }
    return values;
  }

 private:
  __m512 values_;
};

using MaskedNibbles = void;

// What simd/tiny_fp8.h needs. Those that move bytes keep each within its 16.
BITROOF_INLINE Ints splat_bytes(char value) { return {_mm512_set1_epi8(value)}; }
BITROOF_INLINE Ints add_bytes(Ints a, Ints b) { return {_mm512_add_epi8(a.raw, b.raw)}; }
BITROOF_INLINE Ints min_bytes(Ints a, Ints b) { return {_mm512_min_epu8(a.raw, b.raw)}; }
BITROOF_INLINE Ints max_bytes(Ints a, Ints b) { return {_mm512_max_epu8(a.raw, b.raw)}; }
BITROOF_INLINE bool has_negative_byte(Ints a) { return _mm512_movepi8_mask(a.raw) != 0; }
BITROOF_INLINE Ints shuffle_bytes(Ints table, Ints index) {
  return {_mm512_shuffle_epi8(table.raw, index.raw)};
}
BITROOF_INLINE std::array<Ints, 2> interleave_bytes(Ints a, Ints b) {
  return {{{_mm512_unpacklo_epi8(a.raw, b.raw)}, {_mm512_unpackhi_epi8(a.raw, b.raw)}}};
}
BITROOF_INLINE Ints multiply_halves(Ints a, Ints b) { return {_mm512_mullo_epi16(a.raw, b.raw)}; }

template <bool kLookUp>
class WideCodes {
 public:
  explicit WideCodes(const CodeTable& table)
      : values_(table.values.data()),
        bits_(table.bits),
        spreader_(table.bits),
        mask_(_mm512_set1_epi32((1 << table.bits) - 1)),
        sign_(_mm512_set1_epi32(table.sign_bit)) {}

  BITROOF_INLINE Block decode(const uint8_t* codes) const {
    return {vector(codes), vector(codes + 2 * bits_)};
  }

 private:
  BITROOF_INLINE Floats vector(const uint8_t* codes) const {
    const __m512i code = _mm512_and_si512(spreader_.spread(codes), mask_);
    if constexpr (kLookUp) return {_mm512_i32gather_ps(code, values_, sizeof(float))};
    return {_mm512_cvtepi32_ps(_mm512_sub_epi32(_mm512_xor_si512(code, sign_), sign_))};
  }

  const float* values_;
  int64_t bits_;
  Spreader spreader_;
  __m512i mask_, sign_;
};

}  // namespace bitroof::cpu::BITROOF_ISA
