#include "cuda/launch.h"

#include <algorithm>
#include <array>

#include "cuda/driver.h"

namespace bitroof::cuda {
namespace {

// To the GPU's own limit, which context.plan_as does not lower.
Status raise_shared_limit(Entry& entry, int ordinal) {
  const uint64_t bit = uint64_t{1} << ordinal;
  if ((entry.prepared_devices.load(std::memory_order_acquire) & bit) != 0) return BITROOF_OK;
  int limit = 0;
  BITROOF_TRY(
      check(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, ordinal),
            "loading a kernel"));
  cudaFuncAttributes attributes{};
  BITROOF_TRY(check(cudaFuncGetAttributes(&attributes, entry.function), "loading a kernel"));
  BITROOF_TRY(
      check(cudaFuncSetAttribute(entry.function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 limit - static_cast<int>(attributes.sharedSizeBytes)),
            "loading a kernel"));
  entry.prepared_devices.fetch_or(bit, std::memory_order_release);
  return BITROOF_OK;
}

bool has_current_context() {
  static const auto get_current = driver_function<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent");
  CUcontext context = nullptr;
  return get_current != nullptr && get_current(&context) == CUDA_SUCCESS && context != nullptr;
}

}  // namespace

Status check(int error, const char* action) {
  if (error == cudaSuccess) return BITROOF_OK;
  cudaGetLastError();  // or the next call would report it again
  return fail(BITROOF_DEVICE_ERROR, "CUDA failed while %s: %s", action,
              cudaGetErrorString(static_cast<cudaError_t>(error)));
}

DeviceScope::DeviceScope(int device) : device_(device), previous_(device) {
  status_ = check(cudaGetDevice(&previous_), "looking for a device");
  // A new thread reports device 0, and going "back" to that would take memory on it.
  if (previous_ != device && !has_current_context()) previous_ = device;
  // Also for the same device: this gives a new thread the context that driver calls need.
  if (status_ == BITROOF_OK) status_ = check(cudaSetDevice(device), "selecting context.device");
}

DeviceScope::~DeviceScope() {
  if (previous_ != device_) cudaSetDevice(previous_);
}

Status launch_untyped(Entry& entry, const LaunchShape& shape, const Device& device,
                      const Context& context, std::initializer_list<const void*> arguments) {
  const DeviceScope scope(context.device);
  BITROOF_TRY(scope.status());
  // Code compiled for an older architecture has no wait in it, whatever it runs on.
  const bool overlaps = device.architecture >= 90;
  const int too_much_for_another =
      shape.resident > 0 && overlaps ? device.processor_shared_bytes / (shape.resident + 1) : 0;
  const int shared_bytes = std::max(shape.shared_bytes, too_much_for_another);
  if (shared_bytes > 0) BITROOF_TRY(raise_shared_limit(entry, context.device));

  std::array<cudaLaunchAttribute, 2> attributes{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};

  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(shape.blocks));
  config.blockDim = dim3(static_cast<unsigned>(shape.threads));
  config.dynamicSmemBytes = static_cast<size_t>(shared_bytes);
  config.stream = static_cast<cudaStream_t>(context.stream);
  config.attrs = attributes.data();
  if (overlaps) config.numAttrs = shape.cluster > 1 ? 2 : 1;
  return check(cudaLaunchKernelExC(&config, entry.function, const_cast<void**>(arguments.begin())),
               "launching a kernel");
}

}  // namespace bitroof::cuda
