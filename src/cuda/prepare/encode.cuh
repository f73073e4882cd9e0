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

  // 1 or, if squares left the range of f32, what to multiply the values by before a second try.
  static BITROOF_DEVICE float rescue(float size) {
    if (kOutput != Output::kLevels) return 1;
    if (size < 0x1p-80F) return 0x1p80F;
    return isinf(size) ? 0x1p-80F : 1.0F;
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

// Adding this leaves the nearest integer in the low bits.
inline constexpr float kRounder = 0x1.8p23F;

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
    limit_lookahead(i);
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
    const int count = level_count(steps);
    if (threadIdx.x == 0) book() = {count, is_own ? 1.0F : built_in.level_scale};
    for (auto i = static_cast<int>(threadIdx.x); i < count; i += static_cast<int>(blockDim.x)) {
      const int below = min(i, count - 2);
      boundaries()[i] =
          is_own ? static_cast<const float*>(steps.boundaries.data)[below * steps.boundaries.stride]
                 : built_in.boundaries[below];
      levels()[i] = is_own ? static_cast<const uint8_t*>(steps.levels.data)[i * steps.levels.stride]
                           : static_cast<uint8_t>(built_in.levels[i]);
    }
  }

  BITROOF_DEVICE void start_row(const Preparation& p, int64_t row, float size, float normalizer) {
    const float norm = size * rsqrtf(fmaxf(size, 1e-37F)) * normalizer;
    store_scale(p, row, if_finite(norm, norm * book().level_scale));
    factor_ = normalizer * ptx::rough_reciprocal(fmaxf(norm + p.steps.epsilon, kSmallestScale));
  }

  template <int kLength>
  [[nodiscard]] BITROOF_DEVICE CodeWords<kLength> encode(const Preparation& /*p*/,
                                                         const Values<kLength>& values) const {
    return pack_codes(values, [&](float value) { return search(value); });
  }

  [[nodiscard]] BITROOF_DEVICE uint32_t search(float value) const {
    return levels()[count_below([&](float boundary) { return boundary < value * factor_; })];
  }

 protected:
  // In shared memory, as the gathering kernel has no registers to spare.
  struct Book {
    int count;
    float level_scale;
  };
  static BITROOF_DEVICE Book& book() {
    __shared__ Book value;
    return value;
  }
  static BITROOF_DEVICE float* boundaries() {
    __shared__ float values[kMostLevels];
    return values;
  }
  static BITROOF_DEVICE uint8_t* levels() {
    __shared__ uint8_t values[kMostLevels];
    return values;
  }

  template <class IsBelow>
  static BITROOF_DEVICE int count_below(IsBelow is_below) {
    int index = 0;
#pragma unroll 1
    for (int step = book().count / 2; step > 0; step /= 2) {
      if (is_below(boundaries()[index + step - 1])) index += step;
    }
    return index;
  }

  float factor_;
};

// For a block that encodes many rows. It cuts the boundaries' range into equal cells of at most one
// boundary each, which leaves one comparison for each value.
class CellEncoder : public Encoder<Output::kLevels> {
 public:
  BITROOF_DEVICE void prepare(const Preparation& p, const Surrogates& built_in) {
    Encoder::prepare(p, built_in);
    __syncthreads();
    // A margin keeps the outer boundaries off the ends, where values are clamped.
    constexpr float kMargin = 0x1p-10F;
    const float slope = (1 - 2 * kMargin) / (boundaries()[book().count - 2] - boundaries()[0]);
    const float origin = kMargin - boundaries()[0] * slope;
    const auto place_of = [&](float boundary) { return fmaf(boundary, slope, origin); };
    bool crowded = !isfinite(slope);
    for (auto cell = static_cast<int>(threadIdx.x); cell <= last_cell();
         cell += static_cast<int>(blockDim.x)) {
      const auto count_before = [&](int end) {
        return count_below([&](float boundary) {
          return rounded_cell(place_of(boundary), static_cast<float>(last_cell())) -
                     bit_cast<int>(kRounder) <
                 end;
        });
      };
      const int first = count_before(cell);
      const int last = count_before(cell + 1);
      crowded |= last > first + 1;
      cells()[cell] = {place_of(boundaries()[first]),
                       uint32_t{levels()[last]} << 8 | levels()[first]};
    }
    // A codebook that is crowded anywhere gets no slope, and is searched instead.
    const bool usable = __syncthreads_or(static_cast<int>(crowded)) == 0;
    if (threadIdx.x == 0) range() = {usable ? slope : 0, origin};
  }

  // `slots` is shared memory of the thread's own, with room for the values.
  template <int kLength>
  [[nodiscard]] BITROOF_DEVICE CodeWords<kLength> encode(const Values<kLength>& values,
                                                         uint32_t slots) const {
    if (range().x == 0) {
      ptx::shared_at<Values<kLength>>(slots) = values;
#pragma unroll 1
      for (int i = 0; i < kLength; ++i)
        ptx::shared_at<uint8_t>(slots + i) =
            static_cast<uint8_t>(search(ptx::shared_at<float>(slots + 4 * i)));
      return ptx::shared_at<CodeWords<kLength>>(slots);
    }
    const float slope = range().x * factor_;
    const float origin = range().y;
    const auto last = static_cast<float>(last_cell());
    const auto table =
        kept<uint32_t>(ptx::shared_address(cells()) - sizeof(Cell) * bit_cast<uint32_t>(kRounder));
    return pack_codes(values, [&](float value) {
      const float place = __saturatef(fmaf(value, slope, origin));
      const auto cell = ptx::shared_at<Cell>(table + sizeof(Cell) * rounded_cell(place, last));
      return place > cell.boundary ? cell.levels >> 8 : cell.levels;
    });
  }

 private:
  struct alignas(8) Cell {
    float boundary;   // as a place from 0 to 1
    uint32_t levels;  // above it, and in the low byte below it
  };

  static BITROOF_DEVICE Cell* cells() {
    __shared__ Cell values[3 * kMostLevels];
    return values;
  }
  // The slope and origin that take a value to its place.
  static BITROOF_DEVICE float2& range() {
    __shared__ float2 value;
    return value;
  }

  // Enough for Lloyd-Max codebooks, and few enough that narrow ones seldom share a bank.
  static BITROOF_DEVICE int last_cell() {
    return book().count <= 16 ? 5 * book().count / 4 + 1 : 3 * book().count - 1;
  }
  static BITROOF_DEVICE int rounded_cell(float place, float last) {
    return bit_cast<int>(fmaf(place, last, kRounder));
  }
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
