#include "format/status.h"

#include <array>
#include <cstdarg>
#include <cstdio>

namespace bitroof {
namespace {

thread_local std::array<char, 512> message{};

}  // namespace

Status fail(Status status, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(message.data(), message.size(), format, arguments);
  va_end(arguments);
  return status;
}

const char* last_error() { return message.data(); }

}  // namespace bitroof
