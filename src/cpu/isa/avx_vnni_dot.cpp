#include "cpu/kernels/prelude.h"

#if defined(BITROOF_X86)
#define BITROOF_ISA avx_vnni
BITROOF_BEGIN_TARGET("avx2,fma,f16c,avxvnni")
#include "cpu/simd/avx_vnni_dot.h"

#include "cpu/kernels/int8/all.h"
BITROOF_END_TARGET

constinit const bitroof::cpu::Isa bitroof::cpu::kAvxVnniIsa = avx_vnni::describe_int8_isa(kAvxVnni);
#endif
