// One kernel's plan, with x read in place or passing through scratch in slabs of rows.
#pragma once

#include "plan/planner.h"

namespace bitroof {

// Whether x must change before a kernel sees it.
bool needs_preparation(const Problem& problem);

// The scratch that holds this many prepared rows.
int64_t staged_bytes(const Problem& problem, int64_t rows);

std::optional<Plan> plan_in_place(const Kernel& kernel, const Device& device,
                                  const Problem& problem, int64_t limit);

std::optional<Plan> plan_staged(const Backend& backend, const Kernel& kernel, const Device& device,
                                const Problem& problem, int64_t limit,
                                const std::optional<Plan>& rival);

// `scratch` is aligned, and holds the staged rows and then the kernel's own.
Status run_kernel(const Backend& backend, const Device& device, const Problem& problem,
                  const Plan& plan, Context context, char* scratch);

}  // namespace bitroof
