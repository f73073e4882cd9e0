// Arithmetic on two f16 or two bf16 values in one register, and reductions over a warp.
#pragma once

#include "cuda/ptx.cuh"
#include "format/scalar.h"

namespace bitroof::cuda {

template <class T>
struct Pairs {
  using Native = std::conditional_t<kIsBf16<T>, __nv_bfloat162, __half2>;

  static BITROOF_DEVICE uint32_t make(float low, float high) {
    if constexpr (kIsBf16<T>) {
      return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
    } else {
      return bit_cast<uint32_t>(__floats2half2_rn(low, high));
    }
  }
  static BITROOF_DEVICE uint32_t both(float value) { return make(value, value); }
  static BITROOF_DEVICE uint32_t subtract(uint32_t a, uint32_t b) {
    return bit_cast<uint32_t>(__hsub2(bit_cast<Native>(a), bit_cast<Native>(b)));
  }
  static BITROOF_DEVICE uint32_t multiply(uint32_t a, uint32_t b) {
    return bit_cast<uint32_t>(__hmul2(bit_cast<Native>(a), bit_cast<Native>(b)));
  }
  static BITROOF_DEVICE uint32_t multiply_add(uint32_t a, uint32_t b, uint32_t c) {
    return ptx::multiply_add_pairs<T>(a, b, c);
  }
};

// Hides how a value was computed, so that the compiler keeps it rather than recompute it in a loop.
template <class Value>
BITROOF_DEVICE Value kept(Value value) {
  ptx::pin(value);
  return value;
}

// For step i of an unrolled loop. The assembler would start all its loads at once, and spill.
BITROOF_DEVICE void limit_lookahead(int i) {
  if (i > 0 && i % 8 == 0) __syncwarp();
}

BITROOF_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }

// Through a shuffle, so that the compiler knows it is the same throughout the warp.
BITROOF_DEVICE int warp_index() {
  return __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / kWarpSize), 0);
}

// In tensor-core fragments, each run of four lanes (a quad) shares a row.
BITROOF_DEVICE int quad_index() { return lane_index() / 4; }
BITROOF_DEVICE int lane_in_quad() { return static_cast<int>(threadIdx.x % 4); }

// The largest value in each run of kLanes lanes. NaNs are passed over.
template <int kLanes>
BITROOF_DEVICE float max_over_lanes(float value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}

template <int kLanes>
BITROOF_DEVICE float sum_over_lanes(float value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

BITROOF_DEVICE uint32_t min_over_lanes(uint32_t value) {
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2)
    value = min(value, __shfl_xor_sync(kAllLanes, value, step));
  return value;
}

// For 2^-126 to 2^126.
BITROOF_DEVICE float invert_power_of_two(float value) {
  return bit_cast<float>(0x7F000000 - bit_cast<uint32_t>(value));
}

}  // namespace bitroof::cuda
