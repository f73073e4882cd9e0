#pragma once

#include "format/kernel.h"

namespace bitroof::cuda {

const Backend& backend();

}  // namespace bitroof::cuda
