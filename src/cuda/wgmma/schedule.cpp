// Schedules and launches the wgmma kernel.
#include "cuda/cost.h"
#include "cuda/kernels.h"
#include "cuda/wgmma/layout.h"
#include "cuda/wgmma/tensor_map.h"

namespace bitroof::cuda {
namespace wgmma {
namespace {

// Coordinates of boxes and tiles are 32-bit.
constexpr int64_t kMaxIndex = int64_t{1} << 27;

constexpr int64_t kMostParts = 64;

int product_threads(const Schedule& schedule) {
  return static_cast<int>(schedule.tile_n) / kGroupRows * kGroupThreads;
}

int block_threads(const Schedule& schedule) {
  return product_threads(schedule) + loader_threads(static_cast<int>(schedule.tile_m));
}

// How many blocks a processor has registers for.
int most_resident(const Schedule& schedule) {
  const auto tile_m = static_cast<int>(schedule.tile_m);
  return tile_m > 128 ? 1 : (max_groups(tile_m) + 1) * kGroupThreads / block_threads(schedule);
}

bool stores_directly(const Shape& shape, const Schedule& schedule) {
  return schedule.split == 1 && shape.stores_pairs;
}

// More parts of K than a cluster holds meet in scratch, and a second kernel adds them.
bool splits_through_scratch(const Schedule& schedule) {
  return schedule.split > Device::kLargestCluster;
}

int cluster_size(const Schedule& schedule) {
  return splits_through_scratch(schedule) ? 1 : schedule.split;
}

Layout make_layout(const Shape& shape, const Schedule& schedule) {
  constexpr int kBandRows = 2048;
  const Codes codes = shape.instance().codes;
  const auto tile_m = static_cast<int>(schedule.tile_m);
  const int columns = stage_columns(codes, tile_m);
  Layout layout{};
  layout.m_tiles = static_cast<uint32_t>(ceil_div(shape.m, schedule.tile_m));
  // Pairs of rows are stored together, and with many rows of x whole sectors should be.
  const int unit = tile_m <= 64 ? 2 : 16;
  layout.n_tiles = static_cast<uint32_t>(ceil_div(shape.n, schedule.tile_n));
  layout.m_shares = RowShares(shape.m, layout.m_tiles);
  layout.n_shares = RowShares(shape.n, layout.n_tiles, unit);
  layout.tile_n = static_cast<int>(schedule.tile_n);
  layout.band = static_cast<uint32_t>(kBandRows / tile_m);
  layout.clusters = layout.m_tiles * layout.n_tiles;
  layout.parts = schedule.split;
  layout.split = cluster_size(schedule);
  layout.part_rows = splits_through_scratch(schedule) ? static_cast<int>(shape.m) : 0;
  layout.by_parts = Divisor(schedule.split);
  layout.steps = ceil_div(static_cast<int>(shape.k), columns);
  layout.stages = schedule.stages;
  layout.code_bytes = columns * shape.bits / 8;
  layout.code_pitch =
      swizzle_bytes(codes, tile_m) != 0 ? layout.code_bytes : layout.code_bytes | 16;
  layout.stage_bytes = 2 * tile_m * columns + layout.tile_n * layout.code_pitch;
  layout.copied_bytes =
      2 * layout.m_shares.count(0) * columns + layout.n_shares.count(0) * layout.code_pitch;
  layout.stores_pairs = shape.stores_pairs && !splits_through_scratch(schedule);
  const int sum_bytes = stores_directly(shape, schedule)
                            ? 0
                            : round_up(tile_m / 8, layout.split) * product_threads(schedule) * 16;
  layout.barrier_offset =
      traits_of(codes).table_bytes + std::max(layout.stages * layout.stage_bytes, sum_bytes);
  layout.shared_bytes =
      layout.barrier_offset + 8 * (2 * layout.stages + product_threads(schedule) / 32);
  return layout;
}

Load load_for(const Schedule& schedule, const Layout& layout, const Device& device,
              int shared_bytes) {
  return load_of(device, int64_t{layout.clusters} * layout.parts / layout.split, layout.split,
                 shared_bytes, most_resident(schedule));
}

// Enough stages to keep memory busy, and no more: a deep ring delays its own first stage. They give
// way to a further resident block while three are left.
int choose_stages(const Shape& shape, Schedule schedule, const Device& device) {
  schedule.stages = 1;
  const Layout layout = make_layout(shape, schedule);
  const int together = load_for(schedule, layout, device, 0).together;
  const int wanted = layout.code_bytes >= 128 && together * layout.tile_n == kGroupRows ? 6 : 4;
  const int spare = traits_of(shape.instance().codes).table_bytes + 256 + kReservedSharedBytes;
  for (int resident = together;; --resident) {
    const int fitting = (device.processor_shared_bytes / resident - spare) / layout.stage_bytes;
    if (fitting >= 3 || resident == 1) return std::min(wanted, fitting);
  }
}

double cost_us(const Shape& shape, const Device& device, const Schedule& schedule,
               const Layout& layout, Load load) {
  const int span = shape.instance().span;
  const auto tile_m = static_cast<int>(schedule.tile_m);
  const double columns = stage_columns(shape.instance().codes, tile_m);
  // Cycles that one column of one warpgroup's rows takes from each unit.
  const double issue =
      0.5 * decode_cost(shape) + (span == 0 ? 0 : 0.67 + 41.0 / span) + 124 / columns;
  const double tensor = tile_m / 32.0;
  const double shared_memory = 0.98 * tensor + 0.25 * shape.bits + (table_kib(shape) > 0 ? 0.2 : 0);
  const double latency = 1.3 * issue + 0.33 * tensor + 0.9;
  const double groups = load.together * (layout.tile_n / double{kGroupRows});
  const double column_cycles =
      soft_max({groups * issue, groups * shared_memory, latency}) * (schedule.stages < 3 ? 1.3 : 1);

  const double waves = static_cast<double>(load.in_all) / load.together;
  const double own_columns = ceil_div(layout.steps, layout.parts) * columns;
  // Blocks that share a processor each fetch their own copy of every stage.
  const double crowding = load.together > 1 && layout.m_tiles > 1 ? 1.1 : 1;
  const double busy_us = waves * own_columns * column_cycles * crowding / device.cycles_per_us;
  const double column_bytes =
      2.0 * layout.m_shares.count(0) + layout.n_shares.count(0) * shape.bytes_per_weight;
  const double l2_us =
      static_cast<double>(load.in_all) * own_columns * column_bytes / (58 * device.cycles_per_us);
  const double sums = groups * tile_m / 128;
  // A later wave of clusters must wait until a whole cluster's processors are free.
  const double finish_us = layout.split == 1 ? waves * 0.28 * sums
                                             : waves * (0.4 + (tile_m > 128 ? 1.5 : 1.1) * sums) +
                                                   2.1 * (std::ceil(waves) - 1);
  const double scratch_us =
      splits_through_scratch(schedule)
          ? 3 + 4 * static_cast<double>(schedule.scratch_bytes) / device.bytes_per_us
          : 0;
  return 2.3 + 0.02 * table_kib(shape) * load.together + finish_us + scratch_us +
         soft_max({1.02 * memory_us(shape, device), busy_us, l2_us});
}

std::optional<Schedule> estimate(const Shape& shape, const Device& device, int tile_m, int tile_n,
                                 int split) {
  const int64_t tiles = ceil_div<int64_t>(shape.m, tile_m) * ceil_div<int64_t>(shape.n, tile_n);
  // The narrowest tile is for filling the device. Beyond that it reads x too often, and a tall one
  // has a processor to itself, whose tensor cores it cannot keep busy.
  const bool too_narrow =
      tile_n == kGroupRows && shape.n > tile_n &&
      (tile_m > 128 || (tile_m > 64 ? 2 * split : 1) * tiles > 2 * device.processors);
  Schedule schedule{.variant = shape.line, .tile_m = tile_m, .tile_n = tile_n, .split = split};
  if (tiles > kMaxIndex || too_narrow ||
      device.clusters[0][static_cast<size_t>(cluster_size(schedule) - 1)] == 0) {
    return std::nullopt;
  }
  if (splits_through_scratch(schedule)) schedule.scratch_bytes = 4 * split * shape.m * shape.n;
  schedule.stages = choose_stages(shape, schedule, device);
  const Layout layout = make_layout(shape, schedule);
  if (schedule.stages < 2 || layout.shared_bytes > device.block_shared_bytes ||
      split > layout.steps)
    return std::nullopt;
  const Load load = load_for(schedule, layout, device, layout.shared_bytes);
  schedule.resident = load.together;
  // A block that has a processor to itself stays, so that its ring never runs dry.
  const bool stays = stores_directly(shape, schedule) && load.together == 1;
  schedule.blocks = stays ? std::min<int64_t>(tiles, device.processors) : tiles * split;
  schedule.cost_us = cost_us(shape, device, schedule, layout, load);
  return schedule;
}

std::optional<Schedule> search(const Shape& shape, const Device& device) {
  std::optional<Schedule> best;
  for (const int tile_m : kTileHeights) {
    if (!has_tile(shape.instance(), tile_m) || (tile_m < 128 && 8 * tile_m <= shape.m)) continue;
    for (int groups = 1; groups <= max_groups(tile_m); ++groups) {
      const int64_t tiles =
          ceil_div<int64_t>(shape.m, tile_m) * ceil_div<int64_t>(shape.n, groups * kGroupRows);
      const auto consider = [&](int64_t split) {
        const auto schedule =
            estimate(shape, device, tile_m, groups * kGroupRows, static_cast<int>(split));
        if (schedule) keep_cheaper(best, *schedule);
      };
      const int64_t most_useful = int64_t{Device::kMostResident} * device.processors / tiles;
      for (int split = 1; split <= std::clamp<int64_t>(most_useful, 1, Device::kLargestCluster);
           ++split)
        consider(split);
      const int64_t filling = std::min(device.processors / tiles, kMostParts);
      if (shape.has_scratch && filling > Device::kLargestCluster) consider(filling);
    }
    if (tile_m >= shape.m) break;
  }
  return best;
}

}  // namespace
}  // namespace wgmma

std::optional<Schedule> schedule_wgmma(const Problem& p, const Device& device,
                                       int64_t scratch_limit) {
  auto shape = shape_of(p);
  if (!shape || !device.has_wgmma || shape->m > wgmma::kMaxIndex || has_overlapping_rows(p.x) ||
      std::max(2 * p.x.row_stride, p.w.row_stride_bits / 8) > kMaxMapPitch) {
    return std::nullopt;
  }
  shape->has_scratch = true;
  const auto best = remembered<wgmma::search>(*shape, device);
  if (!best || best->scratch_bytes <= scratch_limit) return best;
  shape->has_scratch = false;
  return remembered<wgmma::search>(*shape, device);
}

Status run_wgmma(const Problem& p, const Schedule& schedule, const Device& device,
                 const Context& context) {
  using namespace wgmma;
  const Shape shape = shape_of(p, schedule.variant);
  const auto tile_m = static_cast<int>(schedule.tile_m);
  Layout layout = make_layout(shape, schedule);
  layout.factors = factor_layout(p.w);
  if (stores_directly(shape, schedule))
    layout.clusters = std::min(layout.clusters, static_cast<uint32_t>(schedule.blocks));
  const DeviceScope scope(context.device);
  BITROOF_TRY(scope.status());
  // That keeps memory pages open on a long stream, but delays the first stage of a short one.
  const bool fetches_ahead = layout.code_bytes >= 128 && layout.split == 1;
  CUtensorMap x_map;
  CUtensorMap code_map;
  BITROOF_TRY(encode_map({p.x.data, 2, shape.m, shape.k, 2 * p.x.row_stride,
                          layout.m_shares.count(0), kBoxColumns, 2 * kBoxColumns},
                         x_map));
  BITROOF_TRY(encode_map({p.w.codes, 1, shape.n, ceil_div<int64_t>(shape.k * shape.bits, 8),
                          p.w.row_stride_bits / 8, layout.n_shares.count(0), layout.code_pitch,
                          swizzle_bytes(shape.instance().codes, tile_m), fetches_ahead},
                         code_map));
  Entry& entry = p.x.dtype == BITROOF_BF16 ? find_entry<BITROOF_BF16>(shape.line, tile_m)
                                           : find_entry<BITROOF_F16>(shape.line, tile_m);
  const LaunchShape grid{int64_t{layout.clusters} * layout.parts, block_threads(schedule),
                         layout.shared_bytes, layout.split, schedule.resident};
  if (!splits_through_scratch(schedule))
    return launch(entry, grid, device, context, p, layout, x_map, code_map);

  const Problem parts{
      p.w, p.x, {context.scratch, BITROOF_F32, layout.parts * shape.m, shape.n, shape.n, 1}, {}};
  BITROOF_TRY(launch(entry, grid, device, context, parts, layout, x_map, code_map));
  return add_parts(p, static_cast<const float*>(context.scratch), layout.parts, device, context);
}

}  // namespace bitroof::cuda
