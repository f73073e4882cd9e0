// Decoders: from codes in shared memory, as the checkpoint packs them, to tensor-core operands.
//
// They work on units of 32 weights of one row, which fill exactly `bits` words. Lane t of a quad
// gets weights 8j + 2t and 8j + 2t + 1 in register j: the A operand's own order, so x needs no
// shuffling. All four lanes read the whole unit, which shared memory broadcasts.
//
// After the wait for the previous kernel, request() starts any loads; then the block's first
// `threads` threads call prepare() and synchronize. decode(read(row, index)) gives value / unit +
// offset; the two steps are apart so that a kernel can read ahead. pair_of(words, i) gives the same
// for pair i of codes that a lane has to itself, which is cheaper if the kernel can give it the
// matching inputs.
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

  // `further` stays within the same 16 bytes.
  template <class Value>
  BITROOF_DEVICE Value read(int offset, int further = 0) const {
    return ptx::shared_at<Value>((kSwizzled ? address ^ offset : address + offset) + further);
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

template <class T, Codes kCodes>
BITROOF_DEVICE uint32_t without_offset(const Decoder<T, kCodes>& decoder, uint32_t pair) {
  return Decoder<T, kCodes>::kHasOffset ? Pairs<T>::subtract(pair, Pairs<T>::both(decoder.offset))
                                        : pair;
}

}  // namespace bitroof::cuda
