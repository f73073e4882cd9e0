// The layouts other than rows, in any case of the weight model: copies of slabs in rows for the
// tuned kernels, and, an element at a time, dequantizing and the product that needs no scratch.
#include <algorithm>

#include "cuda/kernels.h"
#include "cuda/pairs.cuh"
#include "cuda/tiled/kernels.h"
#include "format/patches.h"

namespace bitroof::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;

// Of a block's patches. With these, a warp reads and writes whole sectors.
template <int32_t kLayout>
constexpr int kPatchesAlong = kLayout == BITROOF_LAYOUT_AWQ      ? 32
                              : kLayout == BITROOF_LAYOUT_MARLIN ? 16
                                                                 : 4;

// The first `factor_blocks` blocks each copy one group's factors for some rows.
template <int32_t kLayout>
__global__ void __launch_bounds__(kThreads)
    slab_kernel(const __grid_constant__ SlabCopy copy, uint32_t factor_blocks,
                uint32_t blocks_along) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (kLayout == BITROOF_LAYOUT_MARLIN && blockIdx.x < factor_blocks) {
    const auto groups = static_cast<uint32_t>(copy.w.scale.values.cols);
    const auto row = static_cast<int>(blockIdx.x / groups * kThreads + threadIdx.x);
    if (row < copy.slab.n) copy_factors(copy, row, static_cast<int>(blockIdx.x % groups));
    return;
  }
  constexpr int kAlong = kPatchesAlong<kLayout>;
  const uint32_t block = blockIdx.x - factor_blocks;
  const uint32_t along = block % blocks_along * kAlong + threadIdx.x % kAlong;
  const uint32_t across = block / blocks_along * (kThreads / kAlong) + threadIdx.x / kAlong;
  const PatchCounts counts = count_patches(copy.slab, kLayout);
  if (across < counts.across && along < counts.along) copy_patch<kLayout>(copy, across, along);
}

__global__ void __launch_bounds__(kThreads)
    dequantize_kernel(const __grid_constant__ Weight w, const __grid_constant__ Matrix out) {
  ptx::wait_for_previous_kernel();
  for (int64_t n = blockIdx.x; n < w.n; n += gridDim.x) {
    for (int64_t k = threadIdx.x; k < w.k; k += kThreads)
      store(out, n, k, weight_in_layout(w, n, k));
  }
}

// A warp takes one element of y at a time.
__global__ void __launch_bounds__(kThreads) product_kernel(const __grid_constant__ Problem p) {
  ptx::wait_for_previous_kernel();
  const float step = level_step(p.w, p.x);
  for (int64_t element = int64_t{blockIdx.x} * kWarps + warp_index(); element < p.y.rows * p.y.cols;
       element += int64_t{gridDim.x} * kWarps) {
    const int64_t m = element / p.y.cols;
    const int64_t n = element % p.y.cols;
    double sum = dot_in_layout(p, m, n, step, lane_index(), kWarpSize);
    for (int lanes = 1; lanes < kWarpSize; lanes *= 2)
      sum += __shfl_xor_sync(kAllLanes, sum, lanes);
    if (lane_index() == 0) store_product(p, m, n, sum);
  }
}

LaunchShape looping_blocks(int64_t wanted, const Device& device) {
  return {std::min(wanted, int64_t{32} * device.processors), kThreads};
}

}  // namespace

Status copy_slab(const SlabCopy& copy, const Device& device, const Context& context) {
  const auto& [w, first_row, slab] = copy;
  if (is_in_rows(w))
    return align_codes(w, const_cast<void*>(slab.codes), slab.row_stride_bits, device, context);
  return with_layout(w, [&]<class Kind>(Kind /*kind*/) {
    constexpr int64_t kAlong = kPatchesAlong<Kind::value>;
    const PatchCounts counts = count_patches(copy.slab, Kind::value);
    const int64_t along = ceil_div(counts.along, kAlong);
    const int64_t factor_blocks =
        has_permuted_factors(copy.w)
            ? ceil_div<int64_t>(copy.slab.n, kThreads) * copy.w.scale.values.cols
            : 0;
    return launch(entry_of<slab_kernel<Kind::value>>(),
                  {factor_blocks + along * ceil_div(counts.across, kThreads / kAlong), kThreads},
                  device, context, copy, static_cast<uint32_t>(factor_blocks),
                  static_cast<uint32_t>(along));
  });
}

double copy_slab_cost_us(const Weight& slab, const Device& device) {
  constexpr double kLaunchUs = 2;
  return kLaunchUs + 2 * static_cast<double>(slab.code_bytes) / device.bytes_per_us;
}

Status dequantize_any_layout(const Weight& w, const Matrix& out, const Device& device,
                             const Context& context) {
  return launch(entry_of<dequantize_kernel>(), looping_blocks(w.n, device), device, context, w,
                out);
}

std::optional<Schedule> schedule_any_layout(const Problem& p, const Device& device,
                                            int64_t /*scratch_limit*/) {
  constexpr double kTermCycles = 4;
  const double terms = static_cast<double>(p.y.rows * p.y.cols) * static_cast<double>(p.w.k);
  return Schedule{.cost_us = 20 + terms * kTermCycles / (device.processors * device.cycles_per_us)};
}

Status run_any_layout(const Problem& p, const Schedule& /*schedule*/, const Device& device,
                      const Context& context) {
  return launch(entry_of<product_kernel>(),
                looping_blocks(ceil_div<int64_t>(p.y.rows * p.y.cols, kWarps), device), device,
                context, p);
}

}  // namespace bitroof::cuda
