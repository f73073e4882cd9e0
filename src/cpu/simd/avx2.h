// The vector operations of simd/portable.h, in AVX2 with FMA and F16C.
#pragma once

#include "cpu/kernels/prelude.h"

namespace bitroof::cpu::BITROOF_ISA {

inline constexpr int kLanes = 8;
inline constexpr int kRegisters = 16;

struct Floats {
  __m256 raw;
};

using Block = std::array<Floats, kBlock / kLanes>;

BITROOF_INLINE Floats splat(float value) { return {_mm256_set1_ps(value)}; }
BITROOF_INLINE Floats operator+(Floats a, Floats b) { return {_mm256_add_ps(a.raw, b.raw)}; }
BITROOF_INLINE Floats operator-(Floats a, Floats b) { return {_mm256_sub_ps(a.raw, b.raw)}; }
BITROOF_INLINE Floats operator*(Floats a, Floats b) { return {_mm256_mul_ps(a.raw, b.raw)}; }
BITROOF_INLINE Floats mul_add(Floats a, Floats b, Floats c) {
  return {_mm256_fmadd_ps(a.raw, b.raw, c.raw)};
}

BITROOF_INLINE float sum_lanes(Floats a) {
  const __m128 four = _mm_add_ps(_mm256_castps256_ps128(a.raw), _mm256_extractf128_ps(a.raw, 1));
  const __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
  return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
}

template <int kDistance>
BITROOF_INLINE Floats swap_lanes(Floats a) {
  if constexpr (kDistance == 4) return {_mm256_permute2f128_ps(a.raw, a.raw, 1)};
  return {_mm256_shuffle_ps(a.raw, a.raw, kDistance == 1 ? 0xB1 : 0x4E)};
}

BITROOF_INLINE void transpose(std::array<Floats, kLanes>& square) {
  std::array<Floats, kLanes> quads;  // 4 × 4 transposes, within each half
  BITROOF_UNROLL
  for (int i = 0; i < kLanes; i += 4) {
    const __m256 low01 = _mm256_unpacklo_ps(square[i].raw, square[i + 1].raw);
    const __m256 high01 = _mm256_unpackhi_ps(square[i].raw, square[i + 1].raw);
    const __m256 low23 = _mm256_unpacklo_ps(square[i + 2].raw, square[i + 3].raw);
    const __m256 high23 = _mm256_unpackhi_ps(square[i + 2].raw, square[i + 3].raw);
    quads[i] = {_mm256_shuffle_ps(low01, low23, 0x44)};
    quads[i + 1] = {_mm256_shuffle_ps(low01, low23, 0xEE)};
    quads[i + 2] = {_mm256_shuffle_ps(high01, high23, 0x44)};
    quads[i + 3] = {_mm256_shuffle_ps(high01, high23, 0xEE)};
  }
  BITROOF_UNROLL
  for (int i = 0; i < 4; ++i) {
    square[i] = {_mm256_permute2f128_ps(quads[i].raw, quads[i + 4].raw, 0x20)};
    square[i + 4] = {_mm256_permute2f128_ps(quads[i].raw, quads[i + 4].raw, 0x31)};
  }
}

BITROOF_INLINE __m128i load_8_bytes(const void* source) {
  return _mm_loadl_epi64(static_cast<const __m128i*>(source));
}
BITROOF_INLINE __m128i load_16_bytes(const void* source) {
  return _mm_loadu_si128(static_cast<const __m128i*>(source));
}
BITROOF_INLINE __m256i repeat_16_bytes(const void* source) {
  return _mm256_broadcastsi128_si256(load_16_bytes(source));
}
BITROOF_INLINE Floats as_floats(__m256i bits) { return {_mm256_castsi256_ps(bits)}; }

BITROOF_INLINE Floats load_f32(const float* source) { return {_mm256_loadu_ps(source)}; }
BITROOF_INLINE Floats load_f16(const uint16_t* source) {
  return {_mm256_cvtph_ps(load_16_bytes(source))};
}
BITROOF_INLINE Floats load_bf16(const uint16_t* source) {
  return as_floats(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_16_bytes(source)), 16));
}

BITROOF_INLINE void store_f32(float* out, Floats a) { _mm256_storeu_ps(out, a.raw); }
BITROOF_INLINE void store_f16(uint16_t* out, Floats a) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(out),
                   _mm256_cvtps_ph(a.raw, _MM_FROUND_TO_NEAREST_INT));
}
BITROOF_INLINE void store_bf16(uint16_t* out, Floats a) {
  const __m256i bits = _mm256_castps_si256(a.raw);
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  const __m256i rounded = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7FFF)), odd);
  const __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(a.raw, a.raw, _CMP_UNORD_Q));
  const __m256i halves =
      _mm256_srli_epi32(_mm256_blendv_epi8(rounded, _mm256_set1_epi32(kFloatNan), is_nan), 16);
  _mm_storeu_si128(
      reinterpret_cast<__m128i*>(out),
      _mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
}

struct Ints {
  __m256i raw;
};

BITROOF_INLINE Ints as_ints(Floats a) { return {_mm256_castps_si256(a.raw)}; }
BITROOF_INLINE Floats as_floats(Ints a) { return {_mm256_castsi256_ps(a.raw)}; }
BITROOF_INLINE Floats to_floats(Ints a) { return {_mm256_cvtepi32_ps(a.raw)}; }
BITROOF_INLINE Ints splat_int(int32_t value) { return {_mm256_set1_epi32(value)}; }
BITROOF_INLINE Ints operator+(Ints a, Ints b) { return {_mm256_add_epi32(a.raw, b.raw)}; }
BITROOF_INLINE Ints operator-(Ints a, Ints b) { return {_mm256_sub_epi32(a.raw, b.raw)}; }
BITROOF_INLINE Ints operator&(Ints a, Ints b) { return {_mm256_and_si256(a.raw, b.raw)}; }
BITROOF_INLINE Ints operator^(Ints a, Ints b) { return {_mm256_xor_si256(a.raw, b.raw)}; }
BITROOF_INLINE Ints load_bytes(const void* source) {
  return {_mm256_loadu_si256(static_cast<const __m256i*>(source))};
}
template <int kBits>
BITROOF_INLINE Ints shift_left(Ints a) {
  return {_mm256_slli_epi32(a.raw, kBits)};
}
template <int kBits>
BITROOF_INLINE Ints shift_right(Ints a) {
  return {_mm256_srli_epi32(a.raw, kBits)};
}
BITROOF_INLINE Ints max(Ints a, Ints b) { return {_mm256_max_epi32(a.raw, b.raw)}; }
BITROOF_INLINE Floats max(Floats a, Floats b) { return {_mm256_max_ps(a.raw, b.raw)}; }
BITROOF_INLINE Floats min(Floats a, Floats b) { return {_mm256_min_ps(a.raw, b.raw)}; }
BITROOF_INLINE Floats operator/(Floats a, Floats b) { return {_mm256_div_ps(a.raw, b.raw)}; }
BITROOF_INLINE Ints greater(Floats a, Floats b) {
  return {_mm256_castps_si256(_mm256_cmp_ps(a.raw, b.raw, _CMP_GT_OQ))};
}
BITROOF_INLINE Floats permute(Floats table, Ints index) {
  return {_mm256_permutevar8x32_ps(table.raw, index.raw)};
}
BITROOF_INLINE Floats gather(const float* table, Ints index) {
  // The instruction is slower than these loads on Zen 3, and qemu 7.2 gets it wrong.
  alignas(32) std::array<int32_t, kLanes> at;
  _mm256_store_si256(reinterpret_cast<__m256i*>(at.data()), index.raw);
  BITROOF_SPILL(at);
  return {_mm256_setr_ps(table[at[0]], table[at[1]], table[at[2]], table[at[3]], table[at[4]],
                         table[at[5]], table[at[6]], table[at[7]])};
}

BITROOF_INLINE void store_low_bytes(uint8_t* out, const Block& block) {
  const Ints low = splat_int(0xFF);
  const __m256i quads = _mm256_packus_epi16(
      _mm256_packus_epi32((as_ints(block[0]) & low).raw, (as_ints(block[1]) & low).raw),
      _mm256_packus_epi32((as_ints(block[2]) & low).raw, (as_ints(block[3]) & low).raw));
  const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(out), _mm256_permutevar8x32_epi32(quads, order));
}

template <bool kSigned>
BITROOF_INLINE Floats widen_bytes(const uint8_t* codes) {
  const __m128i bytes = load_8_bytes(codes);
  return {_mm256_cvtepi32_ps(kSigned ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes))};
}

template <bool kSigned>
BITROOF_INLINE Block decode_bytes(const uint8_t* codes) {
  return {widen_bytes<kSigned>(codes), widen_bytes<kSigned>(codes + 8),
          widen_bytes<kSigned>(codes + 16), widen_bytes<kSigned>(codes + 24)};
}

// The conversion from f16 keeps subnormals even when the processor is told to flush them.
BITROOF_INLINE Block widen_f16(__m256i first, __m256i second) {
  return {{{_mm256_cvtph_ps(_mm256_castsi256_si128(first))},
           {_mm256_cvtph_ps(_mm256_extracti128_si256(first, 1))},
           {_mm256_cvtph_ps(_mm256_castsi256_si128(second))},
           {_mm256_cvtph_ps(_mm256_extracti128_si256(second, 1))}}};
}

// `fields` are signed codes times 128.
BITROOF_INLINE __m256i e4m3_as_f16(__m256i fields) {
  // The shift leaves a copy of the sign in bit 14, the top of f16's exponent. Adding one to the
  // magnitude flips that copy only for NaN, which is just when the bit should be set.
  const __m256i carried = _mm256_add_epi16(fields, _mm256_set1_epi16(0x80));
  return _mm256_xor_si256(fields, _mm256_and_si256(carried, _mm256_set1_epi16(0x4000)));
}

BITROOF_INLINE Block decode_e4m3(const uint8_t* codes) {
  return widen_f16(
      e4m3_as_f16(_mm256_slli_epi16(_mm256_cvtepi8_epi16(load_16_bytes(codes)), 7)),
      e4m3_as_f16(_mm256_slli_epi16(_mm256_cvtepi8_epi16(load_16_bytes(codes + 16)), 7)));
}

BITROOF_INLINE Block decode_e5m2(const uint8_t* codes) {
  const __m128i zero = _mm_setzero_si128();
  const __m128i first = load_16_bytes(codes);
  const __m128i second = load_16_bytes(codes + 16);
  return {{{_mm256_cvtph_ps(_mm_unpacklo_epi8(zero, first))},
           {_mm256_cvtph_ps(_mm_unpackhi_epi8(zero, first))},
           {_mm256_cvtph_ps(_mm_unpacklo_epi8(zero, second))},
           {_mm256_cvtph_ps(_mm_unpackhi_epi8(zero, second))}}};
}

BITROOF_INLINE __m256i lane_multiples(int step) {
  return _mm256_mullo_epi32(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7), _mm256_set1_epi32(step));
}

// Up to 3 bits, the table fits in a register.
template <int kBits, bool kExactInBf16>
class SmallTable {
 public:
  static constexpr Order kOrder = kNaturalOrder;

  explicit SmallTable(const CodeTable& table) : values_(_mm256_loadu_ps(table.values.data())) {}

  BITROOF_INLINE Block decode(const uint8_t* codes) const {
    return {look_up<0>(codes), look_up<1>(codes), look_up<2>(codes), look_up<3>(codes)};
  }

 private:
  template <int kVector>
  BITROOF_INLINE Floats look_up(const uint8_t* codes) const {
    constexpr int kByte = std::min(kVector * kBits, 4 * kBits - 4);
    constexpr int kSkip = 8 * (kVector * kBits - kByte);
    const __m256i index =
        _mm256_srlv_epi32(_mm256_set1_epi32(read_unaligned<int32_t>(codes + kByte)),
                          _mm256_setr_epi32(kSkip, kSkip + kBits, kSkip + 2 * kBits,
                                            kSkip + 3 * kBits, kSkip + 4 * kBits, kSkip + 5 * kBits,
                                            kSkip + 6 * kBits, kSkip + 7 * kBits));
    if constexpr (kBits == 3) return {_mm256_permutevar8x32_ps(values_, index)};
    return {_mm256_permutevar_ps(values_, index)};
  }

  __m256 values_;
};

// With 16 entries, each byte of the value is looked up on its own, for 32 codes at once.
template <bool kExactInBf16>
class SmallTable<4, kExactInBf16> {
 public:
  static constexpr Order kOrder = kExactInBf16
                                      ? Order{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15}
                                      : Order{0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15};

  explicit SmallTable(const CodeTable& table)
      : byte0_(repeat_16_bytes(table.planes[0].data())),
        byte1_(repeat_16_bytes(table.planes[1].data())),
        byte2_(repeat_16_bytes(table.planes[2].data())),
        byte3_(repeat_16_bytes(table.planes[3].data())) {}

  BITROOF_INLINE Block decode(const uint8_t* codes) const {
    // Even codes go to the low half of the register, odd codes to the high half.
    const __m256i index = _mm256_and_si256(
        _mm256_srlv_epi32(repeat_16_bytes(codes), _mm256_setr_epi32(0, 0, 0, 0, 4, 4, 4, 4)),
        _mm256_set1_epi8(0x0F));
    const __m256i byte2 = _mm256_shuffle_epi8(byte2_, index);
    const __m256i byte3 = _mm256_shuffle_epi8(byte3_, index);
    const __m256i first_tops = _mm256_unpacklo_epi8(byte2, byte3);
    const __m256i second_tops = _mm256_unpackhi_epi8(byte2, byte3);
    if constexpr (kExactInBf16) {
      const __m256i top = _mm256_set1_epi32(-0x10000);
      return {as_floats(_mm256_slli_epi32(first_tops, 16)),
              as_floats(_mm256_and_si256(first_tops, top)),
              as_floats(_mm256_slli_epi32(second_tops, 16)),
              as_floats(_mm256_and_si256(second_tops, top))};
    }
    const __m256i byte0 = _mm256_shuffle_epi8(byte0_, index);
    const __m256i byte1 = _mm256_shuffle_epi8(byte1_, index);
    const __m256i first_bottoms = _mm256_unpacklo_epi8(byte0, byte1);
    const __m256i second_bottoms = _mm256_unpackhi_epi8(byte0, byte1);
    return {as_floats(_mm256_unpacklo_epi16(first_bottoms, first_tops)),
            as_floats(_mm256_unpackhi_epi16(first_bottoms, first_tops)),
            as_floats(_mm256_unpacklo_epi16(second_bottoms, second_tops)),
            as_floats(_mm256_unpackhi_epi16(second_bottoms, second_tops))};
  }

 private:
  __m256i byte0_, byte1_, byte2_, byte3_;
};

// Unsigned 4-bit codes in two operations a vector, where a lookup takes two and a half on busier
// ports: each lane masks its code where it lies, and leaves the shift to its gain.
struct MaskedNibbles {
  static constexpr int64_t kBlocks = 1;
  static constexpr Order kOrder{0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15};
  static constexpr std::array<float, kLanes> kGains{1,       1,       0x1p-4F,  0x1p-4F,
                                                    0x1p-8F, 0x1p-8F, 0x1p-12F, 0x1p-12F};
  static constexpr int64_t kOverreach = 2;

  explicit MaskedNibbles(const CodeTable& /*table*/) {}

  static constexpr int64_t block_bytes() { return kBlock / 2; }

  static BITROOF_INLINE Block decode(const uint8_t* codes) {
    return {vector(codes), vector(codes + 2), vector(codes + 8), vector(codes + 10)};
  }

  static BITROOF_INLINE Floats vector(const uint8_t* codes) {
    const __m256i masks = _mm256_setr_epi32(0xF, 0xF, 0xF0, 0xF0, 0xF00, 0xF00, 0xF000, 0xF000);
    const __m256i words = _mm256_set1_epi64x(read_unaligned<int64_t>(codes));
    return {_mm256_cvtepi32_ps(_mm256_and_si256(words, masks))};
  }
};

using LineNibbles = void;

// What simd/tiny_fp8.h needs. Those that move bytes keep each within its 16.
BITROOF_INLINE Ints splat_bytes(char value) { return {_mm256_set1_epi8(value)}; }
BITROOF_INLINE Ints add_bytes(Ints a, Ints b) { return {_mm256_add_epi8(a.raw, b.raw)}; }
BITROOF_INLINE Ints min_bytes(Ints a, Ints b) { return {_mm256_min_epu8(a.raw, b.raw)}; }
BITROOF_INLINE Ints max_bytes(Ints a, Ints b) { return {_mm256_max_epu8(a.raw, b.raw)}; }
BITROOF_INLINE bool has_negative_byte(Ints a) { return _mm256_movemask_epi8(a.raw) != 0; }
BITROOF_INLINE Ints shuffle_bytes(Ints table, Ints index) {
  return {_mm256_shuffle_epi8(table.raw, index.raw)};
}
BITROOF_INLINE std::array<Ints, 2> interleave_bytes(Ints a, Ints b) {
  return {{{_mm256_unpacklo_epi8(a.raw, b.raw)}, {_mm256_unpackhi_epi8(a.raw, b.raw)}}};
}
BITROOF_INLINE Ints multiply_halves(Ints a, Ints b) { return {_mm256_mullo_epi16(a.raw, b.raw)}; }

template <bool kLookUp>
class WideCodes {
 public:
  explicit WideCodes(const CodeTable& table)
      : values_(table.values.data()),
        bits_(table.bits),
        // Each lane takes the byte that its code starts in, and the next.
        spread_(
            _mm256_add_epi32(_mm256_mullo_epi32(_mm256_srli_epi32(lane_multiples(table.bits), 3),
                                                _mm256_set1_epi32(0x0101)),
                             _mm256_set1_epi32(0x0100))),
        skip_(_mm256_and_si256(lane_multiples(table.bits), _mm256_set1_epi32(7))),
        mask_(_mm256_set1_epi32((1 << table.bits) - 1)),
        sign_(_mm256_set1_epi32(table.sign_bit)) {}

  BITROOF_INLINE Block decode(const uint8_t* codes) const {
    return {vector(codes), vector(codes + bits_), vector(codes + 2 * bits_),
            vector(codes + 3 * bits_)};
  }

 private:
  BITROOF_INLINE Floats vector(const uint8_t* codes) const {
    if constexpr (kLookUp) {
      // On Zen 3, a gather takes a third longer than these plain loads.
      const auto word = read_unaligned<uint64_t>(codes);
      const auto at = [&](int i) { return values_[word >> (i * bits_) & ((1U << bits_) - 1)]; };
      return {_mm256_setr_ps(at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7))};
    }
    const __m256i windows = _mm256_shuffle_epi8(repeat_16_bytes(codes), spread_);
    const __m256i code = _mm256_and_si256(_mm256_srlv_epi32(windows, skip_), mask_);
    return {_mm256_cvtepi32_ps(_mm256_sub_epi32(_mm256_xor_si256(code, sign_), sign_))};
  }

  const float* values_;
  int64_t bits_;
  __m256i spread_, skip_, mask_, sign_;
};

}  // namespace bitroof::cpu::BITROOF_ISA
