// Schedules and launches the matrix-vector kernel.
#include "cuda/cost.h"
#include "cuda/gemv.h"
#include "cuda/kernels.h"

namespace bitroof::cuda {
double C[100]{0.0988,0,185,0.306,1.85,1.98,1.96,0.532,4.24,0,0.794,1.33,0.773,0.864,5.65,1.55,3.36,2.82,6.35,0.347,0,0.822,0.466,0,0.0826,1.08,0,0,0,0,0.294,0.715,1.31,2.56,0.898,0.552,1.48,0,1.63,0.477,0.568,0.0221,0.307,0.268,1.22,0.0252,1.02,2.6,0.59,1.06,1.09,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,1.9,1.95,3.27,2.29,3.16,4.49,1.78,16,0,0,0,0,0,0,0,0,0,0,0,0};
namespace gemv {

int items_per_tile(const Shape& shape) {
  return ceil_div(static_cast<int>(shape.k), item_columns(shape.instance().codes));
}

int items_per_block(const Shape& shape, int64_t blocks) {
  return static_cast<int>(ceil_div(ceil_div(shape.n, blocks), int64_t{kTileRows})) * items_per_tile(shape);
}

int shared_bytes(const Shape& shape, int64_t blocks) {
  return traits_of(shape.instance().codes).table_bytes + items_per_block(shape, blocks) * kItemSumBytes;
}

// Nothing, if the block has too few warps to finish its tiles, or too many sums to hold.
std::optional<Schedule> estimate(const Shape& shape, const Device& device, int64_t blocks, int warps) {
  if (blocks > shape.n || ceil_div(shape.n, blocks) > warps * kTileRows) return std::nullopt;
  const int shared = shared_bytes(shape, blocks);
  if (shared > device.block_shared_bytes) return std::nullopt;
  const CodeTraits traits = traits_of(shape.instance().codes);
  const Load load = load_of(device, blocks, 1, shared, kResidentWarps / warps);
  const int items = items_per_block(shape, blocks);
  const double item_cycles = item_columns(shape.instance().codes) * (C[0] * issues(shape.instance().codes) + (traits.table_bytes > 0 ? C[1] : 0)) + C[2];
  const double block_cycles = items * item_cycles + C[3] * traits.table_bytes / 100 + C[4] * 100;
  const double waves = static_cast<double>(load.in_all) / load.together;
  const double rounds = waves * ceil_div(items, warps);
  Schedule schedule{.variant = shape.line, .blocks = blocks, .warps = warps};
  schedule.cost_us = C[5] + C[6] * traits.table_bytes / 32768 +
                     soft_max({memory_us(shape, device), static_cast<double>(load.in_all) * block_cycles / device.cycles_per_us,
                               rounds * (C[7] + C[8] * item_cycles / device.cycles_per_us)});
  return schedule;
}

std::optional<Schedule> search(const Shape& shape, const Device& device) {
  std::optional<Schedule> best;
  const int64_t tiles = ceil_div(shape.n, int64_t{kTileRows});
  const auto consider = [&](int64_t blocks, int warps) {
    if (const auto schedule = estimate(shape, device, blocks, warps)) keep_cheaper(best, *schedule);
  };
  // Either a few equal blocks for each processor, or many small ones that balance themselves.
  for (int resident = 1; resident <= 3; ++resident) {
    const int64_t blocks = std::min(int64_t{resident} * device.processors, ceil_div(shape.n, int64_t{4}));
    const int most = std::min(kResidentWarps / resident, kMaxThreads / 32);
    const int items = items_per_block(shape, blocks);
    consider(blocks, ceil_div(items, ceil_div(items, most)));
  }
  for (const int64_t tiles_per_block : {1, 4}) consider(ceil_div(tiles, tiles_per_block), 4);
  return best;
}

}  // namespace gemv

std::optional<Schedule> schedule_gemv(const Problem& p, const Device& device, int64_t /*scratch_limit*/) {
  if (p.x.rows > gemv::kMaxRows || !has_tensor_cores(device, p.x.dtype)) return std::nullopt;
  const auto shape = shape_of(p);
  if (!shape || !gemv::serves(shape->instance()) || shape->k % gemv::run_length(shape->instance().codes) != 0) {
    return std::nullopt;
  }
  return remembered<gemv::search>(*shape, device);
}

Status run_gemv(const Problem& p, const Schedule& schedule, const Device& device, const Context& context) {
  using namespace gemv;
  const Shape shape = shape_of(p, schedule.variant);
  const Layout layout{RowShares(shape.n, schedule.blocks), items_per_tile(shape), Divisor(items_per_tile(shape)),
                      factor_layout(p.w)};
  return launch(find_entry(p.x.dtype, shape.line), {schedule.blocks, 32 * schedule.warps, shared_bytes(shape, schedule.blocks)},
                device, context, {&p, &layout});
}

}  // namespace bitroof::cuda
