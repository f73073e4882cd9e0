// Prepares x of any dtype, strides and length, with any transform.
//
// A block takes one piece of one row at a time, eight values to a thread. Butterflies run in
// registers, then between lanes, then between warps through shared memory. To quantize, it takes
// the whole row: once for its size, and all but the last piece again for their codes.
#include "cuda/any_weight.cuh"
#include "cuda/prepare/encode.cuh"

namespace bitroof::cuda::preparing {
namespace {

static_assert(kGeneralLength == kRunLength);
using Eight = Values<kRunLength>;

BITROOF_DEVICE Run load_gathered(const Transform& t, const Matrix& x, int64_t row, int col) {
  if (t.gather.data == nullptr) return load_run(x, row, col);
  // Indices first, then values, then conversions: each wave of loads is in flight together.
  int64_t offsets[kRunLength];
  uint32_t raw[kRunLength];
#pragma unroll
  for (int i = 0; i < kRunLength; ++i)
    offsets[i] = offset_of(x, row, source_column(t, min(int64_t{col + i}, x.cols - 1), x.cols));
#pragma unroll
  for (int i = 0; i < kRunLength; ++i) raw[i] = load_raw(x.data, x.dtype, offsets[i]);
  Run run;
#pragma unroll
  for (int i = 0; i < kRunLength; ++i)
    run.values[i] = col + i < x.cols ? to_wide_float(x.dtype, raw[i]) : 0.0F;
  return run;
}

// Zeros past the row's end.
BITROOF_DEVICE Eight load_inputs(const Preparation& p, int64_t row, int col) {
  const Transform& t = p.steps.transform;
  const int input_act = p.steps.input_act;
  Matrix x = p.x;
  x.cols = p.out.cols;
  Eight own;
#pragma unroll 1
  for (int half = 0; half < (input_act == BITROOF_INPUT_ACT_SWIGLU ? 2 : 1); ++half) {
    const Run run = load_gathered(t, x, row, col);
#pragma unroll
    for (int i = 0; i < kRunLength; ++i)
      own.at[i] = half == 0 ? run.values[i] : swiglu(own.at[i], run.values[i]);
    x.data = address_of(x, 0, x.cols);
  }
  if (input_act == BITROOF_INPUT_ACT_GELU_TANH) {
    for (float& value : own.at) value = gelu_tanh(value);
  }
  if (const Vector& scale = t.column_scale; scale.data != nullptr) {
    uint32_t raw[kRunLength];
#pragma unroll
    for (int i = 0; i < kRunLength; ++i)
      raw[i] = load_raw(scale.data, scale.dtype, min(int64_t{col + i}, x.cols - 1) * scale.stride);
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) own.at[i] *= to_float(scale.dtype, raw[i]);
  }
  return own;
}

BITROOF_DEVICE int own_column(int piece) {
  return static_cast<int>(piece * blockDim.x + threadIdx.x) * kRunLength;
}

BITROOF_DEVICE Eight transform_piece(const Preparation& p, const Layout& layout, int64_t row,
                                     int piece, float factor = 1) {
  __shared__ float exchange[kGeneralThreads * kRunLength];
  constexpr int kLongestPiece = kGeneralThreads * kRunLength;
  // A Hadamard block of several pieces is H ⊗ H: each piece starts from a signed sum of them all.
  const int siblings = max(layout.block / kLongestPiece, 1);
  Eight own{};
#pragma unroll 1
  for (int sibling = 0; sibling < siblings; ++sibling) {
    const Eight more = load_inputs(p, row, own_column((piece & -siblings) + sibling));
    const float weight = (__popc(sibling & piece) % 2 == 0 ? factor : -factor) * layout.normalizer;
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) own.at[i] += weight * more.at[i];
  }
  if (p.steps.transform.rotation == BITROOF_ROTATION_CONVROT) {
    rotate_convrot<BITROOF_MAX_CONVROT_BLOCK>(own, layout.block, exchange);
  } else {
    rotate_hadamard<kLongestPiece>(own, layout.block, exchange);
  }
  return own;
}

BITROOF_DEVICE void store_codes(const Matrix& out, int64_t row, int col,
                                const CodeWords<kRunLength>& words) {
  char* start = static_cast<char*>(out.data) + offset_of(out, row, col);
  if (out.col_stride == 1 && col + kRunLength <= out.cols && is_aligned(start, kRunLength)) {
    *reinterpret_cast<uint2*>(start) = {words.at[0], words.at[1]};
    return;
  }
#pragma unroll
  for (int i = 0; i < kRunLength; ++i) {
    if (col + i < out.cols)
      start[i * out.col_stride] = static_cast<char>(words.at[i / 4] >> i % 4 * 8);
  }
}

template <Output kOutput>
__global__ void __launch_bounds__(kGeneralThreads)
    general_kernel(const __grid_constant__ Preparation p, const __grid_constant__ Layout layout,
                   const __grid_constant__ BuiltIn<kOutput> built_in) {
  // The next kernel waits for this one anyway; starting it now lets it set itself up.
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  if constexpr (kOutput == Output::kFloats) {
    const int64_t row = blockIdx.x / layout.pieces;
    const auto piece = static_cast<int>(blockIdx.x % layout.pieces);
    store_run(p.out, row, own_column(piece), bit_cast<Run>(transform_piece(p, layout, row, piece)));
  } else {
    const int64_t row = blockIdx.x;
    const int last = layout.pieces - 1;
    Encoder<kOutput> encoder{};
    encoder.prepare(p, built_in);
    RowSize<kOutput> size;
    float factor = 1;
#pragma unroll 1
    for (int turn = 0; turn <= 2 * last; ++turn) {
      const int piece = last - abs(last - turn);
      const Eight own = transform_piece(p, layout, row, piece, factor);
      if (turn <= last) size.add(own);
      if (turn == last) {
        const float total = size.of_block();
        if (factor == 1 && size.rescue(total) != 1) {
          factor = size.rescue(total);
          size = {};
          turn = -1;
          __syncthreads();
          continue;
        }
        encoder.start_row(p, row, total, 1 / factor);
      }
      if (turn >= last) store_codes(p.out, row, own_column(piece), encoder.encode(p, own));
    }
  }
}

}  // namespace

Entry& general_entry(Output output) {
  return *select_entry<kOutputCount>(static_cast<size_t>(output), []<class Index>(Index /*index*/) {
    return &entry_of<general_kernel<static_cast<Output>(Index::value)>>();
  });
}

}  // namespace bitroof::cuda::preparing
