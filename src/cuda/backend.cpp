#include "cuda/backend.h"

#include <array>

#include "cuda/kernels.h"
#include "cuda/tiled/kernels.h"

namespace bitroof::cuda {

const Backend& backend() {
  static constexpr std::array kKernels{
      Kernel{"cuda_gemv", schedule_gemv, run_gemv},
      Kernel{"cuda_few_rows", schedule_few_rows, run_few_rows},
      Kernel{"cuda_many_rows", schedule_many_rows, run_many_rows},
#if defined(BITROOF_WITH_WGMMA)
      Kernel{"cuda_wgmma", schedule_wgmma, run_wgmma},
      Kernel{"cuda_wgmma_8bit", schedule_wgmma_8bit, run_wgmma, true, true},
#endif
      Kernel{"cuda_widened", schedule_widened, run_widened},
      Kernel{"cuda_folded", schedule_folded, run_folded},
      Kernel{"cuda_expanded", schedule_expanded, run_expanded},
      Kernel{"cuda_fma", schedule_fma, run_fma},
      Kernel{"cuda_general", schedule_general, run_general},
      Kernel{"tiled_cuda", schedule_tiled, run_tiled, false},
#if defined(BITROOF_WITH_WGMMA)
      Kernel{"tiled_wgmma_cuda", schedule_tiled_wgmma, run_wgmma, false},
#endif
      Kernel{"any_layout_cuda", schedule_any_layout, run_any_layout, false},
  };
  static constexpr Backend kBackend{kKernels,        describe,   prepare,
                                    prepare_cost_us, dequantize, kSlabCopier};
  return kBackend;
}

}  // namespace bitroof::cuda
