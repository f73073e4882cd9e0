// Many rows without tensor cores: f32 inputs, which they would round, and bf16 before sm_80.
//
// Any weight, strides and alignment, with no scratch. A block decodes a step of W and of x into
// shared memory as f32, while it multiplies the step before.
#include <algorithm>

#include "cuda/any_weight.cuh"
#include "cuda/kernels.h"
#include "cuda/tiles.cuh"

namespace bitroof::cuda {
namespace {

constexpr int kStep = 2 * kRunLength;  // columns
constexpr int kThreadRows = 16;        // of a block's threads, along M
constexpr int kPartColumns = 512;      // summed apart, or long sums would drift
constexpr int kSmallSide = 64;
constexpr int kLargeSide = 128;

// A square tile of y. Each thread reads one run of each operand for a step, and sums runs of y.
template <int kSide>
__global__ void __launch_bounds__(2 * kSide, 1) fma_kernel(const __grid_constant__ Problem p) {
  constexpr int kRows = kSide / kThreadRows;  // of x, for a thread
  __shared__ float code_values[256];
  __shared__ float4 inputs[2][kStep][kSide / 4];
  __shared__ float4 weights[2][kStep][kSide / 4];
  const Weight& w = p.w;
  ptx::wait_for_previous_kernel();
  fill_code_values(w, code_values);

  const auto tile =
      tile_position<uint32_t>(blockIdx.x, static_cast<uint32_t>(ceil_div<int64_t>(p.x.rows, kSide)),
                              ceil_div<uint32_t>(w.n, kSide), 16);
  const int64_t first_m = int64_t{tile.m} * kSide;
  const int first_n = static_cast<int>(tile.n) * kSide;
  const auto thread = static_cast<int>(threadIdx.x);
  const int read_row = thread / 2;
  const int read_col = thread % 2 * kRunLength;
  // The two halves of a run of y lie half a tile apart, so that a warp's reads share no bank.
  const int weight_place = read_row % 8 / 4 * (kSide / 2) + read_row / 8 * 4 + read_row % 4;
  const int own_run = thread % (kSide / kRunLength);
  const int own_row = thread / (kSide / kRunLength) * kRows;

  RowReader reader;
  reader.start(w, min(first_n + read_row, static_cast<int>(w.n) - 1), 1.0F, false);
  Window window[1];
  Run x_run;
  const auto request = [&](int k) {
    reader.request(w, k + read_col, 0, window);
    x_run = load_run(p.x, min(first_m + read_row, p.x.rows - 1), k + read_col);
  };
  request(0);
  const int n = first_n + own_run * kRunLength;
  Run sums[kRows] = {};
  Run totals[kRows] = {};
  for (int k = 0, stage = 0; k < w.k; k += kStep, stage ^= 1) {
    const Run w_run = reader.decode(w, code_values, window[0], k + read_col);
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) {
      reinterpret_cast<float*>(inputs[stage][read_col + i])[read_row] = x_run.values[i];
      reinterpret_cast<float*>(weights[stage][read_col + i])[weight_place] = w_run.values[i];
    }
    __syncthreads();
    if (k + kStep < w.k) request(k + kStep);
#pragma unroll 4
    for (int col = 0; col < kStep; ++col) {
      const float4 halves[2] = {weights[stage][col][own_run],
                                weights[stage][col][kSide / 8 + own_run]};
      float4 quarters[kRows / 4];
#pragma unroll
      for (int i = 0; i < kRows / 4; ++i) quarters[i] = inputs[stage][col][own_row / 4 + i];
      Run column;
      float x_values[kRows];
      memcpy(&column, halves, sizeof(column));
      memcpy(x_values, quarters, sizeof(x_values));
#pragma unroll
      for (int i = 0; i < kRows * kRunLength; ++i)
        sums[i / kRunLength].values[i % kRunLength] +=
            x_values[i / kRunLength] * column.values[i % kRunLength];
    }
    if ((k + kStep) % kPartColumns != 0 && k + kStep < w.k) continue;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
#pragma unroll
      for (int i = 0; i < kRunLength; ++i) totals[row].values[i] += sums[row].values[i];
      sums[row] = {};
    }
  }

  const Run biases = load_bias_run(p.bias, n);
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) totals[row].values[i] += biases.values[i];
    if (first_m + own_row + row < p.x.rows) store_run(p.y, first_m + own_row + row, n, totals[row]);
  }
}

int64_t count_tiles(const Problem& p, int64_t side) {
  return ceil_div(p.x.rows, side) * ceil_div(p.w.n, side);
}

}  // namespace

std::optional<Schedule> schedule_fma(const Problem& p, const Device& device,
                                     int64_t /*scratch_limit*/) {
  if (is_quantized(p.x) || has_tensor_cores(device, p.x.dtype)) return std::nullopt;
  std::optional<Schedule> best;
  for (const int side : {kSmallSide, kLargeSide}) {
    if (count_tiles(p, side) > INT32_MAX) continue;
    // For each column: a lone block waits for its loads, and several share the multipliers.
    const double shared_cycles = side == kSmallSide ? 90 : 290;
    const auto blocks =
        static_cast<double>(ceil_div<int64_t>(count_tiles(p, side), device.processors));
    const double cycles = static_cast<double>(p.w.k) * (50 + blocks * shared_cycles);
    keep_cheaper(best, Schedule{.cost_us = 6 + cycles / device.cycles_per_us, .tile_m = side});
  }
  return best;
}

Status run_fma(const Problem& p, const Schedule& schedule, const Device& device,
               const Context& context) {
  const auto side = static_cast<int>(schedule.tile_m);
  return launch(
      side == kSmallSide ? entry_of<fma_kernel<kSmallSide>>() : entry_of<fma_kernel<kLargeSide>>(),
      {count_tiles(p, side), 2 * side}, device, context, p);
}

}  // namespace bitroof::cuda
