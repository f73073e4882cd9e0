// The kernel table: each backend's rows, in one list.
#pragma once

#include "format/kernel.h"

namespace bitroof {

// Null if this build lacks the backend.
const Backend* find_backend(bitroof_backend backend);

// Null past the end of the table.
const Kernel* kernel_at(int32_t index);

}  // namespace bitroof
