#include "cpu/kernels/prelude.h"

#if defined(BITROOF_X86)
#define BITROOF_ISA avx512
BITROOF_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
#include "cpu/simd/avx512.h"
#include "cpu/simd/tiny_fp8.h"

#include "cpu/kernels/all.h"
BITROOF_END_TARGET

constinit const bitroof::cpu::Isa bitroof::cpu::kAvx512Isa = avx512::describe_isa(kAvx512);
#endif
