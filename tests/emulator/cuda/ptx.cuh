// Replaces src/cuda/ptx.cuh, which says what each function does. It has no clusters and converts no
// FP8, which leaves the paths that a newer GPU would never test.
#pragma once

#include <cstring>

#include "builtins.h"
#include "cuda/basics.cuh"
#include "format/scalar.h"

#define BITROOF_DEVICE inline

namespace bitroof::cuda::ptx {

inline constexpr bool kIsHopper = false;

// ---- Registers

template <class Value>
void pin(Value& /*value*/) {}

inline uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const auto byte = static_cast<uint8_t>((uint64_t{high} << 32 | low) >> 8 * (selector & 7));
    result |= ((selector & 8) != 0 ? 0xFFU * (byte >> 7) : byte) << 8 * i;
  }
  return result;
}

inline uint32_t mask_and_flip(uint32_t value, uint32_t mask, uint32_t flip) {
  return (value & mask) ^ flip;
}

template <class T>
float half_of(uint32_t pair, int half) {
  return to_wide_float(kIsBf16<T> ? BITROOF_BF16 : BITROOF_F16, pair >> 16 * half);
}

template <class T>
uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [&](int i) -> uint32_t {
    const double exact = double{half_of<T>(a, i)} * half_of<T>(b, i) + half_of<T>(c, i);
    return bit_cast<uint16_t>(T(exact));
  };
  return half(0) | half(1) << 16;
}

inline float rough_reciprocal(float value) {
  return 1 / (std::fpclassify(value) == FP_SUBNORMAL ? value * 0 : value);
}

inline constexpr bool kConvertsFp8 = false;
uint32_t e4m3_pair_to_f16(uint16_t codes);

// ---- Global memory

template <int kWords, bool kReadOnce, bool kZeros>
void load_global(uint32_t* words, const void* address, bool exists) {
  if (exists) {
    std::memcpy(words, address, sizeof(uint32_t) * kWords);
  } else {
    std::fill_n(words, kWords, kZeros ? 0 : ~0U);
  }
}

// ---- Shared memory

inline uint32_t dynamic_shared() { return 0; }

template <class Value>
Value& shared_at(uint32_t address) {
  return *static_cast<Value*>(emulator::shared_memory(address, sizeof(Value)));
}

inline void load_tiles(uint32_t (&tiles)[4], uint32_t address) {
  const uint4 row = shared_at<uint4>(address);
  const auto& rows = emulator::exchange({row.x, row.y, row.z, row.w});
  for (int i = 0; i < 4; ++i) tiles[i] = rows[8 * i + threadIdx.x % 32 / 4][threadIdx.x % 4];
}

inline bool has_async_copies() { return emulator::architecture() >= 80; }

using emulator::commit_copies;

template <int kPending>
void wait_for_copies() {
  emulator::wait_for_copies(kPending);
}

template <int kSize>
void copy_async(uint32_t to, const void* from, int bytes) {
  emulator::start_copy(to, from, bytes, kSize);
  if (has_async_copies()) return;
  commit_copies();
  wait_for_copies<0>();
}

template <int kSize>
void copy_async_if(bool wanted, uint32_t to, const void* from) {
  if (wanted) emulator::start_copy(to, from, kSize, kSize);
}

// ---- Tensor cores

// Adds the product of operands whose words each hold kCount values.
template <int kCount, class Sum, class ValueOfA, class ValueOfB>
void multiply_add(Sum (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1,
                  ValueOfA value_of_a, ValueOfB value_of_b) {
  const auto& lanes = emulator::exchange({a[0], a[1], a[2], a[3], b0, b1});
  double products[4] = {};
  for (int word = 0; word < 8; ++word) {
    const uint32_t* rows = &lanes[threadIdx.x % 32 / 4 * 4 + word % 4][word / 4 * 2];
    for (int k = 0; k < kCount; ++k) {
      const double upper = value_of_a(rows[0], k);
      const double lower = value_of_a(rows[1], k);
      for (int j = 0; j < 2; ++j) {
        const double input =
            value_of_b(lanes[threadIdx.x % 4 * 8 + 4 * j + word % 4][4 + word / 4], k);
        products[j] += upper * input;
        products[2 + j] += lower * input;
      }
    }
  }
  using Wide = std::conditional_t<std::is_integral_v<Sum>, int64_t, double>;
  for (int i = 0; i < 4; ++i) sums[i] = static_cast<Sum>(sums[i] + static_cast<Wide>(products[i]));
}

template <class T>
void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if (kIsBf16<T> && emulator::architecture() < 80) std::abort();
  const auto value = [](uint32_t word, int k) { return half_of<T>(word, k); };
  multiply_add<2>(sums, a, b0, b1, value, value);
}

inline void mma_int8(int (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  const auto value = [](uint32_t word, int k) { return static_cast<int8_t>(word >> 8 * k); };
  multiply_add<4>(sums, a, b0, b1, value, value);
}

template <bool kE5m2>
void mma_fp8(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if (emulator::architecture() < 89) std::abort();
  const auto e4m3 = [](uint32_t word, int k) { return e4m3_to_float(word >> 8 * k); };
  const auto of_a = [&](uint32_t word, int k) {
    return kE5m2 ? e5m2_to_float(word >> 8 * k) : e4m3(word, k);
  };
  multiply_add<4>(sums, a, b0, b1, of_a, e4m3);
}

// ---- Overlap with the neighbouring kernels in the stream

inline void wait_for_previous_kernel() {}
inline void wait_for_previous_kernel_after(const void* /*a*/, const void* /*b*/,
                                           const void* /*c*/) {}
inline void let_next_kernel_start() {}

// ---- Clusters and transaction barriers

inline constexpr bool kHasClusters = false;
inline constexpr int kBarrierBytes = 8;

void barrier_init(uint32_t barrier, int arrivals);
void barrier_arrive_expecting(uint32_t barrier, int bytes);
template <bool kFromCluster>
void barrier_wait(uint32_t barrier, uint32_t parity);
void cluster_arrive();
void cluster_wait();
void send(uint32_t address, int rank, uint32_t barrier, float value);

}  // namespace bitroof::cuda::ptx
