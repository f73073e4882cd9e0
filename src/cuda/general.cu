// The general kernel: any weight, any strides, any alignment, no scratch.
//
// A block owns one tile of y, and its warps take turns along K. Each lane reads runs of eight
// weights and eight inputs straight into tensor-core operands; since both use the same order along
// K, it need not be the instruction's own.
#include <algorithm>

#include "cuda/decoders/to_bytes.cuh"
#include "cuda/kernels.h"
#include "cuda/tiles.cuh"
#include "cuda/whole_rows.cuh"

namespace bitroof::cuda {
namespace {

constexpr int kWarpStep = 4 * kRunLength;

// A product accumulates kRows rows of W for each quad, 8 apart, against kTileM rows of x.
template <class T, int kRowsPerQuad, int kColumns, int kWarpCount>
struct TensorCoreProduct {
  static constexpr int kRows = kRowsPerQuad;
  static constexpr int kTileM = kColumns;
  static constexpr int kWarps = kWarpCount;
  using Operand = T;
  float sums[kRows / 2][kTileM / 8][4] = {};

  static BITROOF_DEVICE uint4 load_inputs(const Matrix& x, int64_t m, int k) {
    const auto* start = reinterpret_cast<const uint16_t*>(address_of(x, m, k));
    if (x.col_stride == 1 && k + kRunLength <= x.cols && is_aligned(start, 16)) {
      return *reinterpret_cast<const uint4*>(start);
    }
    uint32_t pairs[4] = {};
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) {
      if (k + i < x.cols) pairs[i / 2] |= uint32_t{start[i * x.col_stride]} << 16 * (i % 2);
    }
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
  }

  BITROOF_DEVICE void add(const Run (&weights)[kRows], const Matrix& x, int64_t first_m, int k) {
    uint4 inputs[kTileM / 8];
#pragma unroll
    for (int j = 0; j < kTileM / 8; ++j) {
      inputs[j] = load_inputs(x, min(first_m + 8 * j + quad_index(), x.rows - 1), k);
    }
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      const uint4 upper = pack_run<T>(weights[2 * i]);
      const uint4 lower = pack_run<T>(weights[2 * i + 1]);
#pragma unroll
      for (int j = 0; j < kTileM / 8; ++j) {
        ptx::mma<T>(sums[i][j], {upper.x, lower.x, upper.y, lower.y}, inputs[j].x, inputs[j].y);
        ptx::mma<T>(sums[i][j], {upper.z, lower.z, upper.w, lower.w}, inputs[j].z, inputs[j].w);
      }
    }
  }

  // The warp's sum for the quad's row `row` and x's row 8 · tile + 2 · lane_in_quad() + half.
  BITROOF_DEVICE float sum(int row, int tile, int half) const {
    return sums[row / 2][tile][row % 2 * 2 + half];
  }
};

// For f32 inputs, which tensor cores would round, and for bf16 before sm_80. For quantized inputs
// Sum is double, which keeps sums of integers exact.
template <int kRowsPerQuad, int kColumns, int kWarpCount, class Sum = float>
struct FloatProduct {
  static constexpr int kRows = kRowsPerQuad;
  static constexpr int kTileM = kColumns;
  static constexpr int kWarps = kWarpCount;
  using Operand = Sum;
  Sum sums[kRows][kTileM] = {};

  BITROOF_DEVICE void add(const Run (&weights)[kRows], const Matrix& x, int64_t first_m, int k) {
#pragma unroll
    for (int m = 0; m < kTileM; ++m) {
      if (first_m + m >= x.rows) break;
      const Run inputs = std::is_same_v<Sum, float> ? load_run(x, first_m + m, k)
                                                    : load_code_run(x, first_m + m, k);
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < kRunLength; ++i) sum += weights[row].values[i] * inputs.values[i];
        sums[row][m] += sum;
      }
    }
  }

  BITROOF_DEVICE Sum sum(int row, int tile, int half) const {
    Sum own = 0;
#pragma unroll
    for (int lane = 0; lane < 4; ++lane) {
      Sum total = sums[row][8 * tile + 2 * lane + half];
      total += __shfl_xor_sync(kAllLanes, total, 1);
      total += __shfl_xor_sync(kAllLanes, total, 2);
      if (lane == lane_in_quad()) own = total;
    }
    return own;
  }
};

template <class Product>
BITROOF_DEVICE void multiply_tile(const Problem& p, const float* code_values, float step,
                                  int64_t first_m, int first_n) {
  constexpr int kTileN = 8 * Product::kRows;
  constexpr int kThreads = Product::kWarps * kWarpSize;
  constexpr int kRuns = Product::kRows == 2 ? 4 : 2;  // in flight, for each row
  constexpr int kTurn = kRuns * kWarpStep;
  __shared__ float row_units[kTileN];
  using Sum = decltype(Product{}.sum(0, 0, 0));
  __shared__ Sum partial_sums[Product::kWarps][Product::kTileM][kTileN + 4];
  const Weight& w = p.w;
  const int warp = static_cast<int>(threadIdx.x) / kWarpSize;
  constexpr int kRowLanes = kThreads / kTileN;
  const int unit_row = static_cast<int>(threadIdx.x) / kRowLanes;
  const float unit = find_row_unit<typename Product::Operand, kRowLanes>(
      w, min(first_n + unit_row, static_cast<int>(w.n) - 1));
  if (threadIdx.x % kRowLanes == 0) row_units[unit_row] = unit;
  __syncthreads();

  RowReader readers[Product::kRows];
  const int own_k = lane_in_quad() * kRunLength;
#pragma unroll
  for (int i = 0; i < Product::kRows; ++i) {
    const int row = 8 * i + quad_index();
    readers[i].start(w, min(first_n + row, static_cast<int>(w.n) - 1), 1.0F / row_units[row],
                     scales_after_sum(w));
  }
  Product product;
  for (int k = warp * kTurn; k < w.k; k += Product::kWarps * kTurn) {
    Window windows[Product::kRows][kRuns];
#pragma unroll
    for (int i = 0; i < Product::kRows; ++i)
      readers[i].request(w, k + own_k, kWarpStep, windows[i]);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int run_k = k + own_k + run * kWarpStep;
      Run weights[Product::kRows];
#pragma unroll
      for (int i = 0; i < Product::kRows; ++i)
        weights[i] = readers[i].decode(w, code_values, windows[i][run], run_k);
      product.add(weights, p.x, first_m, run_k);
    }
  }

#pragma unroll
  for (int i = 0; i < Product::kRows; ++i) {
#pragma unroll
    for (int j = 0; j < Product::kTileM / 4; ++j) {
      partial_sums[warp][j / 2 * 8 + 2 * lane_in_quad() + j % 2][8 * i + quad_index()] =
          product.sum(i, j / 2, j % 2);
    }
  }
  __syncthreads();
  const int row = static_cast<int>(threadIdx.x) % kTileN;
  const int n = first_n + row;
  if (n < w.n) {
    const float scale = scales_after_sum(w) ? load_affine(w, n, 0).scale * step : 1.0F;
    const float bias = p.bias.data != nullptr ? load(p.bias, n) : 0.0F;
    for (int m = threadIdx.x / kTileN; m < Product::kTileM && first_m + m < p.x.rows;
         m += kThreads / kTileN) {
      Sum sum = 0;
      for (const auto& part : partial_sums) sum += part[m][row];
      const float x_scale = is_quantized(p.x) ? load(p.x_scale, first_m + m) : 1.0F;
      store(p.y, first_m + m, n, static_cast<float>(sum * row_units[row] * scale * x_scale) + bias);
    }
  }
  __syncthreads();
}

template <class Product>
__global__ void __launch_bounds__(Product::kWarps* kWarpSize, 2)
    general_kernel(const __grid_constant__ Problem p) {
  constexpr int kTileN = 8 * Product::kRows;
  __shared__ float code_values[256];
  ptx::wait_for_previous_kernel();
  const float step = warp_level_step(p);
  fill_code_values(p.w, code_values, p.x, step, scales_after_sum(p.w) ? 1 : step);
  const int64_t m_tiles = ceil_div<int64_t>(p.x.rows, Product::kTileM);
  const int64_t n_tiles = ceil_div<int64_t>(p.w.n, kTileN);
  for (int64_t tile = blockIdx.x; tile < m_tiles * n_tiles; tile += gridDim.x) {
    const auto position = tile_position<int64_t>(tile, m_tiles, n_tiles, 8);
    multiply_tile<Product>(p, code_values, step, position.m * Product::kTileM,
                           static_cast<int>(position.n) * kTileN);
  }
}

template <class Product>
Status run(const Problem& p, const Device& device, const Context& context) {
  const int64_t tiles =
      ceil_div<int64_t>(p.x.rows, Product::kTileM) * ceil_div<int64_t>(p.w.n, 8 * Product::kRows);
  const LaunchShape shape{std::min(tiles, int64_t{1} << 20), Product::kWarps * kWarpSize};
  return launch(entry_of<general_kernel<Product>>(), shape, device, context, p);
}

constexpr int kShortTile = 16;
constexpr int kTallTile = 64;

template <class T>
Status run_on_tensor_cores(const Problem& p, const Schedule& schedule, const Device& device,
                           const Context& context) {
  return schedule.tile_m == kShortTile
             ? run<TensorCoreProduct<T, 2, kShortTile, 8>>(p, device, context)
             : run<TensorCoreProduct<T, 4, kTallTile, 4>>(p, device, context);
}

}  // namespace

std::optional<Schedule> schedule_general(const Problem& p, const Device& device,
                                         int64_t /*scratch_limit*/) {
  Schedule schedule;
  schedule.tile_m = p.x.rows <= 2 * kShortTile ? kShortTile : kTallTile;
  // Two blocks run on each processor, each at its own pace however few there are.
  const bool is_short = schedule.tile_m == kShortTile;
  const int64_t tiles =
      ceil_div(p.x.rows, schedule.tile_m) * ceil_div<int64_t>(p.w.n, is_short ? 16 : 32);
  double tile_cycles = static_cast<double>(p.w.k) * (is_short ? 10 : 45);
  if (is_quantized(p.x)) {
    tile_cycles *= 16;
  } else if (!has_tensor_cores(device, p.x.dtype)) {
    tile_cycles *= is_short ? 5 : 9;
  }
  schedule.cost_us = 6 + static_cast<double>(ceil_div<int64_t>(tiles, 2 * device.processors)) *
                             tile_cycles / device.cycles_per_us;
  return schedule;
}

Status run_general(const Problem& p, const Schedule& schedule, const Device& device,
                   const Context& context) {
  if (is_quantized(p.x)) return run<FloatProduct<2, 8, 8, double>>(p, device, context);
  if (has_tensor_cores(device, p.x.dtype)) {
    return p.x.dtype == BITROOF_F16 ? run_on_tensor_cores<F16>(p, schedule, device, context)
                                    : run_on_tensor_cores<Bf16>(p, schedule, device, context);
  }
  return schedule.tile_m == kShortTile ? run<FloatProduct<2, 8, 8>>(p, device, context)
                                       : run<FloatProduct<4, 16, 4>>(p, device, context);
}

}  // namespace bitroof::cuda
