// What a dot product of bytes provides beside multiply_add, unless it says otherwise.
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
