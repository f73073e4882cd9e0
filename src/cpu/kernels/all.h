// Every kernel, over the vector operations that were included before this file.
#pragma once

#include "cpu/kernels/few_rows.h"
#include "cpu/kernels/fit.h"
#include "cpu/kernels/general.h"
#include "cpu/kernels/many_rows.h"
#include "cpu/kernels/prepare.h"

namespace bitroof::cpu::BITROOF_ISA {

consteval Isa describe_isa(uint32_t features) {
  return {.features = features,
          .lanes = kLanes,
          .strip_rows = tiling::kStripRows,
          .general = general::run,
          .few_rows = few_rows::run,
          .many_rows = many_rows::run<F32Operands>,
          .prepare = prepare::run,
          .quantize_weight = fit::run,
          .dequantize = dequantize};
}

}  // namespace bitroof::cpu::BITROOF_ISA
