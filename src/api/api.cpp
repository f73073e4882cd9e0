// The exported functions: check, find the backend, hand over.
#include <cinttypes>

#include "api/checks.h"
#include "bitroof.h"
#include "format/codebook.h"
#include "plan/planner.h"
#include "plan/table.h"

namespace bitroof {
namespace {

struct Target {
  const Backend* backend = nullptr;
  Device device;
  Context context{};
};

Status find_target(const bitroof_context* context, Target& target) {
  BITROOF_TRY(check_context(context, target.context));
  target.backend = find_backend(static_cast<bitroof_backend>(context->backend));
  if (target.backend == nullptr) {
    return fail(BITROOF_UNSUPPORTED,
                "context.backend is CUDA, but bitroof was built without nvcc, for the CPU only");
  }
  return target.backend->describe(target.context, target.device);
}

bool has_no_output(const Matrix& out) { return out.rows == 0 || out.cols == 0; }

Status prepare(const bitroof_context* context, const Preparation& preparation) {
  Target target;
  BITROOF_TRY(find_target(context, target));
  if (has_no_output(preparation.out)) return BITROOF_OK;
  return target.backend->prepare(preparation, target.device, target.context);
}

}  // namespace
}  // namespace bitroof

using namespace bitroof;

int32_t bitroof_abi_version() { return BITROOF_ABI_VERSION; }

const char* bitroof_last_error() { return last_error(); }

const char* bitroof_cuda_architectures() { return BITROOF_CUDA_ARCHITECTURES; }

const char* bitroof_kernel_name(int32_t index) {
  const Kernel* kernel = kernel_at(index);
  return kernel != nullptr ? kernel->name : nullptr;
}

bitroof_status bitroof_validate(const bitroof_weight* weight, const bitroof_linear_args* args) {
  Problem problem;
  return args == nullptr ? check_weight(weight, problem.w) : check_linear(weight, args, problem);
}

bitroof_status bitroof_plan_linear(const bitroof_context* context, const bitroof_weight* weight,
                                   const bitroof_linear_args* args, int64_t scratch_limit,
                                   bitroof_plan* plan) {
  Problem problem;
  Target target;
  BITROOF_TRY(check_descriptor("plan", plan, sizeof(*plan), sizeof(*plan)));
  BITROOF_TRY(check_linear(weight, args, problem));
  if (scratch_limit < 0) {
    return fail(BITROOF_INVALID_ARGUMENT, "scratch_limit must not be negative, got %" PRId64,
                scratch_limit);
  }
  BITROOF_TRY(find_target(context, target));
  if (has_no_output(problem.y)) {
    *plan = {sizeof(*plan), "none", 0};
    return BITROOF_OK;
  }
  Plan chosen;
  BITROOF_TRY(
      make_plan(*target.backend, target.device, problem, scratch_limit, context->kernel, chosen));
  *plan = {sizeof(*plan), chosen.kernel->name, chosen.scratch_bytes};
  return BITROOF_OK;
}

bitroof_status bitroof_linear(const bitroof_context* context, const bitroof_weight* weight,
                              const bitroof_linear_args* args) {
  Problem problem;
  Target target;
  BITROOF_TRY(check_linear(weight, args, problem));
  BITROOF_TRY(check_has_data("the output", problem.y));
  BITROOF_TRY(find_target(context, target));
  if (has_no_output(problem.y)) return BITROOF_OK;
  Plan plan;
  BITROOF_TRY(make_plan(*target.backend, target.device, problem, context->scratch_bytes,
                        context->kernel, plan));
  return run_plan(*target.backend, target.device, problem, plan, target.context);
}

bitroof_status bitroof_dequantize(const bitroof_context* context, const bitroof_weight* weight,
                                  const bitroof_matrix* out) {
  Weight checked;
  Target target;
  BITROOF_TRY(check_weight(weight, checked));
  if (out == nullptr) return fail(BITROOF_INVALID_ARGUMENT, "out must not be NULL");
  BITROOF_TRY(check_output("out", *out, checked.n, checked.k));
  BITROOF_TRY(check_has_data("out", *out));
  BITROOF_TRY(find_target(context, target));
  if (has_no_output(*out)) return BITROOF_OK;
  return target.backend->dequantize(checked, *out, target.device, target.context);
}

bitroof_status bitroof_apply_transform(const bitroof_context* context,
                                       const bitroof_transform* transform, const bitroof_matrix* x,
                                       const bitroof_matrix* out) {
  if (transform == nullptr || x == nullptr || out == nullptr) {
    return fail(BITROOF_INVALID_ARGUMENT, "transform, x and out must not be NULL");
  }
  BITROOF_TRY(check_input("x", *x));
  BITROOF_TRY(check_transform(*transform, x->cols));
  BITROOF_TRY(check_output("out", *out, x->rows, x->cols));
  BITROOF_TRY(check_has_data("out", *out));
  BITROOF_TRY(check_disjoint("out", *out, "x", *x));
  return prepare(context, {{.transform = *transform}, *x, *out, {}});
}

bitroof_status bitroof_quantize_activations(const bitroof_context* context,
                                            const bitroof_transform* transform,
                                            const bitroof_quantize_args* args) {
  Preparation preparation;
  BITROOF_TRY(check_quantize(transform, args, preparation));
  return prepare(context, preparation);
}

bitroof_status bitroof_codebook(int64_t k, int32_t bits, double* centroids) {
  REQUIRE(k >= 1 && k <= BITROOF_MAX_FEATURES, "k must be 1 to %" PRId64 ", got %" PRId64,
          BITROOF_MAX_FEATURES, k);
  REQUIRE(bits >= 1 && bits <= 8, "bits must be 1 to 8, got %d", bits);
  REQUIRE(centroids != nullptr, "centroids must not be NULL");
  solve_centroids(k, {centroids, size_t{1} << bits});
  return BITROOF_OK;
}
