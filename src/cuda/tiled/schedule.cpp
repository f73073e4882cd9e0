// Schedules and launches the tiled kernel.
#include "cuda/cost.h"
#include "cuda/kernels.h"
#include "cuda/tiled/kernels.h"
#include "cuda/tiled/layout.h"

namespace bitroof::cuda {
namespace tiled {
namespace {

// A table whose 64 values for a warp can be copied as they are.
bool has_input_type_and_runs(const Matrix& table, const Matrix& x) {
  return table.dtype == x.dtype && table.row_stride == 1 && is_aligned(table.data, 16) &&
         (table.cols == 1 || table.col_stride % 8 == 0);
}

// Nothing, if the kernel cannot read the operands in place.
std::optional<Tiles> find_tiles(const Weight& w, const Matrix& x) {
  const bool is_marlin = w.layout == BITROOF_LAYOUT_MARLIN;
  if ((!is_marlin && w.layout != BITROOF_LAYOUT_AWQ) || w.n % kWarpRows != 0 ||
      !is_aligned(w.codes, 16) || !has_aligned_rows(x, 16)) {
    return std::nullopt;
  }
  if (w.code_type == BITROOF_CODE_E4M3 && !is_grouped(w) && !has_shift(w))
    return Tiles::kMarlinE4m3;
  if (w.code_type != BITROOF_CODE_UNSIGNED || w.bits != 4 || w.shift_is_zero_point != 0 ||
      w.scale.group_rows != 1 || w.scale.group_cols % kChunk != 0 ||
      (is_marlin && !is_grouped(w)) || !has_input_type_and_runs(w.scale.values, x) ||
      (has_shift(w) && !has_input_type_and_runs(w.shift.values, x))) {
    return std::nullopt;
  }
  return is_marlin ? Tiles::kMarlinInt4 : Tiles::kAwq;
}

// Shape::line holds the kind of tiles.
Layout make_layout(const Shape& shape, const Schedule& schedule) {
  const auto rows_m = static_cast<int>(std::min(shape.m, schedule.tile_m));
  Layout layout{};
  layout.tile_n = static_cast<int>(schedule.tile_n);
  const int k_warps = schedule.warps * kWarpRows / layout.tile_n;
  layout.m_tiles = static_cast<uint32_t>(ceil_div(shape.m, schedule.tile_m));
  layout.n_tiles = static_cast<uint32_t>(ceil_div(shape.n, schedule.tile_n));
  layout.k_warps_log2 = std::countr_zero(static_cast<unsigned>(k_warps));
  layout.split = schedule.split;
  layout.share = ceil_div(layout.tile_n / 4, layout.split);
  layout.steps = ceil_div(static_cast<int>(shape.k), k_warps * kChunk);
  layout.stages = schedule.stages;
  layout.x_offset = schedule.warps * chunk_bytes(static_cast<Tiles>(shape.line));
  // Odd multiples of 16 bytes put eight rows in different banks.
  layout.x_pitch = 2 * k_warps * kChunk + 16;
  layout.stage_bytes = layout.x_offset + rows_m * layout.x_pitch;
  layout.sum_pitch = 4 * layout.tile_n + 16;
  layout.factor_offset =
      std::max(std::min(layout.stages, ceil_div(layout.steps, layout.split)) * layout.stage_bytes,
               k_warps * std::min(static_cast<int>(schedule.tile_m), kPassRows) * layout.sum_pitch);
  layout.inbox_offset = layout.factor_offset + 8 * layout.tile_n + 16;
  layout.shared_bytes =
      layout.inbox_offset + (layout.split > 1 ? 16 * layout.split * rows_m * layout.share : 0);
  return layout;
}

double cost_us(const Shape& shape, const Device& device, const Schedule& schedule,
               const Layout& layout, Load load) {
  const auto tile_m = static_cast<double>(schedule.tile_m);
  const auto rows_m = static_cast<double>(std::min(shape.m, schedule.tile_m));
  const double chunk_cycles = 13 * tile_m + 250;
  const double step_cycles =
      std::max(ceil_div(schedule.warps * load.together, 4) * chunk_cycles, 700.0);
  const double waves = static_cast<double>(load.in_all) / load.together;
  const double issue_us =
      waves * ceil_div(layout.steps, schedule.split) * step_cycles / device.cycles_per_us;
  const double l2_us = static_cast<double>(load.in_all) * ceil_div(layout.steps, schedule.split) *
                       layout.stage_bytes / (22 * device.cycles_per_us);
  return 2 +
         waves * (0.5 + 0.03 * rows_m +
                  (schedule.split > 1 ? 0.3 + 1e-4 * rows_m * layout.tile_n : 0)) +
         (schedule.stages < 3 ? 1.3 : 1) * soft_max({memory_us(shape, device), issue_us, l2_us});
}

// Completes a schedule, unless it does not fit.
std::optional<Schedule> estimate(const Shape& shape, const Device& device, Schedule schedule) {
  const Layout layout = make_layout(shape, schedule);
  const int64_t tiles = ceil_div(shape.m, schedule.tile_m) * layout.n_tiles;
  schedule.blocks = tiles * schedule.split;
  if (device.clusters[0][static_cast<size_t>(schedule.split - 1)] == 0 ||
      layout.shared_bytes > device.block_shared_bytes || schedule.split > layout.steps ||
      schedule.blocks >= 1 << 30) {
    return std::nullopt;
  }
  const int most_resident =
      resident_blocks(static_cast<int>(schedule.tile_m)) * kMaxWarps / schedule.warps;
  const Load load = load_of(device, tiles, schedule.split, layout.shared_bytes, most_resident);
  schedule.resident = load.together;
  schedule.cost_us = cost_us(shape, device, schedule, layout, load);
  return schedule;
}

std::optional<Schedule> search(const Shape& shape, const Device& device) {
  std::optional<Schedule> best;
  const auto tallest = static_cast<int64_t>(
      std::bit_ceil(static_cast<uint64_t>(std::clamp<int64_t>(shape.m, 8, 64))));
  for (int n_warps = 1; n_warps <= kMaxWarps; ++n_warps) {
    const auto k_warps =
        static_cast<int>(std::bit_floor(static_cast<unsigned>(kMaxWarps / n_warps)));
    for (int split = 1; split <= Device::kLargestCluster; ++split) {
      for (int stages = kMaxStages - 1; stages >= 2; --stages) {
        const auto schedule = estimate(shape, device,
                                       {.variant = shape.line,
                                        .tile_m = tallest,
                                        .tile_n = int64_t{n_warps} * kWarpRows,
                                        .split = split,
                                        .stages = stages,
                                        .warps = n_warps * k_warps});
        if (schedule) keep_cheaper(best, *schedule);
      }
    }
  }
  return best;
}

}  // namespace
}  // namespace tiled

std::optional<Schedule> schedule_tiled(const Problem& p, const Device& device,
                                       int64_t /*scratch_limit*/) {
  if (!has_tensor_cores(device, p.x.dtype)) return std::nullopt;
  const auto tiles = tiled::find_tiles(p.w, p.x);
  if (!tiles) return std::nullopt;
  return remembered<tiled::search>(shape_of(p, static_cast<int>(*tiles)), device);
}

Status run_tiled(const Problem& p, const Schedule& schedule, const Device& device,
                 const Context& context) {
  using namespace tiled;
  Layout layout = make_layout(shape_of(p, schedule.variant), schedule);
  layout.stores_runs = p.y.dtype == p.x.dtype && has_aligned_rows(p.y, 8);
  layout.by_group = Divisor(p.w.scale.group_cols);
  layout.by_split = Divisor(layout.split);
  layout.by_share = Divisor(layout.share);
  layout.by_runs = Divisor(layout.tile_n / 4);
  const auto tiles = static_cast<Tiles>(schedule.variant);
  const auto tile_m = static_cast<int>(schedule.tile_m);
  Entry& entry = p.x.dtype == BITROOF_BF16 ? find_entry<BITROOF_BF16>(tiles, tile_m)
                                           : find_entry<BITROOF_F16>(tiles, tile_m);
  const int64_t blocks = int64_t{layout.m_tiles} * layout.n_tiles * schedule.split;
  return launch(
      entry, {blocks, 32 * schedule.warps, layout.shared_bytes, schedule.split, schedule.resident},
      device, context, p, layout);
}

}  // namespace bitroof::cuda
