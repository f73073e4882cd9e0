// Any weight with many rows of x, by mma.sync. W is decoded once, to x's dtype, rather than once
// for each tile of x, and the many-row kernel multiplies it as a dense layer.
#include "cuda/kernels.h"
#include "cuda/many_rows/layout.h"
#include "cuda/rewriting.h"
#include "cuda/whole_rows.cuh"

namespace bitroof::cuda {
namespace {

constexpr int kThreads = 128;

// Each block takes a row.
template <class T>
__global__ void __launch_bounds__(kThreads, 4)
    expand_kernel(const __grid_constant__ Weight w, int first_row,
                  const __grid_constant__ Matrix out, float* scales) {
  __shared__ float code_values[256];
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  fill_code_values(w, code_values);
  const int n = first_row + static_cast<int>(blockIdx.x);
  const float unit = find_row_unit<T, kWarpSize>(w, n);
  if (threadIdx.x == 0)
    scales[blockIdx.x] = scales_after_sum(w) ? unit * load_affine(w, n, 0).scale : unit;
  RowReader reader;
  reader.start(w, n, 1.0F / unit, scales_after_sum(w));
  for (int k = warp_index() * kSegment; k < w.k; k += kThreads / kWarpSize * kSegment)
    store_segment(w, code_values, reader, k, out, blockIdx.x);
}

// Whole lines of the cache.
int64_t value_row_bytes(const Weight& w) { return round_up<int64_t>(2 * w.k, 128); }

Weight describe_expanded(const Weight& w, int64_t /*first*/, int64_t rows, char* scratch) {
  Weight slab{};
  slab.n = rows;
  slab.k = w.k;
  slab.bits = many_rows::kDenseBits;
  slab.codes = in_scratch(scratch, 0);
  slab.code_bytes = rows * value_row_bytes(w);
  slab.row_stride_bits = 8 * value_row_bytes(w);
  slab.scale = {{in_scratch(scratch, slab.code_bytes), BITROOF_F32, rows, 1, 1, 1}, 1, w.k};
  return slab;
}

Status expand(const Weight& w, int64_t first, const Problem& slab, const Device& device,
              const Context& context) {
  const Matrix out{context.scratch, slab.x.dtype, slab.w.n, w.k, value_row_bytes(w) / 2, 1};
  return launch(
      out.dtype == BITROOF_BF16 ? entry_of<expand_kernel<Bf16>>() : entry_of<expand_kernel<F16>>(),
      {out.rows, kThreads}, device, context, w, static_cast<int>(first), out,
      static_cast<float*>(slab.w.scale.values.data));
}

Rewriter expander(const Weight& w) {
  static constexpr Kernel kProduct{"dense", schedule_many_rows, run_many_rows};
  return {{&kProduct, 1},
          value_row_bytes(w) + dtype_bytes(BITROOF_F32),
          BITROOF_DEFAULT_SCRATCH_LIMIT,
          describe_expanded,
          expand};
}

}  // namespace

std::optional<Schedule> schedule_expanded(const Problem& p, const Device& device,
                                          int64_t scratch_limit) {
  // Below this, writing W out takes longer than any other kernel's whole product.
  constexpr int64_t kFewestRows = 32;
  if (p.x.rows < kFewestRows || !has_tensor_cores(device, p.x.dtype)) return std::nullopt;
  return schedule_rewritten(expander(p.w), p, device, scratch_limit);
}

Status run_expanded(const Problem& p, const Schedule& schedule, const Device& device,
                    const Context& context) {
  return run_rewritten(expander(p.w), p, schedule, device, context);
}

}  // namespace bitroof::cuda
