#include "cpu/kernels/prelude.h"

#if defined(BITROOF_X86)
#define BITROOF_ISA avx2
BITROOF_BEGIN_TARGET("avx2,fma,f16c")
#include "cpu/simd/avx2.h"
#include "cpu/simd/tiny_fp8.h"

#include "cpu/kernels/all.h"
BITROOF_END_TARGET

constinit const bitroof::cpu::Isa bitroof::cpu::kAvx2Isa = avx2::describe_isa(kAvx2);
#endif
