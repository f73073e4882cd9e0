// Schedules and launches the few-row kernel.
#include <bit>

#include "cuda/cost.h"
#include "cuda/few_rows/layout.h"
#include "cuda/kernels.h"
#include "cuda/parts.h"

namespace bitroof::cuda {
namespace few_rows {
namespace {

// Without clusters, or beyond their size, the parts of K meet in scratch.
int cluster_size(const Schedule& schedule) {
  return schedule.scratch_bytes > 0 ? 1 : schedule.split;
}

int64_t count_n_tiles(const Shape& shape, const Schedule& schedule, const Device& device) {
  const int64_t tiles = ceil_div(shape.n, schedule.tile_n);
  if (shape.m > schedule.tile_m || schedule.split > 2) return tiles;
  // Shorter tiles can give every processor the same number of blocks.
  const int64_t round = schedule.scratch_bytes > 0
                            ? ceil_div(device.processors, schedule.split)
                            : device.clusters[0][static_cast<size_t>(schedule.split - 1)];
  if (2 * tiles <= round) return tiles;
  return std::min(round_up(tiles, round), shape.n);
}

CopyLayout make_copy_layout(int row_bytes, int pitch, int threads_per_row) {
  return {row_bytes, pitch, std::countr_zero(static_cast<unsigned>(threads_per_row)),
          kThreads / threads_per_row * pitch, 0};
}

Layout make_layout(const Shape& shape, const Schedule& schedule, const Device& device) {
  const Codes codes = shape.instance().codes;
  const auto tile_n = static_cast<int>(schedule.tile_n);
  const int k_warps = std::max(kWarps * kWarpRows / tile_n, 1);
  const int columns = k_warps * chunk_columns(codes);
  const auto rows_m = static_cast<int>(std::min(shape.m, schedule.tile_m));
  const int split = cluster_size(schedule);
  Layout layout{};
  layout.m_tiles = static_cast<uint32_t>(ceil_div(shape.m, schedule.tile_m));
  layout.n_tiles = static_cast<uint32_t>(count_n_tiles(shape, schedule, device));
  layout.shares = RowShares(shape.n, layout.n_tiles);
  layout.k_warps_log2 = std::countr_zero(static_cast<unsigned>(k_warps));
  layout.parts_log2 = std::countr_zero(static_cast<unsigned>(schedule.split));
  layout.split_log2 = split == 1 ? 0 : layout.parts_log2;
  layout.part_rows = split < schedule.split ? static_cast<int>(shape.m) : 0;
  layout.steps = ceil_div(static_cast<int>(shape.k), columns);
  layout.stages = schedule.stages;
  const int code_bytes = columns * shape.bits / 8;
  // Odd multiples of 16 bytes put eight rows in different banks.
  layout.codes = make_copy_layout(code_bytes, code_bytes | 16, 4 * k_warps);
  layout.x = make_copy_layout(
      2 * columns, 2 * columns + (reads_whole_words(shape.instance()) ? 64 : 16), columns / 8);
  layout.x_offset = tile_n * layout.codes.pitch;
  layout.stage_bytes = layout.x_offset + rows_m * layout.x.pitch;
  layout.ring_offset = used_table_bytes(codes, shape.bits);
  const int ring_end =
      layout.ring_offset +
      std::min(layout.stages, ceil_div(layout.steps, schedule.split)) * layout.stage_bytes;
  layout.sum_offset = split == 1 ? layout.ring_offset : ring_end + 16;  // after the barrier
  layout.sum_pitch = 4 * (tile_n / split + 4);
  layout.shared_bytes =
      std::max(ring_end, layout.sum_offset + k_warps * split * rows_m * layout.sum_pitch);
  return layout;
}

double cost_us(const Shape& shape, const Device& device, const Schedule& schedule,
               const Layout& layout, Load load) {
  const double chunk = chunk_columns(shape.instance().codes);
  const double spans = spans_per_chunk(shape.instance());
  const double eighths = static_cast<double>(schedule.tile_m) / 8;
  const auto rows_m = static_cast<double>(std::min(shape.m, schedule.tile_m));
  const double step_cycles = chunk * (1.4 * decode_cost(shape) + eighths) +
                             spans * (47 + 118 * eighths) + 0.016 * rows_m * layout.x.pitch + 530;
  const double block_cycles = ceil_div(layout.steps, schedule.split) * step_cycles +
                              42 * table_kib(shape) + 82 * rows_m + 3100;
  // A lone block, or a ring with no spare stage, leaves latency uncovered.
  const double stalls = (load.together == 1 ? 1.3 : 1) * (schedule.stages < kMaxStages ? 1.3 : 1);
  // So does a block that is left to run alone at the end.
  const double blocks =
      static_cast<double>(load.in_all) + (load.in_all % load.together != 0 ? 0.6 : 0);
  const double issue_us = blocks * block_cycles * stalls / device.cycles_per_us;
  // Each of four schedulers has two of a block's warps, and groups take a third product for Σx.
  const double products = 2 * chunk / 16 * eighths * (spans > 0 ? 3 : 2);
  const double tensor_us = static_cast<double>(load.in_all) *
                           ceil_div(layout.steps, schedule.split) * products * device.mma_cycles /
                           device.cycles_per_us;
  const double l2_bytes =
      layout.m_tiles * (shape.weights() * shape.bytes_per_weight +
                        2 * rows_m * static_cast<double>(shape.k) * layout.n_tiles);
  const double l2_us = l2_bytes / (19.4 * device.processors * device.cycles_per_us);
  return 0.8 + add_parts_us(schedule.scratch_bytes, device) +
         soft_max({1.1 * memory_us(shape, device), issue_us, l2_us, tensor_us});
}

std::optional<Schedule> estimate(const Shape& shape, const Device& device, int tile_n, int split) {
  Schedule schedule{.variant = shape.line,
                    .tile_m = shape.m <= 8 ? 8 : 16,
                    .tile_n = tile_n,
                    .split = split,
                    .stages = kMaxStages};
  if (split > Device::kLargestCluster || device.clusters[0][static_cast<size_t>(split - 1)] == 0) {
    schedule.scratch_bytes = part_bytes(shape, split);
    if (!shape.has_scratch || schedule.scratch_bytes > kMostPartBytes) return std::nullopt;
  }
  Layout layout = make_layout(shape, schedule, device);
  if (layout.shared_bytes > device.block_shared_bytes) {
    schedule.stages = 2;
    layout = make_layout(shape, schedule, device);
  }
  const int64_t tiles = ceil_div(shape.m, schedule.tile_m) * layout.n_tiles;
  if (layout.shared_bytes > device.block_shared_bytes || layout.codes.row_bytes % 16 != 0 ||
      split > layout.steps || tiles * split > INT32_MAX) {
    return std::nullopt;
  }
  const Load load = load_of(device, tiles * split / cluster_size(schedule), cluster_size(schedule),
                            layout.shared_bytes,
                            resident_blocks(shape.instance(), static_cast<int>(schedule.tile_m),
                                            device.architecture == 90));
  schedule.resident = load.together;
  schedule.cost_us = cost_us(shape, device, schedule, layout, load);
  return schedule;
}

std::optional<Schedule> search(const Shape& shape, const Device& device) {
  std::optional<Schedule> best;
  for (const int tile_n : {32, 64, 128}) {
    for (const int split : {1, 2, 4, 8, 16, 32, 64})
      keep_cheaper(best, estimate(shape, device, tile_n, split));
  }
  return best;
}

}  // namespace
}  // namespace few_rows

std::optional<Schedule> schedule_few_rows(const Problem& p, const Device& device,
                                          int64_t scratch_limit) {
  const auto shape = shape_of(p);
  if (!shape || !has_tensor_cores(device, p.x.dtype)) return std::nullopt;
  // The wgmma kernel is quicker wherever a cluster has too few blocks.
  if (device.has_wgmma) return remembered<few_rows::search>(*shape, device);
  return remembered_within<few_rows::search>(*shape, device, scratch_limit);
}

Status run_few_rows(const Problem& p, const Schedule& schedule, const Device& device,
                    const Context& context) {
  using namespace few_rows;
  const Shape shape = shape_of(p, schedule.variant);
  Layout layout = make_layout(shape, schedule, device);
  layout.factors = factor_layout(p.w);
  layout.codes.source_stride =
      (kThreads >> layout.codes.threads_per_row_log2) * (p.w.row_stride_bits / 8);
  layout.x.source_stride = (kThreads >> layout.x.threads_per_row_log2) * 2 * p.x.row_stride;
  const auto tile_m = static_cast<int>(schedule.tile_m);
  Entry& entry = p.x.dtype == BITROOF_BF16 ? find_entry<BITROOF_BF16>(shape.line, tile_m)
                                           : find_entry<BITROOF_F16>(shape.line, tile_m);
  const int64_t blocks = int64_t{layout.m_tiles} * layout.n_tiles * schedule.split;
  const LaunchShape grid{blocks, kThreads, layout.shared_bytes, cluster_size(schedule),
                         schedule.resident};
  return run_in_parts(p, schedule.split / grid.cluster, device, context, [&](const Problem& part) {
    return launch(entry, grid, device, context, part, layout);
  });
}

}  // namespace bitroof::cuda
