// The stable ABI carries only an exception's text, so the text names the Python exception that
// bitroof/ops.py raises for it.
#pragma once

#include <sstream>
#include <stdexcept>

#include "bitroof.h"

namespace bitroof::binding {

template <typename... Parts>
[[noreturn]] void fail(const char* exception, const Parts&... parts) {
  std::ostringstream text;
  ((text << "bitroof " << exception << ": ") << ... << parts);
  throw std::runtime_error(text.str());
}

inline void check(bitroof_status status) {
  switch (status) {
    case BITROOF_OK: return;
    case BITROOF_INVALID_ARGUMENT: fail("ValueError", bitroof_last_error());
    case BITROOF_UNSUPPORTED: fail("NotImplementedError", bitroof_last_error());
    default: fail("RuntimeError", bitroof_last_error());
  }
}

}  // namespace bitroof::binding
