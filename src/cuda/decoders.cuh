// Decoders: from codes in shared memory, as the checkpoint packs them, to tensor-core operands.
//
// They work on units of 32 weights of one row, which fill exactly `bits` words. Lane t of a quad
// gets weights 8j + 2t and 8j + 2t + 1 in register j: the A operand's own order, so x needs no
// shuffling. All four lanes read the whole unit, which shared memory broadcasts.
//
// A decoder is constructed after the wait for the previous kernel; then the whole block calls
// prepare() and synchronizes. decode() gives value / unit + offset.
#pragma once

#include "cuda/instances.h"
#include "cuda/pairs.cuh"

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
  float offset = 0;
  float unit = 1;
  float largest = 0;  // finite |value / unit|

  BITROOF_DEVICE void prepare(const Weight& /*w*/, uint32_t /*table*/) {}
};

// Integers are written into the mantissa of this power of two, whose last place is 1.
template <class T>
inline constexpr float kIntegerBase = kIsBf16<T> ? 128.0F : 1024.0F;

template <class T, Codes kCodes>
struct Decoder;

template <class T>
struct Decoder<T, Codes::kInt4> : DecoderBase {
  static constexpr bool kHasOffset = true;
  uint32_t offset_pair;
  uint32_t own_bytes = 0x40 + 0x11 * lane_in_quad();

  BITROOF_DEVICE explicit Decoder(const Weight& w) {
    // Flipping the sign bit of a signed code adds 8, so the offset is also the mask to flip.
    offset = kIntegerBase<T> + (w.code_type == BITROOF_CODE_SIGNED ? 8.0F : 0.0F);
    offset_pair = Pairs<T>::both(offset);
    largest = 15;
  }

  template <class Row>
  BITROOF_DEVICE Unit decode(Row row, int index) const {
    const auto words = row.template read<uint4>(16 * index);
    const uint32_t bytes[2] = {ptx::permute(words.x, words.y, own_bytes),
                               ptx::permute(words.z, words.w, own_bytes)};
    Unit out;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      // byte · 0x1001 has the low nibble at bit 0 and the high one at bit 16.
      const uint32_t spread = __dp2a_lo(0x1001U << 16 * (j % 2), bytes[j / 2], 0U);
      out.pairs[j] = ptx::mask_and_flip(spread, 0x000F000F, offset_pair);
    }
    return out;
  }
};

// Self::convert(low, high) picks this lane's two codes from eight.
template <class Self>
struct ByteDecoder : DecoderBase {
  // Permutation selectors: `pattern` as lane 0 would write it.
  static BITROOF_DEVICE uint32_t selector(uint32_t pattern) {
    return pattern + 0x2222 * lane_in_quad();
  }

  template <class Row>
  BITROOF_DEVICE Unit decode(Row row, int index) const {
    const auto& self = static_cast<const Self&>(*this);
    const auto first = row.template read<uint4>(32 * index);
    const auto second = row.template read<uint4>(32 * index + 16);
    return {self.convert(first.x, first.y), self.convert(first.z, first.w),
            self.convert(second.x, second.y), self.convert(second.z, second.w)};
  }
};

template <class T>
struct Decoder<T, Codes::kInt8> : ByteDecoder<Decoder<T, Codes::kInt8>> {
  static constexpr bool kHasOffset = !kIsBf16<T>;
  uint32_t doubled = this->selector(0x1100);

  BITROOF_DEVICE explicit Decoder(const Weight& /*w*/) {
    this->offset = kHasOffset ? kIntegerBase<T> + 128 : 0;
    this->largest = 128;
  }

  BITROOF_DEVICE uint32_t convert(uint32_t low, uint32_t high) const {
    const uint32_t codes = ptx::permute(low, high, doubled);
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
  uint32_t own_bytes = this->selector(kInHardware ? 0x0010 : 0x9180);

  BITROOF_DEVICE explicit Decoder(const Weight& /*w*/) { this->largest = 448; }

  BITROOF_DEVICE uint32_t convert(uint32_t low, uint32_t high) const {
    using P = Pairs<T>;
    const uint32_t codes = ptx::permute(low, high, own_bytes);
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
  uint32_t doubled = this->selector(0x1100);

  BITROOF_DEVICE explicit Decoder(const Weight& /*w*/) { this->largest = 57344; }

  BITROOF_DEVICE uint32_t convert(uint32_t low, uint32_t high) const {
    const uint32_t halves = ptx::permute(low, high, doubled) & 0xFF00FF00;
    if constexpr (kIsBf16<T>) {
      const float2 values = __half22float2(bit_cast<__half2>(halves));
      return ptx::permute(bit_cast<uint32_t>(values.x), bit_cast<uint32_t>(values.y), 0x7632);
    } else {
      return halves;
    }
  }
};

BITROOF_DEVICE float finite_magnitude(float value) { return isinf(value) ? 0.0F : fabsf(value); }

// The largest finite |value| of any code. The whole warp calls it.
BITROOF_DEVICE float largest_code_value(const Weight& w) {
  float largest = 0;
  for (int code = lane_index(); code < 1 << w.bits; code += kWarpSize) {
    largest = fmaxf(largest, finite_magnitude(code_value(w, code)));
  }
  return max_over_lanes<kWarpSize>(largest);
}

// A table of 32-bit entries with one copy in each bank, so that lookups never conflict.
struct LookupDecoder : DecoderBase {
  static constexpr int kEntryBytes = 4 * kWarpSize;
  uint32_t own_copy = 0;

  // Integers and FP8 are exact as they are. A table is scaled to fit f16's range, with its largest
  // value on a power of two, which leaves a table of two opposite values exact.
  BITROOF_DEVICE void choose_unit(const Weight& w, float largest_value) {
    constexpr float kTableTop = 256;
    const bool rescale = w.code_type == BITROOF_CODE_TABLE && largest_value > 0x1p-100F;
    unit = rescale ? largest_value / kTableTop : 1.0F;
    largest = rescale ? kTableTop : largest_value;
  }

  template <class EntryOf>
  BITROOF_DEVICE void fill(uint32_t table, int entries, EntryOf entry_of) {
    constexpr int kPiecesPerEntry = kEntryBytes / 16;
    own_copy = table + 4 * lane_index();
    for (int piece = threadIdx.x; piece < entries * kPiecesPerEntry; piece += blockDim.x) {
      const uint32_t entry = entry_of(piece / kPiecesPerEntry);
      ptx::shared_at<uint4>(table + 16 * piece) = {entry, entry, entry, entry};
    }
  }
};

// Each entry holds two weights, so a pair costs one address and one load.
template <class T, int kBits>
struct PairLookupDecoder : LookupDecoder {
  static constexpr int kValues = 1 << kBits;
  uint32_t own_entry = 0;  // loaded early, so that its latency overlaps the first copies

  BITROOF_DEVICE explicit PairLookupDecoder(const Weight& w) {
    if (w.code_type != BITROOF_CODE_TABLE) return;
    own_entry = load_raw(w.table.data, w.table.dtype, lane_index() % kValues * w.table.stride);
  }

  BITROOF_DEVICE void prepare(const Weight& w, uint32_t table) {
    float value = w.code_type == BITROOF_CODE_TABLE ? to_float(w.table.dtype, own_entry)
                                                    : integer_value(w, lane_index() % kValues);
    choose_unit(w, max_over_lanes<kValues>(fabsf(value)));
    value = __fdividef(value, unit);
    fill(table, kValues * kValues, [&](int codes) {
      return Pairs<T>::make(__shfl_sync(kAllLanes, value, codes % kValues),
                            __shfl_sync(kAllLanes, value, codes / kValues));
    });
  }

  template <class Row>
  BITROOF_DEVICE Unit decode(Row row, int index) const {
    uint32_t words[kBits];
    if constexpr (kBits == 3) {
#pragma unroll
      for (int i = 0; i < kBits; ++i) {
        // Whole 16-byte pieces, which neighbouring units share, take fewer loads than words.
        const int word = kBits * index + i;
        const auto piece = row.template read<uint4>(word / 4 * 16);
        const uint32_t parts[4] = {piece.x, piece.y, piece.z, piece.w};
        words[i] = parts[word % 4];
      }
    } else {
      using Words = std::conditional_t<kBits == 4, uint4, uint2>;
      const auto loaded = row.template read<Words>(4 * kBits * index);
      memcpy(words, &loaded, sizeof(words));
    }
    // Bring this lane's pair j to byte kBits · j. At 4 bits, the dot product can pick it instead.
    const int own_bits = 2 * kBits * lane_in_quad();
    if constexpr (kBits < 4) {
#pragma unroll
      for (int i = 0; i < kBits; ++i) {
        words[i] = __funnelshift_r(words[i], words[i + 1 < kBits ? i + 1 : i], own_bits) &
                   (kValues * kValues - 1) * 0x01010101U;
      }
    }
    Unit out;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const uint32_t pick = uint32_t{kEntryBytes} << (kBits == 4 ? own_bits : kBits * j % 4 * 8);
      out.pairs[j] = ptx::shared_at<uint32_t>(__dp4a(words[kBits * j / 4], pick, own_copy));
    }
    return out;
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

// One lookup a weight, with the width a run-time value. Reads up to a word past the unit.
template <class T>
struct Decoder<T, Codes::kLookupAnyWidth> : LookupDecoder {
  int bits;

  BITROOF_DEVICE explicit Decoder(const Weight& w) : bits(w.bits) {}

  BITROOF_DEVICE void prepare(const Weight& w, uint32_t table) {
    choose_unit(w, largest_code_value(w));
    fill(table, 1 << bits, [&](int code) { return Pairs<T>::both(code_value(w, code) / unit); });
  }

  BITROOF_DEVICE Unit decode(SharedRow<false> row, int index) const {
    const uint32_t mask = (1U << bits) - 1;
    const auto look_up = [&](uint32_t code) {
      return ptx::shared_at<uint32_t>((code & mask) * kEntryBytes + own_copy);
    };
    Unit out;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int bit = (8 * j + 2 * lane_in_quad()) * bits;
      const int word = 4 * (index * bits + bit / 32);
      const uint32_t codes =
          __funnelshift_r(row.read<uint32_t>(word), row.read<uint32_t>(word + 4), bit);
      out.pairs[j] = ptx::permute(look_up(codes), look_up(codes >> bits), 0x5410);
    }
    return out;
  }
};

// value / unit, exactly.
template <class T, Codes kCodes, class Row>
BITROOF_DEVICE Unit decode_values(const Decoder<T, kCodes>& decoder, Row row, int index) {
  Unit unit = decoder.decode(row, index);
  if constexpr (Decoder<T, kCodes>::kHasOffset) {
    for (uint32_t& pair : unit.pairs) pair = Pairs<T>::subtract(pair, Pairs<T>::both(decoder.offset));
  }
  return unit;
}

}  // namespace bitroof::cuda
