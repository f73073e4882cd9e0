// What happens to x before the product, one element at a time. Tuned code must agree with these
// functions within the rounding of f32.
#pragma once

#include "format/weight.h"

namespace bitroof {

inline constexpr float kLargestInt8 = 127;
inline constexpr float kLargestE4m3 = 448;
// Keeps the reciprocal of a row's scale finite.
inline constexpr float kSmallestScale = 1e-30F;

// What is done to each row of x.
struct Steps {
  int32_t input_act = BITROOF_INPUT_ACT_NONE;
  Transform transform{};
  int32_t activations = BITROOF_ACTIVATIONS_FLOAT;
  // For ORBIT, the caller's own codebook, if any, on the device; else surrogates_for(K, bits)
  // serves.
  Vector boundaries{};
  Vector levels{};
  float epsilon = 1e-10F;
};

// `out` is M × K, and `scale` has M values if `out` is quantized. x has 2K columns for SwiGLU.
struct Preparation {
  Steps steps;
  Matrix x;
  Matrix out;
  Vector scale;
};

BITROOF_HOST_DEVICE bool is_quantized(const Matrix& x) { return x.dtype > BITROOF_BF16; }

BITROOF_HOST_DEVICE bool is_orbit(int32_t activations) {
  return activations >= BITROOF_ACTIVATIONS_ORBIT2 && activations <= BITROOF_ACTIVATIONS_ORBIT8;
}

// ORBITb has the value b.
BITROOF_HOST_DEVICE int level_count(const Steps& steps) { return 1 << steps.activations; }

inline int32_t prepared_dtype(int32_t activations, int32_t x_dtype) {
  if (activations == BITROOF_ACTIVATIONS_FLOAT) return x_dtype;
  return activations == BITROOF_ACTIVATIONS_FP8 ? BITROOF_E4M3 : BITROOF_I8;
}

inline int64_t input_columns(int32_t input_act, int64_t k) {
  return input_act == BITROOF_INPUT_ACT_SWIGLU ? 2 * k : k;
}

// value · sigmoid(gate)
BITROOF_HOST_DEVICE float gated(float value, float gate) {
#if defined(__CUDA_ARCH__)
  return __fdividef(value, 1 + __expf(-gate));
#else
  return value / (1 + std::exp(-gate));
#endif
}

// x · (1 + tanh(z)) / 2 is x · sigmoid(2z), which loses nothing for negative x.
inline constexpr float kGeluLinear = 1.5957691216057308F;  // 2 · √(2/π)
inline constexpr float kGeluCubic = 0.044715F * kGeluLinear;
BITROOF_HOST_DEVICE float gelu_tanh(float x) {
  return gated(x, x * (kGeluLinear + kGeluCubic * x * x));
}

BITROOF_HOST_DEVICE float swiglu(float gate, float up) { return gated(gate, gate) * up; }

// Column `col` of input_act(x), which has `k`.
BITROOF_HOST_DEVICE float activated(int32_t input_act, const Matrix& x, int64_t row, int64_t col,
                                    int64_t k) {
  const float value = load(x, row, col);
  if (input_act == BITROOF_INPUT_ACT_SWIGLU) return swiglu(value, load(x, row, k + col));
  return input_act == BITROOF_INPUT_ACT_GELU_TANH ? gelu_tanh(value) : value;
}

// `value`, or NaN if `witness` is not finite.
BITROOF_HOST_DEVICE float if_finite(float witness, float value) { return witness * 0.0F + value; }

// The scale of a row whose greatest magnitude, NaN if it holds one, is to become `largest_code`.
BITROOF_HOST_DEVICE float absmax_scale(float greatest, float largest_code) {
  return if_finite(greatest, fmaxf(greatest / largest_code, kSmallestScale));
}

// Whether integer activations meet this weight's table in steps of table_step.
BITROOF_HOST_DEVICE bool has_rounded_table(const Weight& w, const Matrix& x) {
  return x.dtype == BITROOF_I8 && w.code_type == BITROOF_CODE_TABLE && w.table.dtype != BITROOF_I8;
}

BITROOF_HOST_DEVICE float table_step(float greatest_entry) {
  return fmaxf(greatest_entry / kLargestInt8, kSmallestScale);
}

// The value of one step of code_level: 1, but for a rounded table.
BITROOF_HOST_DEVICE float level_step(const Weight& w, const Matrix& x) {
  if (!has_rounded_table(w, x)) return 1;
  float greatest = 0;
  for (int code = 0; code < 1 << w.bits; ++code)
    greatest = fmaxf(greatest, fabsf(load(w.table, code)));
  return table_step(greatest);
}

// What stands for code_value in a product with x, in units of `step`, which is level_step.
BITROOF_HOST_DEVICE float code_level(const Weight& w, const Matrix& x, uint32_t code, float step) {
  const float value = code_value(w, code);
  return has_rounded_table(w, x) ? rintf(value / step) : value;
}

}  // namespace bitroof
