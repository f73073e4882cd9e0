// bitroof_quantize_weight: each group's scale, shift and codes, by a search over its range.
//
// The lanes hold the candidates, so the search needs no reductions and takes groups of any size.
// _fit_affine in python/bitroof/quantizers.py does the same on other devices, and gives the
// reasons.
#pragma once

#include "cpu/kernels/math.h"

namespace bitroof::cpu::BITROOF_ISA::fit {

inline constexpr int kCandidates = 16;
inline constexpr int kVectors = kCandidates / kLanes;
// A candidate's range is the group's own, less this many levels for each place after kWhole.
inline constexpr float kClippingStep = 0.16F;
inline constexpr int kWhole = 4;
inline constexpr int64_t kPiece = 2048;

BITROOF_INLINE Floats round_to_integer(Floats a) { return a + splat(kRounder) - splat(kRounder); }

BITROOF_INLINE Floats round_to(int32_t dtype, Floats a) {
  if (dtype == BITROOF_F32) return a;
  std::array<uint16_t, kLanes> halves;
  dtype == BITROOF_BF16 ? store_bf16(halves.data(), a) : store_f16(halves.data(), a);
  return dtype == BITROOF_BF16 ? load_bf16(halves.data()) : load_f16(halves.data());
}

// One row of the dense matrix as floats, converted many groups at a time.
class RowWindow {
 public:
  RowWindow(const Matrix& dense, int64_t row) : dense_(dense), row_(row) {}

  // Calls body(values, count) on pieces of columns [k, end). Each may be read to a whole block.
  template <class Body>
  BITROOF_INLINE void for_each_piece(int64_t k, int64_t end, const Body& body) {
    for (; k < end; k += kPiece) {
      const int64_t count = std::min(kPiece, end - k);
      if (k < first_ || k + count > first_ + held_) hold(k);
      body(&values_[k - first_], count);
    }
  }

 private:
  void hold(int64_t k) {
    first_ = k;
    held_ = std::min(2 * kPiece, dense_.cols - k);
    load_floats(dense_, row_, k, held_, values_.data());
    std::fill_n(&values_[held_], kBlock, 0.0F);
  }

  const Matrix& dense_;
  int64_t row_;
  int64_t first_ = 0;
  int64_t held_ = 0;
  Buffer<2 * kPiece + kBlock> values_;
};

// Collects codes, one to a byte, and writes them as a bit stream.
class RowPacker {
 public:
  RowPacker(uint8_t* out, int bits) : out_(out), bits_(bits) {}

  // Room for a piece, rounded up to a block.
  uint8_t* append(int64_t count) {
    if (count_ >= kPiece) flush(count_ / 8 * 8);
    count_ += count;
    return &codes_[count_ - count];
  }

  void finish() {
    std::fill_n(&codes_[count_], 8, uint8_t{0});
    flush(count_);
  }

 private:
  void flush(int64_t count) {
    const int bits = bits_;
    // Each eight codes join in pairs, fours and eights, and overwrite the front of the buffer.
    for (int64_t i = 0; i < count; i += 8) {
      uint64_t word =
          read_unaligned<uint64_t>(&codes_[i]) & 0x0101010101010101U * ((1U << bits) - 1);
      word = (word & 0x00FF00FF00FF00FFU) | (word & 0xFF00FF00FF00FF00U) >> (8 - bits);
      word = (word & 0x0000FFFF0000FFFFU) | (word & 0xFFFF0000FFFF0000U) >> (16 - 2 * bits);
      word = (word & 0x00000000FFFFFFFFU) | (word & 0xFFFFFFFF00000000U) >> (32 - 4 * bits);
      std::memcpy(&codes_[i / 8 * bits], &word, sizeof(word));
    }
    out_ = std::copy_n(codes_.data(), ceil_div<int64_t>(count * bits, 8), out_);
    count_ -= count;
    std::copy_n(&codes_[count], count_, codes_.data());
  }

  uint8_t* out_;
  int bits_;
  int64_t count_ = 0;
  std::array<uint8_t, 2 * kPiece + kBlock> codes_;
};

class Fitter {
 public:
  explicit Fitter(const Weight& w)
      : w_(w), dtype_(w.scale.values.dtype), top_(static_cast<float>((1 << w.bits) - 1)) {
    for (int i = 0; i < kCandidates; ++i) {
      fractions_[i] = 1 - static_cast<float>(i - kWhole) * kClippingStep / (top_ + 1);
    }
  }

  void fit_row(const Matrix& dense, int64_t n) const {
    RowWindow row(dense, n);
    auto* codes = static_cast<uint8_t*>(const_cast<void*>(w_.codes));
    RowPacker packer(codes + n * (w_.row_stride_bits / 8), w_.bits);
    const int64_t size = w_.scale.group_cols;
    const int64_t most = std::clamp<int64_t>(kPiece / size, 1, kMostGroups);
    // Each step has a long latency, which the same step of the next groups can hide.
    std::array<Group, kMostGroups> all;
    for (int64_t first = 0; first < w_.scale.values.cols; first += most) {
      const std::span groups(all.data(),
                             static_cast<size_t>(std::min(most, w_.scale.values.cols - first)));
      int64_t k = first * size;
      for (Group& group : groups) {
        group.k = k;
        group.end = k = std::min(w_.k, k + size);
        find_range(row, group);
      }
      for (Group& group : groups) propose(group);
      for (Group& group : groups) weigh(row, group);
      int64_t index = first;
      for (const Group& group : groups) {
        const Affine best = best_of(group);
        store(w_.scale.values, n, index, holds(group.high - group.low) ? best.scale : NAN);
        store(w_.shift.values, n, index++, best.shift);
        row.for_each_piece(group.k, group.end, [&](const float* values, int64_t count) {
          encode_piece(values, count, best, packer.append(count));
        });
      }
    }
    packer.finish();
  }

 private:
  static constexpr int64_t kMostGroups = 16;

  // Columns [k, end) of a row, and its candidates.
  struct Group {
    Buffer<kCandidates> scales, shifts, inverses, losses;
    int64_t k, end;
    float low, high;
  };

  static BITROOF_INLINE void find_range(RowWindow& row, Group& group) {
    Floats low = splat(INFINITY);
    Floats high = splat(-INFINITY);
    const auto add = [&](Floats v) {
      low = min(low, v);
      high = max(high, v);
    };
    row.for_each_piece(group.k, group.end, [&](const float* values, int64_t count) {
      if (count >= kLanes) cover_with_vectors(count, [&](int64_t i) { add(load_f32(values + i)); });
      for (int64_t i = 0; count < kLanes && i < count; ++i) add(splat(values[i]));
    });
    group.low = first_lane(across_lanes(low, [](Floats a, Floats b) { return min(a, b); }));
    group.high = first_lane(across_lanes(high, [](Floats a, Floats b) { return max(a, b); }));
  }

  // Whether a 16-bit scale has the group's step as a normal number.
  bool holds(float span) const {
    if (dtype_ == BITROOF_F32 || span == 0) return true;
    return dtype_ == BITROOF_F16 ? span >= 0x1p-14F * top_ && span <= 0x1p15F
                                 : span >= FLT_MIN * top_;
  }

  BITROOF_INLINE void propose(Group& group) const {
    const float low = group.low;
    const float high = group.high;
    BITROOF_UNROLL
    for (int i = 0; i < kCandidates; i += kLanes) {
      const Floats scale = round_to(dtype_, splat((high - low) / top_) * load_f32(&fractions_[i]));
      const Floats inverse = splat(1) / max(scale, splat(FLT_MIN));
      const Floats lowest = splat((low + high) / 2) * inverse - splat(top_ / 2);
      const Floats shift =
          low <= 0 && high >= 0 ? round_to_integer(clamp(lowest, -top_, 0)) * scale : splat(low);
      store_f32(&group.scales[i], scale);
      store_f32(&group.shifts[i], round_to(dtype_, shift));
      store_f32(&group.inverses[i], inverse);
    }
  }

  BITROOF_INLINE void weigh(RowWindow& row, Group& group) const {
    // Two sums for each candidate hide the latency of adding.
    std::array<std::array<Floats, kVectors>, 2> errors{};
    const auto add = [&](float value, std::array<Floats, kVectors>& sums) {
      BITROOF_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Floats level = (splat(value) - load_f32(&group.shifts[v * kLanes])) *
                             load_f32(&group.inverses[v * kLanes]);
        const Floats error = level - round_to_integer(clamp(level, 0, top_));
        sums[v] = mul_add(error, error, sums[v]);
      }
    };
    row.for_each_piece(group.k, group.end, [&](const float* values, int64_t count) {
      for (int64_t i = 0; i + 1 < count; i += 2) {
        add(values[i], errors[0]);
        add(values[i + 1], errors[1]);
      }
      if (count % 2 != 0) add(values[count - 1], errors[0]);
    });
    BITROOF_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats fraction = load_f32(&fractions_[v * kLanes]);
      store_f32(&group.losses[v * kLanes], (errors[0][v] + errors[1][v]) * fraction * fraction);
    }
  }

  static BITROOF_INLINE Affine best_of(const Group& group) {
    // Each loss carries its place in its last bits, so that a plain minimum finds the best.
    uint32_t least = UINT32_MAX;
    for (uint32_t i = 0; i < kCandidates; ++i) {
      least =
          std::min(least, std::bit_cast<uint32_t>(group.losses[i]) / kCandidates * kCandidates + i);
    }
    return {group.scales[least % kCandidates], group.shifts[least % kCandidates]};
  }

  BITROOF_INLINE void encode_piece(const float* values, int64_t count, Affine affine,
                                   uint8_t* out) const {
    const Floats divisor = splat(affine.scale > 0 ? affine.scale : 1);
    for (int64_t i = 0; i < count; i += kBlock) {
      Block block;
      BITROOF_UNROLL
      for (int64_t v = 0; v < kBlockVectors; ++v) {
        const Floats level = (load_f32(values + i + v * kLanes) - splat(affine.shift)) / divisor;
        block[v] = clamp(level, 0, top_) + splat(kRounder);
      }
      store_low_bytes(out + i, block);
    }
  }

  const Weight& w_;
  int32_t dtype_;
  float top_;
  Buffer<kCandidates> fractions_;
};

inline void run(const Matrix& dense, const Weight& w, int workers, const Context& context) {
  const Fitter fitter(w);
  const int64_t task_rows = ceil_div(8 * kPiece, w.k);
  run_tasks(context, workers, ceil_div(w.n, task_rows), [&](int64_t task, int64_t /*worker*/) {
    for (int64_t n = task * task_rows; n < std::min(w.n, (task + 1) * task_rows); ++n) {
      fitter.fit_row(dense, n);
    }
  });
}

}  // namespace bitroof::cpu::BITROOF_ISA::fit
