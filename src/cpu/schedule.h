// Which problems each kernel serves, at what cost, and how it lays out its scratch.
//
// Costs are for one thread, and a tight scratch limit takes workers away first. So the choice of
// kernel, and with it every bit of the result, does not depend on the number of threads.
#pragma once

#include <algorithm>

#include "cpu/codes.h"
#include "cpu/isa.h"
#include "cpu/levels.h"

namespace bitroof::cpu {

std::optional<Schedule> schedule_general(const Isa& isa, const Problem& problem,
                                         const Device& device, int64_t scratch_limit);
std::optional<Schedule> schedule_few_rows(const Isa& isa, const Problem& problem,
                                          const Device& device, int64_t scratch_limit);
std::optional<Schedule> schedule_many_rows(const Isa& isa, const Problem& problem,
                                           const Device& device, int64_t scratch_limit);
// Schedule::variant is the LevelCodec.
std::optional<Schedule> schedule_int8_few_rows(const Isa& isa, const Problem& problem,
                                               const Device& device, int64_t scratch_limit);
std::optional<Schedule> schedule_int8_many_rows(const Isa& isa, const Problem& problem,
                                                const Device& device, int64_t scratch_limit);

double prepare_cost_us(const Preparation& preparation, const Device& device);
double dequantize_cost_us(const Weight& w);

// Keeps workers' scratch on separate cache lines, and vectors aligned.
inline constexpr int64_t kLineFloats = 16;

inline constexpr int64_t kGeneralTileM = 12;
inline constexpr int64_t kGeneralTileN = 64;

// In floats: x, a vector for each of its rows and runs, a sum for each of its rows and groups, then
// each worker's scales and shifts for one batch.
struct FewRowsLayout {
  static constexpr int64_t kMostRows = 12;
  static constexpr int64_t kTileM = 4;
  static constexpr int64_t kTileN = 4;
  static constexpr int64_t kMostBatchRows = 64;

  static FewRowsLayout of_floats(const Weight& w, int64_t rows, int lanes);
  // `parts` is that of the instruction set's WideDot.
  static FewRowsLayout of_bytes(const Weight& w, int64_t rows, LevelCodec codec, int lanes,
                                int parts);

  int64_t units;       // that a row is decoded in
  int64_t run_units;   // summed before a scale is applied
  int64_t run_groups;  // in one run, side by side in its lanes
  int64_t runs;
  int64_t batch_rows;  // of W, whose scales are converted together
  int64_t row_floats;
  int64_t x_floats;
  int64_t group_sums;  // where they start
  int64_t shared_floats;
  int64_t worker_floats;
};

// In 32-bit words: a slab of x as panels, then each worker's sums for one tile of y.
// A panel is `lanes` rows of x, transposed: one vector for each word of a row. Two panels
// share their space, and their vectors alternate.
struct ManyRowsLayout {
  static constexpr int64_t kChunkWords = 256;  // of each row of W, decoded at a time
  static constexpr int64_t kMostTileM = 256;
  static constexpr int64_t kMostTileN = 192;

  // The words that a panel of so many vectors takes. An odd number of chunks and a little more puts
  // the same chunk of each pair in different sets of L2.
  static int64_t spaced(int64_t vectors, int lanes) {
    return (ceil_div(vectors, kChunkWords) | 1) * kChunkWords * lanes + 512;
  }

  static int64_t tile_m(int64_t slab_rows, int lanes) {
    const int64_t even_share = ceil_div(slab_rows, ceil_div(slab_rows, kMostTileM));
    return std::min(slab_rows, round_up(even_share, 2 * int64_t{lanes}));
  }
};

// A panel of int8 x: a vector with the sum of each row, then the runs. Each has two vectors before
// its words: where its dot products start, and the sum of its x.
struct BytePanels {
  static constexpr int64_t kHeaderVectors = 2;

  // `parts` is that of the instruction set's WideDot.
  BytePanels(const Weight& w, LevelCodec codec, int lanes, int parts);

  // Of `count` codes: the words that their units fill, and those that have to be multiplied.
  int64_t words_for(int64_t count) const { return round_up(ceil_div(count, pack), unit_words); }
  int64_t used_words(int64_t count) const {
    return round_up(ceil_div(count, pack), std::min(unit_words, group_words));
  }

  int64_t pack;  // codes in a word
  int64_t unit_words;
  int64_t group_words;  // a power of two that no group ends within
  int64_t run_words;
  int64_t panel_words;
};

}  // namespace bitroof::cpu
