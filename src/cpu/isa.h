// One instruction set's build of the kernels.
#pragma once

#include "cpu/compiler.h"
#include "format/kernel.h"

namespace bitroof::cpu {

using RunKernel = Status (*)(const Problem&, const Schedule&, const Device&, const Context&);

struct Isa {
  uint32_t features = 0;  // that it needs
  int lanes = 0;          // floats in a vector
  int strip_rows = 0;     // of W, that the many-row kernel decodes together
  int pack = 1;           // values in a 32-bit word of the many-row kernel's operands
  RunKernel general = nullptr;
  RunKernel few_rows = nullptr;
  RunKernel many_rows = nullptr;
  void (*prepare)(const Preparation&, int workers, const Context&) = nullptr;
  void (*quantize_weight)(const Matrix& dense, const Weight&, int workers,
                          const Context&) = nullptr;
  void (*dequantize)(const Weight&, const Matrix& out, int workers, const Context&) = nullptr;
};

// Those with a dot product have only few_rows and many_rows, for int8 activations.
extern const Isa kPortableIsa;
#if defined(BITROOF_X86)
extern const Isa kAvx2Isa, kAvx2DotIsa, kAvxVnniIsa;
extern const Isa kAvx512Isa, kAvx512VnniIsa;
extern const Isa kAvx512Bf16Isa;  // has only many_rows
#elif defined(BITROOF_ARM)
extern const Isa kNeonIsa, kNeonDotIsa;
#endif

}  // namespace bitroof::cpu
