#include "plan/planner.h"

#include <algorithm>
#include <cinttypes>
#include <cstring>

#include "plan/staging.h"

namespace bitroof {
namespace {

// Scratch may arrive with any alignment, so a plan that uses some asks for this much more.
constexpr int64_t kAlignmentSlack = kScratchAlignment;

constexpr int64_t kRowAlignment = 16;

// The problem once its codes stand at `scratch`, in aligned rows.
Problem with_aligned_codes(Problem problem, const void* scratch) {
  Weight& w = problem.w;
  w.codes = scratch;
  w.row_stride_bits = round_up(w.k * w.bits, 8 * kRowAlignment);
  w.code_bytes = round_up(w.n * (w.row_stride_bits / 8), kScratchAlignment);
  return problem;
}

std::optional<Plan> plan_best_kernel(const Backend& backend, const Device& device,
                                     const Problem& problem, int64_t limit,
                                     const char* only_kernel) {
  const bool must_stage = needs_preparation(problem);
  const bool staging_may_help =
      !is_quantized(problem.x) &&
      (!has_aligned_rows(problem.x, kRowAlignment) || has_overlapping_rows(problem.x));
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

Status explain_no_plan(const Problem& problem, int64_t scratch_limit, const char* only_kernel) {
  const int64_t one_row = staged_bytes(problem, 1) + kAlignmentSlack;
  if (needs_preparation(problem) && scratch_limit < one_row) {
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
