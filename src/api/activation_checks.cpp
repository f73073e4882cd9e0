// The checks of a call's activations, and of what they may be multiplied with.
#include <cinttypes>
#include <utility>

#include "api/checks.h"

namespace bitroof {
namespace {

Status check_modes(int32_t input_act, int32_t activations) {
  REQUIRE(input_act >= BITROOF_INPUT_ACT_NONE && input_act <= BITROOF_INPUT_ACT_SWIGLU,
          "input_act must be a bitroof_input_act, got %d", input_act);
  REQUIRE(activations >= BITROOF_ACTIVATIONS_FLOAT && activations <= BITROOF_ACTIVATIONS_FP8,
          "activations must be a bitroof_activations, got %d", activations);
  return BITROOF_OK;
}

Status check_pairing(const Weight& w, int32_t x_dtype, int32_t activations) {
  const bool is_table = w.code_type == BITROOF_CODE_TABLE;
  const bool is_fp8 = !is_table && !is_integer(w);
  REQUIRE(x_dtype != BITROOF_I8 || !is_fp8,
          "integer activations need integer or codebook weights, got FP8 weights: use \"fp8\" or "
          "\"float\"");
  REQUIRE(x_dtype != BITROOF_E4M3 || is_fp8,
          "\"fp8\" activations need FP8 weights, got %s weights: use \"int8\" or \"float\"",
          is_table ? "codebook" : "integer");
  REQUIRE(!is_orbit(activations) || is_table,
          "\"orbit%d\" activations need codebook weights, got integer weights: use \"int8\" or "
          "\"float\"",
          activations);
  return BITROOF_OK;
}

Matrix as_column(const Vector& vector) {
  return {vector.data, vector.dtype, vector.length, 1, vector.stride, 1};
}

Status check_row_scales(const char* name, const Vector& scale, int64_t rows) {
  BITROOF_TRY(require_dtype(name, scale.dtype, BITROOF_F32));
  REQUIRE(scale.length == rows,
          "%s must have %" PRId64 " values, one for each row of x, got %" PRId64, name, rows,
          scale.length);
  BITROOF_TRY(check_view(name, as_column(scale), Types::kFloats));
  return check_has_data(name, as_column(scale));
}

Status check_quantized_input(const bitroof_linear_args& args) {
  REQUIRE(args.input_act == BITROOF_INPUT_ACT_NONE && args.activations == BITROOF_ACTIVATIONS_FLOAT,
          "input_act and activations must be zero when x is already quantized, got %d and %d",
          args.input_act, args.activations);
  BITROOF_TRY(check_view("quantized x", args.x, Types::kCodes));
  BITROOF_TRY(check_has_data("x", args.x));
  return check_row_scales("x_scale", args.x_scale, args.x.rows);
}

Status check_lora(const bitroof_linear_args& args) {
  const Matrix& hidden = args.lora_hidden;
  const Matrix& up = args.lora_up;
  if (hidden.cols == 0 && up.cols == 0) return BITROOF_OK;
  REQUIRE(hidden.rows == args.y.rows && up.rows == args.y.cols && hidden.cols == up.cols,
          "lora_hidden and lora_up must be %" PRId64 " x R and %" PRId64 " x R, got %" PRId64
          " x %" PRId64 " and %" PRId64 " x %" PRId64,
          args.y.rows, args.y.cols, hidden.rows, hidden.cols, up.rows, up.cols);
  for (const auto& [name, matrix] : {std::pair{"lora_hidden", hidden}, std::pair{"lora_up", up}}) {
    BITROOF_TRY(require_dtype(name, matrix.dtype, args.y.dtype));
    BITROOF_TRY(check_input(name, matrix));
    BITROOF_TRY(check_disjoint("the output", args.y, name, matrix));
  }
  return BITROOF_OK;
}

Status check_own_codebook(const bitroof_quantize_args& args) {
  REQUIRE(is_orbit(args.activations), "a codebook needs ORBIT activations, got %d",
          args.activations);
  REQUIRE(args.boundaries.data != nullptr && args.levels.data != nullptr,
          "boundaries and levels must be given together, got only one");
  const int64_t levels = int64_t{1} << args.activations;
  BITROOF_TRY(require_dtype("boundaries", args.boundaries.dtype, BITROOF_F32));
  BITROOF_TRY(require_dtype("levels", args.levels.dtype, BITROOF_I8));
  BITROOF_TRY(check_optional_vector("boundaries", args.boundaries, Types::kFloats, levels - 1,
                                    "one between each two levels"));
  BITROOF_TRY(
      check_optional_vector("levels", args.levels, Types::kFactors, levels, "one for each code"));
  REQUIRE(args.epsilon >= 0, "epsilon must not be negative, got %g", double{args.epsilon});
  return BITROOF_OK;
}

}  // namespace

Status check_linear(const bitroof_weight* weight, const bitroof_linear_args* given,
                    Problem& problem) {
  bitroof_linear_args args;
  BITROOF_TRY(check_weight(weight, problem.w));
  BITROOF_TRY(read_descriptor("args", given, offsetof(bitroof_linear_args, input_act), args));
  BITROOF_TRY(check_modes(args.input_act, args.activations));
  Weight& w = problem.w;
  const int64_t cols = input_columns(args.input_act, w.k);
  REQUIRE(args.x.cols == cols,
          "x must have %s = %" PRId64 " features for a %" PRId64 " x %" PRId64
          " weight, got %" PRId64,
          cols == w.k ? "K" : "a gate and an up half, 2K", cols, w.n, w.k, args.x.cols);
  // With no rows, only the dtype shows that there is an x_scale.
  const bool quantized = args.x_scale.data != nullptr || args.x_scale.dtype != 0;
  BITROOF_TRY(quantized ? check_quantized_input(args) : check_input("x", args.x));
  BITROOF_TRY(check_pairing(w, prepared_dtype(args.activations, args.x.dtype), args.activations));
  BITROOF_TRY(check_output("the output", args.y, args.x.rows, w.n));
  BITROOF_TRY(check_disjoint("the output", args.y, "x", args.x));
  BITROOF_TRY(check_disjoint("the output", args.y, "x_scale", as_column(args.x_scale)));
  const Vector& bias = args.bias;
  BITROOF_TRY(
      check_optional_vector("bias", bias, Types::kFloats, w.n, "one for each output feature"));
  BITROOF_TRY(check_disjoint("the output", args.y, "bias",
                             {bias.data, bias.dtype, 1, w.n, args.y.row_stride, bias.stride}));
  BITROOF_TRY(check_lora(args));
  if (quantized) w.transform = {};
  problem.x = args.x;
  problem.y = args.y;
  problem.bias = bias;
  problem.x_scale = args.x_scale;
  problem.lora_hidden = args.lora_hidden;
  problem.lora_up = args.lora_up;
  problem.input_act = args.input_act;
  problem.activations = args.activations;
  return BITROOF_OK;
}

Status check_quantize(const Transform* transform, const bitroof_quantize_args* given,
                      Preparation& preparation) {
  bitroof_quantize_args args;
  REQUIRE(transform != nullptr, "transform must not be NULL");
  BITROOF_TRY(read_descriptor("args", given, sizeof(args), args));
  BITROOF_TRY(check_modes(args.input_act, args.activations));
  REQUIRE(args.activations != BITROOF_ACTIVATIONS_FLOAT,
          "activations must be \"int8\", \"fp8\" or \"orbit2\" to \"orbit8\", got \"float\"");
  BITROOF_TRY(check_input("x", args.x));
  const int64_t k = args.x.cols / input_columns(args.input_act, 1);
  REQUIRE(k >= 1 && input_columns(args.input_act, k) == args.x.cols,
          "x must have at least one feature, and an even number for SwiGLU, got %" PRId64,
          args.x.cols);
  BITROOF_TRY(check_transform(*transform, k));
  BITROOF_TRY(require_dtype("codes", args.codes.dtype, prepared_dtype(args.activations, 0)));
  BITROOF_TRY(check_output("codes", args.codes, args.x.rows, k, Types::kCodes));
  BITROOF_TRY(check_has_data("codes", args.codes));
  BITROOF_TRY(check_row_scales("scale", args.scale, args.x.rows));
  const Matrix scale = as_column(args.scale);
  BITROOF_TRY(check_output("scale", scale, args.x.rows, 1));
  BITROOF_TRY(check_disjoint("codes", args.codes, "x", args.x));
  BITROOF_TRY(check_disjoint("scale", scale, "x", args.x));
  BITROOF_TRY(check_disjoint("scale", scale, "codes", args.codes));
  preparation = {{args.input_act, *transform, args.activations}, args.x, args.codes, args.scale};
  if (args.boundaries.data == nullptr && args.levels.data == nullptr) return BITROOF_OK;
  BITROOF_TRY(check_own_codebook(args));
  preparation.steps.boundaries = args.boundaries;
  preparation.steps.levels = args.levels;
  preparation.steps.epsilon = args.epsilon;
  return BITROOF_OK;
}

}  // namespace bitroof
