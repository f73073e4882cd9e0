#include "cuda/wgmma/tensor_map.h"

#include <array>

#include "cuda/driver.h"

namespace bitroof::cuda {
namespace {

CUtensorMapSwizzle swizzle_of(int bytes) {
  if (bytes == 0) return CU_TENSOR_MAP_SWIZZLE_NONE;
  if (bytes == 32) return CU_TENSOR_MAP_SWIZZLE_32B;
  return bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B;
}

}  // namespace

Status encode_map(const BoxedMatrix& matrix, CUtensorMap& map) {
  static const auto encode =
      driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  if (encode == nullptr)
    return fail(BITROOF_DEVICE_ERROR, "the driver lacks cuTensorMapEncodeTiled");
  const int element = matrix.in_words ? 4 : 1;
  const auto type =
      matrix.in_words ? CU_TENSOR_MAP_DATA_TYPE_UINT32 : CU_TENSOR_MAP_DATA_TYPE_UINT8;
  const std::array sizes{static_cast<cuuint64_t>(matrix.cols / element),
                         static_cast<cuuint64_t>(matrix.rows)};
  const std::array box{static_cast<cuuint32_t>(matrix.box_cols / element),
                       static_cast<cuuint32_t>(matrix.box_rows)};
  // A single row may have any stride, but the map insists on an aligned one.
  const auto pitch = static_cast<cuuint64_t>(matrix.rows == 1 ? 16 : matrix.pitch);
  const std::array<cuuint32_t, 2> every_element{1, 1};
  const auto promotion = matrix.fetches_ahead ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                                              : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  const CUresult result =
      encode(&map, type, 2, const_cast<void*>(matrix.data), sizes.data(), &pitch, box.data(),
             every_element.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_of(matrix.swizzle_bytes),
             promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result == CUDA_SUCCESS) return BITROOF_OK;
  return fail(BITROOF_DEVICE_ERROR, "CUDA failed while describing a tensor: error %d",
              static_cast<int>(result));
}

}  // namespace bitroof::cuda
