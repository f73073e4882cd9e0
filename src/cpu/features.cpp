#include "cpu/features.h"

#include "cpu/compiler.h"

#if defined(BITROOF_ARM) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(BITROOF_ARM) && defined(_WIN32)
#include <windows.h>
#endif

namespace bitroof::cpu {
namespace {

#if defined(BITROOF_X86)
bool has_all(uint32_t word, uint32_t bits) { return (word & bits) == bits; }

uint32_t detect_features() {
  constexpr uint32_t kFmaOsxsaveAvxF16c = 1U << 12 | 1U << 27 | 1U << 28 | 1U << 29;
  constexpr uint32_t kAvx2Bit = 1U << 5;
  constexpr uint32_t kAvx512FDqBwVl = 1U << 16 | 1U << 17 | 1U << 30 | 1U << 31;
  constexpr uint32_t kVbmiVnni = 1U << 1 | 1U << 11;
  constexpr uint32_t kAvxVnniBit = 1U << 4;
  constexpr uint32_t kBf16Bit = 1U << 5;
  constexpr uint32_t kYmmState = 0x06;
  constexpr uint32_t kZmmState = 0xE0;
  constexpr uint32_t kAmdVendor = 0x68747541;  // "Auth", of "AuthenticAMD"

  const CpuidLeaf vendor = read_cpuid(0, 0);
  if (vendor.eax < 7 || !has_all(read_cpuid(1, 0).ecx, kFmaOsxsaveAvxF16c)) return 0;
  const CpuidLeaf extended = read_cpuid(7, 0);
  const uint32_t saved = read_xcr0();
  if (!has_all(saved, kYmmState) || !has_all(extended.ebx, kAvx2Bit)) return 0;
  const uint32_t newest = extended.eax >= 1 ? read_cpuid(7, 1).eax : 0;
  uint32_t features = kAvx2 | (has_all(newest, kAvxVnniBit) ? kAvxVnni : 0);
  if (!has_all(saved, kZmmState) || !has_all(extended.ebx, kAvx512FDqBwVl)) return features;
  features |= kAvx512 | (has_all(extended.ecx, kVbmiVnni) ? kAvx512Vnni : 0);
  if (!has_all(newest, kBf16Bit)) return features;
  return features | kAvx512Bf16 | (vendor.ebx == kAmdVendor ? kFullRateBf16 : 0);
}
#elif defined(BITROOF_ARM)
bool has_dot_product() {
#if defined(__ARM_FEATURE_DOTPROD)
  return true;
#elif defined(__linux__)
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#elif defined(_WIN32)
  return IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE) != 0;
#else
  return false;
#endif
}

uint32_t detect_features() { return kNeon | (has_dot_product() ? kNeonDot : 0); }
#else
uint32_t detect_features() { return 0; }
#endif

}  // namespace

uint32_t host_features() {
  // cpuid traps to the hypervisor in a virtual machine, so ask only once.
  static const uint32_t kFeatures = detect_features();
  return kFeatures;
}

}  // namespace bitroof::cpu
