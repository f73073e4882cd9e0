// The sum of each row of int8 activations, which a weight's shift multiplies.
#include "cuda/kernels.h"
#include "cuda/pairs.cuh"

namespace bitroof::cuda {
namespace {

constexpr int kWarps = 4;

__global__ void __launch_bounds__(kWarps* kWarpSize)
    sum_rows_kernel(const __grid_constant__ Matrix x, float* sums) {
  constexpr int kOnes = 0x01010101;
  const int64_t row = int64_t{blockIdx.x} * kWarps + warp_index();
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (row >= x.rows) return;
  const char* codes = address_of(x, row, 0);
  const auto pieces = static_cast<int>(x.cols / 16);
  int own = lane_index() < x.cols % 16 ? static_cast<int8_t>(codes[16 * pieces + lane_index()]) : 0;
#pragma unroll 4
  for (int piece = lane_index(); piece < pieces; piece += kWarpSize) {
    const int4 words = reinterpret_cast<const int4*>(codes)[piece];
    own = __dp4a(words.x, kOnes, __dp4a(words.y, kOnes, own));
    own = __dp4a(words.z, kOnes, __dp4a(words.w, kOnes, own));
  }
  const float sum = sum_over_lanes<kWarpSize>(static_cast<float>(own));
  if (lane_index() == 0) sums[row] = sum;
}

}  // namespace

Status sum_rows(const Matrix& x, float* sums, const Device& device, const Context& context) {
  const LaunchShape shape{ceil_div<int64_t>(x.rows, kWarps), kWarps * kWarpSize};
  return launch(entry_of<sum_rows_kernel>(), shape, device, context, x, sums);
}

}  // namespace bitroof::cuda
