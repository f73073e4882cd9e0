#include "context.h"

#include <atomic>

#include "errors.h"
#include "format/loaded_library.h"

namespace bitroof::binding {
namespace {

using GetStream = AOTITorchError (*)(int32_t device_index, void** stream);

// Not linked, so that the binding also loads under CPU-only and ROCm builds of torch.
GetStream cuda_stream_getter() {
  static const auto getter = reinterpret_cast<GetStream>(find_in_loaded_library(
      "torch_cuda.dll", "libtorch_cuda.so", "aoti_torch_get_current_cuda_stream"));
  return getter;
}

std::atomic<const char*> forced_kernel = nullptr;
std::atomic<int32_t> planned_architecture = 0;

void parallel_for(void* failed, int64_t count, ParallelFunc body, void* closure) {
  if (torch_parallel_for(0, count, 1, body, closure) != AOTI_TORCH_SUCCESS) {
    *static_cast<bool*>(failed) = true;
  }
}

}  // namespace

bool has_cuda_kernels() {
  static const bool has = *bitroof_cuda_architectures() != '\0' && cuda_stream_getter() != nullptr;
  return has;
}

Context::Context(Device device) {
  context_.size = sizeof(context_);
  context_.kernel = forced_kernel.load(std::memory_order_relaxed);
  if (device.type == aoti_torch_device_type_cpu()) {
    uint32_t threads = 1;
    torch_get_num_threads(&threads);
    context_.parallel_for = parallel_for;
    context_.pool = &threads_failed_;
    context_.threads = static_cast<int32_t>(threads);
    return;
  }
  context_.backend = BITROOF_CUDA;
  context_.device = device.index;
  context_.plan_as = planned_architecture.load(std::memory_order_relaxed);
  if (device.type != aoti_torch_device_type_cuda() || !has_cuda_kernels() ||
      cuda_stream_getter()(device.index, &context_.stream) != AOTI_TORCH_SUCCESS) {
    fail("RuntimeError", "could not get torch's current stream on ", to_string(device));
  }
}

void Context::finish(bitroof_status status) const {
  check(status);
  if (threads_failed_) fail("RuntimeError", "torch could not run the kernel on its threads");
}

void Context::force_kernel(const char* name) { forced_kernel = name; }

void Context::plan_as(int32_t architecture) { planned_architecture = architecture; }

}  // namespace bitroof::binding
