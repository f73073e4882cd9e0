#define BITROOF_ISA portable
#include "cpu/simd/portable_dot.h"
// The kernels come after the operations that they use.
#include "cpu/kernels/int8/all.h"

constinit const bitroof::cpu::Isa bitroof::cpu::kPortableDotIsa = portable::describe_int8_isa(0);
