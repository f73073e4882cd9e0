// The many-row kernel's operands for f16 and bf16 inputs: weights are decoded, and scaled if they
// have groups, in registers.
#pragma once

#include "cuda/many_rows/kernel.cuh"
#include "cuda/scalers.cuh"

namespace bitroof::cuda::many_rows {

template <class T, Codes kCodes, int kSpan, int kShape>
class FloatProduct {
 public:
  using Tile = many_rows::Tile<kShape>;
  using Input = T;
  using Sum = float;
  static constexpr int kInputBits = 16;
  static constexpr int kCodeBits = traits_of(kCodes).bits;
  static constexpr int kInputRows = 8;  // in one read

  struct Weights {
    uint32_t tiles[Tile::kWarpN / 16][2][4];
  };

  BITROOF_DEVICE FloatProduct(const Problem& p, const Layout& layout, const Work& work,
                              uint32_t table)
      : decoder_(p.w),
        scalers_{make_scaler(p.w, layout, work, 0), make_scaler(p.w, layout, work, 1)} {
    const int input_row = kInRuns ? quad_index() : lane_index() % 8;
    const int input_piece = kInRuns ? lane_in_quad() : lane_index() / 8;
    own_inputs_ = kept(place_in_stage<Tile::kColumns, kInputBits>(Tile::warp_first_m() + input_row,
                                                                  16 * input_piece));
    own_codes_ = kept(place_in_stage<Tile::kColumns, kCodeBits>(
        Tile::warp_first_n() + (kInRuns && kCodeBits == 4 ? lane_index() : quad_index()),
        kInRuns && kCodeBits == 8 ? 8 * lane_in_quad() : 0));
    decoder_.request(p.w);
#pragma unroll
    for (Scaler& scaler : scalers_) scaler.request(p.w, layout.factors, work.first_k);
    decoder_.prepare(p.w, table, Tile::kThreads);
#pragma unroll
    for (Scaler& scaler : scalers_)
      scaler.fit_range(p.w, layout.factors, decoder_, work.first_k, work.end_k);
  }

  // The unit that begins `column` columns into the stage that begins at column k.
  BITROOF_DEVICE Weights read_weights(const Weight& w, const Layout& layout, const Work& work,
                                      uint32_t codes, int k, int column) {
    enter_span(w, layout, work, k, column);
    Unit units[Tile::kQuadRows];
    decode(units, codes + own_codes_, column / kUnitWeights);
    Weights weights;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (half > 0) enter_span(w, layout, work, k, column + 16);
#pragma unroll
      for (int i = 0; i < 2 * Tile::kQuadRows; ++i) {
        const uint32_t pair = units[i / 4 * 2 + i % 2].pairs[2 * half + i % 4 / 2];
        weights.tiles[i / 4][half][i % 4] = scalers_[i / 4].apply(pair, i % 2);
      }
    }
    return weights;
  }

  BITROOF_DEVICE void read_inputs(uint32_t (&inputs)[4], uint32_t stage, int column,
                                  int first_row) const {
    const auto row = stage_row<Tile::kColumns, kInputBits>(stage + own_inputs_, first_row);
    if constexpr (kInRuns) {
      const auto run = row.template read<uint4>(2 * column);
      memcpy(inputs, &run, sizeof(run));
    } else {
      ptx::load_tiles(inputs, row.at(2 * column));
    }
  }

  static BITROOF_DEVICE void multiply(Sums<Sum, Tile>& sums, const Weights& weights,
                                      const uint32_t (&inputs)[4], int first_row,
                                      bool /*ends_stage*/) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < Tile::kWarpN / 16; ++i) {
        ptx::mma<T>(sums.tiles[i][first_row / 8], weights.tiles[i][half], inputs[2 * half],
                    inputs[2 * half + 1]);
      }
    }
  }

  // What the sums of each of the quad's rows must be multiplied by.
  BITROOF_DEVICE void get_row_units(const Weight& w, const Layout& /*layout*/, const Work& /*work*/,
                                    float (&units)[Tile::kQuadRows]) const {
#pragma unroll
    for (int i = 0; i < Tile::kWarpN / 16; ++i) {
      float pair[2];
      scalers_[i].get_row_units(w, pair);
      units[2 * i] = pair[0];
      units[2 * i + 1] = pair[1];
    }
  }

 private:
  static constexpr bool kGrouped = kSpan != 0;
  static_assert(kSpan <= kPartColumns);
  // Each lane takes a run of eight weights and the matching inputs, rather than the tensor cores'
  // own order. That halves the reads of codes, but mixes the two halves of a unit.
  static constexpr bool kInRuns = (kCodeBits == 4 || kCodeBits == 8) && kSpan % kUnitWeights == 0;
  using Scaler = std::conditional_t<kGrouped, GroupScaler<T, kCodes, kSpan>, RowScaler<T, kCodes>>;
  static_assert(Tile::kWarpN == 32);

  static BITROOF_DEVICE Scaler make_scaler(const Weight& w, const Layout& layout, const Work& work,
                                           int i) {
    return {layout.factors,
            {Tile::nearest_row(w, work, 2 * i), Tile::nearest_row(w, work, 2 * i + 1)}};
  }

  BITROOF_DEVICE void enter_span(const Weight& w, const Layout& layout, const Work& work, int k,
                                 int column) {
    if constexpr (kGrouped) {
      if (column % kSpan != 0 || (kSpan > Tile::kColumns && k % kSpan != 0)) return;
      const uint32_t step = static_cast<uint32_t>(k - work.first_k) / Tile::kColumns;
      const uint32_t span = (step * Tile::kColumns + column) / kSpan;
#pragma unroll
      for (Scaler& scaler : scalers_) {
        scaler.enter_span(w, layout.factors, decoder_, span, k + column);
      }
    }
  }

  BITROOF_DEVICE void decode(Unit (&units)[Tile::kQuadRows], uint32_t codes, int unit) const {
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < Tile::kQuadRows; ++i) {
      const auto row = stage_row<Tile::kColumns, kCodeBits>(codes, 8 * i);
      if constexpr (kInRuns && kCodeBits == 4) {
        if (i == 0) ptx::load_tiles(words, row.at(16 * unit));
#pragma unroll
        for (int j = 0; j < 4; ++j) units[i].pairs[j] = decoder_.pair_of(words, 4 * i + j);
      } else if constexpr (kInRuns) {
        const auto run = row.template read<uint2>(32 * unit);
        memcpy(words, &run, sizeof(run));
#pragma unroll
        for (int j = 0; j < 4; ++j) units[i].pairs[j] = decoder_.pair_of(words, j);
      } else {
        units[i] = decoder_.decode(decoder_.read(row, unit));
      }
    }
  }

  Decoder<T, kCodes> decoder_;
  Scaler scalers_[2];
  uint32_t own_inputs_, own_codes_;
};

template <int32_t kInputDtype>
Entry& find_entry(int instance, int shape) {
  using T = std::conditional_t<kInputDtype == BITROOF_BF16, Bf16, F16>;
  constexpr size_t kShapes = kTileShapes.size();
  return *select_entry<kInstances.size() * kShapes>(
      instance * kShapes + shape, []<class Index>(Index /*index*/) -> Entry* {
        constexpr Instance kInstance = kInstances[Index::value / kShapes];
        constexpr int kShape = Index::value % kShapes;
        if constexpr (has_tile(kInstance, kShape)) {
          return &entry_of<kernel<FloatProduct<T, kInstance.codes, kInstance.span, kShape>>>();
        } else {
          return nullptr;
        }
      });
}

}  // namespace bitroof::cuda::many_rows
