// Butterflies over a run of values in each thread, where consecutive threads hold consecutive runs.
#pragma once

#include "cuda/pairs.cuh"

namespace bitroof::cuda::preparing {

template <int kLength>
struct alignas(16) Values {
  float at[kLength];
};

// For each value, the one in another thread whose index differs from it by the bit `stride`. Beyond
// a warp, they pass through `exchange`.
template <int kLength>
BITROOF_DEVICE Values<kLength> partners(const Values<kLength>& own, int stride, float* exchange) {
  Values<kLength> other;
  if (stride < kLength) {
#pragma unroll
    for (int i = 0; i < kLength; ++i) other.at[i] = own.at[i ^ stride];
  } else if (stride < kLength * kWarpSize) {
#pragma unroll
    for (int i = 0; i < kLength; ++i)
      other.at[i] = __shfl_xor_sync(kAllLanes, own.at[i], stride / kLength);
  } else {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kLength; ++i) exchange[i * blockDim.x + threadIdx.x] = own.at[i];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kLength; ++i)
      other.at[i] = exchange[i * blockDim.x + (threadIdx.x ^ stride / kLength)];
  }
  return other;
}

// Blocks of up to kLargest.
template <int kLargest, int kLength>
BITROOF_DEVICE void rotate_hadamard(Values<kLength>& own, int block, float* exchange = nullptr) {
#pragma unroll
  for (int stride = 1; stride < kLargest; stride *= 2) {
    if (stride >= block) break;
    if (stride < kLength) {
      // In place, or each stage that may be the last would end in moves between registers.
#pragma unroll
      for (int i = 0; i < kLength; ++i) {
        float& value = own.at[i];
        const float other = own.at[i ^ stride];
        value = (i & stride) == 0 ? value + other : fmaf(-2, value, other);
      }
      continue;
    }
    const Values<kLength> other = partners(own, stride, exchange);
    const float sign = (threadIdx.x & stride / kLength) != 0 ? -1.0F : 1.0F;
#pragma unroll
    for (int i = 0; i < kLength; ++i) own.at[i] = fmaf(sign, own.at[i], other.at[i]);
  }
}

// Of four values, value i becomes (a[i] + a[i ^ 1]) + (a[i ^ 2] - a[i ^ 3]).
template <int kLargest, int kLength>
BITROOF_DEVICE void rotate_convrot(Values<kLength>& own, int block, float* exchange = nullptr) {
#pragma unroll
  for (int stride = 1; stride < kLargest; stride *= 4) {
    if (stride >= block) break;
    Values<kLength> differences = partners(own, stride, exchange);
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
      const float neighbour = differences.at[i];
      // Within a thread, each pair then shares one sum and one difference.
      const bool mirrored = stride < kLength && (i & stride) != 0;
      differences.at[i] = mirrored ? -(neighbour - own.at[i]) : own.at[i] - neighbour;
      own.at[i] += neighbour;
    }
    const Values<kLength> far = partners(differences, 2 * stride, exchange);
#pragma unroll
    for (int i = 0; i < kLength; ++i) own.at[i] += far.at[i];
  }
}

}  // namespace bitroof::cuda::preparing
