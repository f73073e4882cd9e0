// GPUs described without the hardware.
#pragma once

#include <stdexcept>

#include "cuda/architectures.h"

namespace bitroof::test {

inline Device described_gpu(int architecture, int processors, double terabytes_per_second) {
  Device device;
  device.backend = BITROOF_CUDA;
  device.processors = processors;
  device.architecture = 90;
  device.has_wgmma = device.has_fp8_mma = true;
  device.block_shared_bytes = device.processor_shared_bytes = 1 << 20;
  device.bytes_per_us = terabytes_per_second * 1e6;
  device.cycles_per_us = 1800;
  for (int resident = 1; auto& row : device.clusters) {
    for (int size = 1; int& clusters : row) clusters = resident * processors / size++;
    ++resident;
  }
  cuda::describe_tensor_cores(architecture, device);
  if (cuda::restrict_to(architecture, device) != BITROOF_OK) throw std::runtime_error(last_error());
  return device;
}

}  // namespace bitroof::test
