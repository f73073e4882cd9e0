// Finds functions of torch's CUDA library without linking to it, so that the binding also loads
// under CPU-only and ROCm builds of torch.
#pragma once

#if defined(_WIN32)
#define NOMINMAX
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace bitroof::binding {

// Null unless the library is already loaded and has the function.
inline void* find_in_torch_cuda(const char* function) {
#if defined(_WIN32)
  const HMODULE library = GetModuleHandleA("torch_cuda.dll");
  return library != nullptr ? reinterpret_cast<void*>(GetProcAddress(library, function)) : nullptr;
#else
  void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  return library != nullptr ? dlsym(library, function) : nullptr;
#endif
}

}  // namespace bitroof::binding
