// Many rows of x, multiplied in floats: the Product that kernels/tiling.h asks for.
#pragma once

#include "cpu/kernels/general.h"
#include "cpu/kernels/tiling.h"

namespace bitroof::cpu::BITROOF_ISA::many_rows {

using namespace tiling;

// AVX2's multiply-adds leave other vector pipes free to decode. Intel's AVX-512 has no others.
inline constexpr bool kHasIdlePipes = kLanes == 8;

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
        : product_(product),
          decoder_(product.w_, product.table_),
          unscaled_(has_only_row_scales(product.w_)) {}
    ~Strip() {
      if (decoder_.has_failed()) product_.failed_ = true;
    }

    void decode(const Patch& patch, int64_t k_end) {
      patch_ = &patch;
      if (half_ready_) return;
      std::fill(words_.begin() + patch.rows * kPitch, words_.end(), 0.0F);
      if (unscaled_) {
        decoder_.values<Operands>(patch, words_.data(), kPitch);
      } else {
        decoder_.weights<Operands>(patch, k_end, words_.data(), kPitch);
      }
    }

    // Where it can, the last part of a patch decodes the first half of the next, whose first part
    // then decodes the second half.
    template <int kPanels>
    void multiply(const Part& part, Lookahead& ahead) {
      if constexpr (kPanels == 2 && kHasIdlePipes) {
        if (half_ready_ || (part.next != nullptr && can_overlap(*part.next))) {
          multiply_and_decode(part, ahead, half_ready_ ? *patch_ : *part.next);
          half_ready_ = !half_ready_;
          return;
        }
      }
      only_multiply<kPanels>(part, ahead);
    }

   private:
    template <int kPanels, class Meanwhile>
    BITROOF_INLINE void multiply_part(const Part& part, Lookahead& lookahead,
                                      const Meanwhile& meanwhile) const {
      Lookahead ahead = lookahead;
      Registers<Floats, kPanels> tile{};
      multiply_words<kPack>(
          tile, &words_[part.row * kPitch], part.x + patch_->k / kPack * kPanels * kLanes,
          round_up(patch_->count, kBlock) / kPack, ahead,
          [](Floats w, Floats x, Floats sum) { return Operands::multiply_add(x, w, sum); },
          meanwhile);
      const auto sums = sums_of<kPanels>(part);
      for_each_sum<kStripRows / kPanels, kPanels>([&](int n, int p) {
        float* sum = sums[p] + n * kLanes;
        store_f32(sum, load_f32(sum) + tile[n][p]);
      });
      lookahead.next = ahead.next;
    }

    template <int kPanels>
    BITROOF_NOINLINE void only_multiply(const Part& part, Lookahead& ahead) const {
      multiply_part<kPanels>(part, ahead, [] {});
    }

    // Scales would need the multipliers, and more registers than there are.
    bool can_overlap(const Patch& next) {
      return unscaled_ && next.rows == kStripRows && next.count == Layout::kChunkWords &&
             patch_->count == next.count && decoder_.is_in_place(next);
    }

    // Decodes the half of `patch` that the part leaves alone, a block for each step.
    void multiply_and_decode(const Part& part, Lookahead& ahead, const Patch& patch) {
      constexpr int64_t kRows = kStripRows / 2;
      constexpr int64_t kRowBlocks = Layout::kChunkWords / kBlock;
      static_assert(kPack == 1 && kRows * kRowBlocks <= Layout::kChunkWords / Lookahead::kWords);
      decoder_.with_codes(patch, [&]<class Codec>(Codec& codec,
                                                  const PatchReader& reader) BITROOF_INLINE_LAMBDA {
        static_assert(Codec::kBlocks == 1);
        const int64_t first = kRows - part.row;
        const uint8_t* codes = reader.row_in_place(first);
        float* words = &words_[first * kPitch];
        int64_t row = 0;
        int64_t block = 0;
        multiply_part<2>(part, ahead, [&]() BITROOF_INLINE_LAMBDA {
          if (row == kRows) return;
          // The registers are the sums'.
          BITROOF_SPILL(codec);
          decode_into<Operands>(words + block * kBlock, codec, codes + block * codec.block_bytes());
          BITROOF_SPILL(codec);
          if (++block < kRowBlocks) return;
          block = 0;
          codes = reader.row_in_place(first + ++row);
          words += kPitch;
        });
      });
    }

    const Product& product_;
    Decoder decoder_;
    bool unscaled_;
    const Patch* patch_ = nullptr;
    bool half_ready_ = false;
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
