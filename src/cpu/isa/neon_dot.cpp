#include "cpu/kernels/prelude.h"

#if defined(BITROOF_ARM_DOT)
#define BITROOF_ISA neon_dot
BITROOF_BEGIN_TARGET(BITROOF_ARM_DOT)
#include "cpu/simd/neon_dot.h"

#include "cpu/kernels/int8/all.h"
BITROOF_END_TARGET

constinit const bitroof::cpu::Isa bitroof::cpu::kNeonDotIsa = neon_dot::describe_int8_isa(kNeonDot);
#endif
