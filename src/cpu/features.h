// What the processor and the operating system allow: the bits of Device::cpu_features.
#pragma once

#include <cstdint>

namespace bitroof::cpu {

inline constexpr uint32_t kAvx2 = 1U << 0;    // with FMA and F16C
inline constexpr uint32_t kAvx512 = 1U << 1;  // F, BW, DQ and VL
inline constexpr uint32_t kAvx512Bf16 = 1U << 2;
// A BF16 dot product issues as often as an FMA. So it does on AMD's cores, but not on Intel's.
inline constexpr uint32_t kFullRateBf16 = 1U << 3;
inline constexpr uint32_t kNeon = 1U << 4;
inline constexpr uint32_t kNeonDot = 1U << 5;
inline constexpr uint32_t kAvxVnni = 1U << 6;
inline constexpr uint32_t kAvx512Vnni = 1U << 7;  // with VBMI

uint32_t host_features();

}  // namespace bitroof::cpu
