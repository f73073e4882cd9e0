// Schedules and launches the many-row kernel.
#include "cuda/many_rows/layout.h"
#include "cuda/parts.h"

namespace bitroof::cuda {
namespace many_rows {
namespace {

// Rows of x, and tiles times parts, are 32-bit. So are the bytes from one row to the next.
constexpr int64_t kMaxIndex = int64_t{1} << 27;
constexpr int64_t kMaxPitch = UINT32_MAX;

constexpr int kMostParts = 64;

int table_bytes(const Shape& shape) {
  return shape.quantized ? shape.traits().table_bytes
                         : used_table_bytes(shape.instance().codes, shape.bits);
}

int shared_bytes(const Shape& shape, const TileShape& tile) {
  return table_bytes(shape) +
         tile.stages * tile.stage_bytes(8 * shape.x_bytes(), shape.traits().bits);
}

bool has_integer_sums(const Shape& shape) {
  return shape.quantized && !shape.dense && !is_fp8(shape.byte_codes());
}

int64_t part_columns(const Shape& shape, int parts) {
  const auto pieces = ceil_div<int64_t>(shape.k, kPartColumns);
  return std::min(ceil_div<int64_t>(pieces, parts) * kPartColumns, shape.k);
}

bool sums_can_wrap(const Shape& shape, int parts) {
  return has_integer_sums(shape) && part_columns(shape, parts) > kMostIntegerColumns;
}

int64_t count_items(const Shape& shape, const TileShape& tile, int parts) {
  return ceil_div<int64_t>(shape.m, tile.m) * ceil_div<int64_t>(shape.n, tile.n) * parts;
}

double cost_us(const Shape& shape, const Device& device, const TileShape& tile,
               const Schedule& schedule, Load load) {
  constexpr double kCopyLatency = 1140;
  const int warps = tile.threads() / 32;
  const double units = tile.columns / 32.0;
  const double mma_cycles = has_integer_sums(shape) ? device.int8_mma_cycles : device.mma_cycles;
  const bool grouped = !shape.quantized && shape.instance().span != 0;
  const double scaling = grouped ? 1.5 + 45.0 / shape.instance().span : 0;
  // Cycles that one warp takes for one step. Other instructions do not overlap an H100's mma.sync.
  const double products = units * tile.warp_m * tile.warp_n / 128 * shape.x_bytes() * mma_cycles;
  const double decoding = units * tile.warp_n * (1.2 * decode_cost(shape) + scaling);
  const double copying = 0.02 * tile.stage_bytes(8 * shape.x_bytes(), shape.bits) / warps;
  // The tallest warps read x from shared memory most.
  const double stalls = tile.warp_m == 128 && !shape.quantized ? 1.08 : 1;
  const double step = (products + decoding + copying + 73) * stalls;

  const auto columns = static_cast<double>(part_columns(shape, schedule.split));
  const auto wave_cycles = [&](int64_t blocks) {
    const double together = static_cast<double>(blocks * warps) / 4;  // on each scheduler
    return std::ceil(columns / tile.columns) *
               soft_max({together * step, 1.05 * step, kCopyLatency / (tile.stages - 1)}) +
           0.59 * together * tile.warp_m * tile.warp_n;
  };
  const int64_t full_waves = load.in_all / load.together;
  const int64_t last_blocks = load.in_all % load.together;
  const double busy_cycles = static_cast<double>(full_waves) * wave_cycles(load.together) +
                             (last_blocks > 0 ? wave_cycles(last_blocks) : 0);
  const double column_bytes =
      static_cast<double>(shape.x_bytes() * std::min<int64_t>(tile.m, shape.m)) +
      tile.n * shape.bytes_per_weight;
  const double l2_cycles = static_cast<double>(load.in_all) * columns * column_bytes / 54;
  return 2.2 + add_parts_us(schedule.scratch_bytes, device) +
         soft_max({1.3 * memory_us(shape, device), busy_cycles / device.cycles_per_us,
                   l2_cycles / device.cycles_per_us});
}

// `schedule` has its variant, split and resident blocks.
std::optional<Schedule> estimate(const Shape& shape, const Device& device, Schedule schedule) {
  const TileShape& tile = kTileShapes[static_cast<size_t>(schedule.variant)];
  const int64_t items = count_items(shape, tile, schedule.split);
  schedule.tile_m = tile.m;
  schedule.tile_n = tile.n;
  schedule.scratch_bytes = schedule.split == 1 ? 0 : part_bytes(shape, schedule.split);
  // What a lone block cannot have, the driver keeps for each block.
  const int reserved = device.processor_shared_bytes - device.block_shared_bytes;
  const int room = device.processor_shared_bytes / schedule.resident - reserved;
  if (shared_bytes(shape, tile) > room || (tile.needs_async_copies() && device.architecture < 80) ||
      items > kMaxIndex || schedule.scratch_bytes > kMostPartBytes ||
      sums_can_wrap(shape, schedule.split)) {
    return std::nullopt;
  }
  const Load load = load_of(device, items, 1, 0, schedule.resident);
  schedule.resident = load.together;
  schedule.blocks = std::min(items, int64_t{load.together} * device.processors);
  schedule.cost_us = cost_us(shape, device, tile, schedule, load);
  return schedule;
}

bool has_tile(const Shape& shape, int tile) {
  if (shape.dense) return has_dense_tile(tile);
  return shape.quantized ? many_rows::has_tile(shape.byte_codes(), tile)
                         : many_rows::has_tile(shape.instance(), tile);
}

std::optional<Schedule> search(const Shape& shape, const Device& device) {
  const int64_t most_parts =
      shape.has_scratch ? std::min<int64_t>(ceil_div<int64_t>(shape.k, kPartColumns), kMostParts)
                        : 1;
  std::optional<Schedule> best;
  for (int variant = 0; variant < std::ssize(kTileShapes); ++variant) {
    if (!has_tile(shape, variant)) continue;
    const TileShape& tile = kTileShapes[static_cast<size_t>(variant)];
    for (int split = 1; split <= most_parts; ++split) {
      for (int resident = 1; resident <= tile.resident; ++resident) {
        const Schedule wanted{.variant = variant, .split = split, .resident = resident};
        keep_cheaper(best, estimate(shape, device, wanted));
      }
      if (count_items(shape, tile, split) > 4 * device.processors && !sums_can_wrap(shape, split)) {
        break;
      }
    }
  }
  return best;
}

Layout make_layout(const Problem& p, const Schedule& schedule) {
  Layout layout{};
  layout.m_tiles = static_cast<uint32_t>(ceil_div(p.x.rows, schedule.tile_m));
  layout.n_tiles = static_cast<uint32_t>(ceil_div(p.w.n, schedule.tile_n));
  // The blocks that run together read least when they cover as many bytes of x as of W.
  const double aspect = static_cast<double>(schedule.tile_n * p.w.bits) /
                        static_cast<double>(schedule.tile_m * 8 * dtype_bytes(p.x.dtype));
  const double together = static_cast<double>(schedule.blocks) / schedule.split;
  layout.band = static_cast<uint32_t>(std::ceil(std::sqrt(together * aspect)));
  layout.parts = schedule.split;
  layout.part_rows = schedule.split > 1 ? static_cast<int>(p.x.rows) : 0;
  layout.by_parts = Divisor(schedule.split);
  const bool usual_dtype = is_quantized(p.x) || p.y.dtype == p.x.dtype || p.y.dtype == BITROOF_F32;
  layout.stores_runs =
      usual_dtype && p.w.n % 4 == 0 && has_aligned_rows(p.y, 4 * dtype_bytes(p.y.dtype));
  layout.factors = factor_layout(p.w);
  return layout;
}

// How the kernel sees a product with a dense weight.
Problem in_bytes(Problem p) {
  p.w.bits = 8;
  p.w.k *= 2;
  p.x.row_stride *= 2;
  return p;
}

std::optional<Shape> dense_shape_of(const Problem& p) {
  if (!has_aligned_rows(p.x, 16)) return std::nullopt;
  Shape shape = shape_of(in_bytes(p), static_cast<int>(ByteCodes::kInt8));
  shape.quantized = shape.dense = true;
  return shape;
}

std::optional<Shape> find_shape(const Problem& p, const Device& device) {
  if (p.w.bits == kDenseBits) return dense_shape_of(p);
  if (!is_quantized(p.x)) return has_tensor_cores(device, p.x.dtype) ? shape_of(p) : std::nullopt;
  return p.x.dtype == BITROOF_I8 || device.has_fp8_mma ? quantized_shape_of(p) : std::nullopt;
}

// They follow the parts in scratch.
int64_t row_sum_bytes(const Shape& shape) {
  return shape.has_row_sums ? shape.m * dtype_bytes(BITROOF_F32) : 0;
}

Entry& entry_for(const Shape& shape, int32_t x_dtype, int tile) {
  if (shape.dense) return find_dense_entry(x_dtype, tile);
  if (shape.quantized) return find_entry(shape.byte_codes(), tile);
  return x_dtype == BITROOF_BF16 ? find_entry<BITROOF_BF16>(shape.line, tile)
                                 : find_entry<BITROOF_F16>(shape.line, tile);
}

}  // namespace
}  // namespace many_rows

std::optional<Schedule> schedule_many_rows(const Problem& p, const Device& device,
                                           int64_t scratch_limit) {
  using namespace many_rows;
  const auto shape = find_shape(p, device);
  if (!shape || scratch_limit < row_sum_bytes(*shape) || shape->m > kMaxIndex ||
      std::max(p.x.row_stride * dtype_bytes(p.x.dtype), p.w.row_stride_bits / 8) > kMaxPitch) {
    return std::nullopt;
  }
  auto schedule = remembered_within<search>(*shape, device, scratch_limit - row_sum_bytes(*shape));
  if (!schedule) return std::nullopt;
  schedule->scratch_bytes += row_sum_bytes(*shape);
  // Beside wgmma, this kernel is for what that one declines.
  if (device.has_wgmma) schedule->cost_us *= 2;
  return schedule;
}

Status run_many_rows(const Problem& p, const Schedule& schedule, const Device& device,
                     const Context& context) {
  using namespace many_rows;
  const Shape shape = find_shape(p, device).value_or(Shape{});
  const TileShape& tile = kTileShapes[static_cast<size_t>(schedule.variant)];
  float* row_sums = nullptr;
  if (shape.has_row_sums) {
    row_sums = static_cast<float*>(context.scratch) +
               (schedule.split == 1 ? 0 : schedule.split * shape.m * shape.n);
    BITROOF_TRY(sum_rows(p.x, row_sums, device, context));
  }
  return run_in_parts(p, schedule.split, device, context, [&](const Problem& parts) {
    Layout layout = make_layout(parts, schedule);
    layout.pieces = ceil_div(static_cast<int>(shape.k), kPartColumns);
    layout.stage_offset = table_bytes(shape);
    layout.row_sums = row_sums;
    const LaunchShape grid{count_items(shape, tile, schedule.split), tile.threads(),
                           shared_bytes(shape, tile), 1, schedule.resident};
    return launch(entry_for(shape, p.x.dtype, schedule.variant), grid, device, context,
                  shape.dense ? in_bytes(parts) : parts, layout);
  });
}

}  // namespace bitroof::cuda
