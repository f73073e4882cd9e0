// Finds a function of a library that the process may have loaded, without linking to it.
#pragma once

#if defined(_WIN32)
#define NOMINMAX
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace bitroof {

// Null unless the library is already loaded and has the function.
inline void* find_in_loaded_library([[maybe_unused]] const char* windows_name,
                                    [[maybe_unused]] const char* unix_name, const char* function) {
#if defined(_WIN32)
  const HMODULE library = GetModuleHandleA(windows_name);
  return library != nullptr ? reinterpret_cast<void*>(GetProcAddress(library, function)) : nullptr;
#else
  void* library = dlopen(unix_name, RTLD_LAZY | RTLD_NOLOAD);
  return library != nullptr ? dlsym(library, function) : nullptr;
#endif
}

}  // namespace bitroof
