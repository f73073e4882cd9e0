#include "cuda/tiled/kernel.cuh"

namespace bitroof::cuda::tiled {

template Entry& find_entry<BITROOF_BF16>(Tiles tiles, int tile_m);

}  // namespace bitroof::cuda::tiled
