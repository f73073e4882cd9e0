// Starting a kernel on the caller's device and stream.
#pragma once

#include <atomic>
#include <initializer_list>
#include <utility>

#include "cuda/handle.h"
#include "format/kernel.h"

namespace bitroof::cuda {

inline constexpr int kMaxDevices = 64;

struct LaunchShape {
  int64_t blocks = 1;
  int threads = 0;
  int shared_bytes = 0;
  int cluster = 1;
  // If not 0, no processor takes more blocks at once. Blocks that start while the previous kernel
  // runs would otherwise pile up on the processors that it leaves free.
  int resident = 0;
};

// A __global__ function, and the devices on which its shared memory limit has been raised.
struct Entry {
  const void* function = nullptr;
  std::atomic<uint64_t> prepared_devices = 0;
};

template <auto kFunction>
Entry& entry_of() {
  static Entry entry{handle_of<kFunction>()};
  return entry;
}

// Turns a run-time index below kCount into a constant: returns select(std::integral_constant).
template <size_t kCount, class Select>
Entry* select_entry(size_t index, Select select) {
  return [&]<size_t... kIndices>(std::index_sequence<kIndices...>) {
    Entry* entry = nullptr;
    ((entry = index == kIndices ? select(std::integral_constant<size_t, kIndices>{}) : entry), ...);
    return entry;
  }(std::make_index_sequence<kCount>());
}

Status launch_untyped(Entry& entry, const LaunchShape& shape, const Device& device,
                      const Context& context, std::initializer_list<const void*> arguments);

// The arguments must have exactly the types of the kernel's parameters. From sm_90 on, the kernel
// may start before the previous one ends, so it must call ptx::wait_for_previous_kernel.
template <class... Arguments>
Status launch(Entry& entry, const LaunchShape& shape, const Device& device, const Context& context,
              const Arguments&... arguments) {
  return launch_untyped(entry, shape, device, context, {static_cast<const void*>(&arguments)...});
}

// Turns a cudaError_t into a status.
Status check(int error, const char* action);

// Makes a device current until the end of the scope.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

  [[nodiscard]] Status status() const { return status_; }

 private:
  int device_;
  int previous_;
  Status status_;
};

}  // namespace bitroof::cuda
