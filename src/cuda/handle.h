// In a header of its own so that, like ptx.cuh, the tests' emulator can replace it.
#pragma once

namespace bitroof::cuda {

// What the runtime knows a __global__ function by.
template <auto kFunction>
const void* handle_of() {
  return reinterpret_cast<const void*>(kFunction);
}

}  // namespace bitroof::cuda
