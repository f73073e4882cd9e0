// The input transform: gather, column scale and block rotation, in one pass.
//
// A block takes one piece of one row, eight values to a thread. Butterflies run in registers, then
// between lanes, then between warps through shared memory.
#include <algorithm>
#include <cmath>

#include "cuda/any_weight.cuh"
#include "cuda/kernels.h"

namespace bitroof::cuda {
namespace {

constexpr int kMinThreads = 128;
constexpr int kMaxThreads = 512;
static_assert(kMinThreads * kRunLength >= BITROOF_MAX_CONVROT_BLOCK);

BITROOF_DEVICE Run load_inputs(const Transform& t, const Matrix& x, int64_t row, int col) {
  Run run;
  if (t.gather.data == nullptr) {
    run = load_run(x, row, col);
  } else {
    // Indices first, then values, then conversions: each wave of loads is in flight together.
    int64_t offsets[kRunLength];
    uint32_t raw[kRunLength];
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) {
      offsets[i] = offset_of(x, row, source_column(t, min(int64_t{col + i}, x.cols - 1), x.cols));
    }
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) raw[i] = load_raw(x.data, x.dtype, offsets[i]);
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) run.values[i] = to_wide_float(x.dtype, raw[i]);
  }
  if (const Vector& scale = t.column_scale; scale.data != nullptr) {
    uint32_t raw[kRunLength];
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) {
      raw[i] = load_raw(scale.data, scale.dtype, min(int64_t{col + i}, x.cols - 1) * scale.stride);
    }
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) run.values[i] *= to_float(scale.dtype, raw[i]);
  }
  return run;
}

// For each value, the one whose index in the piece differs from it by the bit `stride`.
BITROOF_DEVICE Run partners(const Run& run, int stride, float* exchange) {
  Run other;
  if (stride < kRunLength) {
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) other.values[i] = run.values[i ^ stride];
  } else if (stride < kRunLength * kWarpSize) {
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) {
      other.values[i] = __shfl_xor_sync(kAllLanes, run.values[i], stride / kRunLength);
    }
  } else {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) exchange[i * kMaxThreads + threadIdx.x] = run.values[i];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) {
      other.values[i] = exchange[i * kMaxThreads + (threadIdx.x ^ stride / kRunLength)];
    }
  }
  return other;
}

BITROOF_DEVICE void rotate_hadamard(Run& run, int block, float* exchange) {
#pragma unroll
  for (int stride = 1; stride < kMaxThreads * kRunLength; stride *= 2) {
    if (stride >= block) break;
    const Run other = partners(run, stride, exchange);
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) {
      const bool second = ((threadIdx.x * kRunLength + i) & stride) != 0;
      run.values[i] = fmaf(second ? -1.0F : 1.0F, run.values[i], other.values[i]);
    }
  }
}

// Of four values, value i becomes (a[i] + a[i ^ 1]) + (a[i ^ 2] - a[i ^ 3]).
BITROOF_DEVICE void rotate_convrot(Run& run, int block, float* exchange) {
#pragma unroll
  for (int stride = 1; stride < BITROOF_MAX_CONVROT_BLOCK; stride *= 4) {
    if (stride >= block) break;
    Run differences = partners(run, stride, exchange);
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) {
      const float neighbour = differences.values[i];
      differences.values[i] = run.values[i] - neighbour;
      run.values[i] += neighbour;
    }
    const Run far = partners(differences, 2 * stride, exchange);
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) run.values[i] += far.values[i];
  }
}

__global__ void __launch_bounds__(kMaxThreads)
    transform_kernel(const __grid_constant__ Transform t, const __grid_constant__ Matrix x,
                     const __grid_constant__ Matrix out, float normalizer) {
  __shared__ float exchange[kMaxThreads * kRunLength];
  const int piece_length = static_cast<int>(blockDim.x) * kRunLength;
  const auto pieces = static_cast<uint32_t>(ceil_div(static_cast<int>(x.cols), piece_length));
  const int64_t row = blockIdx.x / pieces;
  const int piece = static_cast<int>(blockIdx.x % pieces);
  const int own = static_cast<int>(threadIdx.x) * kRunLength;
  const int block = t.rotation == BITROOF_ROTATION_NONE ? 1 : static_cast<int>(t.block);
  // The next kernel waits for this one anyway; starting it now lets it prefetch its weights.
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();

  // A Hadamard block of several pieces is H ⊗ H: each piece starts from a signed sum of them all.
  const int siblings = max(block / piece_length, 1);
  const int first_sibling = piece & -siblings;
  Run run = load_inputs(t, x, row, first_sibling * piece_length + own);
  for (int sibling = 1; sibling < siblings; ++sibling) {
    const Run more = load_inputs(t, x, row, (first_sibling + sibling) * piece_length + own);
    const float sign = __popc(sibling & piece) % 2 == 0 ? 1.0F : -1.0F;
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) run.values[i] += sign * more.values[i];
  }
  for (float& value : run.values) value *= normalizer;
  if (t.rotation == BITROOF_ROTATION_CONVROT) {
    rotate_convrot(run, block, exchange);
  } else {
    rotate_hadamard(run, min(block, piece_length), exchange);
  }
  store_run(out, row, piece * piece_length + own, run);
}

}  // namespace

double prepare_cost_us(const Preparation& p, const Device& device) {
  const Matrix& x = p.x;
  const double bytes =
      static_cast<double>(x.rows) * static_cast<double>(x.cols) * dtype_bytes(x.dtype);
  return 2 + 2 * bytes / device.bytes_per_us;
}

Status prepare(const Preparation& p, const Device& device, const Context& context) {
  if (p.steps.input_act != BITROOF_INPUT_ACT_NONE || is_quantized(p.out))
    return fail(BITROOF_UNSUPPORTED, "the CUDA backend only transforms x");
  const Transform& t = p.steps.transform;
  const Matrix& x = p.x;
  const Matrix& out = p.out;
  const int64_t block = t.rotation == BITROOF_ROTATION_NONE ? 1 : t.block;
  const auto threads =
      static_cast<int>(std::clamp<int64_t>(block / kRunLength, kMinThreads, kMaxThreads));
  const auto normalizer = static_cast<float>(1 / std::sqrt(static_cast<double>(block)));
  const int64_t pieces = ceil_div<int64_t>(x.cols, threads * kRunLength);
  const int64_t rows_per_launch = INT32_MAX / pieces;
  for (int64_t first = 0; first < x.rows; first += rows_per_launch) {
    const int64_t rows = std::min(rows_per_launch, x.rows - first);
    const Matrix from = row_slice(x, first, rows);
    const Matrix to = row_slice(out, first, rows);
    BITROOF_TRY(launch(entry_of<transform_kernel>(), {rows * pieces, threads}, device, context, t,
                       from, to, normalizer));
  }
  return BITROOF_OK;
}

}  // namespace bitroof::cuda
