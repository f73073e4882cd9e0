// Decoders that look codes up in shared memory, and so serve any code type.
#pragma once

#include "cuda/decoders/code_unit.cuh"
#include "cuda/decoders/decoder.cuh"

namespace bitroof::cuda {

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
    float value = w.code_type == BITROOF_CODE_TABLE ? to_float(w.table.dtype, own_entry)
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
      out.pairs[j] = kBits == 4
                         ? look_up(codes.words[j], own_bits)
                         : look_up(fields(codes.words, kBits * j / 4, own_bits), kBits * j % 4 * 8);
    }
    return out;
  }

  BITROOF_DEVICE uint32_t pair_of(const uint32_t* words, int index) const {
    const int bit = 2 * kBits * index;
    return look_up(fields(words, bit / 32, bit % 8), bit % 32 / 8 * 8);
  }

  // A word of the stream, shifted right, with one pair's bits left in each byte.
  static BITROOF_DEVICE uint32_t fields(const uint32_t* words, int word, int shift) {
    return __funnelshift_r(words[word], words[word + 1 < kBits ? word + 1 : word], shift) &
           (kValues * kValues - 1) * 0x01010101U;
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

// One lookup a weight.
template <class T>
struct Decoder<T, Codes::kLookupAnyWidth> : LookupDecoder, AnyWidthReader {
  BITROOF_DEVICE explicit Decoder(const Weight& w) : AnyWidthReader(w) {}

  BITROOF_DEVICE void prepare(const Weight& w, uint32_t table, int threads) {
    unit = code_unit<T>(w);
    largest = largest_code_value(w) / unit;
    fill(table, threads, 1 << bits,
         [&](int code) { return Pairs<T>::both(code_value(w, code) / unit); });
  }

  BITROOF_DEVICE Unit decode(Unit codes) const {
    const auto look_up = [&](uint32_t code) {
      return ptx::shared_at<uint32_t>((code & ((1U << bits) - 1)) * kEntryBytes + own_copy);
    };
    for (uint32_t& pair : codes.pairs)
      pair = ptx::permute(look_up(pair), look_up(pair >> bits), 0x5410);
    return codes;
  }
};

}  // namespace bitroof::cuda
