// Many rows of int8 x: the Product that kernels/tiling.h asks for.
//
// Words are summed in integers, a run at a time. With groups each run then takes its scale and
// shift; without, the sums stay integers to the end of the row.
#pragma once

#include "cpu/kernels/int8/operands.h"
#include "cpu/kernels/tiling.h"

namespace bitroof::cpu::BITROOF_ISA::int8::many_rows {

using namespace tiling;

template <class Codec, class Dot>
void decode_patch(const Weight& w, const LevelTable& table, const Patch patch, float* out) {
  const Codec codec(table);
  const int64_t units = ceil_div(patch.count, Codec::kCodes);
  const int64_t unit_bytes = codec.unit_bytes();
  std::array<uint8_t, 4 * Layout::kChunkWords + kVectorBytes> copy;
  const PatchReader reader(w, patch, units * unit_bytes + Codec::kOverreach, copy.data(), true);
  for (int64_t row = 0; row < patch.rows; ++row) {
    const uint8_t* codes = reader.row(row);
    float* words = out + row * kPitch;
    for (int64_t unit = 0; unit < units; ++unit, codes += unit_bytes) {
      const auto levels = codec.decode(codes);
      BITROOF_UNROLL
      for (const Ints vector : levels) {
        const auto parts = Dot::split_weights(vector);
        BITROOF_UNROLL
        for (int i = 0; i < Dot::kParts; ++i, words += kLanes) store_words(words, parts[i]);
      }
    }
  }
}

// What the kernel needs of one codec.
struct Variant {
  void (*stage)(const Matrix&, int64_t m, int64_t k, int64_t count, float* out, int64_t pitch);
  void (*decode)(const Weight&, const LevelTable&, Patch, float* out);
};

template <class Dot>
class Product {
 public:
  static constexpr int kPack = 4 / Dot::kParts;

  Product(const Problem& problem, LevelCodec kind, Variant variant)
      : w_(problem.w),
        x_(problem.x),
        table_(problem, kLeastWeightByte),
        layout_(problem.w, kind, kLanes, WideDot::kParts),
        variant_(variant) {}

  int64_t panel_words() const { return layout_.panel_words; }
  int64_t chunk_words() const {
    return Layout::kChunkWords / layout_.run_words * (kHeader + layout_.run_words) * kLanes;
  }

  bool pack(int64_t first, float* panel, int64_t pitch) const {
    constexpr int64_t kWords = Layout::kChunkWords;
    Buffer<kLanes * kWords> piece;
    Buffer<kLanes * kWords> transposed;
    const int64_t rows = std::min<int64_t>(kLanes, x_.rows - first);
    std::fill(piece.begin() + rows * kWords, piece.end(), 0.0F);
    Floats total{};
    float* run = panel + pitch;
    for (int64_t k = 0; k < w_.k; k += kWords * kPack) {
      const int64_t count = std::min(kWords * kPack, w_.k - k);
      for (int64_t m = 0; m < rows; ++m) {
        variant_.stage(x_, first + m, k, count, &piece[m * kWords], layout_.unit_words);
      }
      const int64_t words = layout_.words_for(count);
      for (int64_t word = 0; word < words; word += kLanes) {
        transpose_square(&piece[word], kWords, &transposed[word * kLanes], kLanes);
      }
      for (int64_t word = 0; word < words; word += layout_.run_words) {
        const float* inputs = &transposed[word * kLanes];
        const int64_t size = std::min(layout_.run_words, words - word);
        const Floats sum = to_floats(add_multiple<Dot>(splat_int(0), 1, inputs, size));
        total = total + sum;
        store_words(run, splat_int(0) - add_multiple<Dot>(splat_int(0), table_.bias, inputs, size));
        store_f32(run + pitch, sum);
        run += kHeader * pitch;
        for (int64_t i = 0; i < size; ++i, run += pitch)
          store_f32(run, load_f32(inputs + i * kLanes));
      }
    }
    store_f32(panel, total);
    return true;
  }

  class Strip {
   public:
    explicit Strip(const Product& product)
        : product_(product), affines_(product.w_, product.table_.step) {}

    void decode(const Patch& patch, int64_t k_end) {
      patch_ = patch;
      std::fill(words_.begin() + patch.rows * kPitch, words_.end(), 0.0F);
      product_.variant_.decode(product_.w_, product_.table_, patch, words_.data());
      if (is_grouped(product_.w_)) affines_.hold(patch, k_end, kStripRows);
    }

    template <int kPanels>
    void multiply(const Part& part, Lookahead& ahead) const {
      is_grouped(product_.w_) ? multiply_runs<kPanels, true>(part, ahead)
                              : multiply_runs<kPanels, false>(part, ahead);
    }

   private:
    template <int kPanels, bool kGrouped>
    BITROOF_NOINLINE void multiply_runs(const Part& part, Lookahead& lookahead) const {
      constexpr int kRows = kStripRows / kPanels;
      constexpr int64_t kStep = int64_t{kPanels} * kLanes;
      const BytePanels layout = product_.layout_;
      const int64_t first_run = patch_.k / kPack / layout.run_words;
      const float* x = part.x + (1 + first_run * (kHeader + layout.run_words)) * kStep;
      const float* weights = &words_[part.row * kPitch];
      const float* end = weights + layout.used_words(patch_.count);
      const int64_t pitch = affines_.row_step();
      const float* scales = affines_.scales(patch_.k) + part.row * pitch;
      const int64_t group_runs = product_.w_.scale.group_cols / kPack / layout.run_words;
      int64_t runs_left = kGrouped ? group_runs - first_run % group_runs : 0;
      const auto sums = sums_of<kPanels>(part);
      Lookahead ahead = lookahead;
      do {
        const int64_t words = std::min(layout.run_words, end - weights);
        const auto header = [&](int64_t p) { return x + p * kLanes; };
        Registers<Ints, kPanels> tile;
        for_each_sum<kRows, kPanels>(
            [&](int n, int p) { tile[n][p] = Dot::begin(load_words(header(p))); });
        multiply_words<kPack>(
            tile, weights, x + kHeader * kStep, words, ahead,
            [](Floats w, Floats inputs, Ints partial) {
              return Dot::multiply_add(as_ints(w), as_ints(inputs), partial);
            },
            [] {});
        std::array<Floats, kPanels> x_sums;
        BITROOF_UNROLL
        for (int p = 0; p < kPanels; ++p) x_sums[p] = load_f32(header(p) + kStep);
        const float* factors = scales;
        BITROOF_UNROLL
        for (int n = 0; n < kRows; ++n, factors += pitch) {
          const Floats scale = kGrouped ? splat(factors[0]) : Floats{};
          const Floats shift = kGrouped ? splat(factors[HeldAffines::kToShifts]) : Floats{};
          BITROOF_UNROLL
          for (int p = 0; p < kPanels; ++p) {
            float* sum = sums[p] + n * kLanes;
            const Ints dots = Dot::end(tile[n][p], load_words(header(p)));
            if constexpr (kGrouped) {
              store_f32(sum,
                        mul_add(to_floats(dots), scale, mul_add(x_sums[p], shift, load_f32(sum))));
            } else {
              store_words(sum, load_words(sum) + dots);
            }
          }
        }
        if (kGrouped && --runs_left == 0) {
          runs_left = group_runs;
          ++scales;
        }
        weights += words;
        x += (kHeader + words) * kStep;
      } while (weights != end);
      lookahead.next = ahead.next;
    }

    const Product& product_;
    HeldAffines affines_;
    Patch patch_{};
    Buffer<kStripRows * kPitch> words_;
  };

  void finish(const Tile& tile) const {
    if (is_grouped(w_)) return;
    apply_row_affines(w_, table_.step, tile,
                      [](Floats sum, Floats scale, Floats shift, const float* panel) {
                        return mul_add(to_floats(as_ints(sum)), scale, load_f32(panel) * shift);
                      });
  }

 private:
  static constexpr int64_t kHeader = BytePanels::kHeaderVectors;

  const Weight& w_;
  const Matrix& x_;
  LevelTable table_;
  BytePanels layout_;
  Variant variant_;
};

inline Status run(const Problem& problem, const Schedule& schedule, const Device& /*device*/,
                  const Context& context) {
  const auto kind = static_cast<LevelCodec>(schedule.variant);
  with_operands(problem.w, kind, [&]<class Codec, class Dot>() {
    const Variant variant{stage_inputs<Codec::kVectors, Dot>, decode_patch<Codec, Dot>};
    tiling::run(problem, Product<Dot>(problem, kind, variant), schedule, context);
  });
  return BITROOF_OK;
}

}  // namespace bitroof::cpu::BITROOF_ISA::int8::many_rows
