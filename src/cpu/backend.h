#pragma once

#include "format/kernel.h"

namespace bitroof::cpu {

const Backend& backend();

}  // namespace bitroof::cpu
