// Calling the C ABI as a host would.
#pragma once

#include <string>
#include <thread>
#include <vector>

#include "reference.h"

namespace bitroof::test {

// Splits the range among new threads, however many the context claims, and starts with its end.
inline void parallel_for(void* /*pool*/, int64_t count, void (*body)(int64_t, int64_t, void*),
                         void* closure) {
  const int64_t step = count > 4 ? 2 : 1;
  std::vector<std::thread> threads;
  for (int64_t end = count; end > 0; end -= step) {
    threads.emplace_back(body, std::max<int64_t>(end - step, 0), end, closure);
  }
  for (std::thread& thread : threads) thread.join();
}

inline bitroof_context cpu_context(int32_t threads = 1, const char* kernel = nullptr) {
  bitroof_context context{};
  context.size = sizeof(context);
  context.parallel_for = threads > 1 ? parallel_for : nullptr;
  context.threads = threads;
  context.kernel = kernel;
  return context;
}

inline bitroof_linear_args linear_args(const Array& x, const Array& y, const Array& bias = {}) {
  return {sizeof(bitroof_linear_args), x.matrix(), y.matrix(), bias.vector(), 0, 0, {}};
}

inline std::vector<std::string> cpu_kernel_names() {
  std::vector<std::string> names;
  for (int32_t index = 0; bitroof_kernel_name(index) != nullptr; ++index) {
    const std::string name = bitroof_kernel_name(index);
    if (name.starts_with("cpu_")) names.push_back(name);
  }
  return names;
}

}  // namespace bitroof::test
