// Decodes rectangles of any weight into a buffer.
#pragma once

#include "cpu/kernels/affines.h"
#include "cpu/kernels/codecs.h"

namespace bitroof::cpu::BITROOF_ISA {

// The number format that decoded weights and x are multiplied in, kPack values to a 32-bit word.
struct F32Operands {
  static constexpr int kPack = 1;

  static BITROOF_INLINE void store(float* out, const Block& block) {
    BITROOF_UNROLL
    for (int64_t v = 0; v < kBlockVectors; ++v) store_f32(out + v * kLanes, block[v]);
  }

  static BITROOF_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
    return mul_add(a, b, sum);
  }
};

// Rows [n, n + rows) and columns [k, k + count) of W. k is a multiple of kBlock.
struct Patch {
  int64_t n, rows, k, count;
};

class Decoder {
 public:
  static constexpr int64_t kMostRows = 24;
  static constexpr int64_t kMostCount = 512;

  Decoder(const Weight& w, const CodeTable& table) : w_(w), table_(table) {}

  // Each method writes whole blocks to each row of `out`, with finite padding. Rows are `pitch`
  // words apart.

  // The values of the codes, unscaled, in slot order.
  template <class Operands>
  void values(const Patch& patch, float* out, int64_t pitch) {
    decode<Operands>(patch, false, out, pitch);
  }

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
    hold_affines(patch, k_end);
    decode<Operands>(patch, true, out, pitch);
  }

  // The weights in column order, rounded just as weight_at() rounds them.
  BITROOF_NOINLINE void exact_weights(const Patch& patch, float* out, int64_t pitch) {
    values<F32Operands>(patch, out, pitch);
    const int64_t group_cols = w_.scale.group_cols;
    for (int64_t row = 0; row < patch.rows; ++row, out += pitch) {
      reorder<Into::kColumns>(table_.kind, out, patch.count);
      hold_affines({patch.n + row, 1, patch.k, patch.count}, w_.k);
      for (int64_t i = 0, group = patch.k / group_cols; i < patch.count; ++group) {
        const float scale = scales_[group - held_.group];
        const float shift = has_shift(w_) ? shifts_[group - held_.group] : 0.0F;
        const int64_t end = std::min(patch.count, (group + 1) * group_cols - patch.k);
        for (; i + kLanes <= end; i += kLanes) {
          store_f32(out + i, load_f32(out + i) * splat(scale) + splat(shift));
        }
        for (; i < end; ++i) out[i] = out[i] * scale + shift;
      }
    }
  }

 private:
  static constexpr int64_t kHeldGroups = kMostRows * kMostCount / kHalfBlock;

  void hold_affines(const Patch& patch, int64_t k_end) {
    const int64_t group_cols = w_.scale.group_cols;
    if (patch.n == held_.n && patch.rows == held_.rows && patch.k >= held_.group * group_cols &&
        patch.k + patch.count <= (held_.group + held_.groups) * group_cols) {
      return;
    }
    const int64_t group = patch.k / group_cols;
    held_ = {patch.n, patch.rows, group,
             std::min(ceil_div(k_end, group_cols) - group, kHeldGroups / patch.rows)};
    load_affines(w_, held_, scales_.data(), shifts_.data());
  }

  template <class Operands>
  void decode(const Patch& patch, bool scaled, float* out, int64_t pitch) {
    with_codec(table_.kind, [&]<class Codec>(std::type_identity<Codec>) {
      decode_with<Codec, Operands>(patch, scaled, out, pitch);
    });
  }

  template <class Codec, class Operands>
  BITROOF_NOINLINE void decode_with(Patch patch, bool scaled, float* out, int64_t pitch) {
    const Codec codec(table_);
    const int64_t blocks = ceil_div(patch.count, kBlock);
    const int64_t block_bytes = kBlock / 8 * w_.bits;
    const int64_t reach = blocks * block_bytes + Codec::kOverreach;
    const int64_t ahead = kMostRows * w_.row_stride_bits / 8;
    const bool shifted = scaled && has_shift(w_);
    // A run is the blocks that share their scales: one for both halves, or one for each.
    const int64_t group_cols = w_.scale.group_cols;
    const bool grouped = scaled && is_grouped(w_);
    const int64_t split = grouped && group_cols == kHalfBlock ? 1 : 0;
    const int64_t run_blocks = grouped ? ceil_div(group_cols, kBlock) : blocks;
    const int64_t first_run_blocks = run_blocks - (grouped ? patch.k / kBlock % run_blocks : 0);
    const int64_t first_group = grouped ? patch.k / group_cols - held_.group : 0;

    for (int64_t row = 0; row < patch.rows; ++row) {
      const int64_t bit = (patch.n + row) * w_.row_stride_bits + patch.k * w_.bits;
      const uint8_t* codes = static_cast<const uint8_t*>(w_.codes) + bit / 8;
      for (int64_t line = 0; line < reach; line += 64) prefetch(codes, ahead + line);
      if (bit % 8 != 0 || patch.count % kBlock != 0 || bit / 8 + reach > w_.code_bytes) {
        copy_codes(w_, patch.n + row, patch.k, patch.count, copied_.data(), reach);
        codes = copied_.data();
      }
      float* words = out + row * pitch;
      int64_t group = row * held_.groups + first_group;
      const int64_t last_group = (row + 1) * held_.groups - 1;
      for (int64_t block = 0, end = first_run_blocks; block < blocks; end += run_blocks) {
        const std::array<int64_t, 2> groups{group, std::min(group + split, last_group)};
        std::array<Floats, 2> scale;
        std::array<Floats, 2> shift;
        BITROOF_UNROLL
        for (int half = 0; half < 2; ++half) {
          scale[half] = splat((scaled ? scales_[groups[half]] : 1.0F) * Codec::kGain);
          // Only -0 leaves the sign of a zero as it was.
          shift[half] = splat(shifted ? shifts_[groups[half]] : -0.0F);
        }
        group += 1 + split;
        for (const int64_t stop = std::min(end, blocks); block < stop; ++block) {
          Block decoded = codec.decode(codes);
          BITROOF_UNROLL
          for (int v = 0; v < kBlockVectors; ++v) {
            const int half = 2 * v / kBlockVectors;
            decoded[v] = mul_add(decoded[v], scale[half], shift[half]);
          }
          Operands::store(words, decoded);
          codes += block_bytes;
          words += kBlock / Operands::kPack;
        }
      }
    }
  }

  const Weight& w_;
  const CodeTable& table_;
  GroupRange held_;
  Buffer<kHeldGroups> scales_;
  Buffer<kHeldGroups> shifts_;
  std::array<uint8_t, kMostCount + 16> copied_;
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
        decoder.exact_weights({n, 1, k, count}, weights.data(), 0);
        store_floats(out, n, k, count, weights.data());
      }
    }
  });
}

}  // namespace bitroof::cpu::BITROOF_ISA
