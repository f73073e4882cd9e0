#include "cuda/rewriting.h"

#include <algorithm>

#include "format/slabs.h"

namespace bitroof::cuda {
namespace {

int64_t slab_bytes(const Rewriter& rewriter, int64_t rows) {
  return round_up(rows * rewriter.row_bytes, kScratchAlignment);
}

Problem slab_problem(const Rewriter& rewriter, const Problem& p, int64_t first, int64_t rows,
                     char* scratch) {
  Problem slab = output_slice(p, first, rows);
  slab.w = rewriter.describe(p.w, first, rows, scratch);
  return slab;
}

}  // namespace

std::optional<Choice> cheapest_kernel(std::span<const Kernel> kernels, const Problem& p,
                                      const Device& device, int64_t scratch_limit) {
  std::optional<Choice> best;
  for (const Kernel& kernel : kernels) {
    if (!kernel.reads_rows) continue;
    if (const auto schedule = kernel.schedule(p, device, scratch_limit))
      keep_cheaper(best, Choice{&kernel, *schedule, schedule->cost_us});
  }
  return best;
}

std::optional<Schedule> schedule_rewritten(const Rewriter& rewriter, const Problem& p,
                                           const Device& device, int64_t scratch_limit) {
  const int64_t room =
      std::min(scratch_limit, rewriter.most_bytes) / kScratchAlignment * kScratchAlignment;
  const int64_t rows = slab_rows(p.w.n, room / rewriter.row_bytes);
  if (rows == 0) return std::nullopt;
  const int64_t bytes = slab_bytes(rewriter, rows);
  const Problem slab = slab_problem(rewriter, p, 0, rows, nullptr);
  const auto inner = cheapest_kernel(rewriter.kernels, slab, device, scratch_limit - bytes);
  if (!inner) return std::nullopt;
  const double rewrite_us = 3 + 2 * static_cast<double>(bytes) / device.bytes_per_us;
  return Schedule{
      .cost_us = (rewrite_us + inner->cost_us) * static_cast<double>(ceil_div(p.w.n, rows)),
      .scratch_bytes = bytes + inner->schedule.scratch_bytes,
      .tile_n = rows};
}

Status run_rewritten(const Rewriter& rewriter, const Problem& p, const Schedule& schedule,
                     const Device& device, const Context& context) {
  auto* scratch = static_cast<char*>(context.scratch);
  const int64_t bytes = slab_bytes(rewriter, schedule.tile_n);
  Context rest = context;
  rest.scratch = scratch + bytes;
  rest.scratch_bytes = schedule.scratch_bytes - bytes;
  for (int64_t first = 0; first < p.w.n; first += schedule.tile_n) {
    const Problem slab =
        slab_problem(rewriter, p, first, std::min(schedule.tile_n, p.w.n - first), scratch);
    const auto inner = cheapest_kernel(rewriter.kernels, slab, device, rest.scratch_bytes);
    if (!inner) return fail(BITROOF_UNSUPPORTED, "no kernel can serve a slab of this weight");
    BITROOF_TRY(rewriter.rewrite(p.w, first, slab, device, context));
    BITROOF_TRY(inner->kernel->run(slab, inner->schedule, device, rest));
  }
  return BITROOF_OK;
}

}  // namespace bitroof::cuda
