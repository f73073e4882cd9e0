// Torch's current stream or its threads, for one call on one device.
#pragma once

#include "bitroof.h"
#include "tensor.h"

namespace bitroof::binding {

// False in a CPU-only build of either library, and under ROCm.
bool has_cuda_kernels();

class Context {
 public:
  explicit Context(Device device);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  bitroof_context* get() { return &context_; }
  void finish(bitroof_status status) const;

  // For bitroof.testing. These hold for all later calls, on every thread.
  static void force_kernel(const char* name);
  static void plan_as(int32_t architecture);

 private:
  bitroof_context context_{};
  bool threads_failed_ = false;
};

}  // namespace bitroof::binding
