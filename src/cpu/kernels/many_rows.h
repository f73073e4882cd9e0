// Many rows of x, multiplied in floats: the Product that kernels/tiling.h asks for.
#pragma once

#include "cpu/kernels/general.h"
#include "cpu/kernels/tiling.h"

namespace bitroof::cpu::BITROOF_ISA::many_rows {

using namespace tiling;

// Row scales wait for the end, so that codes stay exact even in bf16.
template <class Operands>
class Product {
 public:
  static constexpr int kPack = Operands::kPack;
  static_assert(Layout::kChunkWords * kPack <= Decoder::kMostCount);

  explicit Product(const Problem& problem)
      : w_(problem.w),
        x_(problem.x),
        table_(problem.w, problem.x),
        panel_words_(Layout::spaced(round_up(w_.k, kBlock) / kPack, kLanes)) {
    if (has_only_row_scales(w_)) use_quick_fp8(w_, table_);
  }

  int64_t panel_words() const { return panel_words_; }
  static constexpr int64_t chunk_words() { return Layout::kChunkWords * kLanes; }

  bool pack(int64_t first, float* panel, int64_t pitch) const {
    constexpr int64_t kPiece = 256;
    Buffer<kLanes * kPiece> piece;
    const int64_t rows = std::min<int64_t>(kLanes, x_.rows - first);
    std::fill(piece.begin() + rows * kPiece, piece.end(), 0.0F);
    for (int64_t k = 0; k < x_.cols; k += kPiece) {
      const int64_t count = std::min(kPiece, x_.cols - k);
      for (int64_t m = 0; m < rows; ++m) {
        float* row = &piece[m * kPiece];
        load_slots(x_, table_.kind, first + m, k, count, row);
        if (has_only_row_scales(w_) && !general::amplify(table_, row, round_up(count, kBlock)))
          return false;
        for (int64_t i = 0; kPack > 1 && i < count; i += kBlock) {
          Block block;
          for (int64_t v = 0; v < kBlockVectors; ++v) block[v] = load_f32(row + i + v * kLanes);
          Operands::store(row + i / kPack, block.data());
        }
      }
      for (int64_t word = 0; word < round_up(count, kBlock) / kPack; word += kLanes) {
        transpose_square(&piece[word], kPiece, panel + (k / kPack + word) * pitch, pitch);
      }
    }
    return true;
  }

  class Strip {
   public:
    explicit Strip(const Product& product)
        : product_(product), decoder_(product.w_, product.table_) {}

    void decode(const Patch& patch, int64_t k_end) {
      patch_ = patch;
      if (patch.rows < kStripRows) std::fill(&words_[patch.rows * kPitch], words_.end(), 0.0F);
      if (has_only_row_scales(product_.w_)) {
        decoder_.values<Operands>(patch, words_.data(), kPitch);
        if (decoder_.has_failed()) product_.failed_ = true;
      } else {
        decoder_.weights<Operands>(patch, k_end, words_.data(), kPitch);
      }
    }

    template <int kPanels>
    BITROOF_NOINLINE void multiply(const Part& part, Lookahead& lookahead) const {
      Lookahead ahead = lookahead;
      Registers<Floats, kPanels> tile{};
      multiply_words<kPack>(
          tile, &words_[part.row * kPitch], part.x + patch_.k / kPack * kPanels * kLanes,
          round_up(patch_.count, kBlock) / kPack, ahead,
          [](Floats w, Floats x, Floats sum) { return Operands::multiply_add(x, w, sum); });
      const auto sums = sums_of<kPanels>(part);
      for_each_sum<kStripRows / kPanels, kPanels>([&](int n, int p) {
        float* sum = sums[p] + n * kLanes;
        store_f32(sum, load_f32(sum) + tile[n][p]);
      });
      lookahead.next = ahead.next;
    }

   private:
    const Product& product_;
    Decoder decoder_;
    Patch patch_{};
    Buffer<kStripRows * kPitch> words_;
  };

  void finish(const Tile& tile) const {
    if (!has_only_row_scales(w_)) return;
    apply_row_affines(w_, table_.step * table_.gain(), tile,
                      [](Floats sum, Floats scale, Floats /*shift*/, const float* /*panel*/) {
                        return sum * scale;
                      });
  }

  bool has_failed() const { return failed_; }

 private:
  const Weight& w_;
  const Matrix& x_;
  CodeTable table_;
  int64_t panel_words_;
  mutable std::atomic<bool> failed_ = false;
};

template <class Operands>
Status run(const Problem& problem, const Schedule& schedule, const Device& device,
           const Context& context) {
  const Product<Operands> product(problem);
  if (tiling::run(problem, product, schedule, context) && !product.has_failed()) return BITROOF_OK;
  return general::run(problem, schedule, device, context);
}

}  // namespace bitroof::cpu::BITROOF_ISA::many_rows
