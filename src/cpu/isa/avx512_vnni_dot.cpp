#include "cpu/kernels/prelude.h"

#if defined(BITROOF_X86)
#define BITROOF_ISA avx512_vnni
BITROOF_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512vbmi")
#include "cpu/simd/avx512_vnni_dot.h"

#include "cpu/kernels/int8/all.h"
BITROOF_END_TARGET

constinit const bitroof::cpu::Isa bitroof::cpu::kAvx512VnniIsa =
    avx512_vnni::describe_int8_isa(kAvx512Vnni);
#endif
