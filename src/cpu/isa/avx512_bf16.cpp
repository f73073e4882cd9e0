#include "cpu/kernels/prelude.h"

#if defined(BITROOF_X86)
#define BITROOF_ISA avx512_bf16
BITROOF_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")
#include "cpu/simd/avx512_bf16.h"
#include "cpu/simd/tiny_fp8.h"

#include "cpu/kernels/many_rows.h"
BITROOF_END_TARGET

constinit const bitroof::cpu::Isa bitroof::cpu::kAvx512Bf16Isa{
    .features = kAvx512 | kAvx512Bf16,
    .lanes = avx512_bf16::kLanes,
    .strip_rows = avx512_bf16::tiling::kStripRows,
    .pack = avx512_bf16::Bf16Operands::kPack,
    .many_rows = avx512_bf16::many_rows::run<avx512_bf16::Bf16Operands>};
#endif
