// Weights with two levels of factors, such as GGUF's K types. Their products go to scratch in f32,
// and a tuned kernel reads them beside the codes, which stay in place.
#include "cuda/backend.h"
#include "cuda/kernels.h"
#include "cuda/ptx.cuh"
#include "cuda/rewriting.h"

namespace bitroof::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kCachedBytes = int64_t{24} << 20;

__global__ void __launch_bounds__(kThreads)
    fold_kernel(const __grid_constant__ Weight w, int first_row, uint32_t groups, uint32_t count,
                float* scales, float* shifts) {
  const uint32_t index = blockIdx.x * kThreads + threadIdx.x;
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  if (index >= count) return;
  const Affine affine =
      affine_at(w, first_row + index / groups, index % groups * w.scale.group_cols);
  scales[index] = affine.scale;
  if (shifts != nullptr) shifts[index] = affine.shift;
}

int64_t groups_of(const Weight& w) { return ceil_div(w.k, w.scale.group_cols); }

Weight describe_folded(const Weight& w, int64_t first, int64_t rows, char* scratch) {
  const int64_t groups = groups_of(w);
  const int64_t skipped_bytes = first * w.row_stride_bits / 8;
  const auto grid = [&](int64_t index) -> Grid {
    return {{in_scratch(scratch, index * rows * groups * dtype_bytes(BITROOF_F32)), BITROOF_F32,
             rows, groups, groups, 1},
            1,
            w.scale.group_cols};
  };
  Weight slab = w;
  slab.n = rows;
  slab.codes = static_cast<const char*>(w.codes) + skipped_bytes;
  slab.code_bytes -= skipped_bytes;
  slab.scale = grid(0);
  if (has_shift(w)) slab.shift = grid(1);
  slab.shift_is_zero_point = 0;
  slab.coarse_scale = slab.coarse_shift = {};
  return slab;
}

Status fold(const Weight& w, int64_t first, const Problem& slab, const Device& device,
            const Context& context) {
  const auto groups = static_cast<uint32_t>(groups_of(w));
  const auto count = static_cast<uint32_t>(slab.w.n * groups);
  return launch(entry_of<fold_kernel>(), {ceil_div<int64_t>(count, kThreads), kThreads}, device,
                context, w, static_cast<int>(first), groups, count,
                static_cast<float*>(slab.w.scale.values.data),
                static_cast<float*>(slab.w.shift.values.data));
}

Rewriter folder(const Weight& w) {
  const int64_t row_bytes = groups_of(w) * (has_shift(w) ? 2 : 1) * dtype_bytes(BITROOF_F32);
  return {backend().kernels, row_bytes, kCachedBytes, describe_folded, fold};
}

}  // namespace

std::optional<Schedule> schedule_folded(const Problem& p, const Device& device,
                                        int64_t scratch_limit) {
  if (!has_coarse_factors(p.w) || !has_aligned_rows(p.w, 16)) return std::nullopt;
  return schedule_rewritten(folder(p.w), p, device, scratch_limit);
}

Status run_folded(const Problem& p, const Schedule& schedule, const Device& device,
                  const Context& context) {
  return run_rewritten(folder(p.w), p, schedule, device, context);
}

}  // namespace bitroof::cuda
