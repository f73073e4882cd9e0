#include "cuda/backend.h"

#include <array>

#include "cuda/kernels.h"

namespace bitroof::cuda {

const Backend& backend() {
  static constexpr std::array kKernels{
      Kernel{"cuda_gemv", schedule_gemv, run_gemv},
      Kernel{"cuda_few_rows", schedule_few_rows, run_few_rows},
#if defined(BITROOF_WITH_WGMMA)
      Kernel{"cuda_wgmma", schedule_wgmma, run_wgmma},
      Kernel{"cuda_wgmma_8bit", schedule_wgmma_8bit, run_wgmma},
#endif
      Kernel{"cuda_widened", schedule_widened, run_widened},
      Kernel{"cuda_general", schedule_general, run_general},
  };
  static constexpr Backend kBackend{kKernels,        describe,   prepare,
                                    prepare_cost_us, dequantize, align_codes};
  return kBackend;
}

}  // namespace bitroof::cuda
