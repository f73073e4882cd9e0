// Status codes, and the per-thread message that explains a failure.
#pragma once

#include "bitroof.h"
#include "format/portability.h"

namespace bitroof {

using Status = bitroof_status;

// Records the message and returns `status`.
Status fail(Status status, const char* format, ...) BITROOF_PRINTF_LIKE(2);

const char* last_error();

}  // namespace bitroof

#define BITROOF_TRY(call)                                                                \
  do {                                                                                   \
    if (const ::bitroof::Status failure = (call); failure != BITROOF_OK) return failure; \
  } while (false)
