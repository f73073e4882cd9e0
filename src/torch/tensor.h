// An owned torch tensor whose metadata is read once. torch::stable::Tensor would add a shared_ptr
// to every argument and a library call to every query.
#pragma once

#include <torch/csrc/stable/c/shim.h>

#include <cstdint>
#include <memory>
#include <span>
#include <string>

namespace bitroof::binding {

using Sizes = std::span<const int64_t>;

struct Device {
  int32_t type = 0;
  int32_t index = 0;
  bool operator==(const Device&) const = default;
};

std::string to_string(Device device);
std::string to_string(Sizes sizes);
std::string dtype_name(int32_t dtype);

class Tensor {
 public:
  Tensor() = default;
  // Takes ownership. A null handle stands for None.
  explicit Tensor(AtenTensorHandle handle);

  // Contiguous and uninitialized, of shape [*leading, last].
  static Tensor empty(Sizes leading, int64_t last, int32_t dtype, Device device) {
    return empty_rows(leading, last, last, dtype, device);
  }
  // The same, with rows that are `pitch` elements apart.
  static Tensor empty_rows(Sizes leading, int64_t last, int64_t pitch, int32_t dtype,
                           Device device);
  [[nodiscard]] Tensor contiguous_copy() const;
  // A copy, if its elements straddle their own alignment, as in files that WanGP writes and maps.
  [[nodiscard]] Tensor aligned() &&;

  explicit operator bool() const { return handle_ != nullptr; }
  AtenTensorHandle release() { return handle_.release(); }

  [[nodiscard]] bool is_strided() const { return is_strided_; }
  [[nodiscard]] Sizes sizes() const { return sizes_; }
  [[nodiscard]] Sizes strides() const { return strides_; }
  [[nodiscard]] Sizes leading_sizes() const { return sizes_.first(sizes_.size() - 1); }
  [[nodiscard]] int32_t dtype() const { return dtype_; }
  [[nodiscard]] Device device() const { return device_; }

  // Meta and MPS tensors have no addresses. Theirs is a placeholder, good only for validation.
  [[nodiscard]] bool has_address() const;
  [[nodiscard]] void* data() const;
  [[nodiscard]] void* mutable_data() const;

 private:
  struct Delete {
    void operator()(AtenTensorHandle handle) const { aoti_torch_delete_tensor_object(handle); }
  };

  std::unique_ptr<AtenTensorOpaque, Delete> handle_;
  Sizes sizes_;
  Sizes strides_;
  int32_t dtype_ = 0;
  Device device_;
  bool is_strided_ = false;
};

// Aligned as torch's allocations are; never read or written.
void* placeholder_address();

}  // namespace bitroof::binding
