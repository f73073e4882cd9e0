#include "cuda/few_rows/kernel.cuh"

namespace bitroof::cuda::few_rows {

template Entry& find_entry<BITROOF_BF16>(int instance, int tile_m);

}  // namespace bitroof::cuda::few_rows
