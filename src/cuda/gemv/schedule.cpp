// Schedules and launches the matrix-vector kernel.
#include "cuda/cost.h"
#include "cuda/gemv/layout.h"
#include "cuda/kernels.h"

namespace bitroof::cuda {
namespace gemv {
namespace {

int items_per_tile(const Shape& shape) {
  return ceil_div(static_cast<int>(shape.k), item_columns(shape.instance()));
}

int items_per_block(const Shape& shape, int64_t blocks) {
  return static_cast<int>(ceil_div(ceil_div(shape.n, blocks), int64_t{kTileRows})) *
         items_per_tile(shape);
}

int shared_bytes(const Shape& shape, int64_t blocks) {
  return traits_of(shape.instance().codes).table_bytes +
         items_per_block(shape, blocks) * kItemSumBytes;
}

// Nothing, if the block has too few warps to finish its tiles, or too many sums to hold.
std::optional<Schedule> estimate(const Shape& shape, const Device& device, int64_t blocks,
                                 int warps) {
  if (blocks > shape.n || ceil_div(shape.n, blocks) > warps * kTileRows) return std::nullopt;
  const int shared = shared_bytes(shape, blocks);
  if (shared > device.block_shared_bytes) return std::nullopt;
  const Load load = load_of(device, blocks, 1, shared, kResidentWarps / warps);
  const int items = items_per_block(shape, blocks);
  const double item_cycles = 0.24 * item_columns(shape.instance()) * decode_cost(shape) +
                             64 * spans_per_chunk(shape.instance());
  const double block_cycles = items * item_cycles + 37 * table_kib(shape) + 100;
  const double issue_us = static_cast<double>(load.in_all) * block_cycles / device.cycles_per_us;
  // A warp waits for each item's loads, and then decodes it on one of four schedulers.
  const double latency_us =
      ceil_div(items, warps) * (0.5 + 4.6 * item_cycles / device.cycles_per_us);
  return Schedule{.cost_us = 2.1 + 0.01 * table_kib(shape) +
                             soft_max({memory_us(shape, device), issue_us, latency_us}),
                  .variant = shape.line,
                  .blocks = blocks,
                  .warps = warps,
                  .resident = load.together};
}

std::optional<Schedule> search(const Shape& shape, const Device& device) {
  std::optional<Schedule> best;
  const int64_t tiles = ceil_div(shape.n, int64_t{kTileRows});
  const auto consider = [&](int64_t blocks, int warps) {
    keep_cheaper(best, estimate(shape, device, blocks, warps));
  };
  // Either a few equal blocks for each processor, or many small ones that balance themselves.
  for (int resident = 1; resident <= 3; ++resident) {
    const int64_t blocks =
        std::min(int64_t{resident} * device.processors, ceil_div(shape.n, int64_t{4}));
    const int most = std::min(kResidentWarps / resident, kMaxThreads / 32);
    const int items = items_per_block(shape, blocks);
    consider(blocks, ceil_div(items, ceil_div(items, most)));
  }
  for (const int64_t tiles_per_block : {1, 4}) consider(ceil_div(tiles, tiles_per_block), 4);
  return best;
}

}  // namespace
}  // namespace gemv

std::optional<Schedule> schedule_gemv(const Problem& p, const Device& device,
                                      int64_t /*scratch_limit*/) {
  if (p.x.rows > gemv::kMaxRows || !has_tensor_cores(device, p.x.dtype)) return std::nullopt;
  const auto shape = shape_of(p);
  if (!shape || !gemv::serves(shape->instance()) ||
      shape->k % gemv::run_length(shape->instance()) != 0 ||
      shape->m * gemv::spans_per_chunk(shape->instance()) > gemv::kMaxRows) {
    return std::nullopt;
  }
  return remembered<gemv::search>(*shape, device);
}

Status run_gemv(const Problem& p, const Schedule& schedule, const Device& device,
                const Context& context) {
  using namespace gemv;
  const Shape shape = shape_of(p, schedule.variant);
  const Layout layout{RowShares(shape.n, schedule.blocks), items_per_tile(shape),
                      Divisor(items_per_tile(shape)), factor_layout(p.w)};
  return launch(find_entry(p.x.dtype, shape.line),
                {schedule.blocks, 32 * schedule.warps, shared_bytes(shape, schedule.blocks), 1,
                 schedule.resident > 3 ? 0 : schedule.resident},
                device, context, p, layout);
}

}  // namespace bitroof::cuda
