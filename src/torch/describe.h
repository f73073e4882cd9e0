// From torch tensors to the C descriptors. This checks only what the C ABI cannot see: devices,
// ranks, torch's dtypes and layouts.
#pragma once

#include <optional>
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

bitroof_transform describe_transform(const Tensor& gather, const Tensor& column_scale,
                                     int64_t rotation, int64_t block, Device device);

bitroof_vector describe_bias(const Tensor& bias, Device device);

// A float tensor [..., cols] as a matrix; nothing if no one stride steps through its rows.
std::optional<bitroof_matrix> describe_rows(const char* name, const Tensor& tensor, Device device);

// The matrix of a contiguous float tensor [*leading, cols] at `data`.
bitroof_matrix describe_contiguous(const char* name, Sizes leading, int64_t cols, int32_t dtype,
                                   void* data);

// A caller's tensor that is to receive one row for each of `leading`.
bitroof_matrix describe_out(const Tensor& out, Sizes leading, Device device);

}  // namespace bitroof::binding
