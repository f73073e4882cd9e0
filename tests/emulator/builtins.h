// What nvcc gives device code, for the host's compiler. The toolkit's own headers supply the 16-bit
// floats and the vector types.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>

#include "machine.h"

// NOLINTBEGIN(bugprone-reserved-identifier): the names are CUDA's.
#undef __shared__
#undef __grid_constant__
#undef __launch_bounds__
#undef __noinline__
#define __shared__ static
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)

#define threadIdx ::bitroof::emulator::position.thread
#define blockIdx ::bitroof::emulator::position.block
#define blockDim ::bitroof::emulator::position.threads
#define gridDim ::bitroof::emulator::position.blocks

namespace bitroof::cuda {

using std::isinf;

template <class A, class B>
std::common_type_t<A, B> min(A a, B b) {
  return std::min<std::common_type_t<A, B>>(a, b);
}

template <class A, class B>
std::common_type_t<A, B> max(A a, B b) {
  return std::max<std::common_type_t<A, B>>(a, b);
}

[[noreturn]] inline void __trap() { std::abort(); }

inline void __syncthreads() { emulator::meet_block(); }
inline void __syncwarp() { emulator::exchange({}); }

template <class Value>
Value __shfl_sync(unsigned /*lanes*/, Value value, unsigned from, unsigned width = 32) {
  const unsigned lane = threadIdx.x % 32 / width * width + from % width;
  return std::bit_cast<Value>(emulator::exchange({std::bit_cast<uint32_t>(value)})[lane][0]);
}

template <class Value>
Value __shfl_xor_sync(unsigned lanes, Value value, unsigned flips) {
  return __shfl_sync(lanes, value, threadIdx.x ^ flips);
}

inline float __fdividef(float a, float b) { return a / b; }

inline float __fmul_rn(float a, float b) { return a * b; }

inline uint32_t __funnelshift_rc(uint32_t low, uint32_t high, uint32_t shift) {
  return static_cast<uint32_t>((uint64_t{high} << 32 | low) >> std::min(shift, 32U));
}

inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift) {
  return static_cast<uint32_t>((uint64_t{high} << 32 | low) >> shift % 32);
}

template <class Int>
Int __dp4a(Int a, Int b, Int sum) {
  using Bytes = std::array<std::conditional_t<std::is_signed_v<Int>, int8_t, uint8_t>, 4>;
  for (int i = 0; i < 4; ++i) sum += std::bit_cast<Bytes>(a)[i] * std::bit_cast<Bytes>(b)[i];
  return sum;
}

inline uint32_t __dp2a_lo(uint32_t halves, uint32_t bytes, uint32_t sum) {
  return sum + (halves & 0xFFFF) * (bytes & 0xFF) + (halves >> 16) * (bytes >> 8 & 0xFF);
}

inline uint32_t __dp2a_hi(uint32_t halves, uint32_t bytes, uint32_t sum) {
  return __dp2a_lo(halves, bytes >> 16, sum);
}

}  // namespace bitroof::cuda
// NOLINTEND(bugprone-reserved-identifier)
