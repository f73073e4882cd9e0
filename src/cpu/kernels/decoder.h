// Decodes rectangles of any weight into a buffer.
#pragma once

#include "cpu/kernels/affines.h"
#include "cpu/kernels/codecs.h"

namespace bitroof::cpu::BITROOF_ISA {

// The number format that decoded weights and x are multiplied in, kPack values to a 32-bit word.
struct F32Operands {
  static constexpr int kPack = 1;

  static BITROOF_INLINE void store(float* out, const Floats* block) {
    BITROOF_UNROLL
    for (int64_t v = 0; v < kBlockVectors; ++v) store_f32(out + v * kLanes, block[v]);
  }

  static BITROOF_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
    return mul_add(a, b, sum);
  }
};

// Writes the values of the blocks that the codec decodes together.
template <class Operands, class Codec>
BITROOF_INLINE void decode_into(float* out, const Codec& codec, const uint8_t* codes) {
  const auto values = codec.decode(codes);
  BITROOF_UNROLL
  for (int64_t b = 0; b < Codec::kBlocks; ++b) {
    Operands::store(out + b * (kBlock / Operands::kPack), &values[b * kBlockVectors]);
  }
}

// How many rows ahead to fetch for a walk that has no better way.
inline constexpr int64_t kRowsAhead = 24;

class Decoder {
 public:
  static constexpr int64_t kMostCount = 512;

  Decoder(const Weight& w, const CodeTable& table)
      : w_(w), table_(table), affines_(w, table.step) {}

  // Each method writes whole blocks to each row of `out`, with finite padding. Rows are `pitch`
  // words apart.

  // The values of the codes in slot order, unscaled and still to be multiplied by table.gain().
  template <class Operands>
  void values(const Patch& patch, float* out, int64_t pitch) {
    with_codes(patch,
               [&]<class Codec>(Codec& codec, const PatchReader& reader) BITROOF_INLINE_LAMBDA {
                 const int64_t rows = patch.rows;
                 const int64_t row_words = round_up(patch.count, kBlock) / Operands::kPack;
                 for (int64_t row = 0; row < rows; ++row) {
                   const uint8_t* codes = reader.row(row);
                   float* words = out + row * pitch;
                   for (const float* end = words + row_words; words != end;
                        words += Codec::kBlocks * kBlock / Operands::kPack) {
                     decode_into<Operands>(words, codec, codes);
                     codes += Codec::kBlocks * codec.block_bytes();
                   }
                 }
               });
  }

  // Calls use(codec, reader), for a caller that decodes values at its own pace.
  template <class Use>
  void with_codes(const Patch& patch, const Use& use) {
    with_codec(table_.kind,
               [&]<class Codec>(std::type_identity<Codec>) { use_codec<Codec>(patch, use); });
  }

  // Whether that reader would be in place, whatever the codec.
  bool is_in_place(const Patch& patch) { return reader_for(patch, kMostOverreach).is_in_place(); }

  // The weights, in slot order. Scales are read ahead for later patches, up to column `k_end`.
  // Packed operands need groups_fit_blocks().
  template <class Operands>
  void weights(const Patch& patch, int64_t k_end, float* out, int64_t pitch) {
    if constexpr (Operands::kPack == 1) {
      if (!groups_fit_blocks(w_)) {
        exact_weights(patch, out, pitch);
        for (int64_t row = 0; row < patch.rows; ++row) {
          reorder<Into::kSlots>(table_.kind, out + row * pitch, patch.count);
        }
        return;
      }
    }
    affines_.hold(patch, k_end, patch.rows);
    const Runs runs = runs_of(patch);
    with_codec(table_.kind, [&]<class Codec>(std::type_identity<Codec>) {
      // Those that permute whole blocks are only for values.
      if constexpr (Codec::kOrder.size() == kHalfBlock)
        decode_weights<Codec, Operands>(patch, runs, out, pitch);
    });
    // Half a block of padding took its scale from beyond the row.
    const int64_t halves = ceil_div(patch.count, kHalfBlock);
    for (int64_t row = 0; runs.split != 0 && halves % 2 != 0 && row < patch.rows; ++row) {
      std::fill_n(out + row * pitch + halves * kHalfBlock / Operands::kPack,
                  kHalfBlock / Operands::kPack, 0.0F);
    }
  }

  // The weights in column order, with the product and the shift rounded separately.
  BITROOF_NOINLINE void exact_weights(const Patch& patch, float* out, int64_t pitch) {
    values<F32Operands>(patch, out, pitch);
    const int64_t group_cols = w_.scale.group_cols;
    for (int64_t row = 0; row < patch.rows; ++row, out += pitch) {
      reorder<Into::kColumns>(table_.kind, out, patch.count);
      const float gain = table_.gain();
      for (int64_t i = 0; gain != 1 && i < patch.count; ++i) out[i] *= gain;
      affines_.hold({patch.n + row, 1, patch.k, patch.count}, w_.k, 1);
      const float* factors = affines_.scales(patch.k);
      for (int64_t i = 0, group = patch.k / group_cols; i < patch.count; ++group, ++factors) {
        const float scale = factors[0];
        const float shift = factors[HeldAffines::kToShifts];
        const int64_t end = std::min(patch.count, (group + 1) * group_cols - patch.k);
        for (; i + kLanes <= end; i += kLanes) {
          store_f32(out + i, load_f32(out + i) * splat(scale) + splat(shift));
        }
        for (; i < end; ++i) out[i] = out[i] * scale + shift;
      }
    }
  }

  // Whether it has met a code that the table's codec cannot decode.
  bool has_failed() const { return failed_; }

 private:
  static constexpr int64_t kMostOverreach = 16;

  // The blocks of a row that share their scales are a run.
  struct Runs {
    const float* scales = nullptr;  // of the first run of the first row
    int64_t row_step = 0;
    int64_t first_blocks = 0;
    int64_t blocks = 0;
    int64_t split = 0;  // 1 if each half of a block has its own scale
  };

  Runs runs_of(const Patch& patch) const {
    const int64_t group_cols = w_.scale.group_cols;
    const int64_t blocks = ceil_div(group_cols, kBlock);
    return {.scales = affines_.scales(patch.k),
            .row_step = affines_.row_step(),
            .first_blocks = blocks - patch.k / kBlock % blocks,
            .blocks = blocks,
            .split = group_cols == kHalfBlock && is_grouped(w_) ? 1 : 0};
  }

  BITROOF_INLINE PatchReader reader_for(const Patch& patch, int64_t overreach) {
    const int64_t reach = round_up(patch.count, kBlock) / 8 * w_.bits + overreach;
    return {w_, patch, reach, copied_.data(), patch.count % kBlock == 0};
  }

  template <class Codec, class Use>
  BITROOF_NOINLINE void use_codec(const Patch& patch, const Use& use) {
    static_assert(Codec::kOverreach <= kMostOverreach);
    Codec codec(table_);
    use(codec, reader_for(patch, Codec::kOverreach));
    failed_ |= BITROOF_ISA::has_failed(codec);
  }

  template <class Codec, class Operands>
  BITROOF_NOINLINE void decode_weights(Patch patch, Runs runs, float* out, int64_t pitch) {
    constexpr int64_t kBlockWords = kBlock / Operands::kPack;
    constexpr bool kHasGain = Codec::kGains != CodecDefaults::kGains;
    const Codec codec(table_);
    const PatchReader reader = reader_for(patch, Codec::kOverreach);
    const int64_t blocks = ceil_div(patch.count, kBlock);
    const Floats gain = load_f32(Codec::kGains.data());

    for (int64_t row = 0; row < patch.rows; ++row, out += pitch) {
      const uint8_t* codes = reader.row(row);
      float* words = out;
      const float* end = out + blocks * kBlockWords;
      int64_t group = row * runs.row_step;
      for (int64_t run_blocks = runs.first_blocks; words < end; run_blocks = runs.blocks) {
        std::array<Floats, 2> scale;
        std::array<Floats, 2> shift;
        BITROOF_UNROLL
        for (int half = 0; half < 2; ++half) {
          scale[half] = splat(runs.scales[group + half * runs.split]);
          if constexpr (kHasGain) scale[half] = scale[half] * gain;
          shift[half] = splat(runs.scales[group + half * runs.split + HeldAffines::kToShifts]);
        }
        group += 1 + runs.split;
        do {
          Block block = codec.decode(codes);
          BITROOF_UNROLL
          for (int v = 0; v < kBlockVectors; ++v) {
            const int half = 2 * v / kBlockVectors;
            block[v] = mul_add(block[v], scale[half], shift[half]);
          }
          Operands::store(words, block.data());
          codes += codec.block_bytes();
          words += kBlockWords;
        } while (--run_blocks > 0 && words < end);
      }
    }
  }

  const Weight& w_;
  const CodeTable& table_;
  bool failed_ = false;
  HeldAffines affines_;
  std::array<uint8_t, kMostCount + kMostOverreach> copied_;
};

inline void dequantize(const Weight& w, const Matrix& out, int workers, const Context& context) {
  constexpr int64_t kTaskWeights = int64_t{1} << 15;
  const CodeTable table(w);
  const int64_t task_rows = ceil_div(kTaskWeights, w.k);
  run_tasks(context, workers, ceil_div(w.n, task_rows), [&](int64_t task, int64_t /*worker*/) {
    Decoder decoder(w, table);
    Buffer<Decoder::kMostCount> weights;
    for (int64_t n = task * task_rows; n < std::min(w.n, (task + 1) * task_rows); ++n) {
      for (int64_t k = 0; k < w.k; k += Decoder::kMostCount) {
        const int64_t count = std::min(Decoder::kMostCount, w.k - k);
        prefetch_codes(w, n + kRowsAhead, k, count);
        decoder.exact_weights({n, 1, k, count}, weights.data(), 0);
        store_floats(out, n, k, count, weights.data());
      }
    }
  });
}

}  // namespace bitroof::cpu::BITROOF_ISA
