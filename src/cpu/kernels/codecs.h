// One codec for each CodecKind: from a block of codes to their values.
#pragma once

#include "cpu/kernels/convert.h"

namespace bitroof::cpu::BITROOF_ISA {

// What each lane of a decoded vector is still to be multiplied by: a power of two.
using Gains = std::array<float, kLanes>;

constexpr Gains uniform_gains(float gain) {
  Gains gains{};
  gains.fill(gain);
  return gains;
}

struct CodecDefaults {
  static constexpr int64_t kBlocks = 1;  // decoded at a time
  static constexpr Order kOrder = kNaturalOrder;
  static constexpr Gains kGains = uniform_gains(1);
  static constexpr int64_t kOverreach = 0;  // bytes read past the block
};

// Whether the codec has met a code that it cannot decode.
template <class Codec>
BITROOF_INLINE bool has_failed(const Codec& codec) {
  if constexpr (requires { codec.has_failed(); }) return codec.has_failed();
  return false;
}

template <CodecKind kKind>
struct ByteCodec : CodecDefaults {
  static constexpr Gains kGains = uniform_gains(kKind == CodecKind::kE4m3 ? 256 : 1);

  explicit ByteCodec(const CodeTable& /*table*/) {}

  static constexpr int64_t block_bytes() { return kBlock; }

  BITROOF_INLINE Block decode(const uint8_t* codes) const {
    if constexpr (kKind == CodecKind::kE4m3) return decode_e4m3(codes);
    if constexpr (kKind == CodecKind::kE5m2) return decode_e5m2(codes);
    return decode_bytes<kKind == CodecKind::kInt8>(codes);
  }
};

inline constexpr bool kHasTinyFp8 = !std::is_void_v<TinyFp8<3>>;

// A codec that decodes kBlocks blocks at a time, and permutes them as one.
template <class Core, int kBits>
struct LongCodec : CodecDefaults, Core {
  using Core::kBlocks;
  using Core::kOrder;
  using Core::kOverreach;

  explicit LongCodec(const CodeTable& table) : Core(table) {}

  static constexpr int64_t block_bytes() { return kBlock / 8 * kBits; }
};

// Whether neither a row nor a group ends within the blocks that a codec decodes together.
template <class Codec>
bool fits(const Weight& w) {
  constexpr int64_t kCodes = Codec::kBlocks * kBlock;
  return Codec::kBlocks == 1 ||
         (w.k % kCodes == 0 && (!is_grouped(w) || w.scale.group_cols % kCodes == 0));
}

// The codec for FP8 in a kernel that multiplies x by unscaled values.
template <CodecKind kKind>
using QuickFp8 =
    std::conditional_t<kHasTinyFp8, LongCodec<TinyFp8<kKind == CodecKind::kE4m3 ? 3 : 2>, 8>,
                       ByteCodec<kKind>>;

// Chooses that codec if it can. The kernel must then heed input_gain() and has_failed().
inline void use_quick_fp8(const Weight& w, CodeTable& table) {
  if (!kHasTinyFp8 || !fits<QuickFp8<CodecKind::kE4m3>>(w)) return;
  if (table.kind == CodecKind::kE4m3) table.kind = CodecKind::kTinyE4m3;
  if (table.kind == CodecKind::kE5m2) table.kind = CodecKind::kTinyE5m2;
}

template <int kWidth, bool kExactInBf16 = false>
struct TableCodec : CodecDefaults, SmallTable<kWidth, kExactInBf16> {
  static constexpr Order kOrder = SmallTable<kWidth, kExactInBf16>::kOrder;
  static constexpr int64_t kOverreach = [] {
    using Table = SmallTable<kWidth, kExactInBf16>;
    if constexpr (requires { Table::kOverreach; }) return Table::kOverreach;
    return int64_t{0};
  }();

  explicit TableCodec(const CodeTable& table) : SmallTable<kWidth, kExactInBf16>(table) {}

  static constexpr int64_t block_bytes() { return kBlock / 8 * kWidth; }
};

template <bool kLookUp>
class WideCodec : public CodecDefaults, public WideCodes<kLookUp> {
 public:
  static constexpr int64_t kOverreach = 16;

  explicit WideCodec(const CodeTable& table) : WideCodes<kLookUp>(table), bits_(table.bits) {}

  int64_t block_bytes() const { return kBlock / 8 * bits_; }

 private:
  int64_t bits_;
};

// Calls visit(std::type_identity<Codec>).
template <class Visitor>
void with_codec(CodecKind kind, const Visitor& visit) {
  using std::type_identity;
  switch (kind) {
    case CodecKind::kInt8: return visit(type_identity<ByteCodec<CodecKind::kInt8>>{});
    case CodecKind::kUint8: return visit(type_identity<ByteCodec<CodecKind::kUint8>>{});
    case CodecKind::kE4m3: return visit(type_identity<ByteCodec<CodecKind::kE4m3>>{});
    case CodecKind::kE5m2: return visit(type_identity<ByteCodec<CodecKind::kE5m2>>{});
    case CodecKind::kTinyE4m3: return visit(type_identity<QuickFp8<CodecKind::kE4m3>>{});
    case CodecKind::kTinyE5m2: return visit(type_identity<QuickFp8<CodecKind::kE5m2>>{});
    case CodecKind::kTable1: return visit(type_identity<TableCodec<1>>{});
    case CodecKind::kTable2: return visit(type_identity<TableCodec<2>>{});
    case CodecKind::kTable3: return visit(type_identity<TableCodec<3>>{});
    case CodecKind::kTable4: return visit(type_identity<TableCodec<4>>{});
    case CodecKind::kTable4Bf16: return visit(type_identity<TableCodec<4, true>>{});
    case CodecKind::kWideInteger: return visit(type_identity<WideCodec<false>>{});
    case CodecKind::kWideTable: return visit(type_identity<WideCodec<true>>{});
  }
}

enum class Into : uint8_t { kSlots, kColumns };

// Permutes whole blocks between the order of W's columns and that of the codec's slots.
template <class Codec, Into kInto>
void reorder(float* values, int64_t count) {
  if constexpr (!std::is_sorted(Codec::kOrder.begin(), Codec::kOrder.end())) {
    constexpr int kSlots = Codec::kOrder.size();
    for (float* part = values; part < values + count; part += kSlots) {
      std::array<float, kSlots> old;
      BITROOF_UNROLL
      for (int i = 0; i < kSlots; ++i) old[i] = part[i];
      BITROOF_UNROLL
      for (int i = 0; i < kSlots; ++i) {
        if constexpr (kInto == Into::kSlots) {
          part[i] = old[Codec::kOrder[i]];
        } else {
          part[Codec::kOrder[i]] = old[i];
        }
      }
    }
  }
}

template <Into kInto>
void reorder(CodecKind kind, float* values, int64_t count) {
  with_codec(kind,
             [&]<class Codec>(std::type_identity<Codec>) { reorder<Codec, kInto>(values, count); });
}

// x[m, k .. k + count), padded with zeros to whole blocks.
inline void load_blocks(const Matrix& x, int64_t m, int64_t k, int64_t count, float* out) {
  load_floats(x, m, k, count, out);
  std::fill(out + count, out + round_up(count, kBlock), 0.0F);
}

// The same, in the codec's order.
inline BITROOF_NOINLINE void load_slots(const Matrix& x, CodecKind kind, int64_t m, int64_t k,
                                        int64_t count, float* out) {
  load_blocks(x, m, k, count, out);
  reorder<Into::kSlots>(kind, out, count);
}

}  // namespace bitroof::cpu::BITROOF_ISA
