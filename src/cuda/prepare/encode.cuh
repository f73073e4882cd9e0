// From the transformed values of a row, spread over a block of threads, to codes and a scale.
#pragma once

#include "cuda/prepare/layout.h"
#include "cuda/prepare/rotate.cuh"

namespace bitroof::cuda::preparing {

// The row's greatest magnitude or, for levels, its sum of squares.
template <Output kOutput>
class RowSize {
 public:
  template <int kLength>
  BITROOF_DEVICE void add(const Values<kLength>& values) {
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
      const float value = values.at[i];
      own_[i % 2] = kOutput == Output::kLevels ? fmaf(value, value, own_[i % 2])
                                               : combine(own_[i % 2], value);
    }
  }

  // The whole block calls it, and must synchronize before it calls again.
  [[nodiscard]] BITROOF_DEVICE float of_block() const {
    __shared__ float of_warps[kWarpSize];
    const float own = of_warp(combine(own_[0], own_[1]));
    if (lane_index() == 0) of_warps[threadIdx.x / kWarpSize] = own;
    __syncthreads();
    return of_warp(lane_index() < blockDim.x / kWarpSize ? of_warps[lane_index()] : 0.0F);
  }

 private:
  static BITROOF_DEVICE float combine(float a, float b) {
    return kOutput == Output::kLevels ? a + b : ptx::max_magnitude(a, b);
  }

  static BITROOF_DEVICE float of_warp(float value) {
#pragma unroll
    for (int step = 1; step < kWarpSize; step *= 2)
      value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
    return value;
  }

  float own_[2] = {};
};

template <int kLength>
struct CodeWords {
  uint32_t at[kLength / 4];
};

// The low byte of each code_of(value).
template <int kLength, class CodeOf>
BITROOF_DEVICE CodeWords<kLength> pack_codes(const Values<kLength>& values, CodeOf code_of) {
  CodeWords<kLength> words;
#pragma unroll
  for (int i = 0; i < kLength; i += 4) {
    const float* four = values.at + i;
    words.at[i / 4] = ptx::permute(ptx::permute(code_of(four[0]), code_of(four[1]), 0x40),
                                   ptx::permute(code_of(four[2]), code_of(four[3]), 0x40), 0x5410);
  }
  return words;
}

// The whole block calls prepare(), and synchronizes before it encodes. For each row, start_row()
// takes the RowSize of values that still lack `normalizer`, and writes the scale. A row that is not
// finite gets any codes.
template <Output kOutput>
class Encoder;

BITROOF_DEVICE void store_scale(const Preparation& p, int64_t row, float scale) {
  if (threadIdx.x == 0) static_cast<float*>(p.scale.data)[row * p.scale.stride] = scale;
}

template <>
class Encoder<Output::kFloats> {
 public:
  BITROOF_DEVICE void prepare(const Preparation& /*p*/, char /*built_in*/) {}
};

template <>
class Encoder<Output::kScaled> : public Encoder<Output::kFloats> {
 public:
  BITROOF_DEVICE void start_row(const Preparation& p, int64_t row, float size, float normalizer) {
    const float scale =
        absmax_scale(size * normalizer, p.out.dtype == BITROOF_I8 ? kLargestInt8 : kLargestE4m3);
    store_scale(p, row, scale);
    factor_ = normalizer / scale;
  }

  template <int kLength>
  [[nodiscard]] BITROOF_DEVICE CodeWords<kLength> encode(const Preparation& p,
                                                         const Values<kLength>& values) const {
    // Adding this leaves the nearest integer in the low bits.
    constexpr float kRounder = 0x1.8p23F;
    if (p.out.dtype == BITROOF_I8) {
      return pack_codes(
          values, [&](float value) { return bit_cast<uint32_t>(fmaf(value, factor_, kRounder)); });
    }
    if constexpr (ptx::kConvertsFp8) {
      CodeWords<kLength> words;
#pragma unroll
      for (int i = 0; i < kLength; i += 4) {
        const float* four = values.at + i;
        words.at[i / 4] =
            ptx::permute(ptx::floats_to_e4m3_pair(four[0] * factor_, four[1] * factor_),
                         ptx::floats_to_e4m3_pair(four[2] * factor_, four[3] * factor_), 0x5410);
      }
      return words;
    } else {
      return pack_codes(values, [&](float value) { return rough_e4m3(value * factor_); });
    }
  }

 private:
  // Rounds to nearest even, for magnitudes under 464.
  static BITROOF_DEVICE uint32_t rough_e4m3(float value) {
    // This lines the exponents up, subnormals included.
    const auto bits = bit_cast<uint32_t>(fabsf(value) * 0x1p-120F);
    return (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20 | (bit_cast<uint32_t>(value) >> 24 & 0x80);
  }

  float factor_;
};

template <>
class Encoder<Output::kLevels> {
 public:
  BITROOF_DEVICE void prepare(const Preparation& p, const Surrogates& built_in) {
    const Steps& steps = p.steps;
    const bool is_own = steps.levels.data != nullptr;
    count_ = level_count(steps);
    level_scale_ = is_own ? 1.0F : built_in.level_scale;
    for (auto i = static_cast<int>(threadIdx.x); i < count_; i += static_cast<int>(blockDim.x)) {
      const int below = min(i, count_ - 2);
      boundaries()[i] =
          is_own ? static_cast<const float*>(steps.boundaries.data)[below * steps.boundaries.stride]
                 : built_in.boundaries[below];
      levels()[i] = is_own ? static_cast<const uint8_t*>(steps.levels.data)[i * steps.levels.stride]
                           : static_cast<uint8_t>(built_in.levels[i]);
    }
  }

  BITROOF_DEVICE void start_row(const Preparation& p, int64_t row, float size, float normalizer) {
    const float norm = sqrtf(size) * normalizer;
    store_scale(p, row, if_finite(norm, norm * level_scale_));
    factor_ = normalizer / fmaxf(norm + p.steps.epsilon, kSmallestScale);
  }

  template <int kLength>
  [[nodiscard]] BITROOF_DEVICE CodeWords<kLength> encode(const Preparation& /*p*/,
                                                         const Values<kLength>& values) const {
    return pack_codes(values, [&](float value) -> uint32_t {
      return levels()[count_below([&](float boundary) { return boundary < value * factor_; })];
    });
  }

 protected:
  static BITROOF_DEVICE float* boundaries() {
    __shared__ float values[kMostLevels];
    return values;
  }
  static BITROOF_DEVICE uint8_t* levels() {
    __shared__ uint8_t values[kMostLevels];
    return values;
  }

  template <class IsBelow>
  BITROOF_DEVICE int count_below(IsBelow is_below) const {
    int index = 0;
#pragma unroll 1
    for (int step = count_ / 2; step > 0; step /= 2) {
      if (is_below(boundaries()[index + step - 1])) index += step;
    }
    return index;
  }

  int count_;
  float level_scale_;
  float factor_;
};

// For a block that encodes many rows. It cuts the boundaries' range into equal cells of at most one
// boundary each, which leaves one load and one comparison for each value.
class CellEncoder : public Encoder<Output::kLevels> {
 public:
  BITROOF_DEVICE void prepare(const Preparation& p, const Surrogates& built_in) {
    Encoder::prepare(p, built_in);
    __syncthreads();
    // Enough for Lloyd-Max codebooks. The 32 cells of narrow ones each have a bank.
    cell_bits_ = p.steps.activations <= 4 ? 5 : p.steps.activations + 2;
    const auto count = static_cast<float>(1 << cell_bits_);
    slope_ = (count - 1) / count / (boundaries()[count_ - 2] - boundaries()[0]);
    origin_ = 0.5F / count - boundaries()[0] * slope_;
    const auto key_of = [&](float boundary) {
      return fixed_point(boundary, slope_) << kExponentBits;
    };
    bool crowded = false;
    for (uint32_t cell = threadIdx.x; cell < 1U << cell_bits_; cell += blockDim.x) {
      const auto count_before = [&](uint32_t end) {
        return count_below(
            [&](float boundary) { return key_of(boundary) >> (32 - cell_bits_) < end; });
      };
      const int first = count_before(cell);
      const int last = count_before(cell + 1);
      crowded |= last > first + 1;
      // A value that equals its boundary goes down.
      const uint32_t threshold =
          min((key_of(boundaries()[first]) << cell_bits_ >> 16) + 1, 0xFFFFU);
      cells()[cell] = threshold << 16 | levels()[last] << 8 | levels()[first];
    }
    usable_ = __syncthreads_or(static_cast<int>(crowded)) == 0;
  }

  template <int kLength>
  [[nodiscard]] BITROOF_DEVICE CodeWords<kLength> encode(const Preparation& p,
                                                         const Values<kLength>& values) const {
    if (!usable_) return Encoder::encode(p, values);
    const float slope = slope_ * factor_;
    const uint32_t table = ptx::shared_address(cells());
    const uint32_t mask = ((1U << cell_bits_) - 1) * 4;
    const uint32_t to_fraction = 1U << (kExponentBits + cell_bits_);
    return pack_codes(values, [&](float value) {
      const uint32_t bits = fixed_point(value, slope);
      const auto cell =
          ptx::shared_at<uint32_t>(table + (bits >> (30 - kExponentBits - cell_bits_) & mask));
      return bits * to_fraction > cell ? cell >> 8 : cell;
    });
  }

 private:
  static constexpr int kExponentBits = 9;  // with the sign

  // Each has its boundary's place in the cell, the level above that, and the level below.
  static BITROOF_DEVICE uint32_t* cells() {
    __shared__ uint32_t values[4 * kMostLevels];
    return values;
  }

  // A float from 1 to just under 2, whose mantissa is the cell and then the place within it.
  [[nodiscard]] BITROOF_DEVICE uint32_t fixed_point(float value, float slope) const {
    return bit_cast<uint32_t>(fmaf(__saturatef(fmaf(value, slope, origin_)), 1 - 0x1p-22F, 1));
  }

  int cell_bits_;
  float slope_, origin_;
  bool usable_;
};

// The rest is for the two fast kernels, whose rows are 16-bit floats or bytes, aligned to 16 bytes,
// and have a multiple of eight values.

template <int kLength>
BITROOF_DEVICE void store_aligned(const Matrix& out, int64_t row, int col,
                                  const CodeWords<kLength>& words) {
  char* start = static_cast<char*>(out.data) + row * out.row_stride + col;
  const int room = static_cast<int>(out.cols) - col;
#pragma unroll
  for (int i = 0; i < kLength; i += 16) {
    const uint32_t* four = words.at + i / 4;
    if (i + 16 <= room) *reinterpret_cast<uint4*>(start + i) = {four[0], four[1], four[2], four[3]};
    if (i + 8 == room) *reinterpret_cast<uint2*>(start + i) = {four[0], four[1]};
  }
}

template <int kLength>
BITROOF_DEVICE void store_aligned(const Matrix& out, int64_t row, int col,
                                  const Values<kLength>& values, float factor) {
  uint16_t* start = static_cast<uint16_t*>(out.data) + row * out.row_stride + col;
  const auto store_all = [&]<class T>(Pairs<T> /*type*/) {
#pragma unroll
    for (int i = 0; i < kLength; i += 8) {
      const auto pair = [&](int j) {
        return Pairs<T>::make(values.at[i + j] * factor, values.at[i + j + 1] * factor);
      };
      if (col + i < static_cast<int>(out.cols))
        *reinterpret_cast<uint4*>(start + i) = {pair(0), pair(2), pair(4), pair(6)};
    }
  };
  if (out.dtype == BITROOF_BF16) {
    store_all(Pairs<Bf16>{});
  } else {
    store_all(Pairs<F16>{});
  }
}

}  // namespace bitroof::cuda::preparing
