// Describes a GPU to the planner, asking the driver once.
#include <cuda_runtime_api.h>

#include <array>
#include <mutex>

#include "cuda/architectures.h"
#include "cuda/kernels.h"

namespace bitroof::cuda {
namespace {

// 0 if there is no driver.
int driver_version() {
  int version = 0;
  cudaDriverGetVersion(&version);
  return version;
}

Status find_architecture(int ordinal, int capability, Device& device) {
  cudaFuncAttributes code{};
  const cudaError_t error = cudaFuncGetAttributes(&code, dequantize_entry().function);
  if (error == cudaErrorUnsupportedPtxVersion) {
    cudaGetLastError();
    return explain_old_compiler(ordinal, capability, driver_version(), CUDART_VERSION);
  }
  if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidDeviceFunction) {
    cudaGetLastError();
    return explain_missing_code(ordinal, capability, bitroof_cuda_architectures());
  }
  device.architecture = code.ptxVersion;
  device.has_wgmma = capability == 90 && device.architecture == 90;
  device.has_fp8_mma = device.architecture == 89 || device.architecture >= 100;
  return check(error, "loading the kernels");
}

// Clusters cannot span processor groups, whose sizes differ even between cards of one model.
Status count_clusters(Device& device) {
  for (size_t row = 0; row < device.clusters.size(); ++row) {
    device.clusters[row][0] = static_cast<int>(row + 1) * device.processors;
  }
  if (device.architecture < 90) return BITROOF_OK;
  const void* function = dequantize_entry().function;
  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeClusterDimension;
  cudaLaunchConfig_t config{};
  config.blockDim = dim3(32);
  config.attrs = &attribute;
  config.numAttrs = 1;
  BITROOF_TRY(check(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                         device.block_shared_bytes * 3 / 4),
                    "counting clusters"));
  for (size_t row = 0; row < device.clusters.size(); ++row) {
    // Just too much for one more block.
    config.dynamicSmemBytes = static_cast<size_t>(device.processor_shared_bytes) / (row + 2);
    for (unsigned size = 2; size <= Device::kLargestCluster; ++size) {
      attribute.val.clusterDim = {size, 1, 1};
      config.gridDim = dim3(size);
      BITROOF_TRY(
          check(cudaOccupancyMaxActiveClusters(&device.clusters[row][size - 1], function, &config),
                "counting clusters"));
    }
  }
  return BITROOF_OK;
}

Status ask_driver(int ordinal, Device& device) {
  BITROOF_TRY(check_driver(driver_version(), CUDART_VERSION));
  const DeviceScope scope(ordinal);
  BITROOF_TRY(scope.status());
  cudaError_t error = cudaSuccess;
  const auto get = [&](cudaDeviceAttr attribute) {
    int value = 0;
    if (error == cudaSuccess) error = cudaDeviceGetAttribute(&value, attribute, ordinal);
    return value;
  };
  device.backend = BITROOF_CUDA;
  device.processors = get(cudaDevAttrMultiProcessorCount);
  device.block_shared_bytes = get(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  device.processor_shared_bytes = get(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  device.cycles_per_us = get(cudaDevAttrClockRate) / 1e3;
  // Two transfers a clock, of which reads reach about 92%.
  device.bytes_per_us =
      0.92 * 2 * (get(cudaDevAttrMemoryClockRate) / 1e3) * get(cudaDevAttrGlobalMemoryBusWidth) / 8;
  const int capability =
      10 * get(cudaDevAttrComputeCapabilityMajor) + get(cudaDevAttrComputeCapabilityMinor);
  BITROOF_TRY(check(error, "reading the device's attributes"));
  BITROOF_TRY(check_capability(ordinal, capability));
  describe_tensor_cores(capability, device);
  BITROOF_TRY(find_architecture(ordinal, capability, device));
  return count_clusters(device);
}

}  // namespace

Status describe(const Context& context, Device& device) {
  struct Known {
    std::atomic<bool> ready = false;
    Device device;
  };
  static std::array<Known, kMaxDevices> devices;
  static std::mutex asking;

  if (context.device < 0 || context.device >= kMaxDevices) {
    return fail(BITROOF_INVALID_ARGUMENT, "context.device must be 0 to %d, got %d", kMaxDevices - 1,
                context.device);
  }
  Known& known = devices[static_cast<size_t>(context.device)];
  if (!known.ready.load(std::memory_order_acquire)) {
    const std::scoped_lock lock(asking);
    if (!known.ready.load(std::memory_order_relaxed)) {
      BITROOF_TRY(ask_driver(context.device, known.device));
      known.ready.store(true, std::memory_order_release);
    }
  }
  device = known.device;
  return context.plan_as == 0 ? BITROOF_OK : restrict_to(context.plan_as, device);
}

}  // namespace bitroof::cuda
