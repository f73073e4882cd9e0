#include "plan/table.h"

#include "cpu/backend.h"
#if defined(BITROOF_WITH_CUDA)
#include "cuda/backend.h"
#endif

namespace bitroof {

const Backend* find_backend(bitroof_backend backend) {
#if defined(BITROOF_WITH_CUDA)
  if (backend == BITROOF_CUDA) return &cuda::backend();
#endif
  return backend == BITROOF_CPU ? &cpu::backend() : nullptr;
}

const Kernel* kernel_at(int32_t index) {
  auto row = static_cast<size_t>(index);
  for (const bitroof_backend name : {BITROOF_CPU, BITROOF_CUDA}) {
    const Backend* backend = find_backend(name);
    if (backend == nullptr) continue;
    if (row < backend->kernels.size()) return &backend->kernels[row];
    row -= backend->kernels.size();
  }
  return nullptr;
}

}  // namespace bitroof
