// Applies each group's scale and shift to decoded weights in 16-bit arithmetic, before the product.
// With many rows of x that is cheaper than scaling each group's sums.
#pragma once

#include "cuda/decoders.cuh"
#include "cuda/tiles.cuh"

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
  BITROOF_DEVICE GroupScaler(const Weight& w, const int (&rows)[2], int first_k) {
    for (int i = 0; i < 2; ++i) grid_rows_[i] = grid_row(w, rows[i]);
    request_batch(w, first_k);
  }

  // Keeps the weights in columns [first_k, end_k) within f16's range.
  BITROOF_DEVICE void fit_range(const Weight& w, const Decoder<T, kCodes>& decoder, int first_k,
                                int end_k) {
    if (kIsBf16<T> || (is_integer(w) && w.scale.values.dtype == BITROOF_F16)) return;
    float bounds[2] = {};
    const int last_group = group_of(w, end_k - 1);
#pragma unroll 4
    for (int group = group_of(w, first_k) + lane_in_quad(); group <= last_group; group += 4) {
      for (int i = 0; i < 2; ++i) {
        const Affine affine = finish(w, request(w, i, group));
        bounds[i] = fmaxf(bounds[i], fabsf(affine.scale * decoder.unit) * decoder.largest + fabsf(affine.shift));
      }
    }
    for (int i = 0; i < 2; ++i) inverse_units_[i] = 1.0F / f16_row_unit(max_over_lanes<4>(bounds[i]));
  }

  // What the row's sums must be multiplied by.
  [[nodiscard]] BITROOF_DEVICE float row_unit(int i) const {
    return kIsBf16<T> ? 1.0F : 1.0F / inverse_units_[i];
  }

  // Moves on to span number `span` since first_k, which starts at column k.
  BITROOF_DEVICE void enter_span(const Weight& w, const Decoder<T, kCodes>& decoder, uint32_t span, int k) {
    if (span % 4 == 0) {
      convert_batch(w, decoder);
      request_batch(w, k + 4 * kSpan);
    }
    for (int i = 0; i < 2; ++i) current_.factors[i] = __shfl_sync(kAllLanes, batch_.factors[i], span, 4);
    if constexpr (kCentres) current_.centres = __shfl_sync(kAllLanes, batch_.centres, span, 4);
  }

  [[nodiscard]] BITROOF_DEVICE uint32_t apply(uint32_t decoded, int i) const {
    if constexpr (kCentres) decoded = P::subtract(decoded, spread(current_.centres, i));
    return P::multiply_add(decoded, spread(current_.factors[i], 0), spread(current_.factors[i], 1));
  }

 private:
  struct Request {
    PendingFloat scale, shift;
  };
  struct Converted {
    uint32_t factors[2];  // scale and residual shift, for each row
    uint32_t centres;     // of both rows
  };

  static BITROOF_DEVICE uint32_t spread(uint32_t pair, int half) {
    const auto both = bit_cast<Native>(pair);
    return bit_cast<uint32_t>(half == 0 ? Native(both.x, both.x) : Native(both.y, both.y));
  }

  BITROOF_DEVICE Request request(const Weight& w, int i, int group) const {
    return {request_factor(w.scale, grid_rows_[i], group),
            has_shift(w) ? request_factor(w.shift, grid_rows_[i], group) : PendingFloat{}};
  }

  static BITROOF_DEVICE Affine finish(const Weight& w, const Request& request) {
    return make_affine(w, request.scale.get(w.scale.values.dtype),
                       has_shift(w) ? request.shift.get(w.shift.values.dtype) : 0.0F);
  }

  BITROOF_DEVICE void request_batch(const Weight& w, int k) {
    const int group = group_of(w, k + lane_in_quad() * kSpan);
    for (int i = 0; i < 2; ++i) requests_[i] = request(w, i, group);
  }

  BITROOF_DEVICE void convert_batch(const Weight& w, const Decoder<T, kCodes>& decoder) {
    float centres[2] = {};
    for (int i = 0; i < 2; ++i) {
      Affine affine = finish(w, requests_[i]);
      if (kCentres && is_integer(w)) {
        const float lowest = w.code_type == BITROOF_CODE_SIGNED ? -static_cast<float>(1 << (w.bits - 1)) : 0.0F;
        const float highest = lowest + static_cast<float>((1 << w.bits) - 1);
        centres[i] = fminf(fmaxf(rintf(__fdividef(-affine.shift, affine.scale)), lowest), highest);
        affine.shift += centres[i] * affine.scale;
      }
      const float factor = kIsBf16<T> ? 1.0F : inverse_units_[i];
      batch_.factors[i] = P::make(affine.scale * decoder.unit * factor, affine.shift * factor);
    }
    batch_.centres = P::make(centres[0] + decoder.offset, centres[1] + decoder.offset);
  }

  int grid_rows_[2];
  float inverse_units_[2] = {1.0F, 1.0F};
  Request requests_[2];
  Converted batch_{}, current_{};
};

// The same interface for a weight with one scale a row, which waits for the sums.
template <class T, Codes kCodes>
class RowScaler {
 public:
  BITROOF_DEVICE RowScaler(const Weight& w, const int (&rows)[2], int /*first_k*/) : dtype_(w.scale.values.dtype) {
    for (int i = 0; i < 2; ++i) scales_[i] = request_factor(w.scale, grid_row(w, rows[i]), 0);
  }

  BITROOF_DEVICE void fit_range(const Weight& /*w*/, const Decoder<T, kCodes>& decoder, int /*first_k*/, int /*end_k*/) {
    unit_ = decoder.unit;
    offsets_ = Pairs<T>::both(decoder.offset);
  }

  [[nodiscard]] BITROOF_DEVICE float row_unit(int i) const { return scales_[i].get(dtype_) * unit_; }

  BITROOF_DEVICE void enter_span(const Weight& /*w*/, const Decoder<T, kCodes>& /*decoder*/, uint32_t /*span*/, int /*k*/) {}

  [[nodiscard]] BITROOF_DEVICE uint32_t apply(uint32_t decoded, int /*i*/) const {
    return Decoder<T, kCodes>::kHasOffset ? Pairs<T>::subtract(decoded, offsets_) : decoded;
  }

 private:
  int32_t dtype_;
  PendingFloat scales_[2];
  float unit_ = 1;
  uint32_t offsets_ = 0;
};

}  // namespace bitroof::cuda
