// Decoders: from codes in shared memory, as the checkpoint packs them, to tensor-core operands.
//
// They work on units of 32 weights of one row, which fill exactly `bits` words. Lane t of a quad
// gets weights 8j + 2t and 8j + 2t + 1 in register j: the A operand's own order, so x needs no
// shuffling. All four lanes read the whole unit, which shared memory broadcasts.
//
// After the wait for the previous kernel, request() starts any loads; then the block's first
// `threads` threads call prepare() and synchronize. decode(read(row, index)) gives value / unit + offset; the two steps
// are apart so that a kernel can read ahead. pair_of(words, i) gives the same for pair i of codes
// that a lane has to itself, which is cheaper if the kernel can give it the matching inputs.
#pragma once

#include "cuda/code_unit.cuh"
#include "cuda/instances.h"

namespace bitroof::cuda {

inline constexpr int kUnitWeights = 32;

struct Unit {
  uint32_t pairs[4];
};

// A row of codes in shared memory. A swizzled row's address already has its pattern in it.
template <bool kSwizzled>
struct SharedRow {
  uint32_t address;

  template <class Value>
  BITROOF_DEVICE Value read(int offset) const {
    return ptx::shared_at<Value>(kSwizzled ? address ^ offset : address + offset);
  }
};

struct DecoderBase {
  static constexpr bool kHasOffset = false;
  // Whether the offset is so near the codes that taking offset · Σx from the sums, instead, loses
  // nothing that T could hold. That spares a third of the decoding.
  static constexpr bool kOffsetIsSmall = false;
  float offset = 0;
  float unit = 1;
  float largest = 0;  // finite |value / unit|

  BITROOF_DEVICE void request(const Weight& /*w*/) {}
  BITROOF_DEVICE void prepare(const Weight& /*w*/, uint32_t /*table*/, int /*threads*/) {}
};

template <class T, Codes kCodes>
struct Decoder;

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
    offset = static_cast<float>((kIsBf16<T> ? 128 : 1024) >> kPlace) + (w.code_type == BITROOF_CODE_SIGNED ? largest / 2 : 0.0F);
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

// Self::convert turns two codes, arranged by the permutation Self::kPattern, into their values.
template <class Self>
struct ByteDecoder : DecoderBase {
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
    const auto own = [&](uint32_t low, uint32_t high) { return Self::convert(ptx::permute(low, high, own_selector)); };
    const auto& [first, second] = bytes;
    return {own(first.x, first.y), own(first.z, first.w), own(second.x, second.y), own(second.z, second.w)};
  }

  BITROOF_DEVICE uint32_t pair_of(const uint32_t* words, int index) const {
    return Self::convert(ptx::permute(words[index / 2], 0, selector(index % 2)));
  }
};

template <class T>
struct Decoder<T, Codes::kInt8> : ByteDecoder<Decoder<T, Codes::kInt8>> {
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
struct Decoder<T, Codes::kE4m3> : ByteDecoder<Decoder<T, Codes::kE4m3>> {
  static constexpr bool kInHardware = ptx::kConvertsFp8 && !kIsBf16<T>;
  static constexpr uint32_t kPattern = kInHardware ? 0x0010 : 0x9180;

  BITROOF_DEVICE explicit Decoder(const Weight& /*w*/) { this->largest = 448; }

  static BITROOF_DEVICE uint32_t convert(uint32_t codes) {
    using P = Pairs<T>;
    if constexpr (kInHardware) {
      return ptx::e4m3_pair_to_f16(static_cast<uint16_t>(codes));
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
struct Decoder<T, Codes::kE5m2> : ByteDecoder<Decoder<T, Codes::kE5m2>> {
  static constexpr uint32_t kPattern = 0x1100;

  BITROOF_DEVICE explicit Decoder(const Weight& /*w*/) { this->largest = 57344; }

  static BITROOF_DEVICE uint32_t convert(uint32_t codes) {
    const uint32_t halves = codes & 0xFF00FF00;
    if constexpr (kIsBf16<T>) {
      const float2 values = __half22float2(bit_cast<__half2>(halves));
      return ptx::permute(bit_cast<uint32_t>(values.x), bit_cast<uint32_t>(values.y), 0x7632);
    } else {
      return halves;
    }
  }
};

// A table of 32-bit entries with one copy in each bank, so that lookups never conflict.
struct LookupDecoder : DecoderBase {
  static constexpr int kEntryBytes = 4 * kWarpSize;
  uint32_t own_copy = 0;

  template <class EntryOf>
  BITROOF_DEVICE void fill(uint32_t table, int threads, int entries, EntryOf entry_of) {
    constexpr int kPiecesPerEntry = kEntryBytes / 16;
    own_copy = kept(table + 4 * lane_index());
    for (int piece = threadIdx.x; piece < entries * kPiecesPerEntry; piece += threads) {
      const uint32_t entry = entry_of(piece / kPiecesPerEntry);
      ptx::shared_at<uint4>(table + 16 * piece) = {entry, entry, entry, entry};
    }
  }
};

// Each entry holds two weights, so a pair costs one address and one load.
template <class T, int kBits>
struct PairLookupDecoder : LookupDecoder {
  static constexpr int kValues = 1 << kBits;
  int own_bits = kept(2 * kBits * lane_in_quad());
  uint32_t own_entry = 0;  // loaded early, so that its latency overlaps the first copies

  BITROOF_DEVICE explicit PairLookupDecoder(const Weight& /*w*/) {}

  BITROOF_DEVICE void request(const Weight& w) {
    if (w.code_type != BITROOF_CODE_TABLE) return;
    own_entry = load_raw(w.table.data, w.table.dtype, lane_index() % kValues * w.table.stride);
  }

  BITROOF_DEVICE void prepare(const Weight& w, uint32_t table, int threads) {
    float value = w.code_type == BITROOF_CODE_TABLE ? to_wide_float(w.table.dtype, own_entry)
                                                    : integer_value(w, lane_index() % kValues);
    largest = kValues;
    if (w.code_type == BITROOF_CODE_TABLE) {
      unit = small_table_unit<T>(value, kValues);
      largest = kTableTop;
      value /= unit;
    }
    fill(table, threads, kValues * kValues, [&](int codes) {
      return Pairs<T>::make(__shfl_sync(kAllLanes, value, codes % kValues),
                            __shfl_sync(kAllLanes, value, codes / kValues));
    });
  }

  struct Words {
    uint32_t words[kBits];
  };

  template <class Row>
  BITROOF_DEVICE Words read(Row row, int index) const {
    Words codes;
    if constexpr (kBits == 3) {
#pragma unroll
      for (int i = 0; i < kBits; ++i) {
        // Whole 16-byte pieces, which neighbouring units share, take fewer loads than words.
        const int word = kBits * index + i;
        const auto piece = row.template read<uint4>(word / 4 * 16);
        const uint32_t parts[4] = {piece.x, piece.y, piece.z, piece.w};
        codes.words[i] = parts[word % 4];
      }
    } else {
      using Vector = std::conditional_t<kBits == 4, uint4, uint2>;
      codes = bit_cast<Words>(row.template read<Vector>(4 * kBits * index));
    }
    return codes;
  }

  BITROOF_DEVICE Unit decode(Words codes) const {
    // Shifted by own_bits, this lane's pair j is in byte kBits · j. At 4 bits no shift is needed.
    Unit out;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      out.pairs[j] = kBits == 4 ? look_up(codes.words[j], own_bits) : look_up(fields(codes.words, kBits * j / 4, own_bits), kBits * j % 4 * 8);
    }
    return out;
  }

  BITROOF_DEVICE uint32_t pair_of(const uint32_t* words, int index) const {
    const int bit = 2 * kBits * index;
    return look_up(fields(words, bit / 32, bit % 8), bit % 32 / 8 * 8);
  }

  // A word of the stream, shifted right, with one pair's bits left in each byte.
  static BITROOF_DEVICE uint32_t fields(const uint32_t* words, int word, int shift) {
    return __funnelshift_r(words[word], words[word + 1 < kBits ? word + 1 : word], shift) & (kValues * kValues - 1) * 0x01010101U;
  }

  // One dot product picks the byte at `bit`, scales it and adds the table's address.
  BITROOF_DEVICE uint32_t look_up(uint32_t bytes, int bit) const {
    return ptx::shared_at<uint32_t>(__dp4a(bytes, uint32_t{kEntryBytes} << bit, own_copy));
  }
};

template <class T>
struct Decoder<T, Codes::kLookup2> : PairLookupDecoder<T, 2> {
  using PairLookupDecoder<T, 2>::PairLookupDecoder;
};

template <class T>
struct Decoder<T, Codes::kLookup3> : PairLookupDecoder<T, 3> {
  using PairLookupDecoder<T, 3>::PairLookupDecoder;
};

template <class T>
struct Decoder<T, Codes::kLookup4> : PairLookupDecoder<T, 4> {
  using PairLookupDecoder<T, 4>::PairLookupDecoder;
};

// For the decoders whose width is a run-time value. Reads up to a word past the unit.
class AnyWidthReader {
 public:
  BITROOF_DEVICE explicit AnyWidthReader(const Weight& w) : bits(w.bits) {}

  // Each register begins with a pair's two codes.
  BITROOF_DEVICE Unit read(SharedRow<false> row, int index) const {
    Unit codes;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const uint32_t bit = (8 * j + 2 * lane_in_quad()) * bits;
      const int word = 4 * (index * bits + static_cast<int>(bit / 32));
      codes.pairs[j] = __funnelshift_r(row.read<uint32_t>(word), row.read<uint32_t>(word + 4), bit);
    }
    return codes;
  }

 protected:
  int bits;
};

// Integers of up to 7 bits go into the mantissa of the power of two whose last place is 1.
template <class T>
struct Decoder<T, Codes::kIntAnyWidth> : DecoderBase, AnyWidthReader {
  static constexpr bool kHasOffset = true;
  uint32_t mask, offset_pair;

  BITROOF_DEVICE explicit Decoder(const Weight& w) : AnyWidthReader(w) {
    largest = static_cast<float>(1 << bits);
    offset = (kIsBf16<T> ? 128.0F : 1024.0F) + (w.code_type == BITROOF_CODE_SIGNED ? largest / 2 : 0.0F);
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

// One lookup a weight.
template <class T>
struct Decoder<T, Codes::kLookupAnyWidth> : LookupDecoder, AnyWidthReader {
  BITROOF_DEVICE explicit Decoder(const Weight& w) : AnyWidthReader(w) {}

  BITROOF_DEVICE void prepare(const Weight& w, uint32_t table, int threads) {
    unit = code_unit<T>(w);
    largest = largest_code_value(w) / unit;
    fill(table, threads, 1 << bits, [&](int code) { return Pairs<T>::both(code_value(w, code) / unit); });
  }

  BITROOF_DEVICE Unit decode(Unit codes) const {
    const auto look_up = [&](uint32_t code) {
      return ptx::shared_at<uint32_t>((code & ((1U << bits) - 1)) * kEntryBytes + own_copy);
    };
    for (uint32_t& pair : codes.pairs) pair = ptx::permute(look_up(pair), look_up(pair >> bits), 0x5410);
    return codes;
  }
};

template <class T, Codes kCodes>
BITROOF_DEVICE uint32_t without_offset(const Decoder<T, kCodes>& decoder, uint32_t pair) {
  return Decoder<T, kCodes>::kHasOffset ? Pairs<T>::subtract(pair, Pairs<T>::both(decoder.offset)) : pair;
}

}  // namespace bitroof::cuda
