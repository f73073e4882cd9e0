// Schedules the wgmma kernels.
#include "cuda/kernels.h"
#include "cuda/tiled/hopper.h"
#include "cuda/tiled/kernels.h"
#include "cuda/wgmma/host.h"
#include "cuda/wgmma/tensor_map.h"

namespace bitroof::cuda {
namespace wgmma {
namespace {

// Coordinates of boxes and tiles are 32-bit.
constexpr int64_t kMaxIndex = int64_t{1} << 27;

constexpr int64_t kMostParts = 64;

// How many blocks a processor has registers for.
int most_resident(const Shape& shape, const Schedule& schedule) {
  const Variant variant = variant_of(shape, schedule.tile_m);
  if (variant.moves_registers() || schedule.paired) return 1;
  return (variant.max_groups() + 1) * kGroupThreads / block_threads(shape, schedule);
}

Load load_for(const Shape& shape, const Schedule& schedule, const Layout& layout,
              const Device& device, int shared_bytes) {
  return load_of(device, int64_t{layout.clusters} * layout.parts / layout.split,
                 cluster_size(schedule), shared_bytes, most_resident(shape, schedule));
}

bool can_stay(const Shape& shape, const Schedule& schedule) {
  return shape.quantized ||
         wgmma::can_stay(shape.instance().span, static_cast<int>(schedule.tile_m));
}

// Enough stages to keep memory busy, and no more: a deep ring delays its own first stage. They give
// way to a further resident block while three are left.
int choose_stages(const Shape& shape, Schedule schedule, const Device& device) {
  schedule.stages = 1;
  const Layout layout = make_layout(shape, schedule);
  const int together = load_for(shape, schedule, layout, device, 0).together;
  const int wanted = layout.code_bytes >= 128 && together * layout.tile_n == kGroupRows ? 6 : 4;
  const int spare = shape.traits().table_bytes + layout.barrier_offset - layout.factor_offset +
                    256 + kReservedSharedBytes;
  for (int resident = together;; --resident) {
    const int fitting = (device.processor_shared_bytes / resident - spare) / layout.stage_bytes;
    if (fitting >= 3 || resident == 1) return std::min(wanted, fitting);
  }
}

// What the ring leaves of a processor's shared memory.
int choose_buffered_rows(const Shape& shape, const Device& device, const Schedule& schedule) {
  if (schedule.tile_m < kTallTile || !shape.stores_eights) return 0;
  const int spare = device.block_shared_bytes - make_layout(shape, schedule).shared_bytes;
  const int boxes = spare / (groups_of(schedule) * kStoredRows * kBoxBytes);
  return std::min(boxes * kStoredRows, static_cast<int>(schedule.tile_m));
}

// Cycles for one column of a block's tile, with `groups` warpgroups on the processor. Each unit's
// share of one warpgroup's column adds up over the warpgroups; its latency does not.
double column_cycles(const Shape& shape, const Variant& variant, double groups) {
  const double tensor = variant.tile_m * variant.x_bytes / 64.0;
  if (shape.quantized) {
    const double promotion = is_fp8(shape.byte_codes()) ? 1 : 0;
    const double issue = 0.71 * decode_cost(shape) + 1.25;
    return soft_max({groups * issue, groups * (tensor + 0.40),
                     1.60 * decode_cost(shape) + (1.19 + 0.97 * promotion) * tensor + 0.90});
  }
  const int span = shape.instance().span;
  const double issue =
      0.5 * decode_cost(shape) + (span == 0 ? 0 : 0.67 + 41.0 / span) + 124.0 / variant.columns;
  const double shared_memory = 0.98 * tensor + 0.25 * shape.bits + (table_kib(shape) > 0 ? 0.2 : 0);
  return soft_max({groups * issue, groups * shared_memory, 1.3 * issue + 0.33 * tensor + 0.9});
}

double cost_us(const Shape& shape, const Device& device, const Schedule& schedule,
               const Layout& layout, Load load) {
  const Variant variant = variant_of(shape, schedule.tile_m);
  const int tile_m = variant.tile_m;
  const double groups = load.together * (layout.tile_n / double{kGroupRows});
  const double cycles = column_cycles(shape, variant, groups) * (schedule.stages < 3 ? 1.3 : 1);

  const double waves = static_cast<double>(load.in_all) / load.together;
  const double own_columns = ceil_div(layout.steps, layout.parts) * variant.columns;
  // Blocks that share a processor each fetch their own copy of every stage.
  const double crowding = load.together > 1 && layout.m_tiles > 1 ? 1.1 : 1;
  const double busy_us = waves * own_columns * cycles * crowding / device.cycles_per_us;
  const double column_bytes = variant.x_bytes * layout.m_shares.count(0) +
                              layout.n_shares.count(0) * shape.bytes_per_weight;
  const double l2_us =
      static_cast<double>(load.in_all) * own_columns * column_bytes / (58 * device.cycles_per_us);
  const double sums = groups * tile_m / 128;
  // A later wave of clusters must wait until a whole cluster's processors are free.
  const double finish_us = layout.split == 1 ? waves * (shape.quantized ? 0.6 : 0.28) * sums
                                             : waves * (0.4 + (tile_m > 128 ? 1.5 : 1.1) * sums) +
                                                   2.1 * (std::ceil(waves) - 1);
  const bool restarts = layout.split == 1 && load.together == 1 && !can_stay(shape, schedule);
  const double restart_us = restarts ? 1.5 * (waves - 1) : 0;
  const double scratch_us =
      splits_through_scratch(schedule)
          ? 3 + 4 * static_cast<double>(schedule.scratch_bytes) / device.bytes_per_us
          : 0;
  // Sharing x does not speed a stage up, but saves power, which limits long products.
  const double saving = schedule.paired ? 0.97 : 1;
  return 2.3 + 0.02 * table_kib(shape) * load.together + finish_us + restart_us + scratch_us +
         saving * soft_max({1.02 * memory_us(shape, device), busy_us, l2_us});
}

}  // namespace

std::optional<Schedule> estimate(const Shape& shape, const Device& device, Schedule schedule) {
  const int64_t tiles = ceil_div(shape.m, schedule.tile_m) * ceil_div(shape.n, schedule.tile_n);
  // The narrowest tile is for filling the device. Beyond that it reads x too often, and a tall one
  // has a processor to itself, whose tensor cores it cannot keep busy.
  const bool too_narrow =
      schedule.tile_n == kGroupRows && shape.n > schedule.tile_n &&
      (schedule.tile_m > 128 ||
       (schedule.tile_m > 64 ? 2 * schedule.split : 1) * tiles > 2 * device.processors);
  const int room = device.clusters[0][static_cast<size_t>(cluster_size(schedule) - 1)];
  if (tiles > kMaxIndex || too_narrow || room == 0 || (shape.has_lora && schedule.split > 1))
    return std::nullopt;
  schedule.scratch_bytes = row_sum_bytes(shape);
  if (splits_through_scratch(schedule))
    schedule.scratch_bytes += 4 * schedule.split * shape.m * shape.n;
  if (schedule.stages == 0) schedule.stages = choose_stages(shape, schedule, device);
  const Layout layout = make_layout(shape, schedule);
  const int64_t part_columns = int64_t{ceil_div(layout.steps, layout.parts)} * kPromotionColumns;
  const bool may_wrap =
      shape.quantized && !is_fp8(shape.byte_codes()) && part_columns > kMostIntegerColumns;
  if (schedule.stages < 2 || layout.shared_bytes > device.block_shared_bytes ||
      schedule.split > layout.steps || may_wrap)
    return std::nullopt;
  const Load load = load_for(shape, schedule, layout, device, layout.shared_bytes);
  schedule.resident = load.together;
  // A block that has a processor to itself stays, so that its ring never runs dry.
  const bool stays =
      stores_directly(shape, schedule) && load.together == 1 && can_stay(shape, schedule);
  schedule.blocks =
      stays ? std::min<int64_t>(layout.clusters, room) << layout.paired : tiles * schedule.split;
  if (stays) schedule.buffered_rows = choose_buffered_rows(shape, device, schedule);
  schedule.cost_us = cost_us(shape, device, schedule, layout, load);
  return schedule;
}

namespace {

void search_tile(const Shape& shape, const Device& device, Schedule schedule,
                 std::optional<Schedule>& best) {
  const int64_t tiles = ceil_div(shape.m, schedule.tile_m) * ceil_div(shape.n, schedule.tile_n);
  const auto consider = [&](int64_t split) {
    schedule.split = static_cast<int>(split);
    keep_cheaper(best, estimate(shape, device, schedule));
  };
  const int64_t most_useful =
      std::max(int64_t{Device::kMostResident} * device.processors / tiles,
               shape.quantized ? 1 + shape.k / (kMostIntegerColumns - kPromotionColumns) : 1);
  for (int split = 1; split <= std::min<int64_t>(most_useful, Device::kLargestCluster); ++split)
    consider(split);
  const int64_t filling = std::min(device.processors / tiles, kMostParts);
  if (shape.has_scratch && filling > Device::kLargestCluster) consider(filling);
  schedule.paired = true;
  if (schedule.tile_m >= kTallTile && shape.stores_pairs && shape.n > schedule.tile_n &&
      tiles > device.processors)
    consider(1);
}

std::optional<Schedule> search(const Shape& shape, const Device& device) {
  std::optional<Schedule> best;
  for (const int tile_m : kTileHeights) {
    const bool exists =
        shape.quantized ? has_tile(shape.byte_codes(), tile_m) : has_tile(shape.instance(), tile_m);
    if (shape.in_tiles && !tiled::has_wgmma_tile(tile_m)) continue;
    if (shape.has_lora && tile_m < kTallTile) continue;
    if (!exists || (tile_m < 128 && 8 * tile_m <= shape.m)) continue;
    for (int groups = 1; groups <= variant_of(shape, tile_m).max_groups(); ++groups) {
      search_tile(shape, device,
                  {.variant = shape.line, .tile_m = tile_m, .tile_n = groups * kGroupRows}, best);
    }
    if (tile_m >= shape.m) break;
  }
  return best;
}

bool can_read_lora(const Problem& p) {
  const Matrix& hidden = p.lora_hidden;
  return p.y.dtype != BITROOF_F32 && hidden.cols % 2 == 0 && has_aligned_rows(p.lora_up, 4) &&
         has_aligned_rows(hidden, 16) && !has_overlapping_rows(hidden) &&
         2 * hidden.row_stride <= kMaxMapPitch;
}

std::optional<Schedule> schedule(const Problem& p, std::optional<Shape> shape, const Device& device,
                                 int64_t scratch_limit) {
  if (!shape || !device.has_wgmma || shape->m > kMaxIndex || has_overlapping_rows(p.x) ||
      std::max({2 * p.x.row_stride, 2 * p.y.row_stride, p.w.row_stride_bits / 8}) > kMaxMapPitch ||
      row_sum_bytes(*shape) > scratch_limit) {
    return std::nullopt;
  }
  shape->has_scratch = true;
  const auto best = remembered<search>(*shape, device);
  if (!best || best->scratch_bytes <= scratch_limit) return best;
  shape->has_scratch = false;
  return remembered<search>(*shape, device);
}

}  // namespace
}  // namespace wgmma

std::optional<Schedule> schedule_wgmma(const Problem& p, const Device& device,
                                       int64_t scratch_limit) {
  return wgmma::schedule(p, shape_of(p), device, scratch_limit);
}

std::optional<Schedule> schedule_tiled_wgmma(const Problem& p, const Device& device,
                                             int64_t scratch_limit) {
  const auto shape = shape_of(p);
  if (!shape || !tiled::suits_wgmma(p.w, shape->instance())) return std::nullopt;
  return wgmma::schedule(p, shape, device, scratch_limit);
}

std::optional<Schedule> schedule_wgmma_8bit(const Problem& p, const Device& device,
                                            int64_t scratch_limit) {
  auto shape = quantized_shape_of(p);
  const auto plain = wgmma::schedule(p, shape, device, scratch_limit);
  if (!shape || !plain || !has_lora(p)) return plain;
  if (!wgmma::can_read_lora(p)) return std::nullopt;
  shape->has_lora = true;
  const auto fused = wgmma::schedule(p, shape, device, scratch_limit);
  // Only tall tiles add it. The caller's own product would read and write y once more.
  const double separate_us = 3 + 4 * static_cast<double>(shape->m * shape->n) / device.bytes_per_us;
  return fused && fused->cost_us < plain->cost_us + separate_us ? fused : std::nullopt;
}

}  // namespace bitroof::cuda
