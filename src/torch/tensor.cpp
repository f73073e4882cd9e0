#include "tensor.h"

#include <torch/headeronly/core/ScalarType.h>

#include <algorithm>
#include <vector>

#include "errors.h"

namespace bitroof::binding {

std::string to_string(Device device) {
  std::string name = "device type " + std::to_string(device.type);
  if (device.type == aoti_torch_device_type_cpu()) name = "cpu";
  if (device.type == aoti_torch_device_type_cuda()) name = "cuda";
  if (device.type == aoti_torch_device_type_meta()) name = "meta";
  if (device.type == aoti_torch_device_type_mps()) name = "mps";
  if (device.type == aoti_torch_device_type_xpu()) name = "xpu";
  return device.index < 0 ? name : name + ":" + std::to_string(device.index);
}

std::string to_string(Sizes sizes) {
  std::string text;
  for (const int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

std::string dtype_name(int32_t dtype) {
  return torch::headeronly::toString(static_cast<torch::headeronly::ScalarType>(dtype));
}

Tensor::Tensor(AtenTensorHandle handle) : handle_(handle) {
  if (handle == nullptr) return;
  // None of these queries can fail on a strided tensor, and the others keep empty sizes.
  int32_t layout = -1;
  aoti_torch_get_layout(handle, &layout);
  aoti_torch_get_dtype(handle, &dtype_);
  aoti_torch_get_device_type(handle, &device_.type);
  aoti_torch_get_device_index(handle, &device_.index);
  int64_t rank = 0;
  int64_t* sizes = nullptr;
  int64_t* strides = nullptr;
  is_strided_ = layout == aoti_torch_layout_strided() &&
                aoti_torch_get_dim(handle, &rank) == AOTI_TORCH_SUCCESS &&
                aoti_torch_get_sizes(handle, &sizes) == AOTI_TORCH_SUCCESS &&
                aoti_torch_get_strides(handle, &strides) == AOTI_TORCH_SUCCESS;
  if (!is_strided_) return;
  sizes_ = {sizes, static_cast<size_t>(rank)};
  strides_ = {strides, static_cast<size_t>(rank)};
}

Tensor Tensor::empty_rows(Sizes leading, int64_t last, int64_t pitch, int32_t dtype,
                          Device device) {
  const size_t rank = leading.size() + 1;
  std::vector<int64_t> storage(2 * rank, 1);
  const std::span sizes = std::span(storage).first(rank);
  const std::span strides = std::span(storage).last(rank);
  std::ranges::copy(leading, sizes.begin());
  sizes.back() = last;
  for (size_t i = rank - 1; i > 0; --i)
    strides[i - 1] = strides[i] * std::max<int64_t>(i == rank - 1 ? pitch : sizes[i], 1);
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(static_cast<int64_t>(rank), sizes.data(), strides.data(), dtype,
                               device.type, device.index, &handle) != AOTI_TORCH_SUCCESS) {
    fail("OutOfMemoryError", "could not allocate a ", dtype_name(dtype), " tensor of shape ",
         to_string(sizes), " on ", to_string(device), ": out of memory");
  }
  return Tensor(handle);
}

Tensor Tensor::contiguous_copy() const {
  Tensor copy = empty(leading_sizes(), sizes_.back(), dtype_, device_);
  if (aoti_torch_copy_(copy.handle_.get(), handle_.get(), 0) != AOTI_TORCH_SUCCESS) {
    fail("RuntimeError", "could not copy a tensor of shape ", to_string(sizes_));
  }
  return copy;
}

Tensor Tensor::aligned() && {
  // On a GPU, torch could not copy it either.
  if (!is_strided_ || device_.type != aoti_torch_device_type_cpu() ||
      reinterpret_cast<uintptr_t>(data()) % aoti_torch_dtype_element_size(dtype_) == 0) {
    return std::move(*this);
  }
  AtenTensorHandle copy = nullptr;
  if (aoti_torch_clone(handle_.get(), &copy) != AOTI_TORCH_SUCCESS) {
    fail("RuntimeError", "could not copy a tensor of shape ", to_string(sizes_));
  }
  return Tensor(copy);
}

bool Tensor::has_address() const {
  return device_.type != aoti_torch_device_type_meta() &&
         device_.type != aoti_torch_device_type_mps();
}

// A failed query leaves null, which the core refuses by the argument's name.
void* Tensor::data() const {
  if (!has_address()) return placeholder_address();
  const void* data = nullptr;
  torch_get_const_data_ptr(handle_.get(), &data);
  return const_cast<void*>(data);  // the C views serve inputs and outputs alike
}

void* Tensor::mutable_data() const {
  void* data = nullptr;
  if (has_address()) torch_get_mutable_data_ptr(handle_.get(), &data);
  return data;
}

void* placeholder_address() {
  alignas(256) static char placeholder = 0;
  return &placeholder;
}

}  // namespace bitroof::binding
