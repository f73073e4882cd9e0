#include "plan/planner.h"

#include <algorithm>
#include <cinttypes>
#include <cstring>

namespace bitroof {
namespace {

// Scratch may arrive with any alignment, so a plan that uses some asks for this much more.
constexpr int64_t kAlignmentSlack = kScratchAlignment;

int64_t staged_row_bytes(const Matrix& x) {
  return round_up(x.cols * dtype_bytes(x.dtype), kScratchAlignment);
}

// The problem for rows [first, first + rows) of x, once they stand at `scratch`.
Problem staged_problem(Problem problem, int64_t first, int64_t rows, void* scratch) {
  Matrix& x = problem.x;
  x = {scratch, x.dtype, rows, x.cols, staged_row_bytes(x) / dtype_bytes(x.dtype), 1};
  if (first > 0) problem.y.data = address_of(problem.y, first, 0);
  problem.y.rows = rows;
  return problem;
}

std::optional<Plan> plan_in_place(const Kernel& kernel, const Device& device,
                                  const Problem& problem, int64_t limit) {
  const auto schedule = kernel.schedule(problem, device, limit);
  if (!schedule) return std::nullopt;
  return Plan{&kernel, *schedule, 0, schedule->scratch_bytes, schedule->cost_us};
}

// Equal slabs of at most `most` rows, in whole tiles where they are tall enough to have several.
int64_t slab_rows(int64_t rows, int64_t most) {
  constexpr int64_t kTileRows = 256;
  if (rows <= most) return rows;
  const int64_t step = most >= kTileRows ? kTileRows : 1;
  return round_up(ceil_div(rows, ceil_div(rows, most / step * step)), step);
}

std::optional<Plan> plan_staged(const Backend& backend, const Kernel& kernel, const Device& device,
                                const Problem& problem, int64_t limit) {
  const int64_t row_bytes = staged_row_bytes(problem.x);
  // Shorter slabs leave room for a kernel that needs scratch of its own.
  for (int64_t share = 1; share <= 4 && limit / share >= row_bytes; share *= 2) {
    const int64_t rows = slab_rows(problem.x.rows, limit / share / row_bytes);
    const Problem slab = staged_problem(problem, 0, rows, nullptr);
    auto plan = plan_in_place(kernel, device, slab, limit - rows * row_bytes);
    if (!plan) continue;
    plan->staged_rows = rows;
    plan->scratch_bytes += rows * row_bytes;
    plan->cost_us = (plan->cost_us + backend.transform_cost_us(slab.x, device)) *
                    static_cast<double>(ceil_div(problem.x.rows, rows));
    return plan;
  }
  return std::nullopt;
}

Status explain_no_plan(const Problem& problem, int64_t scratch_limit, const char* only_kernel) {
  const int64_t one_row = staged_row_bytes(problem.x) + kAlignmentSlack;
  if (!is_identity(problem.w.transform) && scratch_limit < one_row) {
    return fail(BITROOF_INVALID_ARGUMENT,
                "scratch must hold one transformed row of x, %" PRId64 " bytes, got %" PRId64,
                one_row, scratch_limit);
  }
  return fail(BITROOF_UNSUPPORTED, "kernel '%.64s' cannot serve this call on this device",
              only_kernel != nullptr ? only_kernel : "general");
}

}  // namespace

Status make_plan(const Backend& backend, const Device& device, const Problem& problem,
                 int64_t scratch_limit, const char* only_kernel, Plan& plan) {
  const int64_t limit = std::max<int64_t>(scratch_limit - kAlignmentSlack, 0);
  const bool must_stage = !is_identity(problem.w.transform);
  const bool staging_may_help = !has_aligned_rows(problem.x, 16);
  std::optional<Plan> best;
  for (const Kernel& kernel : backend.kernels) {
    if (only_kernel != nullptr && std::strcmp(only_kernel, kernel.name) != 0) continue;
    std::optional<Plan> candidate;
    if (!must_stage) candidate = plan_in_place(kernel, device, problem, limit);
    if (must_stage || (!candidate && staging_may_help)) {
      candidate = plan_staged(backend, kernel, device, problem, limit);
    }
    if (candidate && (!best || candidate->cost_us < best->cost_us)) best = candidate;
  }
  if (!best) return explain_no_plan(problem, scratch_limit, only_kernel);
  plan = *best;
  if (plan.scratch_bytes > 0) plan.scratch_bytes += kAlignmentSlack;
  return BITROOF_OK;
}

Status run_plan(const Backend& backend, const Device& device, const Problem& problem,
                const Plan& plan, const Context& context) {
  Context inner = context;
  inner.scratch_bytes = plan.schedule.scratch_bytes;
  char* scratch = static_cast<char*>(context.scratch);
  if (plan.scratch_bytes > 0) {
    scratch += (0 - reinterpret_cast<uintptr_t>(scratch)) % kScratchAlignment;
    inner.scratch = scratch + plan.staged_rows * staged_row_bytes(problem.x);
  }
  if (plan.staged_rows == 0) return plan.kernel->run(problem, plan.schedule, device, inner);

  for (int64_t first = 0; first < problem.x.rows; first += plan.staged_rows) {
    const int64_t rows = std::min(plan.staged_rows, problem.x.rows - first);
    const Problem slab = staged_problem(problem, first, rows, scratch);
    BITROOF_TRY(backend.transform(problem.w.transform, row_slice(problem.x, first, rows), slab.x,
                                  device, inner));
    BITROOF_TRY(plan.kernel->run(slab, plan.schedule, device, inner));
  }
  return BITROOF_OK;
}

}  // namespace bitroof
