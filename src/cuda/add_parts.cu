// Finishes a product whose parts along K were written to scratch: adds them in a fixed order.
#include "cuda/kernels.h"
#include "cuda/pairs.cuh"

namespace bitroof::cuda {
namespace {

constexpr int kWarps = 8;

// A lane takes one element of y, and the warps share out its parts.
__global__ void __launch_bounds__(kWarps* kWarpSize)
    add_parts_kernel(const __grid_constant__ Problem p, const float* parts, int count) {
  __shared__ float sums[kWarps][kWarpSize];
  const auto columns = static_cast<int>(p.y.cols);
  const int elements = static_cast<int>(p.y.rows) * columns;
  const int element = static_cast<int>(blockIdx.x) * kWarpSize + lane_index();
  const int warp = warp_index();
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  float sum = 0;
  if (element < elements) {
#pragma unroll 8
    for (int part = warp; part < count; part += kWarps) sum += parts[part * elements + element];
    if (warp == 0 && p.bias.data != nullptr) sum += load(p.bias, element % columns);
  }
  sums[warp][lane_index()] = sum;
  __syncthreads();
  if (warp > 0 || element >= elements) return;
  for (int other = 1; other < kWarps; ++other) sum += sums[other][lane_index()];
  store(p.y, element / columns, element % columns, sum);
}

}  // namespace

Status add_parts(const Problem& p, const float* parts, int count, const Device& device,
                 const Context& context) {
  const LaunchShape shape{ceil_div<int64_t>(p.y.rows * p.y.cols, kWarpSize), kWarps * kWarpSize};
  return launch(entry_of<add_parts_kernel>(), shape, device, context, p, parts, count);
}

}  // namespace bitroof::cuda
