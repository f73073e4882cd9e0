#include "cuda/wgmma/kernel.cuh"

namespace bitroof::cuda::wgmma {

template Entry& find_entry<BITROOF_BF16>(int instance, int tile_m);

}  // namespace bitroof::cuda::wgmma
