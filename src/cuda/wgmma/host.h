// What scheduling and launching the wgmma kernels share: the meaning of a Schedule.
#pragma once

#include "cuda/cost.h"
#include "cuda/wgmma/layout.h"

namespace bitroof::cuda::wgmma {

inline Variant variant_of(const Shape& shape, int64_t tile_m) {
  const auto rows = static_cast<int>(tile_m);
  return shape.quantized ? variant_of(shape.byte_codes(), rows)
                         : variant_of(shape.instance().codes, rows);
}

inline int groups_of(const Schedule& schedule) {
  return static_cast<int>(schedule.tile_n) / kGroupRows;
}

inline int block_threads(const Shape& shape, const Schedule& schedule) {
  return groups_of(schedule) * kGroupThreads + variant_of(shape, schedule.tile_m).loader_threads();
}

inline bool stores_directly(const Shape& shape, const Schedule& schedule) {
  return schedule.split == 1 && shape.stores_pairs;
}

// More parts of K than a cluster holds meet in scratch, and a second kernel adds them.
inline bool splits_through_scratch(const Schedule& schedule) {
  return schedule.split > Device::kLargestCluster;
}

inline int cluster_size(const Schedule& schedule) {
  if (schedule.paired) return 2;
  return splits_through_scratch(schedule) ? 1 : schedule.split;
}

// Scratch holds the sums of x's rows, and then the parts.
inline int64_t row_sum_bytes(const Shape& shape) {
  return shape.has_row_sums ? round_up(4 * shape.m, kScratchAlignment) : 0;
}

// With a cluster for every tile.
Layout make_layout(const Shape& shape, const Schedule& schedule);

}  // namespace bitroof::cuda::wgmma
