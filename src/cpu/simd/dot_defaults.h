// What each *_dot.h provides, beside its instruction set's floats. An Ints holds 4 · kLanes bytes.
//
//   kLeastWeightByte    0 if a weight's byte is unsigned, or -128. The bytes of x are signed.
//   WideDot             multiply_add(weights, inputs, partial) multiplies the bytes of each lane
//   and
//                       adds the products to that lane, modulo 2^32.
//   NarrowDot           the same for weights below 16, and at most 8 calls from begin to end.
//   ByteTable<kWide>    look_up(codes) replaces each byte by its entry in LevelTable::bytes, for
//   codes
//                       of up to 4 bits or of any width.
//   ByteSpreader(bits)  spread(codes) brings consecutive codes to the low bits of each byte, and
//                       may read a whole vector.
//
// Plain C++ has none: without a dot product, multiplying the same integers as floats is faster.
#pragma once

namespace bitroof::cpu::BITROOF_ISA {

struct DotDefaults {
  // The operands may first be split into several vectors, within each lane.
  static constexpr int kParts = 1;
  static BITROOF_INLINE std::array<Ints, kParts> split_weights(Ints bytes) { return {bytes}; }
  static BITROOF_INLINE std::array<Ints, kParts> split_inputs(Ints bytes) { return {bytes}; }

  // end(partial, sum) gives the new sum after calls of multiply_add that started at begin(sum).
  static BITROOF_INLINE Ints begin(Ints sum) { return sum; }
  static BITROOF_INLINE Ints end(Ints partial, Ints /*sum*/) { return partial; }
};

}  // namespace bitroof::cpu::BITROOF_ISA
