#include "cpu/schedule.h"

#include <numeric>

#include "cpu/features.h"
#include "cpu/tasks.h"

namespace bitroof::cpu {
namespace {

constexpr double kCyclesPerUs = 3000;
constexpr double kBytesPerCycle = 6;  // from memory to one core
constexpr int64_t kWordBytes = 4;
// Enough that a slow core delays the others only briefly.
constexpr int64_t kTasksPerWorker = 6;

bool runs_on(const Isa& isa, const Device& device) {
  return (device.cpu_features & isa.features) == isa.features;
}

// Decoding W and multiplying, given the cycles that they take for each vector of weights.
double product_cost_us(const Isa& isa, const Weight& w, double cycles_per_vector) {
  // The portable vectors are only as good as the compiler makes them.
  const double lanes = isa.features == 0 ? 1 : isa.lanes;
  const double cycles_per_weight = cycles_per_vector / lanes + w.bits / (8 * kBytesPerCycle) / 2;
  return static_cast<double>(w.n * round_up(w.k, kBlock)) * cycles_per_weight / kCyclesPerUs;
}

// As many workers as the work deserves and the limit has room for; 0 if it has room for none.
int workers_within(double cost_us, const Device& device, int64_t spare_bytes,
                   int64_t worker_bytes) {
  return static_cast<int>(
      std::clamp<int64_t>(spare_bytes / worker_bytes, 0, workers_for(cost_us, device)));
}

}  // namespace

std::optional<Schedule> schedule_general(const Isa& isa, const Problem& problem,
                                         const Device& device, int64_t /*scratch_limit*/) {
  if (!runs_on(isa, device)) return std::nullopt;
  const auto rows = static_cast<double>(problem.x.rows);
  const auto passes = static_cast<double>(ceil_div(problem.x.rows, kGeneralTileM));
  Schedule schedule;
  schedule.cost_us = product_cost_us(isa, problem.w, 2.2 * passes + 0.75 * rows);
  schedule.split = workers_for(schedule.cost_us, device);
  return schedule;
}

FewRowsLayout::FewRowsLayout(const Weight& w, int64_t rows, int lanes)
    : blocks(ceil_div(w.k, kBlock)),
      // Short runs keep the rounding error of a long row small.
      run_blocks(is_grouped(w) ? w.scale.group_cols / kBlock : 64),
      runs(ceil_div(blocks, run_blocks)),
      batch_rows(std::clamp(256 / w.scale.values.cols / kTileN * kTileN, kTileN, kMostBatchRows)),
      x_floats(rows * blocks * kBlock),
      shared_floats(x_floats + round_up(rows * runs * lanes, kLineFloats)),
      worker_floats(2 * round_up(batch_rows * w.scale.values.cols, kLineFloats)) {}

std::optional<Schedule> schedule_few_rows(const Isa& isa, const Problem& problem,
                                          const Device& device, int64_t scratch_limit) {
  using Layout = FewRowsLayout;
  const Weight& w = problem.w;
  if (!runs_on(isa, device) || problem.x.rows > Layout::kMostRows || w.row_stride_bits % 8 != 0 ||
      (is_grouped(w) && w.scale.group_cols % kBlock != 0) || has_integer_sums(problem)) {
    return std::nullopt;
  }
  const Layout layout(w, problem.x.rows, isa.lanes);
  const auto rows = static_cast<double>(problem.x.rows);
  const auto passes = static_cast<double>(ceil_div(problem.x.rows, Layout::kTileM));
  Schedule schedule;
  schedule.cost_us = product_cost_us(isa, w, 0.6 * passes + 0.55 * rows);
  const int64_t shared_bytes = layout.shared_floats * kWordBytes;
  const int64_t worker_bytes = layout.worker_floats * kWordBytes;
  schedule.split =
      workers_within(schedule.cost_us, device, scratch_limit - shared_bytes, worker_bytes);
  if (schedule.split == 0) return std::nullopt;
  schedule.scratch_bytes = shared_bytes + schedule.split * worker_bytes;
  const int64_t tasks = schedule.split == 1 ? 1 : schedule.split * kTasksPerWorker;
  schedule.tile_n = round_up(ceil_div(w.n, tasks), Layout::kTileN);
  return schedule;
}

// tile_m is the rows of a slab, and tile_k the columns of a tile of x that stay in L2 together.
std::optional<Schedule> schedule_many_rows(const Isa& isa, const Problem& problem,
                                           const Device& device, int64_t scratch_limit) {
  using Layout = ManyRowsLayout;
  constexpr int64_t kMostSlabRows = 512;
  constexpr int64_t kCachedWords = int64_t{1} << 16;
  const Weight& w = problem.w;
  if (!runs_on(isa, device) || has_integer_sums(problem)) return std::nullopt;
  // Rounding W to bf16 costs no more accuracy than the output's own rounding, if that is bf16.
  const bool all_bf16 = problem.x.dtype == BITROOF_BF16 && problem.y.dtype == BITROOF_BF16;
  if (isa.pack > 1 && !(all_bf16 && groups_fit_blocks(w))) return std::nullopt;

  const int64_t lanes = isa.lanes;
  const int64_t step_n = std::lcm<int64_t>(isa.strip_rows, lanes);
  const int64_t widest = std::min(round_up(w.n, step_n), Layout::kMostTileN);
  const int64_t panel_bytes = Layout::panel_words(w.k, isa.pack, isa.lanes) * kWordBytes;
  const auto bytes_for = [&](int64_t rows, int64_t workers) {
    return rows / lanes * panel_bytes +
           workers * std::min(rows, Layout::kMostTileM) * widest * kWordBytes;
  };
  const int64_t padded_rows = round_up(problem.x.rows, lanes);
  int64_t slab = std::min(padded_rows, kMostSlabRows);
  while (bytes_for(slab, 1) > scratch_limit) slab = slab / 2 / lanes * lanes;
  if (slab == 0) return std::nullopt;

  const int64_t tile_m = Layout::tile_m(slab, isa.lanes);
  const auto passes = static_cast<double>(ceil_div(padded_rows, tile_m));
  double cycles_per_row = 0.52;
  if (isa.pack > 1) cycles_per_row *= (device.cpu_features & kFullRateBf16) != 0 ? 0.5 : 1.5;
  Schedule schedule;
  schedule.cost_us =
      product_cost_us(isa, w, 1.5 * passes + cycles_per_row * static_cast<double>(padded_rows));
  schedule.split = workers_within(schedule.cost_us, device, scratch_limit - bytes_for(slab, 0),
                                  bytes_for(slab, 1) - bytes_for(slab, 0));
  schedule.scratch_bytes = bytes_for(slab, schedule.split);
  schedule.tile_m = slab;
  const int64_t tasks = schedule.split == 1 ? 1 : schedule.split * kTasksPerWorker;
  const int64_t tiles_n = std::max(ceil_div(tasks, ceil_div(slab, tile_m)), ceil_div(w.n, widest));
  schedule.tile_n = round_up(ceil_div(w.n, tiles_n), step_n);
  schedule.tile_k = kCachedWords / tile_m / Layout::kChunkWords * Layout::kChunkWords * isa.pack;
  return schedule;
}

double prepare_cost_us(const Preparation& preparation, const Device& /*device*/) {
  const Matrix& x = preparation.x;
  return static_cast<double>(x.rows) * static_cast<double>(x.cols) / kCyclesPerUs;
}

double dequantize_cost_us(const Weight& w) { return static_cast<double>(w.n * w.k) / kCyclesPerUs; }

}  // namespace bitroof::cpu
