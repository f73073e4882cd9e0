// Index arithmetic that the host prepares, so that kernels spend few instructions on it.
#pragma once

#include <bit>

#include "format/weight.h"

namespace bitroof::cuda {

// Division by a run-time constant as a multiplication, exact for dividends below 2^30.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int64_t divisor)
      : shift_(static_cast<int>(std::bit_width(static_cast<uint64_t>(divisor - 1)))),
        multiplier_(static_cast<uint32_t>(ceil_div(int64_t{1} << (31 + shift_), divisor))) {}

  [[nodiscard]] BITROOF_HOST_DEVICE uint32_t divide(uint32_t dividend) const {
    return static_cast<uint32_t>(uint64_t{2 * dividend} * multiplier_ >> 32) >> shift_;
  }

 private:
  int shift_ = 0;
  uint32_t multiplier_ = 0;
};

// Rows dealt into runs whose lengths differ by at most one unit, but for a short last one.
class RowShares {
 public:
  RowShares() = default;
  // Runs begin on multiples of `unit`. There are no more shares than units.
  RowShares(int64_t rows, int64_t shares, int unit = 1)
      : rows_(static_cast<int>(rows)),
        unit_(unit),
        short_length_(static_cast<int>(ceil_div<int64_t>(rows, unit) / shares) * unit),
        long_shares_(static_cast<int>(ceil_div<int64_t>(rows, unit) % shares)) {}

  [[nodiscard]] BITROOF_HOST_DEVICE int first(uint32_t share) const {
    const auto index = static_cast<int>(share);
    return index * short_length_ + (index < long_shares_ ? index : long_shares_) * unit_;
  }
  [[nodiscard]] BITROOF_HOST_DEVICE int count(uint32_t share) const {
    const int length = short_length_ + (static_cast<int>(share) < long_shares_ ? unit_ : 0);
    return length < rows_ - first(share) ? length : rows_ - first(share);
  }

 private:
  int rows_ = 0;
  int unit_ = 1;
  int short_length_ = 0;
  int long_shares_ = 0;
};

struct GridPitch {
  uint32_t row, col;  // bytes
};

inline GridPitch pitch_of(const Matrix& values) {
  return {static_cast<uint32_t>(values.row_stride * dtype_bytes(values.dtype)),
          static_cast<uint32_t>(values.col_stride * dtype_bytes(values.dtype))};
}

// The weight's grids, prepared so that finding a group's factors takes few instructions.
struct FactorLayout {
  Divisor group_rows, group_cols;
  GridPitch scale, shift;
  float lowest_centre, highest_centre;  // the range of integer codes; both 0 for other types
};

inline FactorLayout factor_layout(const Weight& w) {
  const float count = is_integer(w) ? static_cast<float>(1 << w.bits) : 1.0F;
  const float lowest = w.code_type == BITROOF_CODE_SIGNED ? -count / 2 : 0.0F;
  return {Divisor(w.scale.group_rows),
          Divisor(w.scale.group_cols),
          pitch_of(w.scale.values),
          pitch_of(w.shift.values),
          lowest,
          lowest + count - 1};
}

}  // namespace bitroof::cuda
