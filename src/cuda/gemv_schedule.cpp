// Schedules and launches the matrix-vector kernel.
#include <algorithm>

#include "cuda/gemv.h"
#include "cuda/kernels.h"

namespace bitroof::cuda {
extern int g_prefetch, g_early;

std::optional<Schedule> schedule_gemv(const Problem& p, const Device& device, int64_t) {
  return std::nullopt;
}

Status run_gemv(const Problem& p, const Schedule& schedule, const Device& device, const Context& context) {
  using namespace gemv;
  const int line = find_instance(p.w, p.x).value_or(0);
  const Codes codes = kInstances[static_cast<size_t>(line)].codes;
  const int64_t blocks = schedule.split;
  const int threads = 32 * schedule.stages;
  Layout layout{};
  layout.shares = RowShares(p.w.n, blocks);
  layout.tile_items = ceil_div(static_cast<int>(p.w.k), item_columns(codes));
  layout.by_tile_items = Divisor(layout.tile_items);
  layout.factors = factor_layout(p.w);
  const int tiles = ceil_div(layout.shares.count(0), kTileRows);
  if (tiles * 32 > threads) return BITROOF_UNSUPPORTED;
  const int shared = traits_of(codes).table_bytes + tiles * layout.tile_items * kItemSumBytes;
  return launch(find_entry(p.x.dtype, line), {blocks, threads, std::max(shared, g_early * 1024)}, device, context, {&p, &layout});
}

}  // namespace bitroof::cuda
