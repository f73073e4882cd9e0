// The kernels of int8 activations, over the operations that were included before this file.
#pragma once

#include "cpu/kernels/int8/few_rows.h"
#include "cpu/kernels/int8/many_rows.h"

namespace bitroof::cpu::BITROOF_ISA {

consteval Isa describe_int8_isa(uint32_t features) {
  return {.features = features,
          .lanes = kLanes,
          .strip_rows = tiling::kStripRows,
          .pack = 4 / WideDot::kParts,
          .few_rows = int8::few_rows::run,
          .many_rows = int8::many_rows::run};
}

}  // namespace bitroof::cpu::BITROOF_ISA
