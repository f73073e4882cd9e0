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

FewRowsLayout few_rows_layout(const Weight& w, int64_t rows, int lanes, int64_t unit_codes,
                              int64_t unit_floats, int64_t run_codes) {
  using Layout = FewRowsLayout;
  const int64_t groups = w.scale.values.cols;
  Layout layout{};
  layout.units = ceil_div(w.k, unit_codes);
  layout.run_units = ceil_div(run_codes, unit_codes);
  layout.run_groups = is_grouped(w) ? ceil_div(unit_codes, run_codes) : 1;
  layout.runs = ceil_div(layout.units, layout.run_units);
  layout.batch_rows = std::clamp(2048 / groups / Layout::kTileN * Layout::kTileN, Layout::kTileN,
                                 Layout::kMostBatchRows);
  layout.row_floats = layout.units * unit_floats;
  layout.x_floats = rows * layout.row_floats;
  layout.group_sums = layout.x_floats + rows * layout.runs * lanes;
  layout.shared_floats =
      round_up(layout.group_sums + rows * layout.runs * layout.run_groups, kLineFloats);
  layout.worker_floats = 2 * round_up(layout.batch_rows * groups, kLineFloats);
  return layout;
}

bool can_stream(const Isa& isa, const Problem& problem, const Device& device) {
  return runs_on(isa, device) && problem.x.rows <= FewRowsLayout::kMostRows &&
         problem.w.row_stride_bits % 8 == 0;
}

// The cycles that a vector of weights takes: to decode it, and for each row of x.
struct Cycles {
  double decode, row;
};

std::optional<Schedule> schedule_streaming(const Isa& isa, const Problem& problem,
                                           const Device& device, int64_t scratch_limit,
                                           const FewRowsLayout& layout, Cycles cycles) {
  const auto rows = static_cast<double>(problem.x.rows);
  const auto passes = static_cast<double>(ceil_div(problem.x.rows, FewRowsLayout::kTileM));
  Schedule schedule;
  schedule.cost_us = product_cost_us(isa, problem.w, cycles.decode * passes + cycles.row * rows);
  const int64_t shared_bytes = layout.shared_floats * kWordBytes;
  const int64_t worker_bytes = layout.worker_floats * kWordBytes;
  schedule.split =
      workers_within(schedule.cost_us, device, scratch_limit - shared_bytes, worker_bytes);
  if (schedule.split == 0) return std::nullopt;
  schedule.scratch_bytes = shared_bytes + schedule.split * worker_bytes;
  const int64_t tasks = schedule.split == 1 ? 1 : schedule.split * kTasksPerWorker;
  schedule.tile_n = round_up(ceil_div(problem.w.n, tasks), FewRowsLayout::kTileN);
  return schedule;
}

// tile_m is the rows of a slab, and tile_k the columns of a tile of x that stay in L2 together.
std::optional<Schedule> schedule_tiles(const Isa& isa, const Problem& problem, const Device& device,
                                       int64_t scratch_limit, int64_t panel_words, int64_t pack,
                                       Cycles cycles) {
  using Layout = ManyRowsLayout;
  constexpr int64_t kMostSlabRows = 512;
  constexpr int64_t kCachedWords = int64_t{1} << 16;
  const Weight& w = problem.w;
  const int64_t lanes = isa.lanes;
  const int64_t step_n = std::lcm<int64_t>(isa.strip_rows, lanes);
  const int64_t widest = std::min(round_up(w.n, step_n), Layout::kMostTileN);
  const auto bytes_for = [&](int64_t rows, int64_t workers) {
    return (rows / lanes * panel_words + workers * std::min(rows, Layout::kMostTileM) * widest) *
           kWordBytes;
  };
  const int64_t padded_rows = round_up(problem.x.rows, lanes);
  int64_t slab = std::min(padded_rows, kMostSlabRows);
  while (bytes_for(slab, 1) > scratch_limit) slab = slab / 2 / lanes * lanes;
  if (slab == 0) return std::nullopt;

  const int64_t tile_m = Layout::tile_m(slab, isa.lanes);
  const auto passes = static_cast<double>(ceil_div(padded_rows, tile_m));
  Schedule schedule;
  schedule.cost_us = product_cost_us(
      isa, w, cycles.decode * passes + cycles.row * static_cast<double>(padded_rows));
  schedule.split = workers_within(schedule.cost_us, device, scratch_limit - bytes_for(slab, 0),
                                  bytes_for(slab, 1) - bytes_for(slab, 0));
  schedule.scratch_bytes = bytes_for(slab, schedule.split);
  schedule.tile_m = slab;
  const int64_t tasks = schedule.split == 1 ? 1 : schedule.split * kTasksPerWorker;
  const int64_t tiles_n = std::max(ceil_div(tasks, ceil_div(slab, tile_m)), ceil_div(w.n, widest));
  schedule.tile_n = round_up(ceil_div(w.n, tiles_n), step_n);
  schedule.tile_k = kCachedWords / tile_m / Layout::kChunkWords * Layout::kChunkWords * pack;
  return schedule;
}

bool suits_dot_products(const Problem& problem) {
  return problem.x.dtype == BITROOF_I8 && problem.w.scale.group_cols <= kLongestIntegerSum;
}

// How many vectors a vector of bytes is multiplied as, if WideDot needs `wide_parts`.
int parts_for(const Weight& w, int wide_parts) { return has_narrow_levels(w) ? 1 : wide_parts; }

// For each row of x and each `lanes` weights. Without VNNI, a product needs an addition of its own.
double dot_cycles(const Isa& isa, const Weight& w) {
  return (isa.pack < 4 ? 0.15 : 0.14) * parts_for(w, 4 / isa.pack);
}

std::optional<Schedule> with_codec(std::optional<Schedule> schedule, LevelCodec codec) {
  if (schedule) schedule->variant = static_cast<int>(codec);
  return schedule;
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

FewRowsLayout FewRowsLayout::of_floats(const Weight& w, int64_t rows, int lanes) {
  // Short runs keep the rounding error of a long row small.
  return few_rows_layout(w, rows, lanes, kBlock, kBlock,
                         is_grouped(w) ? w.scale.group_cols : 64 * kBlock);
}

FewRowsLayout FewRowsLayout::of_bytes(const Weight& w, int64_t rows, LevelCodec codec, int lanes,
                                      int parts) {
  const int64_t codes = unit_codes(codec, lanes);
  return few_rows_layout(w, rows, lanes, codes, codes / 4 * parts_for(w, parts),
                         w.scale.group_cols);
}

BytePanels::BytePanels(const Weight& w, LevelCodec codec, int lanes, int parts)
    : pack(4 / parts_for(w, parts)),
      unit_words(unit_codes(codec, lanes) / pack),
      group_words(
          std::gcd(is_grouped(w) ? w.scale.group_cols / pack : 0, ManyRowsLayout::kChunkWords)),
      // A NarrowDot of its own has to end after 8 words.
      run_words(parts_for(w, parts) < parts ? std::min<int64_t>(group_words, 8) : group_words) {
  const int64_t words = words_for(w.k);
  panel_words =
      ManyRowsLayout::spaced(1 + words + ceil_div(words, run_words) * kHeaderVectors, lanes);
}

std::optional<Schedule> schedule_few_rows(const Isa& isa, const Problem& problem,
                                          const Device& device, int64_t scratch_limit) {
  const Weight& w = problem.w;
  if (!can_stream(isa, problem, device) || has_integer_sums(problem) ||
      (is_grouped(w) && w.scale.group_cols % kBlock != 0)) {
    return std::nullopt;
  }
  return schedule_streaming(isa, problem, device, scratch_limit,
                            FewRowsLayout::of_floats(w, problem.x.rows, isa.lanes), {0.6, 0.55});
}

std::optional<Schedule> schedule_many_rows(const Isa& isa, const Problem& problem,
                                           const Device& device, int64_t scratch_limit) {
  const Weight& w = problem.w;
  if (!runs_on(isa, device) || has_integer_sums(problem)) return std::nullopt;
  // Rounding W to bf16 costs no more accuracy than the output's own rounding, if that is bf16.
  const bool all_bf16 = problem.x.dtype == BITROOF_BF16 && problem.y.dtype == BITROOF_BF16;
  if (isa.pack > 1 && !(all_bf16 && groups_fit_blocks(w))) return std::nullopt;
  Cycles cycles{1.5, 0.52};
  if (isa.pack > 1) cycles.row *= (device.cpu_features & kFullRateBf16) != 0 ? 0.5 : 1.5;
  return schedule_tiles(isa, problem, device, scratch_limit,
                        ManyRowsLayout::spaced(round_up(w.k, kBlock) / isa.pack, isa.lanes),
                        isa.pack, cycles);
}

std::optional<Schedule> schedule_int8_few_rows(const Isa& isa, const Problem& problem,
                                               const Device& device, int64_t scratch_limit) {
  const Weight& w = problem.w;
  if (!can_stream(isa, problem, device) || !suits_dot_products(problem)) return std::nullopt;
  // A group is whole units, or whole lanes of one.
  const auto codec = choose_level_codec(w, [&](LevelCodec candidate) {
    const int64_t unit = unit_codes(candidate, isa.lanes);
    const int64_t group = w.scale.group_cols;
    return !is_grouped(w) || group % unit == 0 ||
           (unit % group == 0 && group % (unit / isa.lanes) == 0);
  });
  if (!codec) return std::nullopt;
  const double scaling = 4 / static_cast<double>(w.scale.group_cols);
  const auto layout = FewRowsLayout::of_bytes(w, problem.x.rows, *codec, isa.lanes, 4 / isa.pack);
  return with_codec(schedule_streaming(isa, problem, device, scratch_limit, layout,
                                       {0.25, dot_cycles(isa, w) + scaling}),
                    *codec);
}

std::optional<Schedule> schedule_int8_many_rows(const Isa& isa, const Problem& problem,
                                                const Device& device, int64_t scratch_limit) {
  const Weight& w = problem.w;
  if (!runs_on(isa, device) || !suits_dot_products(problem)) return std::nullopt;
  // A group is whole units, or where those are in order, whole steps of 4 words.
  const auto codec = choose_level_codec(w, [&](LevelCodec candidate) {
    const bool in_order = unit_vectors(candidate) * parts_for(w, 4 / isa.pack) == 1;
    return !is_grouped(w) ||
           w.scale.group_cols % (in_order ? 16 : unit_codes(candidate, isa.lanes)) == 0;
  });
  if (!codec) return std::nullopt;
  const BytePanels panels(w, *codec, isa.lanes, 4 / isa.pack);
  const double with_scales = 1 + 3 / static_cast<double>(panels.run_words);
  return with_codec(schedule_tiles(isa, problem, device, scratch_limit, panels.panel_words,
                                   panels.pack, {0.5, dot_cycles(isa, w) * with_scales}),
                    *codec);
}

double prepare_cost_us(const Preparation& preparation, const Device& /*device*/) {
  const Matrix& x = preparation.x;
  return static_cast<double>(x.rows) * static_cast<double>(x.cols) / kCyclesPerUs;
}

double dequantize_cost_us(const Weight& w) { return static_cast<double>(w.n * w.k) / kCyclesPerUs; }

}  // namespace bitroof::cpu
