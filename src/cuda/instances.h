// The weight types that the tuned kernels are compiled for.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <optional>

#include "format/weight.h"

namespace bitroof::cuda {

// One for each decoder. The lookups serve any code type of their width.
enum class Codes : uint8_t {
  kInt4,
  kInt8,
  kE4m3,
  kE5m2,
  kLookup2,
  kLookup3,
  kLookup4,
  kLookupAnyWidth,
  kIntAnyWidth,
  kInt2
};

struct Instance {
  Codes codes;
  // Scale and shift are read anew for each run of this many weights. 0: one scale a row, no shift.
  int span;
};

// A weight takes the first line that serves it.
inline constexpr std::array kInstances{
    Instance{Codes::kInt4, 128},
    Instance{Codes::kInt4, 32},
    Instance{Codes::kInt8, 0},
    Instance{Codes::kInt8, 32},
    Instance{Codes::kInt8, 16},
    Instance{Codes::kE4m3, 0},
    Instance{Codes::kE4m3, 128},
    Instance{Codes::kE4m3, 32},
    Instance{Codes::kE5m2, 0},
    Instance{Codes::kInt2, 128},
    Instance{Codes::kLookup2, 0},
    Instance{Codes::kLookup3, 0},
    Instance{Codes::kLookup3, 128},
    Instance{Codes::kLookup4, 0},
    Instance{Codes::kLookup4, 32},
    Instance{Codes::kLookup4, 16},
    Instance{Codes::kIntAnyWidth, 64},
    Instance{Codes::kIntAnyWidth, 16},
    Instance{Codes::kLookupAnyWidth, 0},
    Instance{Codes::kLookupAnyWidth, 64},
    Instance{Codes::kLookupAnyWidth, 16},
};

struct CodeTraits {
  int bits;                  // 0: any
  int table_bytes;           // of shared memory
  double issues_per_weight;  // instructions, for the cost models
};

BITROOF_HOST_DEVICE constexpr CodeTraits traits_of(Codes codes) {
  constexpr int kEntryBytes = 128;  // one copy in each bank
  switch (codes) {
    case Codes::kInt2: return {2, 0, 1.9};
    case Codes::kInt4: return {4, 0, 1.9};
    case Codes::kInt8: return {8, 0, 2.3};
    case Codes::kE4m3: return {8, 0, 3.2};
    case Codes::kE5m2: return {8, 0, 2.3};
    case Codes::kLookup2: return {2, 16 * kEntryBytes, 1.7};
    case Codes::kLookup3: return {3, 64 * kEntryBytes, 2.1};
    case Codes::kLookup4: return {4, 256 * kEntryBytes, 1.5};
    case Codes::kIntAnyWidth: return {0, 0, 4.0};
    default: return {0, 256 * kEntryBytes, 6.0};
  }
}

inline bool decodes(Codes codes, const Weight& w) {
  const int bits = traits_of(codes).bits;
  if (bits != 0 && bits != w.bits) return false;
  switch (codes) {
    case Codes::kInt2:
    case Codes::kInt4: return is_integer(w);
    case Codes::kIntAnyWidth: return is_integer(w) && w.bits < 8;
    case Codes::kInt8: return w.code_type == BITROOF_CODE_SIGNED;
    case Codes::kE4m3: return w.code_type == BITROOF_CODE_E4M3;
    case Codes::kE5m2: return w.code_type == BITROOF_CODE_E5M2;
    default: return true;
  }
}

inline bool fits_span(int span, const Weight& w) {
  if (!is_grouped(w)) return span != 0 || !has_shift(w);
  return span != 0 && w.scale.group_cols % span == 0;
}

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
      : rows_(static_cast<int>(rows)), unit_(unit),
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

// The weight's grids, prepared so that finding a group's factors takes few instructions.
struct FactorLayout {
  Divisor group_rows, group_cols;
  GridPitch scale, shift;
  float lowest_centre, highest_centre;  // the range of integer codes; both 0 for other types
};

inline bool has_short_strides(const Grid& grid) {
  return std::max(grid.values.row_stride, grid.values.col_stride) < int64_t{1} << 30;
}

inline FactorLayout factor_layout(const Weight& w) {
  const auto pitch_of = [](const Matrix& values) {
    return GridPitch{static_cast<uint32_t>(values.row_stride * dtype_bytes(values.dtype)),
                     static_cast<uint32_t>(values.col_stride * dtype_bytes(values.dtype))};
  };
  const float count = is_integer(w) ? static_cast<float>(1 << w.bits) : 1.0F;
  const float lowest = w.code_type == BITROOF_CODE_SIGNED ? -count / 2 : 0.0F;
  return {Divisor(w.scale.group_rows), Divisor(w.scale.group_cols), pitch_of(w.scale.values),
          pitch_of(w.shift.values), lowest, lowest + count - 1};
}

// The line of kInstances for a product, if the tuned kernels can read its operands in place.
inline std::optional<int> find_instance(const Weight& w, const Matrix& x) {
  if (dtype_bytes(x.dtype) != 2 || !has_aligned_rows(x, 16) || !has_aligned_rows(w, 16) ||
      has_coarse_factors(w) || !has_short_strides(w.scale) || !has_short_strides(w.shift)) {
    return std::nullopt;
  }
  for (int line = 0; const Instance& instance : kInstances) {
    if (decodes(instance.codes, w) && fits_span(instance.span, w)) return line;
    ++line;
  }
  return std::nullopt;
}

}  // namespace bitroof::cuda
