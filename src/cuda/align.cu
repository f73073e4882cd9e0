// Copies codes to rows that start on 16 bytes, which the tuned kernels need.
#include <algorithm>

#include "cuda/any_weight.cuh"
#include "cuda/kernels.h"

namespace bitroof::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kPieceBits = 64;

__global__ void __launch_bounds__(kThreads)
    align_kernel(const __grid_constant__ Weight w, uint2* out, uint32_t pieces_per_row,
                 int rows_per_block) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const int64_t first_row = int64_t{blockIdx.x} * rows_per_block;
  const auto pieces =
      static_cast<uint32_t>(min(int64_t{rows_per_block}, w.n - first_row)) * pieces_per_row;
  for (uint32_t piece = threadIdx.x; piece < pieces; piece += kThreads) {
    const int64_t row = first_row + piece / pieces_per_row;
    Window window[1];
    load_windows(w, row * w.row_stride_bits + int64_t{piece % pieces_per_row} * kPieceBits, 0,
                 window);
    out[first_row * pieces_per_row + piece] = window[0].bits();
  }
}

}  // namespace

Status align_codes(const Weight& w, void* out, int64_t row_stride_bits, const Device& device,
                   const Context& context) {
  const auto pieces_per_row = static_cast<uint32_t>(row_stride_bits / kPieceBits);
  const auto rows_per_block = static_cast<int>(std::max(2 * kThreads / pieces_per_row, 1U));
  return launch(entry_of<align_kernel>(), {ceil_div<int64_t>(w.n, rows_per_block), kThreads},
                device, context, w, out, pieces_per_row, rows_per_block);
}

}  // namespace bitroof::cuda
