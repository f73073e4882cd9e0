#pragma once

#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>

namespace bitroof::cuda {

// A function of the driver as CUDA 12 defines it, or null. Going through the runtime lets the
// library load on machines that have no driver.
template <class Function>
Function driver_function(const char* name) {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
  return reinterpret_cast<Function>(function);
}

}  // namespace bitroof::cuda
