#include "cpu/kernels/prelude.h"

#if defined(BITROOF_ARM)
#define BITROOF_ISA neon
#include "cpu/simd/neon.h"

#include "cpu/kernels/all.h"

constinit const bitroof::cpu::Isa bitroof::cpu::kNeonIsa = neon::describe_isa(kNeon);
#endif
