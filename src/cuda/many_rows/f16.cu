#include "cuda/many_rows/float_product.cuh"

namespace bitroof::cuda::many_rows {

template Entry& find_entry<BITROOF_F16>(int instance, int shape);

}  // namespace bitroof::cuda::many_rows
