// Splitting K without clusters: each part's sums go to scratch, and a second kernel adds them.
#pragma once

#include "cuda/cost.h"
#include "cuda/kernels.h"

namespace bitroof::cuda {

// Any more, and the tiles alone would fill a GPU.
inline constexpr int64_t kMostPartBytes = int64_t{32} << 20;

inline int64_t part_bytes(const Shape& shape, int parts) {
  return std::min(shape.m * shape.n, kMostPartBytes) * parts * dtype_bytes(BITROOF_F32);
}

inline double add_parts_us(int64_t bytes, const Device& device) {
  return bytes == 0 ? 0 : 2.1 + 1.1 * static_cast<double>(bytes) / device.bytes_per_us;
}

// The best schedule, or if its scratch is over the limit, the best without any.
template <std::optional<Schedule> (*kSearch)(const Shape&, const Device&)>
std::optional<Schedule> remembered_within(Shape shape, const Device& device,
                                          int64_t scratch_limit) {
  shape.has_scratch = true;
  const auto best = remembered<kSearch>(shape, device);
  if (!best || best->scratch_bytes <= scratch_limit) return best;
  shape.has_scratch = false;
  return remembered<kSearch>(shape, device);
}

// With several parts, `launch_product` gets a y at the start of scratch, with M rows for each.
template <class Launch>
Status run_in_parts(const Problem& p, int count, const Device& device, const Context& context,
                    Launch launch_product) {
  if (count == 1) return launch_product(p);
  Problem parts = p;
  parts.y = {context.scratch, BITROOF_F32, count * p.y.rows, p.y.cols, p.y.cols, 1};
  parts.bias = {};
  BITROOF_TRY(launch_product(parts));
  return add_parts(p, static_cast<const float*>(context.scratch), count, device, context);
}

}  // namespace bitroof::cuda
