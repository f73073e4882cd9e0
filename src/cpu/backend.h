#pragma once

#include "format/kernel.h"

namespace bitroof::cpu {

const Backend& backend();

// For arguments that bitroof_quantize_weight has checked.
void quantize_weight(const Matrix& dense, const Weight& w, const Device& device,
                     const Context& context);

}  // namespace bitroof::cpu
