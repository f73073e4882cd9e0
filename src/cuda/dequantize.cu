// Expands a weight to floats.
#include <algorithm>

#include "cuda/kernels.h"
#include "cuda/tiled/kernels.h"
#include "cuda/whole_rows.cuh"
#include "format/layouts.h"

namespace bitroof::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    dequantize_kernel(const __grid_constant__ Weight w, const __grid_constant__ Matrix out) {
  __shared__ float code_values[256];
  ptx::wait_for_previous_kernel();
  fill_code_values(w, code_values);

  const int64_t segments_per_row = ceil_div<int64_t>(w.k, kSegment);
  const int64_t warps = int64_t{gridDim.x} * (kThreads / kWarpSize);
  for (int64_t segment = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kWarpSize;
       segment < w.n * segments_per_row; segment += warps) {
    const auto n = static_cast<int>(segment / segments_per_row);
    RowReader reader;
    reader.start(w, n, 1.0F, false);
    store_segment(w, code_values, reader, static_cast<int>(segment % segments_per_row) * kSegment,
                  out, n);
  }
}

}  // namespace

Entry& dequantize_entry() { return entry_of<dequantize_kernel>(); }

Status dequantize(const Weight& w, const Matrix& out, const Device& device,
                  const Context& context) {
  if (!is_in_rows(w)) return dequantize_any_layout(w, out, device, context);
  const int64_t segments = w.n * ceil_div<int64_t>(w.k, kSegment);
  const int64_t blocks =
      std::min(ceil_div<int64_t>(segments, kThreads / kWarpSize), int64_t{32} * device.processors);
  return launch(dequantize_entry(), {blocks, kThreads}, device, context, w, out);
}

}  // namespace bitroof::cuda
