#define BITROOF_ISA portable
#include "cpu/simd/portable.h"
// The kernels come after the operations that they use.
#include "cpu/kernels/all.h"

constinit const bitroof::cpu::Isa bitroof::cpu::kPortableIsa = portable::describe_isa(0);
