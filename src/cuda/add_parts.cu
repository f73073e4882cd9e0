// Finishes a product whose parts along K were written to scratch: adds them in a fixed order.
#include "cuda/factors.cuh"
#include "cuda/kernels.h"

namespace bitroof::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kFewParts = 12;

// For many parts of few elements. A lane takes one element of y, and the warps share out its parts.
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

// For few parts. A thread takes all those of four neighbouring elements.
__global__ void __launch_bounds__(kWarps* kWarpSize)
    add_runs_kernel(const __grid_constant__ Problem p, const float4* parts, int count,
                    Divisor by_columns) {
  const auto columns = static_cast<int>(p.y.cols);
  const int runs = static_cast<int>(p.y.rows) * columns / 4;
  const auto run = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x);
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (run >= runs) return;
  const uint32_t m = by_columns.divide(4 * run);
  const uint32_t n = 4 * run - m * columns;
  PendingBias<4> bias;
  bias.request(p, {n, n + 1, n + 2, n + 3});
  float4 loaded[kFewParts] = {};
#pragma unroll
  for (int part = 0; part < kFewParts; ++part) {
    if (part < count) loaded[part] = parts[part * runs + run];
  }
  float sums[4] = {};
#pragma unroll
  for (const float4& part : loaded) {
    sums[0] += part.x;
    sums[1] += part.y;
    sums[2] += part.z;
    sums[3] += part.w;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) store(p.y, m, n + i, sums[i] + bias.get(p, i));
}

}  // namespace

Status add_parts(const Problem& p, const float* parts, int count, const Device& device,
                 const Context& context) {
  constexpr int kThreads = kWarps * kWarpSize;
  const int64_t elements = p.y.rows * p.y.cols;
  if (count <= kFewParts && p.y.cols % 4 == 0 && is_aligned(parts, sizeof(float4))) {
    return launch(entry_of<add_runs_kernel>(),
                  {ceil_div<int64_t>(elements, 4 * kThreads), kThreads}, device, context, p,
                  reinterpret_cast<const float4*>(parts), count, Divisor(p.y.cols));
  }
  return launch(entry_of<add_parts_kernel>(), {ceil_div<int64_t>(elements, kWarpSize), kThreads},
                device, context, p, parts, count);
}

}  // namespace bitroof::cuda
