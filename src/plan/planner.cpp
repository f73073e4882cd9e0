#include "plan/planner.h"

#include <algorithm>
#include <bit>
#include <cinttypes>
#include <cstring>

namespace bitroof {
namespace {

// Scratch may arrive with any alignment, so a plan that uses some asks for this much more.
constexpr int64_t kAlignmentSlack = kScratchAlignment;

constexpr int64_t kRowAlignment = 16;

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

// The problem once its codes stand at `scratch`, in aligned rows.
Problem with_aligned_codes(Problem problem, const void* scratch) {
  Weight& w = problem.w;
  w.codes = scratch;
  w.row_stride_bits = round_up(w.k * w.bits, 8 * kRowAlignment);
  w.code_bytes = round_up(w.n * (w.row_stride_bits / 8), kScratchAlignment);
  return problem;
}

void keep_cheaper(std::optional<Plan>& best, const std::optional<Plan>& candidate) {
  if (candidate && (!best || candidate->cost_us < best->cost_us)) best = candidate;
}

std::optional<Plan> plan_in_place(const Kernel& kernel, const Device& device,
                                  const Problem& problem, int64_t limit) {
  const auto schedule = kernel.schedule(problem, device, limit);
  if (!schedule) return std::nullopt;
  return Plan{&kernel, *schedule, 0, 0, schedule->scratch_bytes, schedule->cost_us};
}

// The cheapest of x whole and x in slabs of a power of two. These candidates do not depend on the
// limit, so the plan's own scratch, given as the limit, leads to the same plan.
std::optional<Plan> plan_staged(const Backend& backend, const Kernel& kernel, const Device& device,
                                const Problem& problem, int64_t limit) {
  constexpr double kSlabUs = 1;  // so that, all else being equal, slabs are few
  const int64_t row_bytes = staged_row_bytes(problem.x);
  const int64_t all = problem.x.rows;
  std::optional<Plan> best;
  for (int64_t rows = all; rows > 0;
       rows = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(rows - 1)))) {
    if (rows > limit / row_bytes) continue;
    const Problem slab = staged_problem(problem, 0, rows, nullptr);
    auto plan = plan_in_place(kernel, device, slab, limit - rows * row_bytes);
    if (!plan) continue;
    plan->staged_rows = rows;
    plan->scratch_bytes += rows * row_bytes;
    plan->cost_us = (plan->cost_us + backend.transform_cost_us(slab.x, device) + kSlabUs) *
                    static_cast<double>(ceil_div(all, rows));
    keep_cheaper(best, plan);
    if (plan->schedule.scratch_bytes == 0) break;  // shorter slabs would only leave it more
  }
  return best;
}

std::optional<Plan> plan_best_kernel(const Backend& backend, const Device& device,
                                     const Problem& problem, int64_t limit,
                                     const char* only_kernel) {
  const bool must_stage = !is_identity(problem.w.transform);
  const bool staging_may_help =
      !has_aligned_rows(problem.x, kRowAlignment) || has_overlapping_rows(problem.x);
  std::optional<Plan> best;
  for (const Kernel& kernel : backend.kernels) {
    if (only_kernel != nullptr && std::strcmp(only_kernel, kernel.name) != 0) continue;
    std::optional<Plan> candidate;
    if (!must_stage) candidate = plan_in_place(kernel, device, problem, limit);
    if (must_stage || (!candidate && staging_may_help)) {
      candidate = plan_staged(backend, kernel, device, problem, limit);
    }
    keep_cheaper(best, candidate);
  }
  return best;
}

std::optional<Plan> plan_aligned_codes(const Backend& backend, const Device& device,
                                       const Problem& problem, int64_t limit,
                                       const char* only_kernel) {
  constexpr double kLaunchUs = 2;
  if (backend.align_codes == nullptr || has_aligned_rows(problem.w, kRowAlignment))
    return std::nullopt;
  const Problem aligned = with_aligned_codes(problem, nullptr);
  const int64_t bytes = aligned.w.code_bytes;
  if (bytes > limit) return std::nullopt;
  auto plan = plan_best_kernel(backend, device, aligned, limit - bytes, only_kernel);
  if (!plan) return std::nullopt;
  plan->aligned_code_bytes = bytes;
  plan->scratch_bytes += bytes;
  plan->cost_us += kLaunchUs + 2 * static_cast<double>(bytes) / device.bytes_per_us;
  return plan;
}

// `scratch` is aligned, and holds the staged rows and then the kernel's own.
Status run_kernel(const Backend& backend, const Device& device, const Problem& problem,
                  const Plan& plan, Context context, char* scratch) {
  context.scratch_bytes = plan.schedule.scratch_bytes;
  context.scratch = scratch;
  if (plan.staged_rows == 0) return plan.kernel->run(problem, plan.schedule, device, context);

  context.scratch = scratch + plan.staged_rows * staged_row_bytes(problem.x);
  for (int64_t first = 0; first < problem.x.rows; first += plan.staged_rows) {
    const int64_t rows = std::min(plan.staged_rows, problem.x.rows - first);
    const Problem slab = staged_problem(problem, first, rows, scratch);
    BITROOF_TRY(backend.transform(problem.w.transform, row_slice(problem.x, first, rows), slab.x,
                                  device, context));
    BITROOF_TRY(plan.kernel->run(slab, plan.schedule, device, context));
  }
  return BITROOF_OK;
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
  auto best = plan_best_kernel(backend, device, problem, limit, only_kernel);
  keep_cheaper(best, plan_aligned_codes(backend, device, problem, limit, only_kernel));
  if (!best) return explain_no_plan(problem, scratch_limit, only_kernel);
  plan = *best;
  if (plan.scratch_bytes > 0) plan.scratch_bytes += kAlignmentSlack;
  return BITROOF_OK;
}

Status run_plan(const Backend& backend, const Device& device, const Problem& problem,
                const Plan& plan, const Context& context) {
  char* scratch = static_cast<char*>(context.scratch);
  if (plan.scratch_bytes > 0)
    scratch += (0 - reinterpret_cast<uintptr_t>(scratch)) % kScratchAlignment;
  if (plan.aligned_code_bytes == 0)
    return run_kernel(backend, device, problem, plan, context, scratch);

  const Problem aligned = with_aligned_codes(problem, scratch);
  BITROOF_TRY(backend.align_codes(problem.w, scratch, aligned.w.row_stride_bits, device, context));
  return run_kernel(backend, device, aligned, plan, context, scratch + plan.aligned_code_bytes);
}

}  // namespace bitroof
