// Applies each group's scale and shift to decoded weights in 16-bit arithmetic, before the product.
// With many rows of x that is cheaper than scaling each group's sums.
#pragma once

#include "cuda/decoders/all.cuh"
#include "cuda/factors.cuh"

namespace bitroof::cuda {

// Serves the two rows of a quad. Its four lanes load and convert four spans at a time, one batch
// ahead, and pass them round.
//
// Integers are first centred on the code nearest zero, which is exact. What remains of the shift is
// under half a step, so rounding it and the scale to T costs no more than rounding the weight.
template <class T, Codes kCodes, int kSpan>
class GroupScaler {
  using P = Pairs<T>;
  using Native = typename P::Native;
  static constexpr bool kCentres = kCodes != Codes::kE4m3 && kCodes != Codes::kE5m2;

 public:
  BITROOF_DEVICE GroupScaler(const FactorLayout& layout, const uint32_t (&rows)[2])
      : pending_(layout, rows) {}

  // The batch that starts at column k.
  BITROOF_DEVICE void request(const Weight& w, const FactorLayout& layout, int k) {
    pending_.request(w, layout, pending_.group_of(w, layout, k + lane_in_quad() * kSpan));
  }

  // Keeps the weights in columns [first_k, end_k) within f16's range.
  BITROOF_DEVICE void fit_range(const Weight& w, const FactorLayout& layout,
                                const Decoder<T, kCodes>& decoder, int first_k, int end_k) {
    // Small multiples of an f16 scale are as exact in f16 as they will ever be.
    const bool shift_fits =
        !has_shift(w) || w.shift_is_zero_point != 0 || w.shift.values.dtype == BITROOF_F16;
    if (kIsBf16<T> || (is_integer(w) && w.scale.values.dtype == BITROOF_F16 && shift_fits)) return;
    constexpr int kInFlight = 2;
    float bounds[2] = {};
    const uint32_t last_group = pending_.group_of(w, layout, end_k - 1);
#pragma unroll 1
    for (uint32_t group = pending_.group_of(w, layout, first_k); group <= last_group;
         group += 4 * kInFlight) {
      PendingAffines<2> scans[kInFlight] = {pending_.for_same_rows(), pending_.for_same_rows()};
#pragma unroll
      for (int j = 0; j < kInFlight; ++j)
        scans[j].request(w, layout, min(group + 4 * j + lane_in_quad(), last_group));
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        Affine affines[2];
        scans[j].get(w, affines);
        for (int i = 0; i < 2; ++i) {
          bounds[i] = fmaxf(bounds[i], fabsf(affines[i].scale * decoder.unit) * decoder.largest +
                                           fabsf(affines[i].shift));
        }
      }
    }
    for (int i = 0; i < 2; ++i)
      inverse_units_[i] = invert_power_of_two(f16_row_unit(max_over_lanes<4>(bounds[i])));
  }

  // What the row's sums must be multiplied by.
  BITROOF_DEVICE void get_row_units(const Weight& /*w*/, float (&units)[2]) const {
    for (int i = 0; i < 2; ++i)
      units[i] = kIsBf16<T> ? 1.0F : invert_power_of_two(inverse_units_[i]);
  }

  // Moves on to the tile's span number `span`, which starts at column k.
  BITROOF_DEVICE void enter_span(const Weight& w, const FactorLayout& layout,
                                 const Decoder<T, kCodes>& decoder, uint32_t span, int k) {
    if (span % 4 == 0) {
      convert_batch(w, layout, decoder);
      request(w, layout, k + 4 * kSpan);
    }
    for (int i = 0; i < 2; ++i)
      current_.factors[i] = __shfl_sync(kAllLanes, batch_.factors[i], span, 4);
    if constexpr (kCentres) current_.centres = __shfl_sync(kAllLanes, batch_.centres, span, 4);
  }

  [[nodiscard]] BITROOF_DEVICE uint32_t apply(uint32_t decoded, int i) const {
    if constexpr (kCentres) decoded = P::subtract(decoded, spread(current_.centres, i));
    return P::multiply_add(decoded, spread(current_.factors[i], 0), spread(current_.factors[i], 1));
  }

 private:
  struct Converted {
    uint32_t factors[2];  // scale and residual shift, for each row
    uint32_t centres;     // of both rows
  };

  static BITROOF_DEVICE uint32_t spread(uint32_t pair, int half) {
    const auto both = bit_cast<Native>(pair);
    return bit_cast<uint32_t>(half == 0 ? Native(both.x, both.x) : Native(both.y, both.y));
  }

  BITROOF_DEVICE void convert_batch(const Weight& w, const FactorLayout& layout,
                                    const Decoder<T, kCodes>& decoder) {
    // Adding this rounds to an integer.
    constexpr float kRounder = 0x1.8p23F;
    Affine affines[2];
    pending_.get(w, affines);
    float centres[2] = {};
    for (int i = 0; i < 2; ++i) {
      Affine& affine = affines[i];
      if constexpr (kCentres) {
        const float nearest =
            fmaf(-affine.shift, ptx::rough_reciprocal(affine.scale), kRounder) - kRounder;
        centres[i] = fminf(fmaxf(nearest, layout.lowest_centre), layout.highest_centre);
        affine.shift += centres[i] * affine.scale;
      }
      const float factor = kIsBf16<T> ? 1.0F : inverse_units_[i];
      batch_.factors[i] = P::make(affine.scale * decoder.unit * factor, affine.shift * factor);
    }
    batch_.centres = P::make(centres[0] + decoder.offset, centres[1] + decoder.offset);
  }

  PendingAffines<2> pending_;
  float inverse_units_[2] = {1.0F, 1.0F};
  Converted batch_{}, current_{};
};

// The same interface for a weight with one scale a row, which waits for the sums.
template <class T, Codes kCodes>
class RowScaler {
 public:
  BITROOF_DEVICE RowScaler(const FactorLayout& layout, const uint32_t (&rows)[2])
      : pending_(layout, rows) {}

  BITROOF_DEVICE void request(const Weight& w, const FactorLayout& layout, int /*k*/) {
    pending_.request(w, layout, 0);
  }

  BITROOF_DEVICE void fit_range(const Weight& /*w*/, const FactorLayout& /*layout*/,
                                const Decoder<T, kCodes>& decoder, int /*first_k*/, int /*end_k*/) {
    unit_ = decoder.unit;
    offsets_ = Pairs<T>::both(decoder.offset);
  }

  BITROOF_DEVICE void get_row_units(const Weight& w, float (&units)[2]) const {
    Affine affines[2];
    pending_.get(w, affines);
    for (int i = 0; i < 2; ++i) units[i] = affines[i].scale * unit_;
  }

  [[nodiscard]] BITROOF_DEVICE uint32_t apply(uint32_t decoded, int /*i*/) const {
    return Decoder<T, kCodes>::kHasOffset ? Pairs<T>::subtract(decoded, offsets_) : decoded;
  }

 private:
  PendingAffines<2> pending_;
  float unit_ = 1;
  uint32_t offsets_ = 0;
};

}  // namespace bitroof::cuda
