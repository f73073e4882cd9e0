// One warp's products in the few-row kernel.
#pragma once

#include "cuda/decoders/all.cuh"
#include "cuda/factors.cuh"
#include "cuda/few_rows/work.cuh"

namespace bitroof::cuda::few_rows {

// The scale and shift of each span in a warp's chunks, for the quad's four rows. Its four lanes
// load and convert four spans at a time, one batch ahead, and pass them round.
template <int kSpans, int kChunk>
class SpanFactors {
 public:
  BITROOF_DEVICE SpanFactors(const Layout& layout, const uint32_t (&rows)[4], int first_k)
      : pending_(layout.factors, rows),
        own_k_(first_k + (lane_in_quad() / kSpans * kChunk << layout.k_warps_log2) +
               lane_in_quad() % kSpans * (kChunk / kSpans)) {}

  BITROOF_DEVICE void request_batch(const Weight& w, const Layout& layout) {
    pending_.request(w, layout.factors, pending_.group_of(w, layout.factors, own_k_));
    // Eight spans make two batches of one chunk; fewer make one batch of whole chunks.
    const bool ends_chunk = kSpans <= 4 || own_k_ % kChunk >= kChunk / 2;
    const int chunks = kSpans <= 4 ? 4 / kSpans : 1;
    own_k_ += ends_chunk ? (chunks * kChunk << layout.k_warps_log2) - (kSpans > 4 ? kChunk / 2 : 0)
                         : kChunk / 2;
  }

  // `span` counts from the warp's first.
  BITROOF_DEVICE void get(const Weight& w, const Layout& layout, uint32_t span, float unit,
                          Affine (&affines)[4]) {
    if (span % 4 == 0) {
      pending_.get(w, batch_);
      for (Affine& affine : batch_) affine.scale *= unit;
      request_batch(w, layout);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      affines[i] = {__shfl_sync(kAllLanes, batch_[i].scale, span, 4),
                    __shfl_sync(kAllLanes, batch_[i].shift, span, 4)};
    }
  }

 private:
  PendingAffines<4> pending_;
  Affine batch_[4] = {};
  int own_k_;
};

// Multiplies a warp's chunk of each stage.
template <class T, Codes kCodes, int kSpan, int kTileM>
class ChunkProduct {
  static constexpr int kChunk = chunk_columns(kCodes);
  static constexpr int kSpans = spans_per_chunk({kCodes, kSpan});
  static constexpr int kMTiles = kTileM / 8;
  static constexpr bool kWholeWords = reads_whole_words({kCodes, kSpan});
  using CodeDecoder = Decoder<T, kCodes>;
  static constexpr bool kOffsetLeavesLast = kSpans > 0 && CodeDecoder::kOffsetIsSmall;

 public:
  BITROOF_DEVICE ChunkProduct(const Layout& layout, int bits, int rows_m, int first_row,
                              int k_warp) {
    const int chunk = k_warp * (kChunk / 8) * bits;
    const int own_row = first_row + (kWholeWords ? lane_index() : quad_index());
    codes_ = kept(own_row * layout.codes.pitch + chunk);
    eight_rows_ = 8 * layout.codes.pitch;
#pragma unroll
    for (int j = 0; j < kMTiles; ++j) {
      // Rows past the last repeat it; their sums are dropped.
      const int row = min(8 * j + (kWholeWords ? quad_index() : lane_index() % 8), rows_m - 1);
      const int piece = kWholeWords ? lane_in_quad() : lane_index() / 8;
      x_[j] = kept(layout.x_offset + row * layout.x.pitch + 2 * k_warp * kChunk + 16 * piece);
    }
  }

  // get_factors(span, affines) gives the factors of each of the chunk's spans in turn.
  template <class GetFactors>
  BITROOF_DEVICE void add(Sums<kTileM>& sums, const CodeDecoder& decoder, uint32_t stage,
                          bool shifted, GetFactors get_factors) const {
    // Unrolled, the assembler would start every read early, and spill what short spans need.
#pragma unroll 1
    for (int section = 0; section < kSections; ++section)
      add_section(sums, decoder, stage, shifted, get_factors, section);
  }

 private:
  static constexpr int kSections = std::clamp(kSpans, 1, kChunk / kUnitWeights);  // of a chunk

  template <class GetFactors>
  BITROOF_DEVICE void add_section(Sums<kTileM>& sums, const CodeDecoder& decoder, uint32_t stage,
                                  bool shifted, GetFactors get_factors, int section) const {
    constexpr int kSteps = kChunk / 16 / kSections;
    constexpr int kStepsPerSpan = kChunk / 16 / (kSpans > 0 ? kSpans : 1);
    Sums<kTileM> span_sums;
    Sums<kTileM>& products = kSpans == 0 ? sums : span_sums;
    float x_sums[kMTiles][4] = {};
    Affine affines[4];
    Unit weights[4];
    uint32_t inputs[kMTiles][4];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int half = 2 * (step % 2);
      if (kSpans > 0 && step % kStepsPerSpan == 0)
        get_factors(section * (kSpans / kSections) + step / kStepsPerSpan, affines);
      // Never taken, but no read is moved up past it, for which there are no registers.
      if (kCodes == Codes::kInt2 && kTileM > 8 && step == kSteps / 2 && eight_rows_ == 0) return;
      if (half == 0) read_unit(weights, inputs, decoder, stage, section * (kSteps / 2) + step / 2);
#pragma unroll
      for (int j = 0; j < kMTiles; ++j) {
        const uint32_t* b = inputs[j] + half;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const uint32_t* upper = weights[2 * i].pairs + half;
          const uint32_t* lower = weights[2 * i + 1].pairs + half;
          ptx::mma<T>(products.tiles[i][j], {upper[0], lower[0], upper[1], lower[1]}, b[0], b[1]);
        }
        if constexpr (kSpans > 0) add_columns<T>(x_sums[j], b[0], b[1]);
      }
      if (kSpans > 0 && (step + 1) % kStepsPerSpan == 0) {
        fold(sums, span_sums, x_sums, affines, decoder.offset, shifted);
        span_sums = {};
        memset(x_sums, 0, sizeof(x_sums));
      }
    }
  }

  BITROOF_DEVICE void read_unit(Unit (&weights)[4], uint32_t (&inputs)[kMTiles][4],
                                const CodeDecoder& decoder, uint32_t stage, int unit) const {
    if constexpr (kWholeWords) {
      uint32_t words[4];
      ptx::load_tiles(words, stage + codes_ + 16 * unit);
#pragma unroll
      for (int i = 0; i < 16; ++i) weights[i / 4].pairs[i % 4] = decoder.pair_of(words, i);
#pragma unroll
      for (int j = 0; j < kMTiles; ++j) {
        const auto eight = ptx::shared_at<uint4>(stage + x_[j] + 64 * unit);
        memcpy(inputs[j], &eight, sizeof(eight));
      }
    } else {
#pragma unroll
      for (int j = 0; j < kMTiles; ++j) ptx::load_tiles(inputs[j], stage + x_[j] + 64 * unit);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        weights[i] =
            decoder.decode(decoder.read(SharedRow<false>{stage + codes_ + i * eight_rows_}, unit));
    }
    if constexpr (!kOffsetLeavesLast) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        uint32_t& pair = weights[i / 4].pairs[i % 4];
        pair = without_offset(decoder, pair);
      }
    }
  }

  static BITROOF_DEVICE void fold(Sums<kTileM>& sums, Sums<kTileM>& span_sums,
                                  const float (&x_sums)[kMTiles][4], const Affine (&affines)[4],
                                  float offset, bool shifted) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int j = 0; j < 2 * kMTiles; ++j) {
        sums.at(i, j) = add_span<kOffsetLeavesLast>(
            sums.at(i, j), span_sums.at(i, j), x_sums[j / 2][j % 2], affines[i], offset, shifted);
      }
    }
  }

  int codes_, eight_rows_;
  int x_[kMTiles];
};

}  // namespace bitroof::cuda::few_rows
