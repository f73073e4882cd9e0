// Prepares x at the speed of memory, if it has no gather or column scale and its rotation stays
// within a warp. To quantize, a block holds a whole row in its registers.
#include "cuda/prepare/encode.cuh"

namespace bitroof::cuda::preparing {
namespace {

using Run = Values<kPlainLength>;

struct RawRun {
  uint32_t pairs[kPlainLength / 2];

  // `room` values are left in the row; the rest become zeros.
  BITROOF_DEVICE void request(const uint16_t* start, int room) {
#pragma unroll
    for (int i = 0; i < kPlainLength; i += 8)
      ptx::load_global<4, false, true>(pairs + i / 2, start + i, i < room);
  }

  [[nodiscard]] BITROOF_DEVICE Run get(int32_t dtype) const {
    Run run;
    if (dtype == BITROOF_BF16) {
#pragma unroll
      for (int i = 0; i < kPlainLength; ++i)
        run.at[i] = bit_cast<float>(i % 2 == 0 ? pairs[i / 2] << 16 : pairs[i / 2] & 0xFFFF0000);
    } else {
#pragma unroll
      for (int i = 0; i < kPlainLength; ++i)
        run.at[i] = f16_to_float(static_cast<uint16_t>(pairs[i / 2] >> i % 2 * 16));
    }
    return run;
  }
};

template <Output kOutput, int kRuns>
__global__ void __launch_bounds__(kPlainThreads)
    plain_kernel(const __grid_constant__ Preparation p, const __grid_constant__ Layout layout) {
  const uint32_t pieces = kOutput == Output::kFloats ? layout.pieces : 1;
  const int64_t row = blockIdx.x / pieces;
  const auto k = static_cast<int>(p.out.cols);
  const int input_act = p.steps.input_act;
  const uint16_t* x = static_cast<const uint16_t*>(p.x.data) + row * p.x.row_stride;
  int cols[kRuns];
#pragma unroll
  for (int j = 0; j < kRuns; ++j)
    cols[j] = static_cast<int>((blockIdx.x % pieces * kRuns + j) * blockDim.x + threadIdx.x) *
              kPlainLength;
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();

  RawRun raw[kRuns];
  Run runs[kRuns];
#pragma unroll
  for (int j = 0; j < kRuns; ++j) raw[j].request(x + cols[j], k - cols[j]);
  if (input_act == BITROOF_INPUT_ACT_SWIGLU) {
    RawRun raw_ups[kRuns];
#pragma unroll
    for (int j = 0; j < kRuns; ++j) raw_ups[j].request(x + k + cols[j], k - cols[j]);
#pragma unroll
    for (int j = 0; j < kRuns; ++j) {
      runs[j] = raw[j].get(p.x.dtype);
      const Run ups = raw_ups[j].get(p.x.dtype);
#pragma unroll
      for (int i = 0; i < kPlainLength; ++i) runs[j].at[i] = swiglu(runs[j].at[i], ups.at[i]);
    }
  } else {
#pragma unroll
    for (int j = 0; j < kRuns; ++j) {
      runs[j] = raw[j].get(p.x.dtype);
      if (input_act == BITROOF_INPUT_ACT_NONE) continue;
      for (float& value : runs[j].at) value = gelu_tanh(value);
    }
  }

  RowSize<kOutput> size;
#pragma unroll
  for (int j = 0; j < kRuns; ++j) {
    if (layout.block > 1) {
      // Before the sums, so that they overflow only if the result does.
      for (float& value : runs[j].at) value *= layout.normalizer;
      if (p.steps.transform.rotation == BITROOF_ROTATION_CONVROT) {
        rotate_convrot<kPlainLargestBlock>(runs[j], layout.block);
      } else {
        rotate_hadamard<kPlainLargestBlock>(runs[j], layout.block);
      }
    }
    if constexpr (kOutput == Output::kFloats) {
      store_aligned(p.out, row, cols[j], runs[j], 1);
    } else {
      size.add(runs[j]);
    }
  }
  if constexpr (kOutput == Output::kScaled) {
    Encoder<kOutput> encoder;
    encoder.start_row(p, row, size.of_block(), 1);
#pragma unroll
    for (int j = 0; j < kRuns; ++j) store_aligned(p.out, row, cols[j], encoder.encode(p, runs[j]));
  }
}

}  // namespace

Entry& plain_entry(Output output, int runs) {
  if (output == Output::kFloats)
    return runs == 1 ? entry_of<plain_kernel<Output::kFloats, 1>>()
                     : entry_of<plain_kernel<Output::kFloats, 2>>();
  return runs == 1 ? entry_of<plain_kernel<Output::kScaled, 1>>()
                   : entry_of<plain_kernel<Output::kScaled, 2>>();
}

}  // namespace bitroof::cuda::preparing
