// The parts of the CUDA backend that read layouts other than rows.
#pragma once

#include "format/kernel.h"

namespace bitroof::cuda {

std::optional<Schedule> schedule_tiled(const Problem&, const Device&, int64_t scratch_limit);
Status run_tiled(const Problem&, const Schedule&, const Device&, const Context&);

// Its schedules are for run_wgmma.
std::optional<Schedule> schedule_tiled_wgmma(const Problem&, const Device&, int64_t scratch_limit);

std::optional<Schedule> schedule_any_layout(const Problem&, const Device&, int64_t scratch_limit);
Status run_any_layout(const Problem&, const Schedule&, const Device&, const Context&);

Status dequantize_any_layout(const Weight&, const Matrix& out, const Device&, const Context&);

Status copy_slab(const SlabCopy&, const Device&, const Context&);
double copy_slab_cost_us(const Weight& slab, const Device&);

inline constexpr SlabCopier kSlabCopier{copy_slab, copy_slab_cost_us, int64_t{32} << 20, true};

}  // namespace bitroof::cuda
