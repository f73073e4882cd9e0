// Schedules and launches the tiled kernel.
#include "cuda/parts.h"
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
  layout.parts = schedule.split;
  layout.split = schedule.scratch_bytes > 0 ? 1 : schedule.split;
  layout.part_rows = schedule.scratch_bytes > 0 ? static_cast<int>(shape.m) : 0;
  layout.share = ceil_div(layout.tile_n / 4, layout.split);
  layout.steps = ceil_div(static_cast<int>(shape.k), k_warps * kChunk);
  layout.stages = schedule.stages;
  layout.x_offset = schedule.warps * chunk_bytes(static_cast<Tiles>(shape.line));
  // Odd multiples of 16 bytes put eight rows in different banks.
  layout.x_pitch = 2 * k_warps * kChunk + 16;
  layout.stage_bytes = layout.x_offset + rows_m * layout.x_pitch;
  layout.sum_pitch = 4 * layout.tile_n + 16;
  layout.factor_offset =
      std::max(std::min(layout.stages, ceil_div(layout.steps, layout.parts)) * layout.stage_bytes,
               k_warps * std::min(static_cast<int>(schedule.tile_m), kPassRows) * layout.sum_pitch);
  layout.inbox_offset = layout.factor_offset + 8 * layout.tile_n + 16;
  layout.shared_bytes =
      layout.inbox_offset + (layout.split > 1 ? 16 * layout.split * rows_m * layout.share : 0);
  return layout;
}

double cost_us(const Shape& shape, const Device& device, const Schedule& schedule,
               const Layout& layout, Load load) {
  const auto rows_m = static_cast<double>(std::min(shape.m, schedule.tile_m));
  const double warps = schedule.warps * load.together;
  // A warp's decoding hardly overlaps its products, of which a chunk has two for each row of x.
  const double chunk_cycles = static_cast<double>(schedule.tile_m) * (2 * device.mma_cycles + 7) +
                              (shape.bits == 4 ? 213 : 0);
  const double step_cycles =
      std::ceil(warps / 4) * chunk_cycles + (schedule.stages < kMaxStages ? 970 : 810);
  const double waves = static_cast<double>(load.in_all) / load.together;
  const double steps = waves * ceil_div(layout.steps, layout.parts);
  const double issue_us = steps * step_cycles / device.cycles_per_us;
  const double l2_us = steps * load.together * layout.stage_bytes / (26 * device.cycles_per_us);
  const double exchanged = layout.split > 1 ? layout.tile_n * load.together : 0;
  const double finish_us = waves * rows_m * (0.0035 * warps + 7.7e-5 * exchanged);
  return 2 + 0.6 * std::ceil(waves) + finish_us +
         soft_max({1.07 * memory_us(shape, device), issue_us, l2_us});
}

// Completes a schedule, unless it does not fit.
std::optional<Schedule> estimate(const Shape& shape, const Device& device, Schedule schedule) {
  if (device.clusters[0][static_cast<size_t>(schedule.split - 1)] == 0) {
    schedule.scratch_bytes = part_bytes(shape, schedule.split);
    if (!shape.has_scratch || schedule.scratch_bytes > kMostPartBytes) return std::nullopt;
  }
  const Layout layout = make_layout(shape, schedule);
  schedule.blocks = ceil_div(shape.m, schedule.tile_m) * layout.n_tiles * layout.parts;
  if (layout.shared_bytes > device.block_shared_bytes || layout.parts > layout.steps ||
      schedule.blocks >= 1 << 30) {
    return std::nullopt;
  }
  const int most_resident =
      resident_blocks(static_cast<int>(schedule.tile_m)) * kMaxWarps / schedule.warps;
  const Load load = load_of(device, schedule.blocks / layout.split, layout.split,
                            layout.shared_bytes, most_resident);
  schedule.resident = load.together;
  schedule.cost_us =
      cost_us(shape, device, schedule, layout, load) + add_parts_us(schedule.scratch_bytes, device);
  return schedule;
}

void search_tile(const Shape& shape, const Device& device, Schedule schedule,
                 std::optional<Schedule>& best) {
  for (schedule.split = 1; schedule.split <= Device::kLargestCluster; ++schedule.split) {
    // A shorter ring only where the usual one does not fit.
    std::optional<Schedule> fitting;
    for (schedule.stages = kMaxStages; !fitting && schedule.stages >= 2; --schedule.stages)
      fitting = estimate(shape, device, schedule);
    keep_cheaper(best, fitting);
  }
}

std::optional<Schedule> search(const Shape& shape, const Device& device) {
  std::optional<Schedule> best;
  const int tallest = tallest_tile(static_cast<Tiles>(shape.line));
  for (int tile_m = 8; tile_m <= tallest && (tile_m == 8 || tile_m < 2 * shape.m); tile_m *= 2) {
    if (tile_m < 32 && 2 * tile_m < shape.m) continue;
    for (int n_warps = 1; n_warps <= kMaxWarps; ++n_warps) {
      for (int warps = n_warps; warps <= kMaxWarps; warps *= 2) {
        if (warps < 4) continue;
        search_tile(shape, device,
                    {.variant = shape.line,
                     .tile_m = tile_m,
                     .tile_n = n_warps * kWarpRows,
                     .warps = warps},
                    best);
      }
    }
  }
  return best;
}

}  // namespace
}  // namespace tiled

std::optional<Schedule> schedule_tiled(const Problem& p, const Device& device,
                                       int64_t scratch_limit) {
  if (!has_tensor_cores(device, p.x.dtype)) return std::nullopt;
  const auto tiles = tiled::find_tiles(p.w, p.x);
  if (!tiles) return std::nullopt;
  return remembered_within<tiled::search>(shape_of(p, static_cast<int>(*tiles)), device,
                                          scratch_limit);
}

Status run_tiled(const Problem& p, const Schedule& schedule, const Device& device,
                 const Context& context) {
  using namespace tiled;
  Layout layout = make_layout(shape_of(p, schedule.variant), schedule);
  layout.by_group = Divisor(p.w.scale.group_cols);
  layout.by_parts = Divisor(layout.parts);
  layout.by_share = Divisor(layout.share);
  layout.by_runs = Divisor(layout.tile_n / 4);
  const auto tiles = static_cast<Tiles>(schedule.variant);
  const auto tile_m = static_cast<int>(schedule.tile_m);
  Entry& entry = p.x.dtype == BITROOF_BF16 ? find_entry<BITROOF_BF16>(tiles, tile_m)
                                           : find_entry<BITROOF_F16>(tiles, tile_m);
  const LaunchShape grid{int64_t{layout.m_tiles} * layout.n_tiles * layout.parts,
                         32 * schedule.warps, layout.shared_bytes, layout.split, schedule.resident};
  return run_in_parts(p, layout.parts / layout.split, device, context, [&](const Problem& part) {
    const Matrix& y = part.y;
    layout.stores_runs = (y.dtype == p.x.dtype || y.dtype == BITROOF_F32) &&
                         has_aligned_rows(y, 4 * dtype_bytes(y.dtype));
    return launch(entry, grid, device, context, part, layout);
  });
}

}  // namespace bitroof::cuda
