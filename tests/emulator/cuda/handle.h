// Replaces src/cuda/handle.h: the emulator knows a kernel by a function that unpacks its arguments.
#pragma once

#include <utility>

#include "machine.h"

namespace bitroof::cuda {

template <class... Parameters>
void call_with(void (*function)(Parameters...), const void* const* arguments) {
  [&]<size_t... kIndices>(std::index_sequence<kIndices...>) {
    function(*static_cast<const Parameters*>(arguments[kIndices])...);
  }(std::index_sequence_for<Parameters...>());
}

template <auto kFunction>
const void* handle_of() {
  static constexpr emulator::Body kBody = [](const void* const* arguments) {
    call_with(kFunction, arguments);
  };
  return &kBody;
}

}  // namespace bitroof::cuda
