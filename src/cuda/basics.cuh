// The types and constants that all device code uses.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace bitroof::cuda {

using F16 = __half;
using Bf16 = __nv_bfloat16;

template <class T>
inline constexpr bool kIsBf16 = std::is_same_v<T, Bf16>;

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFF;

}  // namespace bitroof::cuda
