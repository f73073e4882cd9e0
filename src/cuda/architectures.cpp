#include "cuda/architectures.h"

#include <algorithm>
#include <array>

namespace bitroof::cuda {
namespace {

struct Architecture {
  int number;
  int oldest_code;  // that has what its kernels cannot do without
  int block_shared_kib, processor_shared_kib;
};

constexpr std::array kArchitectures{Architecture{75, 75, 64, 64},   Architecture{80, 80, 163, 164},
                                    Architecture{86, 80, 99, 100},  Architecture{89, 80, 99, 100},
                                    Architecture{90, 90, 227, 228}, Architecture{120, 90, 99, 100}};

constexpr int kFirstWithClusters = 90;

int major_of(int version) { return version / 1000; }
int minor_of(int version) { return version % 1000 / 10; }

}  // namespace

Status check_driver(int driver_version, int runtime_version) {
  if (driver_version == 0) return fail(BITROOF_UNSUPPORTED, "no NVIDIA driver was found");
  // A driver serves every runtime of its major version.
  if (major_of(driver_version) >= major_of(runtime_version)) return BITROOF_OK;
  const char* release = major_of(runtime_version) == 12   ? " (release 525 or later)"
                        : major_of(runtime_version) == 13 ? " (release 580 or later)"
                                                          : "";
  return fail(BITROOF_UNSUPPORTED,
              "the NVIDIA driver supports CUDA %d.%d, but this build of bitroof needs one for CUDA "
              "%d%s: update the driver",
              major_of(driver_version), minor_of(driver_version), major_of(runtime_version),
              release);
}

Status check_capability(int ordinal, int capability) {
  if (capability >= kArchitectures.front().number) return BITROOF_OK;
  return fail(
      BITROOF_UNSUPPORTED,
      "device %d is sm_%d, but bitroof's GPU kernels need sm_%d or later (GTX 16 and RTX 20 "
      "series, T4): use the CPU",
      ordinal, capability, kArchitectures.front().number);
}

Status explain_missing_code(int ordinal, int capability, const char* built_for) {
  return fail(BITROOF_UNSUPPORTED,
              "device %d is sm_%d, but bitroof was built for %s: build it again on this machine",
              ordinal, capability, built_for);
}

Status explain_old_compiler(int ordinal, int capability, int driver_version, int runtime_version) {
  return fail(BITROOF_UNSUPPORTED,
              "the driver must compile bitroof's kernels for device %d (sm_%d), but it supports "
              "CUDA %d.%d and they need %d.%d: update the driver, or build bitroof on this machine",
              ordinal, capability, major_of(driver_version), minor_of(driver_version),
              major_of(runtime_version), minor_of(runtime_version));
}

// Where a generation's cards differ, these are the GeForce's, whose sums in f32 run at half rate.
void describe_tensor_cores(int capability, Device& device) {
  const bool is_for_servers = capability == 80 || (capability >= 90 && capability < 120);
  const double server_cycles = capability == 90 ? 6.2 : 8;
  device.mma_cycles = is_for_servers ? server_cycles : 32;
  device.int8_mma_cycles = is_for_servers ? server_cycles : 16;
}

Status restrict_to(int architecture, Device& device) {
  const auto found = std::ranges::find(kArchitectures, architecture, &Architecture::number);
  if (found == kArchitectures.end()) {
    return fail(BITROOF_INVALID_ARGUMENT,
                "context.plan_as must be 0, 75, 80, 86, 89, 90 or 120, got %d", architecture);
  }
  if (found->oldest_code > device.architecture) {
    return fail(BITROOF_UNSUPPORTED,
                "context.plan_as is %d, but this device runs code for sm_%d, which is older",
                architecture, device.architecture);
  }
  device.architecture = architecture;
  device.has_wgmma = device.has_wgmma && architecture == 90;
  device.has_fp8_mma = device.has_fp8_mma && (architecture == 89 || architecture == 120);
  device.block_shared_bytes = std::min(device.block_shared_bytes, found->block_shared_kib << 10);
  device.processor_shared_bytes =
      std::min(device.processor_shared_bytes, found->processor_shared_kib << 10);
  if (architecture < kFirstWithClusters) {
    for (auto& row : device.clusters) std::fill(row.begin() + 1, row.end(), 0);
  }
  return BITROOF_OK;
}

}  // namespace bitroof::cuda
