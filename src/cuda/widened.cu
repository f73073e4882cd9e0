// Quantized activations with weights that no 8-bit kernel takes, such as grouped ones, or FP8 on a
// GPU without it. The codes are exact in f16, so a weight-only kernel multiplies them, in slabs of
// rows, and x_scale and the bias follow. That is a little slower than not quantizing at all.
#include <algorithm>

#include "cuda/any_weight.cuh"
#include "cuda/backend.h"
#include "cuda/decoders/to_bytes.cuh"
#include "cuda/kernels.h"
#include "cuda/rewriting.h"
#include "format/slabs.h"

namespace bitroof::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int64_t kTableBytes = 1024;

// Each block takes one piece of one row.
LaunchShape pieces_of(const Matrix& matrix) {
  return {matrix.rows * ceil_div<int64_t>(matrix.cols, kThreads * kRunLength), kThreads};
}

struct Place {
  int64_t row;
  int col;
};

BITROOF_DEVICE Place own_place(const Matrix& matrix) {
  const auto pieces = ceil_div<uint32_t>(matrix.cols, kThreads * kRunLength);
  return {blockIdx.x / pieces,
          static_cast<int>(blockIdx.x % pieces * kThreads + threadIdx.x) * kRunLength};
}

__global__ void __launch_bounds__(kThreads)
    widen_kernel(const __grid_constant__ Problem p, const __grid_constant__ Matrix wide,
                 float* table) {
  const auto [row, col] = own_place(wide);
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  store_run(wide, row, col, load_code_run(p.x, row, col));
  if (blockIdx.x > 0 || !has_rounded_table(p.w, p.x)) return;
  const float step = warp_level_step(p);
  for (auto code = static_cast<int>(threadIdx.x); code < 1 << p.w.bits; code += kThreads)
    table[code] = code_level(p.w, p.x, code, step) * step;
}

__global__ void __launch_bounds__(kThreads)
    finish_kernel(const __grid_constant__ Problem p, const __grid_constant__ Matrix sums) {
  const auto [row, col] = own_place(sums);
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  Run run = load_run(sums, row, col);
  const Run biases = load_bias_run(p.bias, col);
  const float x_scale = load(p.x_scale, row);
#pragma unroll
  for (int i = 0; i < kRunLength; ++i) run.values[i] = run.values[i] * x_scale + biases.values[i];
  store_run(p.y, row, col, run);
}

int64_t x_row_bytes(const Weight& w) { return round_up(2 * w.k, kScratchAlignment); }
int64_t y_row_bytes(const Weight& w) { return round_up(4 * w.n, kScratchAlignment); }

// Scratch holds the table, the rows of x, and their sums. While planning, it is null.
Problem widened(const Problem& p, int64_t rows, char* scratch) {
  Problem wide{p.w};
  if (has_rounded_table(p.w, p.x)) wide.w.table = {scratch, BITROOF_F32, p.w.table.length, 1};
  wide.x = {in_scratch(scratch, kTableBytes), BITROOF_F16, rows, p.w.k, x_row_bytes(p.w) / 2, 1};
  wide.y = {in_scratch(scratch, kTableBytes + rows * x_row_bytes(p.w)),
            BITROOF_F32,
            rows,
            p.w.n,
            y_row_bytes(p.w) / 4,
            1};
  return wide;
}

}  // namespace

std::optional<Schedule> schedule_widened(const Problem& p, const Device& device,
                                         int64_t scratch_limit) {
  constexpr int64_t kTallestSlab = 1 << 16;
  const int64_t row_bytes = x_row_bytes(p.w) + y_row_bytes(p.w);
  const int64_t most = std::min((scratch_limit - kTableBytes) / row_bytes, kTallestSlab);
  // Sums of integers under one scale must be exact, and these are in f32.
  const bool is_exact = p.x.dtype == BITROOF_I8 && !is_grouped(p.w);
  if (!is_quantized(p.x) || is_exact || most < 1) return std::nullopt;
  const int64_t rows = slab_rows(p.x.rows, most);
  const Problem wide = widened(p, rows, nullptr);
  const double own_us = 4 + 2.0 * static_cast<double>(rows * row_bytes) / device.bytes_per_us;
  const auto inner = cheapest_kernel(backend().kernels, wide, device, 0);
  if (!inner) return std::nullopt;
  return Schedule{
      .cost_us = (inner->cost_us + own_us) * static_cast<double>(ceil_div(p.x.rows, rows)),
      .scratch_bytes = kTableBytes + rows * row_bytes,
      .variant = static_cast<int>(inner->kernel - backend().kernels.data()),
      .tile_m = rows};
}

Status run_widened(const Problem& p, const Schedule& schedule, const Device& device,
                   const Context& context) {
  const Kernel& kernel = backend().kernels[static_cast<size_t>(schedule.variant)];
  const auto inner = kernel.schedule(widened(p, schedule.tile_m, nullptr), device, 0);
  if (!inner) return fail(BITROOF_UNSUPPORTED, "kernel '%s' cannot serve this call", kernel.name);
  auto* table = static_cast<float*>(context.scratch);
  for (int64_t first = 0; first < p.x.rows; first += schedule.tile_m) {
    const int64_t rows = std::min(schedule.tile_m, p.x.rows - first);
    Problem slab = p;
    slab.x = row_slice(p.x, first, rows);
    slab.y = row_slice(p.y, first, rows);
    slab.x_scale.data = static_cast<float*>(p.x_scale.data) + first * p.x_scale.stride;
    const Problem wide = widened(p, rows, static_cast<char*>(context.scratch));
    BITROOF_TRY(
        launch(entry_of<widen_kernel>(), pieces_of(wide.x), device, context, slab, wide.x, table));
    BITROOF_TRY(kernel.run(wide, *inner, device, context));
    BITROOF_TRY(
        launch(entry_of<finish_kernel>(), pieces_of(wide.y), device, context, slab, wide.y));
  }
  return BITROOF_OK;
}

}  // namespace bitroof::cuda
