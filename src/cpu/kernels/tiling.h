// What the many-row kernels share: a cache-blocked product that computes yᵀ = W · xᵀ.
//
// x is transposed once, into panels whose lanes are its rows. W then needs no transposing: a strip
// of its rows is decoded into L1, and each word of it is broadcast against every panel of a tile of
// x, which stays in L2. Panels are multiplied in pairs, so the vectors of a pair alternate.
#pragma once

#include "cpu/kernels/affines.h"

namespace bitroof::cpu::BITROOF_ISA::tiling {

using Layout = ManyRowsLayout;

inline constexpr int kStripRows = kRegisters * 3 / 4;
// Rows a multiple of 4 KiB apart would share cache sets.
inline constexpr int64_t kPitch = Layout::kChunkWords + kLanes;

// out[j][i] = in[i][j], for a square of kLanes words.
BITROOF_INLINE void transpose_square(const float* in, int64_t in_pitch, float* out,
                                     int64_t out_pitch) {
  std::array<Floats, kLanes> square;
  BITROOF_UNROLL
  for (int i = 0; i < kLanes; ++i) square[i] = load_f32(in + i * in_pitch);
  transpose(square);
  BITROOF_UNROLL
  for (int i = 0; i < kLanes; ++i) store_f32(out + i * out_pitch, square[i]);
}

// What is needed next, fetched a little at a time so that memory is busy during the multiplying.
struct Lookahead {
  static constexpr int kWords = 4;  // multiplied between two fetches

  const void* next = nullptr;
  int64_t step = 0;  // in bytes
};

// Where one call of a product's multiply() works: kStripRows / kPanels rows of the strip from `row`
// on, times kPanels panels from `x` on, added to sums[panel][n][kLanes].
struct Part {
  int64_t row;
  const float* x;
  float* sums;
  int64_t sums_pitch;
  const Patch* next;  // the strip's next patch, in the last part of each
};

template <int kPanels>
BITROOF_INLINE std::array<float*, kPanels> sums_of(const Part& part) {
  std::array<float*, kPanels> sums;
  for (int p = 0; p < kPanels; ++p) sums[p] = part.sums + p * part.sums_pitch;
  return sums;
}

template <class Lanes, int kPanels>
using Registers = std::array<std::array<Lanes, kPanels>, kStripRows / kPanels>;

// tile[n][p] = multiply_add(weights[n], x[p], tile[n][p]) for each word, a multiple of kWords.
// Calls meanwhile() before each kWords.
template <int kPack, class Lanes, size_t kPanels, size_t kRows, class MultiplyAdd, class Meanwhile>
BITROOF_INLINE void multiply_words(std::array<std::array<Lanes, kPanels>, kRows>& tile,
                                   const float* weights, const float* x, int64_t words,
                                   Lookahead& ahead, const MultiplyAdd& multiply_add,
                                   const Meanwhile& meanwhile) {
  constexpr auto kFetches = ceil_div<int64_t>(kRows * kPack * Lookahead::kWords, 64);
  const float* end = weights + words;
  do {
    BITROOF_UNROLL
    for (int i = 0; i < kFetches; ++i) prefetch(ahead.next, 64 * i);
    ahead.next = offset_address(ahead.next, ahead.step);
    meanwhile();
    BITROOF_UNROLL
    for (int word = 0; word < Lookahead::kWords; ++word, ++weights, x += kPanels * kLanes) {
      std::array<Floats, kPanels> column;
      BITROOF_UNROLL
      for (size_t p = 0; p < kPanels; ++p) column[p] = pinned(load_f32(x + p * kLanes));
      BITROOF_UNROLL
      for (size_t n = 0; n < kRows; ++n) {
        const Floats weight = splat(weights[n * kPitch]);
        BITROOF_UNROLL
        for (size_t p = 0; p < kPanels; ++p)
          tile[n][p] = pinned(multiply_add(weight, column[p], tile[n][p]));
      }
    }
  } while (weights != end);
}

// Rows [m, m + rows) and columns [n, n + cols) of y.
struct Tile {
  int64_t m, rows, n, cols;
  const float* panels;
  int64_t panel_words;
  float* sums;  // [panel][n][kLanes]
  int64_t sums_pitch;
};

// Replaces each vector of sums by apply(sum, scale, shift, panel), for a W with one group a row.
template <class Apply>
void apply_row_affines(const Weight& w, float step, const Tile& tile, const Apply& apply) {
  Buffer<Layout::kMostTileN> scales;
  Buffer<Layout::kMostTileN> shifts{};
  load_affines(w, step, {tile.n, tile.cols, 0, 1}, scales.data(), shifts.data());
  for (int64_t p = 0; p * kLanes < tile.rows; ++p) {
    float* sums = tile.sums + p * tile.sums_pitch;
    for (int64_t n = 0; n < tile.cols; ++n, sums += kLanes) {
      store_f32(sums, apply(load_f32(sums), splat(scales[n]), splat(shifts[n]),
                            tile.panels + (p - p % 2) * tile.panel_words + p % 2 * kLanes));
    }
  }
}

// With all of x in one tile, the multiplying fetches the next strip's codes. Otherwise those are
// scattered, and are fetched a row at a time; it then fetches the next tile of x, from L3.
template <class Product>
void accumulate(const Weight& w, const Product& product, int64_t tile_k, const Tile& tile) {
  constexpr int64_t kChunk = Layout::kChunkWords * Product::kPack;
  constexpr int64_t kHalfStrip = kStripRows / 2;
  constexpr int64_t kSteps = Layout::kChunkWords / Lookahead::kWords;
  const int64_t panels = ceil_div<int64_t>(tile.rows, kLanes);
  const bool one_tile = tile_k >= w.k;
  const int64_t strip_bytes = kStripRows * w.row_stride_bits / 8;
  const int64_t code_step = ceil_div(kStripRows * kChunk * w.bits / 8, kSteps * panels);
  const int64_t chunk_bytes = product.chunk_words() * int64_t{sizeof(float)};
  const int64_t x_step = std::min<int64_t>(
      64, ceil_div(chunk_bytes, kSteps * ceil_div<int64_t>(tile.cols, kStripRows)));
  typename Product::Strip strip(product);
  std::fill_n(tile.sums, panels * tile.sums_pitch, 0.0F);

  for (int64_t first_k = 0; first_k < w.k; first_k += tile_k) {
    const int64_t k_end = std::min(w.k, first_k + tile_k);
    const auto patch_at = [&](int64_t n, int64_t k) {
      return Patch{tile.n + n, std::min<int64_t>(kStripRows, tile.cols - n), k,
                   std::min(kChunk, k_end - k)};
    };
    for (int64_t n = 0; n < tile.cols; n += kStripRows) {
      Lookahead ahead{offset_address(w.codes, (tile.n + n) * w.row_stride_bits / 8 + strip_bytes),
                      one_tile ? code_step : x_step};
      for (int64_t k = first_k; k < k_end; k += kChunk) {
        const Patch patch = patch_at(n, k);
        const Patch next =
            k + kChunk < k_end ? patch_at(n, k + kChunk) : patch_at(n + kStripRows, first_k);
        strip.decode(patch, k_end);
        const int64_t later_chunk = ((k_end < w.k ? k_end : 0) + k - first_k) / kChunk;
        // Panels go in pairs, each pair against both halves of the strip.
        for (int64_t p = 0; p < panels; ++p) {
          const int64_t pair = p - p % 2;
          const int64_t row = p % 2 * kHalfStrip;
          const Part part{row, tile.panels + pair * tile.panel_words,
                          tile.sums + pair * tile.sums_pitch + (n + row) * kLanes, tile.sums_pitch,
                          p + 1 == panels ? &next : nullptr};
          const int64_t width = std::min<int64_t>(2, panels - pair);
          if (!one_tile) {
            ahead.next = offset_address(part.x, (later_chunk * width + p % 2) * chunk_bytes +
                                                    n / kStripRows * kSteps * x_step);
            for (int64_t i = p; i < kStripRows; i += panels) {
              prefetch_codes(w, patch.n + kStripRows + i, k, kChunk);
            }
          }
          if (width == 1) {
            strip.template multiply<1>(part, ahead);
          } else if (row < patch.rows) {
            strip.template multiply<2>(part, ahead);
          }
        }
      }
    }
  }
}

inline BITROOF_NOINLINE void store_tile(const Problem& problem, const Tile& tile) {
  Buffer<kLanes * Layout::kMostTileN> rows;
  for (int64_t m = 0; m < tile.rows; m += kLanes) {
    const float* sums = tile.sums + m / kLanes * tile.sums_pitch;
    for (int64_t n = 0; n < tile.cols; n += kLanes) {
      transpose_square(sums + n * kLanes, kLanes, &rows[n], Layout::kMostTileN);
    }
    for (int64_t lane = 0; lane < std::min<int64_t>(kLanes, tile.rows - m); ++lane) {
      store_outputs(problem, tile.m + m + lane, tile.n, tile.cols,
                    &rows[lane * Layout::kMostTileN]);
    }
  }
}

// A Product has
//   kPack, the values in a word, and the panel_words() and chunk_words() of a panel;
//   pack(first, panel, pitch), which makes a panel of x's rows from `first` on, with its vectors
//     `pitch` words apart, or refuses them;
//   a Strip, with decode(patch, k_end) and then multiply<kPanels>(part, lookahead) while
//     that patch lasts;
//   finish(tile), which turns the sums into floats that lack only x's scale and the bias.
// Returns false if pack did.
template <class Product>
BITROOF_NOINLINE bool run(const Problem& problem, const Product& product, const Schedule& schedule,
                          const Context& context) {
  const Weight& w = problem.w;
  const int64_t slab_rows = schedule.tile_m;
  const int64_t tile_m = Layout::tile_m(slab_rows, kLanes);
  const int64_t tiles_n = ceil_div(w.n, schedule.tile_n);
  const int64_t panel_words = product.panel_words();
  auto* panels = static_cast<float*>(context.scratch);
  float* all_sums = panels + slab_rows / kLanes * panel_words;

  for (int64_t first = 0; first < problem.x.rows; first += slab_rows) {
    const int64_t rows = std::min(slab_rows, problem.x.rows - first);
    std::atomic<bool> refused = false;
    const int64_t count = ceil_div<int64_t>(rows, kLanes);
    run_tasks(context, schedule.split, ceil_div<int64_t>(count, 2),
              [&](int64_t task, int64_t /*worker*/) {
                const int64_t pair = 2 * task;
                const int64_t width = std::min<int64_t>(2, count - pair);
                for (int64_t p = 0; p < width; ++p) {
                  float* panel = panels + pair * panel_words + p * kLanes;
                  if (!product.pack(first + (pair + p) * kLanes, panel, width * kLanes))
                    refused = true;
                }
              });
    if (refused) return false;
    const int64_t tiles = ceil_div(rows, tile_m) * tiles_n;
    run_tasks(context, schedule.split, tiles, [&](int64_t task, int64_t worker) {
      const int64_t m = task / tiles_n * tile_m;
      const int64_t n = task % tiles_n * schedule.tile_n;
      const Tile tile{.m = first + m,
                      .rows = std::min(tile_m, rows - m),
                      .n = n,
                      .cols = std::min(schedule.tile_n, w.n - n),
                      .panels = panels + m / kLanes * panel_words,
                      .panel_words = panel_words,
                      .sums = all_sums + worker * tile_m * schedule.tile_n,
                      .sums_pitch = schedule.tile_n * kLanes};
      accumulate(w, product, schedule.tile_k, tile);
      product.finish(tile);
      store_tile(problem, tile);
    });
  }
  return true;
}

}  // namespace bitroof::cpu::BITROOF_ISA::tiling
