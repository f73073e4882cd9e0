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

#if defined(__CUDA_ARCH__)
constexpr int kMostThreads = gather_threads(__CUDA_ARCH__ / 10);
#else
constexpr int kMostThreads = gather_threads(90);
#endif

// The bits of 1 and -1. For a dtype that no signs come in, bits that it cannot hold.
BITROOF_DEVICE uint2 raw_signs(int32_t dtype) {
  switch (dtype) {
    case BITROOF_F32: return {0x3F800000, 0xBF800000};
    case BITROOF_F16: return {0x3C00, 0xBC00};
    case BITROOF_BF16: return {0x3F80, 0xBF80};
    case BITROOF_I8: return {0x01, 0xFF};
    default: return {0x100, 0x100};
  }
}

class Gatherer {
 public:
  BITROOF_DEVICE explicit Gatherer(int block)
      : stride_(max(block / kGatherLength, kGatherLength)),
        first_(static_cast<int>((threadIdx.x & -stride_) * kGatherLength +
                                (threadIdx.x & (stride_ - 1)))) {}

  [[nodiscard]] BITROOF_DEVICE int stride() const { return stride_; }

  // The whole block calls it, and synchronizes before it gathers.
  BITROOF_DEVICE void prepare(const Transform& t, int k) {
    const bool only_signs = t.column_scale.data == nullptr || find_signs(t.column_scale, k);
    if (threadIdx.x == 0) has_only_signs() = only_signs;
    uint32_t sources[kGatherLength];
    if (t.gather.data != nullptr) load_own<uint32_t>(t.gather, k, sources);
    int col = kept(first_);
#pragma unroll
    for (int i = 0; i < kGatherLength; ++i, col += stride_) {
      const int source = t.gather.data != nullptr ? static_cast<int>(sources[i]) : col;
      const uint32_t offset = col < k ? kZeroBytes + 2 * min(max(source, 0), k - 1) : 0;
      offsets_[i / 2] = kept(i % 2 == 0 ? offset : offsets_[i / 2] | offset << 16);
    }
  }

  // input_act, gather and column scale, of the row that stands kZeroBytes behind `zero`.
  BITROOF_DEVICE Run gather(const Preparation& p, uint32_t zero, uint32_t slots) {
    const auto k = static_cast<int>(p.out.cols);
    Run run = p.x.dtype == BITROOF_BF16 ? read<BITROOF_BF16>(p, zero) : read<BITROOF_F16>(p, zero);
    if (p.steps.input_act == BITROOF_INPUT_ACT_GELU_TANH) {
      for (float& value : run.at) value = gelu_tanh(value);
    }
    if (has_only_signs()) {
      ptx::pin(signs_);
#pragma unroll
      for (int i = 0; i < kGatherLength; ++i) ptx::negate_if(run.at[i], signs_, 1U << i);
      return run;
    }
    // A loop that is not unrolled cannot index registers.
    ptx::shared_at<Run>(slots) = run;
#pragma unroll 1
    for (int i = 0; i < kGatherLength; ++i)
      ptx::shared_at<float>(slots + 4 * i) *=
          load(p.steps.transform.column_scale, min(first_ + i * stride_, k - 1));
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
  static BITROOF_DEVICE bool& has_only_signs() {
    __shared__ bool value;
    return value;
  }

  // All of the loads are in flight together.
  template <class Element>
  BITROOF_DEVICE void load_own(const Vector& vector, int k, uint32_t (&raw)[kGatherLength]) const {
    int col = kept(first_);
#pragma unroll
    for (int i = 0; i < kGatherLength; ++i, col = kept(col + stride_))
      raw[i] = static_cast<const Element*>(vector.data)[min(col, k - 1)];
  }

  // Returns whether every scale of the row is 1 or -1.
  BITROOF_DEVICE bool find_signs(const Vector& scale, int k) {
    uint32_t raw[kGatherLength];
    if (dtype_bytes(scale.dtype) == 1) {
      load_own<uint8_t>(scale, k, raw);
    } else if (dtype_bytes(scale.dtype) == 2) {
      load_own<uint16_t>(scale, k, raw);
    } else {
      load_own<uint32_t>(scale, k, raw);
    }
    const uint2 signs = raw_signs(scale.dtype);
    bool others = false;
#pragma unroll
    for (int i = 0; i < kGatherLength; ++i) {
      if (raw[i] == signs.y) signs_ |= 1U << i;
      others |= raw[i] != signs.x && raw[i] != signs.y;
    }
    ptx::pin(signs_);
    return __syncthreads_or(static_cast<int>(others)) == 0;
  }

  template <int32_t kInputDtype>
  BITROOF_DEVICE Run read(const Preparation& p, uint32_t zero) {
    const auto value_at = [&](uint32_t start, int i) {
      ptx::pin(offsets_[i / 2]);  // or the compiler would keep all 32 addresses
      const uint32_t offset = i % 2 == 0 ? offsets_[i / 2] & 0xFFFF : offsets_[i / 2] >> 16;
      return to_wide_float(kInputDtype, ptx::shared_at<uint16_t>(start + offset));
    };
    Run run;
    if (p.steps.input_act == BITROOF_INPUT_ACT_SWIGLU) {
      const uint32_t ups = zero + kZeroBytes + 2 * static_cast<uint32_t>(p.out.cols);
#pragma unroll
      for (int i = 0; i < kGatherLength; ++i) {
        limit_lookahead(i);
        run.at[i] = swiglu(value_at(zero, i), value_at(ups, i));
      }
    } else {
#pragma unroll
      for (int i = 0; i < kGatherLength; ++i) run.at[i] = value_at(zero, i);
    }
    return run;
  }

  int stride_, first_;
  uint32_t offsets_[kGatherLength / 2];
  uint32_t signs_ = 0;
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
__global__ void __launch_bounds__(kMostThreads)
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
  std::conditional_t<kOutput == Output::kLevels, CellEncoder, Encoder<kOutput>> encoder;
  encoder.prepare(p, built_in);
  Gatherer gatherer(layout.block);
  gatherer.prepare(p.steps.transform, k);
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
    run = ptx::shared_at<Run>(slots);
    rotate_hadamard<kGatherLength * kWarpSize / 2>(run, min(layout.block, gatherer.stride()));

    const auto col = static_cast<int>(threadIdx.x) * kGatherLength;
    if constexpr (kOutput == Output::kFloats) {
      store_aligned(p.out, row, col, run, layout.normalizer);
    } else {
      RowSize<kOutput> size;
      size.add(run);
      float total = size.of_block();
      const float factor = size.rescue(total);
      float normalizer = layout.normalizer;
      if (factor != 1) {
        for (float& value : run.at) value *= factor;
        normalizer *= invert_power_of_two(factor);
        size = {};
        size.add(run);
        __syncthreads();
        total = size.of_block();
      }
      encoder.start_row(p, row, total, normalizer);
      if constexpr (kOutput == Output::kLevels) {
        store_aligned(p.out, row, col, encoder.encode(run, slots));
      } else {
        store_aligned(p.out, row, col, encoder.encode(p, run));
      }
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
