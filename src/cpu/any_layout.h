// The layouts other than rows: copies of slabs in rows for the tuned kernels, and, an element at a
// time, dequantizing and the product that needs no scratch.
#pragma once

#include "format/layouts.h"

namespace bitroof::cpu {

std::optional<Schedule> schedule_any_layout(const Problem&, const Device&, int64_t scratch_limit);
Status run_any_layout(const Problem&, const Schedule&, const Device&, const Context&);

Status dequantize_any_layout(const Weight&, const Matrix& out, const Device&, const Context&);

Status copy_slab(const SlabCopy&, const Device&, const Context&);
double copy_slab_cost_us(const Weight& slab, const Device&);

inline constexpr SlabCopier kSlabCopier{copy_slab, copy_slab_cost_us, int64_t{4} << 20, false};

}  // namespace bitroof::cpu
