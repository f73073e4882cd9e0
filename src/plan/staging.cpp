#include "plan/staging.h"

#include <algorithm>

#include "format/slabs.h"

namespace bitroof {
namespace {

int32_t staged_dtype(const Problem& problem) {
  return prepared_dtype(problem.activations, problem.x.dtype);
}

int64_t code_row_bytes(const Problem& problem) {
  return round_up(problem.w.k * dtype_bytes(staged_dtype(problem)), kScratchAlignment);
}

bool quantizes(const Problem& problem) { return problem.activations != BITROOF_ACTIVATIONS_FLOAT; }

// The problem for rows [first, first + rows) of x, once they stand at `scratch` with their scales
// behind them. While planning, `scratch` is null.
Problem staged_problem(Problem problem, int64_t first, int64_t rows, char* scratch) {
  const int32_t dtype = staged_dtype(problem);
  const int64_t row_bytes = code_row_bytes(problem);
  if (quantizes(problem)) {
    char* scales = scratch != nullptr ? scratch + rows * row_bytes : nullptr;
    problem.x_scale = {scales, BITROOF_F32, rows, 1};
  }
  problem.x = {scratch, dtype, rows, problem.w.k, row_bytes / dtype_bytes(dtype), 1};
  if (first > 0) problem.y.data = address_of(problem.y, first, 0);
  problem.y.rows = rows;
  if (has_lora(problem)) problem.lora_hidden = row_slice(problem.lora_hidden, first, rows);
  return problem;
}

Preparation preparation_of(const Problem& problem, int64_t first, const Problem& slab) {
  Matrix x = problem.x;
  if (first > 0) x.data = address_of(x, first, 0);
  x.rows = slab.x.rows;
  return {{problem.input_act, problem.w.transform, problem.activations}, x, slab.x, slab.x_scale};
}

// Otherwise the kernel declines for its types, and neither fewer rows nor more scratch would help.
bool serves_some_slab(const Kernel& kernel, const Device& device, Problem slab) {
  constexpr int64_t kAmpleScratch = int64_t{1} << 40;
  if (kernel.schedule(slab, device, kAmpleScratch)) return true;
  slab.x.rows = slab.y.rows = 1;
  return kernel.schedule(slab, device, kAmpleScratch).has_value();
}

}  // namespace

bool needs_preparation(const Problem& problem) {
  return !is_identity(problem.w.transform) || problem.input_act != BITROOF_INPUT_ACT_NONE ||
         quantizes(problem);
}

int64_t staged_bytes(const Problem& problem, int64_t rows) {
  const int64_t scale_bytes = quantizes(problem) ? rows * dtype_bytes(BITROOF_F32) : 0;
  return rows * code_row_bytes(problem) + round_up(scale_bytes, kScratchAlignment);
}

std::optional<Plan> plan_in_place(const Kernel& kernel, const Device& device,
                                  const Problem& problem, int64_t limit) {
  const auto schedule = kernel.schedule(problem, device, limit);
  if (!schedule) return std::nullopt;
  return Plan{&kernel, *schedule, 0, schedule->scratch_bytes, schedule->cost_us};
}

// Tries ever shorter slabs, which may fill a GPU's last wave better or leave the kernel more
// scratch.
std::optional<Plan> plan_staged(const Backend& backend, const Kernel& kernel, const Device& device,
                                const Problem& problem, int64_t limit,
                                const std::optional<Plan>& rival) {
  constexpr double kHopeless = 1.25;  // times the rival's cost, which shorter slabs will not beat
  constexpr double kSlabUs = 1;       // so that, all else being equal, slabs are few
  constexpr int kLookahead = 3;
  const int64_t all = problem.x.rows;
  std::optional<Plan> best;
  int since_best = 0;
  bool may_serve = false;
  for (int64_t rows = slab_rows(all, limit / code_row_bytes(problem)); rows > 0;
       rows = slab_rows(all, rows - 1)) {
    const int64_t bytes = staged_bytes(problem, rows);
    if (bytes > limit) continue;
    const Problem slab = staged_problem(problem, 0, rows, nullptr);
    auto plan = plan_in_place(kernel, device, slab, limit - bytes);
    if (!plan) {
      may_serve = may_serve || serves_some_slab(kernel, device, slab);
      if (!may_serve) break;
      continue;
    }
    const double prepare_us = backend.prepare_cost_us(preparation_of(problem, 0, slab), device);
    plan->staged_rows = rows;
    plan->scratch_bytes += bytes;
    plan->cost_us =
        (plan->cost_us + prepare_us + kSlabUs) * static_cast<double>(ceil_div(all, rows));
    since_best = !best || plan->cost_us < best->cost_us ? 0 : since_best + 1;
    keep_cheaper(best, plan);
    const bool has_room = 4 * bytes <= limit;  // else the kernel may have been short of scratch
    if (has_room && rival && best && best->cost_us > kHopeless * rival->cost_us) break;
    const bool needs_no_room = plan->schedule.scratch_bytes == 0;
    if (needs_no_room && rows == all) break;
    if ((needs_no_room || has_room) && since_best >= kLookahead) break;
  }
  return best;
}

Status run_kernel(const Backend& backend, const Device& device, const Problem& problem,
                  const Plan& plan, Context context, char* scratch) {
  context.scratch_bytes = plan.schedule.scratch_bytes;
  context.scratch = scratch;
  if (plan.staged_rows == 0) return plan.kernel->run(problem, plan.schedule, device, context);

  context.scratch = scratch + staged_bytes(problem, plan.staged_rows);
  for (int64_t first = 0; first < problem.x.rows; first += plan.staged_rows) {
    const int64_t rows = std::min(plan.staged_rows, problem.x.rows - first);
    const Problem slab = staged_problem(problem, first, rows, scratch);
    BITROOF_TRY(backend.prepare(preparation_of(problem, first, slab), device, context));
    BITROOF_TRY(plan.kernel->run(slab, plan.schedule, device, context));
  }
  return BITROOF_OK;
}

}  // namespace bitroof
