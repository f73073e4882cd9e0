#include "cuda/wgmma/host.h"

namespace bitroof::cuda::wgmma {
namespace {

void lay_out_tiles(const Shape& shape, const Schedule& schedule, Layout& layout) {
  constexpr int kBandBytes = 4096;  // of each column of x
  const auto tile_m = static_cast<int>(schedule.tile_m);
  layout.paired = schedule.paired ? 1 : 0;
  layout.buffered_rows = shape.stores_eights ? schedule.buffered_rows : 0;
  layout.m_tiles = static_cast<uint32_t>(ceil_div(shape.m, schedule.tile_m));
  layout.n_tiles = static_cast<uint32_t>(ceil_div(shape.n, schedule.tile_n << layout.paired));
  // Pairs of rows are stored together, and with many rows of x whole sectors or boxes should be.
  const int least_unit = tile_m <= 64 ? 2 : 16;
  const bool in_boxes = layout.buffered_rows > 0 || schedule.paired;
  layout.m_shares = RowShares(shape.m, layout.m_tiles, in_boxes ? kStoredRows : 1);
  layout.n_shares = RowShares(shape.n, layout.n_tiles << layout.paired,
                              in_boxes || shape.in_tiles ? kGroupRows : least_unit);
  const int rows = layout.m_shares.count(0);
  layout.x_box_rows = schedule.paired ? ceil_div(rows, 16) * 8 : rows;
  layout.tile_n = static_cast<int>(schedule.tile_n);
  layout.band = static_cast<uint32_t>(kBandBytes / shape.x_bytes() / tile_m);
  layout.clusters = layout.m_tiles * layout.n_tiles;
  layout.parts = schedule.split;
  layout.split = schedule.paired ? 1 : cluster_size(schedule);
  layout.part_rows = splits_through_scratch(schedule) ? static_cast<int>(shape.m) : 0;
  layout.by_parts = Divisor(schedule.split);
  layout.stores_pairs = shape.stores_pairs && !splits_through_scratch(schedule);
}

void lay_out_shared_memory(const Shape& shape, const Schedule& schedule, Layout& layout) {
  const Variant variant = variant_of(shape, schedule.tile_m);
  const int groups = groups_of(schedule);
  layout.steps = ceil_div(static_cast<int>(shape.k), variant.columns);
  layout.stages = schedule.stages;
  layout.code_bytes = variant.columns * shape.bits / 8;
  layout.code_pitch = variant.swizzle_bytes() != 0 ? layout.code_bytes : layout.code_bytes | 16;
  layout.stage_bytes = variant.x_stage_bytes() + layout.tile_n * layout.code_pitch;
  layout.copied_bytes = (layout.x_box_rows << layout.paired) * variant.columns * variant.x_bytes +
                        layout.n_shares.count(0) * layout.code_pitch;
  const int sum_bytes =
      stores_directly(shape, schedule)
          ? 0
          : round_up(variant.tile_m / 8, layout.split) * groups * kGroupThreads * 16;
  layout.buffer_offset =
      variant.codes.table_bytes + std::max(layout.stages * layout.stage_bytes, sum_bytes);
  layout.factor_offset = layout.buffer_offset + groups * layout.buffered_rows * kBoxBytes;
  const int plain_factors = 16 + 4 * variant.tile_m + 8 * layout.tile_n;
  const int shift_factors = shape.has_row_sums ? 4 * (variant.tile_m + layout.tile_n) : 0;
  layout.barrier_offset =
      layout.factor_offset + (shape.quantized ? plain_factors + shift_factors : 0);
  layout.shared_bytes =
      layout.barrier_offset + 8 * (2 * layout.stages + groups * kGroupThreads / 32 + 2);
}

}  // namespace

Layout make_layout(const Shape& shape, const Schedule& schedule) {
  Layout layout{};
  lay_out_tiles(shape, schedule, layout);
  lay_out_shared_memory(shape, schedule, layout);
  return layout;
}

}  // namespace bitroof::cuda::wgmma
