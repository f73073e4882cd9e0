// WanGP's native INT8 interface, ABI 3, on bitroof's C ABI. A result is a bitroof_status.
//
// The interface has no scratch and names no device. Work runs where its output lies: on that GPU's
// stream, or on the calling thread for host memory.
#include <array>
#include <atomic>
#include <cstdint>

#include "bitroof.h"
#include "format/loaded_library.h"

#if defined(_WIN32)
#define WANGP_API extern "C" __declspec(dllexport)
#else
#define WANGP_API extern "C" __attribute__((visibility("default")))
#endif

namespace {

// cuPointerGetAttributes, declared here so that a build without CUDA can still refuse GPU memory.
using GetAttributes = int (*)(unsigned count, int* attributes, void** values, uint64_t pointer);

// Null until the process has loaded the driver; before that it has no GPU memory.
GetAttributes driver_function() {
  static std::atomic<GetAttributes> found = nullptr;
  if (found == nullptr) {
    found = reinterpret_cast<GetAttributes>(
        bitroof::find_in_loaded_library("nvcuda.dll", "libcuda.so.1", "cuPointerGetAttributes"));
  }
  return found;
}

bitroof_context context_for(const void* output, void* stream) {
  constexpr int kMemoryType = 2;     // CU_POINTER_ATTRIBUTE_MEMORY_TYPE
  constexpr int kDeviceOrdinal = 9;  // CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
  constexpr int kDeviceMemory = 2;   // CU_MEMORYTYPE_DEVICE
  bitroof_context context{};
  context.size = sizeof(context);
  int type = 0;
  int ordinal = 0;
  std::array attributes{kMemoryType, kDeviceOrdinal};
  std::array<void*, 2> values{&type, &ordinal};
  const GetAttributes get = driver_function();
  if (get != nullptr &&
      get(2, attributes.data(), values.data(), reinterpret_cast<uintptr_t>(output)) == 0 &&
      type == kDeviceMemory) {
    context.backend = BITROOF_CUDA;
    context.device = ordinal;
    context.stream = stream;
  }
  return context;
}

// Zero, which the core refuses, for a code that WanGP does not have.
int32_t dtype_of(int code) {
  constexpr std::array<int32_t, 3> kTypes{BITROOF_F16, BITROOF_BF16, BITROOF_F32};
  return code >= 0 && code < 3 ? kTypes[static_cast<size_t>(code)] : 0;
}

bitroof_matrix rows_of(const void* data, int32_t dtype, int rows, int cols, int64_t stride) {
  return {const_cast<void*>(data), dtype, rows, cols, stride, 1};
}

}  // namespace

WANGP_API int wangp_int8_abi() { return 3; }

WANGP_API int wangp_int8_linear(const void* x, const int8_t* codes, const float* scale,
                                const void* bias, void* y, int m, int n, int k, int64_t x_stride,
                                int dtype, int /*capability*/, void* stream) {
  if (m == 0 || n == 0) return BITROOF_OK;
  bitroof_weight weight{};
  weight.size = sizeof(weight);
  weight.n = n;
  weight.k = k;
  weight.codes = codes;
  weight.code_bytes = int64_t{n} * k;
  weight.bits = 8;
  weight.code_type = BITROOF_CODE_SIGNED;
  weight.scale = {rows_of(scale, BITROOF_F32, n, 1, 1), 1, 0};
  bitroof_linear_args args{};
  args.size = sizeof(args);
  args.x = rows_of(x, dtype_of(dtype), m, k, x_stride);
  args.y = rows_of(y, dtype_of(dtype), m, n, n);
  args.bias = {const_cast<void*>(bias), dtype_of(dtype), n, 1};
  const bitroof_context context = context_for(y, stream);
  return bitroof_linear(&context, &weight, &args);
}

WANGP_API int wangp_int8_rotate(const void* x, void* y, int m, int k, int64_t x_stride, int dtype,
                                int group, void* stream) {
  if (m == 0) return BITROOF_OK;
  bitroof_transform transform{};
  transform.rotation = BITROOF_ROTATION_CONVROT;
  transform.block = group;
  const bitroof_matrix input = rows_of(x, dtype_of(dtype), m, k, x_stride);
  const bitroof_matrix output = rows_of(y, dtype_of(dtype), m, k, k);
  const bitroof_context context = context_for(y, stream);
  return bitroof_apply_transform(&context, &transform, &input, &output);
}
