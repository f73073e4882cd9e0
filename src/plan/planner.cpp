#include "plan/planner.h"

#include <algorithm>
#include <cinttypes>
#include <cstring>

#include "format/layouts.h"
#include "plan/staging.h"
#include "plan/weight_slabs.h"

namespace bitroof {
namespace {

// Scratch may arrive with any alignment, so a plan that uses some asks for this much more.
constexpr int64_t kAlignmentSlack = kScratchAlignment;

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
    if (kernel.reads_rows != is_in_rows(problem.w)) continue;
    if (has_lora(problem) && !kernel.adds_lora) continue;
    std::optional<Plan> candidate;
    if (!must_stage) candidate = plan_in_place(kernel, device, problem, limit);
    if (must_stage || (!candidate && staging_may_help)) {
      candidate = plan_staged(backend, kernel, device, problem, limit, best);
    }
    keep_cheaper(best, candidate);
  }
  return best;
}

// Takes the tallest slab that fits, so that the plan's own scratch leads to the same plan. Nothing,
// if the copies alone would cost more than `rival`.
std::optional<Plan> plan_weight_slabs(const Backend& backend, const Device& device,
                                      const Problem& problem, int64_t limit,
                                      const char* only_kernel, const std::optional<Plan>& rival) {
  const Weight& w = problem.w;
  if (has_lora(problem)) return std::nullopt;
  if (is_in_rows(w) && (!backend.slabs.aligns_rows || has_aligned_rows(w, kRowAlignment)))
    return std::nullopt;
  for (int64_t rows = tallest_slab(w, backend.slabs.cached_bytes); rows > 0;
       rows = shorter_slab(w, rows)) {
    const int64_t bytes = slab_bytes(w, rows);
    if (bytes > limit) continue;
    const Problem slab = slab_problem(problem, 0, rows, nullptr);
    const auto slabs = static_cast<double>(ceil_div(w.n, rows));
    const double copy_us = backend.slabs.cost_us(slab.w, device);
    if (rival && slabs * copy_us > rival->cost_us) break;
    auto plan = plan_best_kernel(backend, device, slab, limit - bytes, only_kernel);
    if (!plan) continue;
    plan->weight_rows = rows;
    plan->scratch_bytes += bytes;
    plan->cost_us = slabs * (copy_us + plan->cost_us);
    return plan;
  }
  return std::nullopt;
}

Status explain_no_plan(const Problem& problem, int64_t scratch_limit, const char* only_kernel) {
  const int64_t one_row = staged_bytes(problem, 1) + kAlignmentSlack;
  if (needs_preparation(problem) && scratch_limit < one_row) {
    return fail(BITROOF_INVALID_ARGUMENT,
                "scratch must hold one transformed row of x, %" PRId64 " bytes, got %" PRId64,
                one_row, scratch_limit);
  }
  if (has_lora(problem))
    return fail(BITROOF_UNSUPPORTED, "no kernel adds lora_hidden and lora_up to this call");
  return fail(BITROOF_UNSUPPORTED, "kernel '%.64s' cannot serve this call on this device",
              only_kernel != nullptr ? only_kernel : "general");
}

}  // namespace

Status make_plan(const Backend& backend, const Device& device, const Problem& problem,
                 int64_t scratch_limit, const char* only_kernel, Plan& plan) {
  const int64_t limit = std::max<int64_t>(scratch_limit - kAlignmentSlack, 0);
  auto best = plan_best_kernel(backend, device, problem, limit, only_kernel);
  keep_cheaper(best, plan_weight_slabs(backend, device, problem, limit, only_kernel, best));
  if (!best) return explain_no_plan(problem, scratch_limit, only_kernel);
  plan = *best;
  if (plan.scratch_bytes > 0) plan.scratch_bytes += kAlignmentSlack;
  // A search among slabs can end elsewhere under a lower limit, such as the plan's own scratch.
  // Slabs of W win only in long calls, which can afford a second search.
  constexpr double kLongUs = 100;
  const bool in_slabs = plan.staged_rows > 0 && plan.staged_rows < problem.x.rows;
  const bool is_long = plan.scratch_bytes > 0 && plan.cost_us > kLongUs;
  if ((in_slabs || is_long) && plan.scratch_bytes < scratch_limit)
    return make_plan(backend, device, problem, plan.scratch_bytes, only_kernel, plan);
  return BITROOF_OK;
}

Status run_plan(const Backend& backend, const Device& device, const Problem& problem,
                const Plan& plan, const Context& context) {
  char* scratch = static_cast<char*>(context.scratch);
  if (plan.scratch_bytes > 0)
    scratch += (0 - reinterpret_cast<uintptr_t>(scratch)) % kScratchAlignment;
  if (plan.weight_rows == 0) return run_kernel(backend, device, problem, plan, context, scratch);

  const Weight& w = problem.w;
  const int64_t bytes = slab_bytes(w, plan.weight_rows);
  for (int64_t first = 0; first < w.n; first += plan.weight_rows) {
    const Problem slab =
        slab_problem(problem, first, std::min(plan.weight_rows, w.n - first), scratch);
    Plan own = plan;
    if (slab.w.n < plan.weight_rows) {  // a schedule serves one N
      const int64_t limit = plan.scratch_bytes - kAlignmentSlack - bytes;
      const auto shorter = plan_best_kernel(backend, device, slab, limit, context.kernel);
      if (!shorter) return explain_no_plan(slab, limit, context.kernel);
      own = *shorter;
    }
    BITROOF_TRY(backend.slabs.copy({w, first, slab.w}, device, context));
    BITROOF_TRY(run_kernel(backend, device, slab, own, context, scratch + bytes));
  }
  return BITROOF_OK;
}

}  // namespace bitroof
