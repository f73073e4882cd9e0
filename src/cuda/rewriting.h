// Rows of the kernel table that rewrite W into scratch, a slab of its rows at a time, in a form
// that another kernel multiplies faster.
#pragma once

#include "cuda/launch.h"

namespace bitroof::cuda {

struct Choice {
  const Kernel* kernel;
  Schedule schedule;
  double cost_us;
};

// Of those that read rows.
std::optional<Choice> cheapest_kernel(std::span<const Kernel> kernels, const Problem&,
                                      const Device&, int64_t scratch_limit);

struct Rewriter {
  std::span<const Kernel> kernels;  // that may multiply a slab
  int64_t row_bytes;                // of scratch, for each row of W
  int64_t most_bytes;               // of a slab
  // Rows [first, first + rows) of w, once rewritten at `scratch`.
  Weight (*describe)(const Weight& w, int64_t first, int64_t rows, char* scratch);
  Status (*rewrite)(const Weight& w, int64_t first, const Problem& slab, const Device&,
                    const Context&);
};

std::optional<Schedule> schedule_rewritten(const Rewriter&, const Problem&, const Device&,
                                           int64_t scratch_limit);
Status run_rewritten(const Rewriter&, const Problem&, const Schedule&, const Device&,
                     const Context&);

}  // namespace bitroof::cuda
