// Schedules and launches the matrix-vector kernel.
#include "cuda/cost.h"
#include "cuda/gemv.h"
#include "cuda/kernels.h"

namespace bitroof::cuda {
double C[100]{0.108,0,200,2.18,1.71,1.95,0.624,0.467,4.53,0,1.15,1.07,0.554,1.11,5.66,1.63,3.19,1.75,7.69,0.296,0,0.98,0.716,0,0,1.12,0,0,0,0,0.421,0.778,1.37,1.9,0.923,0.437,1.79,0,1.58,0.453,0.49,0.00931,0.352,0.276,1.21,0.0575,1.07,2.6,0.433,1.02,1.19,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,1.9,2.12,3.41,2.32,3.39,3.77,2.27,12,8,2.0,0,0,0,0,0,0,0,0,0,0};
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
  const double item_cycles = item_columns(shape.instance().codes) * (traits.table_bytes > 0 ? C[9] * issues(shape.instance().codes) : C[0] * issues(shape.instance().codes)) + C[2];
  const double block_cycles = items * item_cycles + C[3] * traits.table_bytes / 100 + C[4] * 100;
  const double waves = static_cast<double>(load.in_all) / load.together;
  const double rounds = waves * ceil_div(items, warps);
  Schedule schedule{.variant = shape.line, .blocks = blocks, .warps = warps, .resident = load.together};
  schedule.cost_us = C[5] + C[6] * traits.table_bytes / 32768 +
                     soft_max({memory_us(shape, device) * C[1], static_cast<double>(load.in_all) * block_cycles / device.cycles_per_us,
                               rounds * (C[7] + C[8] * item_cycles / device.cycles_per_us) * (load.together * warps < 12 ? 1 : C[26])});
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
  return launch(find_entry(p.x.dtype, shape.line), {schedule.blocks, 32 * schedule.warps, shared_bytes(shape, schedule.blocks), 1, schedule.resident > 3 ? 0 : schedule.resident},
                device, context, {&p, &layout});
}

}  // namespace bitroof::cuda
