// The input activation and transform (gather, column scale, rotation), a span of a row at a time.
#pragma once

#include "cpu/kernels/math.h"

namespace bitroof::cpu::BITROOF_ISA::transform {

inline constexpr int64_t kSpan = 16384;
inline constexpr int64_t kPiece = 512;

// Butterflies between near neighbours happen in registers, 16 values at a time.
inline constexpr int kNear = 16;
using Near = std::array<Floats, kNear / kLanes>;

// Vector v of the values whose index differs from `near`'s in the bit kDistance.
template <int kDistance>
BITROOF_INLINE Floats partner(const Near& near, int v) {
  if constexpr (kDistance < kLanes) {
    return swap_lanes<kDistance>(near[v]);
  } else {
    return near[v ^ (kDistance / kLanes)];
  }
}

template <int kDistance>
BITROOF_INLINE void hadamard_step(Near& near) {
  static constexpr auto kSigns = [] {
    std::array<float, kNear> signs{};
    for (int i = 0; i < kNear; ++i) signs[i] = (i & kDistance) != 0 ? -1.0F : 1.0F;
    return signs;
  }();
  const Near old = near;
  BITROOF_UNROLL
  for (int v = 0; v < kNear / kLanes; ++v) {
    near[v] = mul_add(old[v], load_f32(&kSigns[size_t{kLanes} * v]), partner<kDistance>(old, v));
  }
}

// Value i of each four becomes (v[i] + v[i ^ 1]) + (v[i ^ 2] - v[i ^ 3]).
template <int kDistance>
BITROOF_INLINE void convrot_step(Near& near) {
  Near sums;
  Near differences;
  BITROOF_UNROLL
  for (int v = 0; v < kNear / kLanes; ++v) {
    sums[v] = near[v] + partner<kDistance>(near, v);
    differences[v] = near[v] - partner<kDistance>(near, v);
  }
  BITROOF_UNROLL
  for (int v = 0; v < kNear / kLanes; ++v) {
    near[v] = sums[v] + partner<2 * kDistance>(differences, v);
  }
}

// Multiplies each `block` values by the rotation's matrix and by `gain`. count is a multiple of 16.
template <bool kConvRot>
void rotate(float* values, int64_t count, int64_t block, float gain) {
  for (float* at = values; at < values + count; at += kNear) {
    Near near;
    BITROOF_UNROLL
    for (int64_t v = 0; v < kNear / kLanes; ++v) near[v] = load_f32(at + v * kLanes) * splat(gain);
    if constexpr (kConvRot) {
      convrot_step<1>(near);
      if (block > 4) convrot_step<4>(near);
    } else {
      hadamard_step<1>(near);
      if (block > 2) hadamard_step<2>(near);
      if (block > 4) hadamard_step<4>(near);
      if (block > 8) hadamard_step<8>(near);
    }
    BITROOF_UNROLL
    for (int64_t v = 0; v < kNear / kLanes; ++v) store_f32(at + v * kLanes, near[v]);
  }
  int64_t distance = kNear;
  for (; 4 * distance <= block; distance *= 4) {
    for (float* four = values; four < values + count; four += 4 * distance) {
      for (float* at = four; at < four + distance; at += kLanes) {
        const Floats a = load_f32(at);
        const Floats b = load_f32(at + distance);
        const Floats c = load_f32(at + 2 * distance);
        const Floats d = load_f32(at + 3 * distance);
        store_f32(at, (a + b) + (kConvRot ? c - d : c + d));
        store_f32(at + distance, kConvRot ? (a + b) - (c - d) : (a - b) + (c - d));
        store_f32(at + 2 * distance, kConvRot ? (c + d) + (a - b) : (a + b) - (c + d));
        store_f32(at + 3 * distance, kConvRot ? (c + d) - (a - b) : (a - b) - (c - d));
      }
    }
  }
  for (float* two = values; distance < block && two < values + count; two += 2 * distance) {
    for (float* at = two; at < two + distance; at += kLanes) {
      const Floats a = load_f32(at);
      const Floats b = load_f32(at + distance);
      store_f32(at, a + b);
      store_f32(at + distance, a - b);
    }
  }
}

// By value, so that the compiler knows the stores leave the views alone.
template <class Element>
void gather_row(const Transform steps, const Matrix x, int64_t m, int64_t k, int64_t count,
                Element* out) {
  const auto* row = reinterpret_cast<const Element*>(address_of(x, m, 0));
  int64_t i = 0;
  if (steps.gather.data != nullptr && steps.gather.stride == 1 && x.col_stride == 1) {
    constexpr int kStep = 8;
    const auto* columns = static_cast<const uint32_t*>(steps.gather.data) + k;
    // The hardware cannot foresee the next row's scattered reads.
    for (int64_t j = 0; j < count; j += 64 / sizeof(Element)) {
      prefetch(row, (x.row_stride + k + j) * int64_t{sizeof(Element)});
    }
    uint32_t greatest = 0;
    for (int64_t j = 0; j < count; ++j) greatest = std::max(greatest, columns[j]);
    for (; greatest < x.cols && i + kStep <= count; i += kStep) {
      BITROOF_UNROLL
      for (int j = 0; j < kStep; j += 2) {
        // Loads and stores are the limit, so all but the scattered ones go in pairs.
        const auto two =
            read_unaligned<uint64_t>(reinterpret_cast<const uint8_t*>(columns + i + j));
        const std::array<Element, 2> pair{row[two & UINT32_MAX], row[two >> 32]};
        std::memcpy(out + i + j, &pair, sizeof(pair));
      }
    }
  }
  for (; i < count; ++i) {
    out[i] = row[source_column(steps, k + i, x.cols) * x.col_stride];
  }
}

inline void load_gathered(const Transform& steps, const Matrix& x, int64_t m, int64_t k,
                          int64_t count, float* out) {
  if (steps.gather.data == nullptr && x.col_stride == 1) {
    load_floats(x, m, k, count, out);
  } else if (x.dtype == BITROOF_F32) {
    gather_row(steps, x, m, k, count, out);
  } else {
    std::array<uint16_t, kPiece> halves;
    gather_row(steps, x, m, k, count, halves.data());
    load_floats(halves.data(), x.dtype, 1, count, out);
  }
  std::fill(out + count, out + round_up(count, kBlock), 0.0F);
}

// Columns [k, k + count) of row m before the rotation, padded to whole blocks; count ≤ kPiece.
inline void load_piece(const Steps& steps, Matrix x, int64_t m, int64_t k, int64_t count,
                       float* out) {
  Buffer<kPiece> other;
  if (steps.input_act == BITROOF_INPUT_ACT_SWIGLU) x.cols /= 2;
  load_gathered(steps.transform, x, m, k, count, out);
  if (steps.input_act == BITROOF_INPUT_ACT_SWIGLU) {
    x.data = address_of(x, 0, x.cols);
    load_gathered(steps.transform, x, m, k, count, other.data());
    for (int64_t i = 0; i < count; i += kLanes) {
      const Floats gate = load_f32(out + i);
      store_f32(out + i, gated(gate, gate) * load_f32(&other[i]));
    }
  } else if (steps.input_act == BITROOF_INPUT_ACT_GELU_TANH) {
    for (int64_t i = 0; i < count; i += kLanes) {
      const Floats v = load_f32(out + i);
      store_f32(out + i, gated(v, v * mul_add(splat(kGeluCubic) * v, v, splat(kGeluLinear))));
    }
  }
  if (steps.transform.column_scale.data == nullptr) return;
  load_floats(steps.transform.column_scale, k, count, other.data());
  for (int64_t i = 0; i < count; ++i) out[i] *= other[i];
}

// Columns [k, k + count) of transform(input_act(x)) for row m, padded with zeros to whole blocks.
// k is a multiple of kSpan, and count is kSpan or the rest of the row.
inline BITROOF_NOINLINE void load_span(const Steps& steps, const Matrix& x, int64_t m, int64_t k,
                                       int64_t count, float* values) {
  const int32_t rotation = steps.transform.rotation;
  const int64_t block = rotation == BITROOF_ROTATION_NONE ? 1 : steps.transform.block;
  // A Hadamard block may be several spans. Each then starts from its own signed sum of them all,
  // which repeats some loads but keeps the stack small.
  const int64_t spans = ceil_div(block, kSpan);
  const int64_t own = k / kSpan % spans;
  for (int64_t i = 0; i < count; i += kPiece) {
    const int64_t start = k - own * kSpan + i;
    load_piece(steps, x, m, start, std::min(kPiece, count - i), &values[i]);
    for (int64_t span = 1; span < spans; ++span) {
      Buffer<kPiece> piece;
      load_piece(steps, x, m, start + span * kSpan, kPiece, piece.data());
      const float sign = std::popcount(static_cast<uint64_t>(span & own)) % 2 == 0 ? 1.0F : -1.0F;
      for (int64_t j = 0; j < kPiece; ++j) values[i + j] += sign * piece[j];
    }
  }
  if (block == 1) return;
  // Of 1/√block, the power of two comes first, so that no sum overflows. The rest comes last, so
  // that the result rounds as in the formats' own quantizers.
  const int stages = std::countr_zero(static_cast<uint64_t>(block));
  const auto multiply = rotation == BITROOF_ROTATION_CONVROT ? rotate<true> : rotate<false>;
  multiply(values, round_up<int64_t>(count, kNear), std::min(block, kSpan),
           1 / static_cast<float>(1 << stages / 2));
  for (int64_t i = 0; stages % 2 != 0 && i < count; ++i)
    values[i] *= std::numbers::sqrt2_v<float> / 2;
}

}  // namespace bitroof::cpu::BITROOF_ISA::transform
