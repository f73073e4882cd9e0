// Replaces src/cuda/ptx_hopper.cuh for kernels that name it only where there are clusters.
#pragma once

#include "cuda/ptx.cuh"

namespace bitroof::cuda::ptx {

void send(uint32_t address, int rank, uint32_t barrier, float4 values);

}  // namespace bitroof::cuda::ptx
