#include "cpu/kernels/prelude.h"

#if defined(BITROOF_X86)
#define BITROOF_ISA avx2
BITROOF_BEGIN_TARGET("avx2,fma,f16c")
#include "cpu/simd/avx2_dot.h"

#include "cpu/kernels/int8/all.h"
BITROOF_END_TARGET

constinit const bitroof::cpu::Isa bitroof::cpu::kAvx2DotIsa = avx2::describe_int8_isa(kAvx2);
#endif
