// Which problems each kernel serves, at what cost, and how it lays out its scratch.
//
// Costs are for one thread, and a tight scratch limit takes workers away first. So the choice of
// kernel, and with it every bit of the result, does not depend on the number of threads.
#pragma once

#include <algorithm>

#include "cpu/codes.h"
#include "cpu/isa.h"

namespace bitroof::cpu {

std::optional<Schedule> schedule_general(const Isa& isa, const Problem& problem,
                                         const Device& device, int64_t scratch_limit);
std::optional<Schedule> schedule_few_rows(const Isa& isa, const Problem& problem,
                                          const Device& device, int64_t scratch_limit);
std::optional<Schedule> schedule_many_rows(const Isa& isa, const Problem& problem,
                                           const Device& device, int64_t scratch_limit);

double prepare_cost_us(const Preparation& preparation, const Device& device);
double dequantize_cost_us(const Weight& w);

// Keeps workers' scratch on separate cache lines, and vectors aligned.
inline constexpr int64_t kLineFloats = 16;

inline constexpr int64_t kGeneralTileM = 12;
inline constexpr int64_t kGeneralTileN = 64;

// In floats: x, the sums of x over each run, then each worker's scales and shifts for one batch.
struct FewRowsLayout {
  static constexpr int64_t kMostRows = 12;
  static constexpr int64_t kTileM = 4;
  static constexpr int64_t kTileN = 4;
  static constexpr int64_t kMostBatchRows = 64;

  FewRowsLayout(const Weight& w, int64_t rows, int lanes);

  int64_t blocks;      // in a row
  int64_t run_blocks;  // summed before a scale is applied: a group, or part of an ungrouped row
  int64_t runs;
  int64_t batch_rows;  // of W, whose scales are converted together
  int64_t x_floats;
  int64_t shared_floats;
  int64_t worker_floats;
};

// In 32-bit words: a slab of x as panels, then each worker's sums for one tile of y.
// A panel is `lanes` rows of x, transposed: one vector for each word of a row.
struct ManyRowsLayout {
  static constexpr int64_t kChunkWords = 256;  // of each row of W, decoded at a time
  static constexpr int64_t kMostTileM = 256;
  static constexpr int64_t kMostTileN = 192;

  // An odd number of chunks, so that the same chunk of each panel falls in different cache sets.
  static int64_t panel_words(int64_t k, int pack, int lanes) {
    return (ceil_div(k, kChunkWords * pack) | 1) * kChunkWords * lanes;
  }

  static int64_t tile_m(int64_t slab_rows, int lanes) {
    const int64_t even_share = ceil_div(slab_rows, ceil_div(slab_rows, kMostTileM));
    return std::min(slab_rows, round_up(even_share, 2 * int64_t{lanes}));
  }
};

}  // namespace bitroof::cpu
