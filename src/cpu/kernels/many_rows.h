// Many rows of x: a cache-blocked product that computes yᵀ = W · xᵀ.
//
// x is transposed once, into panels whose lanes are its rows. W then needs no transposing: a strip
// of its rows is decoded into L1, and each weight is broadcast against every panel of a tile of x,
// which stays in L2.
#pragma once

#include "cpu/kernels/general.h"

namespace bitroof::cpu::BITROOF_ISA::many_rows {

using Layout = ManyRowsLayout;

inline constexpr int kStripRows = kRegisters * 3 / 4;
inline constexpr int64_t kPitch = Layout::kChunkWords + kLineFloats;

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

// Rows [first, first + kLanes) of x become one panel. Rows past its end are zero.
template <class Operands>
void pack_panel(const Matrix& x, CodecKind kind, int64_t first, float* panel,
                std::atomic<bool>& huge) {
  constexpr int64_t kPiece = 256;
  Buffer<kLanes * kPiece> piece;
  const int64_t rows = std::min<int64_t>(kLanes, x.rows - first);
  std::fill(piece.begin() + rows * kPiece, piece.end(), 0.0F);
  for (int64_t k = 0; k < x.cols; k += kPiece) {
    const int64_t count = std::min(kPiece, x.cols - k);
    for (int64_t m = 0; m < rows; ++m) {
      float* row = &piece[m * kPiece];
      load_slots(x, kind, first + m, k, count, row);
      if (general::has_huge_values(row, count)) huge = true;
      for (int64_t i = 0; Operands::kPack > 1 && i < count; i += kBlock) {
        Block block;
        for (int64_t v = 0; v < kBlockVectors; ++v) block[v] = load_f32(row + i + v * kLanes);
        Operands::store(row + i / Operands::kPack, block);
      }
    }
    for (int64_t word = 0; word < round_up(count, kBlock) / Operands::kPack; word += kLanes) {
      transpose_square(&piece[word], kPiece, panel + (k / Operands::kPack + word) * kLanes, kLanes);
    }
  }
}

// Adds kStripRows / kPanels rows of W times kPanels panels to sums[panel][n][kLanes].
template <class Operands, int kPanels>
BITROOF_NOINLINE void multiply(const float* weights, const float* x, int64_t panel_words,
                               int64_t words, float* sums, int64_t sums_pitch) {
  constexpr int kRows = kStripRows / kPanels;
  std::array<std::array<Floats, kPanels>, kRows> tile{};
  for (const float* end = weights + words; weights < end; ++weights, x += kLanes) {
    std::array<Floats, kPanels> column;
    BITROOF_UNROLL
    for (int p = 0; p < kPanels; ++p) column[p] = load_f32(x + p * panel_words);
    BITROOF_UNROLL
    for (int n = 0; n < kRows; ++n) {
      const Floats weight = splat(weights[n * kPitch]);
      BITROOF_UNROLL
      for (int p = 0; p < kPanels; ++p) {
        tile[n][p] = Operands::multiply_add(column[p], weight, tile[n][p]);
      }
    }
  }
  BITROOF_UNROLL
  for (int p = 0; p < kPanels; ++p) {
    BITROOF_UNROLL
    for (int64_t n = 0; n < kRows; ++n) {
      float* sum = sums + p * sums_pitch + n * kLanes;
      store_f32(sum, load_f32(sum) + tile[n][p]);
    }
  }
}

// Rows [m, m + rows) and columns [n, n + cols) of y.
struct Tile {
  int64_t m, rows, n, cols;
  const float* panels;
  float* sums;  // [panel][n][kLanes]
  int64_t sums_pitch;
};

template <class Operands>
void accumulate(const Weight& w, const CodeTable& table, int64_t tile_k, const Tile& tile) {
  constexpr int64_t kChunk = Layout::kChunkWords * Operands::kPack;
  constexpr int64_t kHalfStrip = kStripRows / 2;
  static_assert(kChunk <= Decoder::kMostCount && kStripRows <= Decoder::kMostRows);
  const int64_t panel_words = Layout::panel_words(w.k, Operands::kPack, kLanes);
  const int64_t panels = ceil_div<int64_t>(tile.rows, kLanes);
  Decoder decoder(w, table);
  Buffer<kStripRows * kPitch> strip;
  if (tile.cols < kStripRows) strip.fill(0);
  std::fill_n(tile.sums, panels * tile.sums_pitch, 0.0F);

  for (int64_t first_k = 0; first_k < w.k; first_k += tile_k) {
    const int64_t k_end = std::min(w.k, first_k + tile_k);
    for (int64_t n = 0; n < tile.cols; n += kStripRows) {
      for (int64_t k = first_k; k < k_end; k += kChunk) {
        const Patch patch{tile.n + n, std::min<int64_t>(kStripRows, tile.cols - n), k,
                          std::min(kChunk, k_end - k)};
        if (has_only_row_scales(w)) {
          decoder.values<Operands>(patch, strip.data(), kPitch);
        } else {
          decoder.weights<Operands>(patch, k_end, strip.data(), kPitch);
        }
        const int64_t words = round_up(patch.count, kBlock) / Operands::kPack;
        for (int64_t p = 0; p < panels; p += 2) {
          const float* x = tile.panels + p * panel_words + k / Operands::kPack * kLanes;
          float* sums = tile.sums + p * tile.sums_pitch + n * kLanes;
          if (p + 1 == panels) {
            multiply<Operands, 1>(strip.data(), x, panel_words, words, sums, tile.sums_pitch);
            break;
          }
          for (int64_t row = 0; row < patch.rows; row += kHalfStrip) {
            multiply<Operands, 2>(&strip[row * kPitch], x, panel_words, words, sums + row * kLanes,
                                  tile.sums_pitch);
          }
        }
      }
    }
  }
}

inline void store_tile(const Problem& problem, float step, const Tile& tile) {
  constexpr int64_t kPiece = 128;
  const bool scaled = has_only_row_scales(problem.w);
  Buffer<kPiece> scales;
  Buffer<kLanes * kPiece> rows;
  for (int64_t n = 0; n < tile.cols; n += kPiece) {
    const int64_t count = std::min(kPiece, tile.cols - n);
    if (scaled) load_affines(problem.w, step, {tile.n + n, count, 0, 1}, scales.data(), nullptr);
    for (int64_t m = 0; m < tile.rows; m += kLanes) {
      const float* sums = tile.sums + m / kLanes * tile.sums_pitch + n * kLanes;
      for (int64_t i = 0; i < count; i += kLanes) {
        transpose_square(sums + i * kLanes, kLanes, &rows[i], kPiece);
      }
      for (int64_t lane = 0; lane < std::min<int64_t>(kLanes, tile.rows - m); ++lane) {
        float* row = &rows[lane * kPiece];
        for (int64_t i = 0; scaled && i < count; ++i) row[i] *= scales[i];
        store_outputs(problem, tile.m + m + lane, tile.n + n, count, row);
      }
    }
  }
}

template <class Operands>
Status run(const Problem& problem, const Schedule& schedule, const Device& device,
           const Context& context) {
  const Weight& w = problem.w;
  const CodeTable table(w, problem.x);
  const int64_t slab_rows = schedule.tile_m;
  const int64_t tile_m = Layout::tile_m(slab_rows, kLanes);
  const int64_t tiles_n = ceil_div(w.n, schedule.tile_n);
  const int64_t panel_words = Layout::panel_words(w.k, Operands::kPack, kLanes);
  auto* panels = static_cast<float*>(context.scratch);
  float* all_sums = panels + slab_rows / kLanes * panel_words;

  for (int64_t first = 0; first < problem.x.rows; first += slab_rows) {
    const int64_t rows = std::min(slab_rows, problem.x.rows - first);
    std::atomic<bool> huge = false;
    run_tasks(context, schedule.split, ceil_div<int64_t>(rows, kLanes),
              [&](int64_t panel, int64_t /*worker*/) {
                pack_panel<Operands>(problem.x, table.kind, first + panel * kLanes,
                                     panels + panel * panel_words, huge);
              });
    if (huge && has_only_row_scales(w)) return general::run(problem, schedule, device, context);
    const int64_t tiles = ceil_div(rows, tile_m) * tiles_n;
    run_tasks(context, schedule.split, tiles, [&](int64_t task, int64_t worker) {
      const int64_t m = task / tiles_n * tile_m;
      const int64_t n = task % tiles_n * schedule.tile_n;
      const Tile tile{.m = first + m,
                      .rows = std::min(tile_m, rows - m),
                      .n = n,
                      .cols = std::min(schedule.tile_n, w.n - n),
                      .panels = panels + m / kLanes * panel_words,
                      .sums = all_sums + worker * tile_m * schedule.tile_n,
                      .sums_pitch = schedule.tile_n * kLanes};
      accumulate<Operands>(w, table, schedule.tile_k, tile);
      store_tile(problem, table.step, tile);
    });
  }
  return BITROOF_OK;
}

}  // namespace bitroof::cpu::BITROOF_ISA::many_rows
