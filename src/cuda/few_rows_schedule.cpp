// Schedules and launches the few-row kernel.
#include "cuda/few_rows.h"

#include <algorithm>
#include <bit>

#include "cuda/kernels.h"

namespace bitroof::cuda {
int g_prefetch = 0;
int g_early = 1;
namespace few_rows {
namespace {

Layout make_layout(const Problem& p, const Instance& instance, const Schedule& schedule, const Device& device) {
  const auto tile_n = static_cast<int>(schedule.tile_n);
  const int k_warps = kWarps * kWarpRows / tile_n;
  const int columns = k_warps * chunk_columns(instance.codes);
  const auto rows_m = static_cast<int>(std::min(p.x.rows, schedule.tile_m));
  Layout layout{};
  layout.m_tiles = static_cast<uint32_t>(ceil_div(p.x.rows, schedule.tile_m));
  // Shorter tiles can give every processor the same number of blocks.
  int64_t n_tiles = ceil_div(p.w.n, schedule.tile_n);
  const int64_t round = device.clusters[static_cast<size_t>(schedule.split)];
  if (layout.m_tiles == 1 && n_tiles > round / 2) n_tiles = std::min(round_up(n_tiles, round), p.w.n);
  layout.n_tiles = static_cast<uint32_t>(n_tiles);
  layout.shares = RowShares(p.w.n, n_tiles);
  layout.k_warps_log2 = std::countr_zero(static_cast<unsigned>(k_warps));
  layout.split_log2 = std::countr_zero(static_cast<unsigned>(schedule.split));
  layout.steps = ceil_div(static_cast<int>(p.w.k), columns * schedule.split);
  layout.stages = schedule.stages;
  layout.code_bytes = columns * p.w.bits / 8;
  // Odd multiples of 16 bytes put eight rows in different banks.
  layout.code_pitch = layout.code_bytes | 16;
  layout.x_pitch = 2 * columns + (reads_whole_words(instance.codes) ? 64 : 16);
  layout.x_offset = tile_n * layout.code_pitch;
  layout.stage_bytes = layout.x_offset + rows_m * layout.x_pitch;
  layout.sum_offset = traits_of(instance.codes).table_bytes +
                      std::min(layout.stages, layout.steps) * layout.stage_bytes + 16;
  layout.sum_pitch = 4 * (tile_n / schedule.split + 4);
  layout.shared_bytes = layout.sum_offset + k_warps * schedule.split * rows_m * layout.sum_pitch;
  layout.factors = factor_layout(p.w);
  return layout;
}

}  // namespace
}  // namespace few_rows

std::optional<Schedule> schedule_few_rows(const Problem& p, const Device& device,
                                          int64_t /*scratch_limit*/) {
  const auto line = find_instance(p.w, p.x);
  if (!line || (p.x.dtype == BITROOF_BF16 && device.architecture < 80)) return std::nullopt;
  const Instance& instance = kInstances[static_cast<size_t>(*line)];
  Schedule schedule;
  schedule.tile_m = p.x.rows <= 8 ? 8 : 16;
  schedule.tile_n = p.x.rows <= 4 ? 32 : 64;
  schedule.stages = 4;
  schedule.cost_us = p.x.rows <= 16 ? 1 : 3;
  while (few_rows::make_layout(p, instance, schedule, device).shared_bytes > device.block_shared_bytes) {
    --schedule.stages;
  }
  return schedule;
}

Status run_few_rows(const Problem& p, const Schedule& schedule, const Device& device,
                    const Context& context) {
  using namespace few_rows;
  const int line = find_instance(p.w, p.x).value_or(0);
  const Layout layout = make_layout(p, kInstances[static_cast<size_t>(line)], schedule, device);
  const auto tile_m = static_cast<int>(schedule.tile_m);
  Entry& entry = p.x.dtype == BITROOF_BF16 ? find_entry<BITROOF_BF16>(line, tile_m)
                                           : find_entry<BITROOF_F16>(line, tile_m);
  const int64_t blocks = int64_t{layout.m_tiles} * layout.n_tiles * schedule.split;
  return launch(entry, {blocks, kThreads, layout.shared_bytes, schedule.split}, device, context,
                {&p, &layout});
}

}  // namespace bitroof::cuda
