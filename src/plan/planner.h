// Chooses a kernel for a problem, and runs the choice.
#pragma once

#include "format/kernel.h"

namespace bitroof {

struct Plan {
  const Kernel* kernel = nullptr;
  Schedule schedule;
  // If not 0, x passes through scratch this many rows at a time: to be transformed, or because the
  // kernel is worth a copy with aligned rows.
  int64_t staged_rows = 0;
  int64_t scratch_bytes = 0;
  double cost_us = 0;
  // If not 0, the weight passes through scratch this many rows at a time: the kernel is worth a
  // copy in aligned rows.
  int64_t weight_rows = 0;
};

// Pure. `only_kernel`, unless null, names the one row of the table to consider.
Status make_plan(const Backend& backend, const Device& device, const Problem& problem,
                 int64_t scratch_limit, const char* only_kernel, Plan& plan);

// The context holds at least plan.scratch_bytes of scratch.
Status run_plan(const Backend& backend, const Device& device, const Problem& problem,
                const Plan& plan, const Context& context);

}  // namespace bitroof
