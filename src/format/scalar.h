// Exact conversions between f32 and the stored number types, for host and device.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "bitroof.h"
#include "format/portability.h"

#if defined(__CUDACC__)
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace bitroof {

template <class Int>
BITROOF_HOST_DEVICE constexpr Int ceil_div(Int value, Int divisor) {
  return (value + divisor - 1) / divisor;
}

template <class Int>
BITROOF_HOST_DEVICE constexpr Int round_up(Int value, Int multiple) {
  return ceil_div(value, multiple) * multiple;
}

// std::bit_cast is not callable in device code.
template <class To, class From>
BITROOF_HOST_DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

inline constexpr uint32_t kFloatNan = 0x7FC00000;

BITROOF_HOST_DEVICE float bf16_to_float(uint16_t bits) {
  return bit_cast<float>(uint32_t{bits} << 16);
}

BITROOF_HOST_DEVICE float f16_to_float(uint16_t bits) {
#if defined(__CUDA_ARCH__)
  return __half2float(__ushort_as_half(bits));
#else
  const uint32_t sign = (bits & 0x8000U) << 16;
  const uint32_t magnitude = bits & 0x7FFFU;
  // Subnormals go through an integer, so that flush-to-zero modes do not lose them.
  const uint32_t widened = magnitude < 0x400
                               ? bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F)
                               : (magnitude << 13) + ((magnitude < 0x7C00 ? 112U : 224U) << 23);
  return bit_cast<float>(sign | widened);
#endif
}

BITROOF_HOST_DEVICE float e5m2_to_float(uint8_t bits) {
  return f16_to_float(static_cast<uint16_t>(bits << 8));
}

BITROOF_HOST_DEVICE float e4m3_to_float(uint8_t bits) {
  // As the fields of an f16, these bits are 2^-8 of their value, subnormals included.
  const auto as_f16 = static_cast<uint16_t>((bits & 0x80) << 8 | (bits & 0x7F) << 7);
  // Adding 1 carries into bit 7 for the NaN code alone. No branch, for the kernels' sake.
  const uint32_t nan = (((bits & 0x7FU) + 1) >> 7) * kFloatNan;
  return bit_cast<float>(bit_cast<uint32_t>(f16_to_float(as_f16) * 256.0F) | nan);
}

BITROOF_HOST_DEVICE float e8m0_to_float(uint8_t bits) {
  // One mantissa bit turns 0 into 2^-127, and infinity into NaN.
  const bool extreme = static_cast<uint8_t>(bits + 1) < 2;
  return bit_cast<float>(uint32_t{bits} << 23 | static_cast<uint32_t>(extreme) << 22);
}

// The two narrowing conversions round to nearest, ties to even.
BITROOF_HOST_DEVICE uint16_t float_to_bf16(float value) {
#if defined(__CUDA_ARCH__)
  return __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
  const auto bits = bit_cast<uint32_t>(value);
  const uint32_t rounded = bits + 0x7FFF + (bits >> 16 & 1);
  return static_cast<uint16_t>(((bits & 0x7FFFFFFF) > 0x7F800000 ? kFloatNan : rounded) >> 16);
#endif
}

BITROOF_HOST_DEVICE uint16_t float_to_f16(float value) {
#if defined(__CUDA_ARCH__)
  return __half_as_ushort(__float2half_rn(value));
#else
  const auto bits = bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7FFFFFFF;
  uint32_t narrowed = 0x7E00;
  if (magnitude < bit_cast<uint32_t>(0x1p-14F)) {
    // The last place of 0.5 is f16's subnormal step, so the addition does the rounding.
    narrowed = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5F) - bit_cast<uint32_t>(0.5F);
  } else if (magnitude < bit_cast<uint32_t>(65520.0F)) {
    narrowed = (magnitude - (112U << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  } else if (magnitude <= 0x7F800000) {
    narrowed = 0x7C00;
  }
  return static_cast<uint16_t>((bits >> 16 & 0x8000) | narrowed);
#endif
}

BITROOF_HOST_DEVICE constexpr int dtype_bytes(int32_t dtype) {
  if (dtype == BITROOF_F32 || dtype == BITROOF_I32) return 4;
  return dtype == BITROOF_F16 || dtype == BITROOF_BF16 ? 2 : 1;
}

// The value of the F32, F16 or BF16 element in the low bits of `raw`.
BITROOF_HOST_DEVICE float to_wide_float(int32_t dtype, uint32_t raw) {
  if (dtype == BITROOF_F16) return f16_to_float(static_cast<uint16_t>(raw));
  return bit_cast<float>(dtype == BITROOF_BF16 ? raw << 16 : raw);
}

// The same for any dtype but I32.
BITROOF_HOST_DEVICE float to_float(int32_t dtype, uint32_t raw) {
  if (dtype <= BITROOF_BF16) return to_wide_float(dtype, raw);
  const auto byte = static_cast<uint8_t>(raw);
  if (dtype == BITROOF_E4M3) return e4m3_to_float(byte);
  if (dtype == BITROOF_E8M0) return e8m0_to_float(byte);
  return dtype == BITROOF_I8 ? static_cast<float>(static_cast<int8_t>(byte))
                             : static_cast<float>(byte);
}

BITROOF_HOST_DEVICE uint32_t load_raw(const void* data, int32_t dtype, int64_t index) {
  if (dtype_bytes(dtype) == 2) return static_cast<const uint16_t*>(data)[index];
  if (dtype == BITROOF_F32) return bit_cast<uint32_t>(static_cast<const float*>(data)[index]);
  return static_cast<const uint8_t*>(data)[index];
}

BITROOF_HOST_DEVICE float load_float(const void* data, int32_t dtype, int64_t index) {
  return to_float(dtype, load_raw(data, dtype, index));
}

// `dtype` is F32, F16 or BF16.
BITROOF_HOST_DEVICE void store_float(void* data, int32_t dtype, int64_t index, float value) {
  if (dtype == BITROOF_F32) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<uint16_t*>(data)[index] =
        dtype == BITROOF_BF16 ? float_to_bf16(value) : float_to_f16(value);
  }
}

}  // namespace bitroof
