// From torch tensors to the C descriptors. This checks only what the C ABI cannot see: devices,
// ranks, torch's dtypes and layouts.
#pragma once

#include <string>

#include "bitroof.h"
#include "tensor.h"

namespace bitroof::binding {

// The arguments that stand for a weight in every operator, in their order.
struct WeightArguments {
  std::string layout;  // as Layout.text in bitroof/layout.py
  Tensor codes, scale, shift, table, gather, column_scale, coarse_scale, coarse_shift;
};

bitroof_weight describe_weight(const WeightArguments& weight);

struct TransformArguments {
  Tensor gather, column_scale;
  int32_t rotation = 0;
  int64_t block = 0;
};

bitroof_transform describe_transform(const TransformArguments& transform, Device device);

bitroof_vector describe_bias(const Tensor& bias, Device device);

// A float tensor [..., cols] as a matrix. If its rows are unevenly spaced, x becomes a copy.
bitroof_matrix describe_input(Tensor& x, Device device, const char* name = "x");

// The same for quantized rows.
bitroof_matrix describe_row_codes(Tensor& codes, Device device);

// The scales [*leading, 1] of quantized rows, copied if they are unevenly spaced.
bitroof_vector describe_row_scales(Tensor& scales, Sizes leading, Device device);

// A caller's own codebook for activations.
void describe_levels(const Tensor& boundaries, const Tensor& levels, Device device,
                     bitroof_quantize_args& args);

// A contiguous result [*leading, cols] that has no memory yet.
bitroof_matrix describe_result(Sizes leading, int64_t cols, int32_t dtype);

// A caller's tensor that is to receive one row for each of `leading`.
bitroof_matrix describe_out(const Tensor& out, Sizes leading, Device device);

}  // namespace bitroof::binding
