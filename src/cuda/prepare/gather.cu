// Prepares x for a gather, signs and a Hadamard rotation of any block, as OrbitQuant has them.
//
// A block stays for many rows, so each thread keeps its 32 indices and signs in registers. It
// gathers from a copy of the row in shared memory, for columns that differ in the rotation's five
// highest bits. One transposition then gives it 32 neighbours, for the five lowest and for the
// store. Any bits between go through shuffles.
#include "cuda/prepare/encode.cuh"

namespace bitroof::cuda::preparing {
namespace {

using Run = Values<kGatherLength>;

class Gatherer {
 public:
  BITROOF_DEVICE explicit Gatherer(int block)
      : stride_(max(block / kGatherLength, kGatherLength)),
        first_(static_cast<int>((threadIdx.x & -stride_) * kGatherLength +
                                (threadIdx.x & (stride_ - 1)))) {}

  [[nodiscard]] BITROOF_DEVICE int stride() const { return stride_; }

  // The whole block calls it. `slots` is the thread's own run of shared memory.
  BITROOF_DEVICE void prepare(const Transform& t, int k, uint32_t slots) {
    const Vector& scale = t.column_scale;
    bool other_scales = false;
#pragma unroll 8
    for (int i = 0; i < kGatherLength; ++i) {
      const int col = min(column(i), k - 1);
      const float factor = scale.data != nullptr ? load(scale, col) : 1.0F;
      const auto offset = static_cast<uint16_t>(kZeroBytes + 2 * source_column(t, col, k));
      ptx::shared_at<uint16_t>(slots + 2 * i) = column(i) < k ? offset : uint16_t{0};
      signs_ = signs_ << 1 | bit_cast<uint32_t>(factor) >> 31;
      other_scales |= fabsf(factor) != 1;
    }
    has_only_signs_ = __syncthreads_or(static_cast<int>(other_scales)) == 0;
#pragma unroll
    for (int i = 0; i < kGatherLength / 2; ++i)
      offsets_[i] = ptx::shared_at<uint32_t>(slots + 4 * i);
  }

  // input_act, gather and column scale, of the row that stands kZeroBytes behind `zero`.
  BITROOF_DEVICE Run gather(const Preparation& p, uint32_t zero, uint32_t slots) {
    const auto k = static_cast<int>(p.out.cols);
    Run run;
    read(p.x.dtype, zero, [&](int i, float value) { run.at[i] = value; });
    if (p.steps.input_act == BITROOF_INPUT_ACT_GELU_TANH) {
      for (float& value : run.at) value = gelu_tanh(value);
    } else if (p.steps.input_act == BITROOF_INPUT_ACT_SWIGLU) {
      read(p.x.dtype, zero + kZeroBytes + 2 * k,
           [&](int i, float up) { run.at[i] = swiglu(run.at[i], up); });
    }
    if (has_only_signs_) {
      ptx::pin(signs_);
#pragma unroll
      for (int i = 0; i < kGatherLength; ++i)
        run.at[i] = bit_cast<float>(
            ptx::mask_and_flip(signs_ << i, 0x80000000, bit_cast<uint32_t>(run.at[i])));
      return run;
    }
    // A loop that is not unrolled cannot index registers.
    ptx::shared_at<Run>(slots) = run;
#pragma unroll 1
    for (int i = 0; i < kGatherLength; ++i)
      ptx::shared_at<float>(slots + 4 * i) *=
          load(p.steps.transform.column_scale, min(column(i), k - 1));
    run = ptx::shared_at<Run>(slots);
    __syncthreads();
    return run;
  }

  // Writes each value to the run of the thread that takes its column next.
  BITROOF_DEVICE void scatter(const Run& run, uint32_t runs) const {
    const uint32_t place = runs + 4 * (first_ / kGatherLength * kRunPitch + first_ % kGatherLength);
    const auto write_all = [&](int stride) {
#pragma unroll
      for (int i = 0; i < kGatherLength; ++i)
        ptx::shared_at<float>(place + 4 * i * (stride / kGatherLength) * kRunPitch) = run.at[i];
    };
    // A constant stride spares an addition for each value.
    if (stride_ == kGatherLength) {
      write_all(kGatherLength);
    } else {
      write_all(kept(stride_));
    }
  }

 private:
  [[nodiscard]] BITROOF_DEVICE int column(int i) const { return first_ + i * stride_; }

  template <class Take>
  BITROOF_DEVICE void read(int32_t dtype, uint32_t zero, Take take) {
    const auto read_all = [&](int32_t known_dtype) {
#pragma unroll
      for (int i = 0; i < kGatherLength; ++i) {
        // Or the compiler would keep all 32 addresses.
        ptx::pin(offsets_[i / 2]);
        const uint32_t offset = i % 2 == 0 ? offsets_[i / 2] & 0xFFFF : offsets_[i / 2] >> 16;
        take(i, to_wide_float(known_dtype, ptx::shared_at<uint16_t>(zero + offset)));
      }
    };
    if (dtype == BITROOF_BF16) {
      read_all(BITROOF_BF16);
    } else {
      read_all(BITROOF_F16);
    }
  }

  int stride_, first_;
  uint32_t offsets_[kGatherLength / 2];
  uint32_t signs_ = 0;  // the first value's is the highest bit
  bool has_only_signs_;
};

// SwiGLU's second half has its own zero before it.
BITROOF_DEVICE void request_row(const Preparation& p, int64_t row, uint32_t zero) {
  const auto half_bytes = static_cast<uint32_t>(2 * p.out.cols);
  const char* x = static_cast<const char*>(p.x.data) + 2 * row * p.x.row_stride;
  const auto request_half = [&](uint32_t to, const char* from) {
#pragma unroll
    for (uint32_t i = 0; i < 2 * kGatherLength / 16; ++i) {
      const uint32_t byte = 16 * (i * blockDim.x + threadIdx.x);
      if (byte < half_bytes) ptx::copy_async<16>(to + byte, from + byte, 16);
    }
  };
  request_half(zero + kZeroBytes, x);
  if (p.steps.input_act == BITROOF_INPUT_ACT_SWIGLU)
    request_half(zero + 2 * kZeroBytes + half_bytes, x + half_bytes);
  ptx::commit_copies();
}

template <Output kOutput>
__global__ void __launch_bounds__(kGatherThreads)
    gather_kernel(const __grid_constant__ Preparation p, const __grid_constant__ Layout layout,
                  const __grid_constant__ BuiltIn<kOutput> built_in) {
  extern __shared__ uint4 shared_memory[];
  const auto k = static_cast<int>(p.out.cols);
  const int halves = p.steps.input_act == BITROOF_INPUT_ACT_SWIGLU ? 2 : 1;
  const uint32_t zero = ptx::shared_address(shared_memory);
  const uint32_t runs = zero + halves * (kZeroBytes + 2 * k);
  const uint32_t slots = runs + 4 * kRunPitch * threadIdx.x;
  if (threadIdx.x < halves) ptx::shared_at<uint16_t>(zero + threadIdx.x * (kZeroBytes + 2 * k)) = 0;
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();

  request_row(p, blockIdx.x, zero);
  Gatherer gatherer(layout.block);
  gatherer.prepare(p.steps.transform, k, slots);
  std::conditional_t<kOutput == Output::kLevels, CellEncoder, Encoder<kOutput>> encoder;
  encoder.prepare(p, built_in);
  const auto rows = static_cast<uint32_t>(p.x.rows);
#pragma unroll 1
  for (uint32_t row = blockIdx.x; row < rows; row += gridDim.x) {
    ptx::wait_for_copies<0>();
    __syncthreads();
    Run run = gatherer.gather(p, zero, slots);
    rotate_hadamard<kGatherLength>(run, layout.block / gatherer.stride());
    gatherer.scatter(run, runs);
    __syncthreads();
    if (row + gridDim.x < rows) request_row(p, row + gridDim.x, zero);
#pragma unroll
    for (int i = 0; i < kGatherLength; i += 4) {
      const auto four = ptx::shared_at<float4>(slots + 4 * i);
      memcpy(run.at + i, &four, sizeof(four));
    }
    rotate_hadamard<kGatherLength * kWarpSize / 2>(run, min(layout.block, gatherer.stride()));

    const auto col = static_cast<int>(threadIdx.x) * kGatherLength;
    if constexpr (kOutput == Output::kFloats) {
      store_aligned(p.out, row, col, run, layout.normalizer);
    } else {
      RowSize<kOutput> size;
      size.add(run);
      encoder.start_row(p, row, size.of_block(), layout.normalizer);
      store_aligned(p.out, row, col, encoder.encode(p, run));
    }
  }
}

}  // namespace

Entry& gather_entry(Output output) {
  return *select_entry<kOutputCount>(static_cast<size_t>(output), []<class Index>(Index /*index*/) {
    return &entry_of<gather_kernel<static_cast<Output>(Index::value)>>();
  });
}

}  // namespace bitroof::cuda::preparing
