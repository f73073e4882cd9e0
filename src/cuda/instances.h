// The weight types that the tuned kernels are compiled for.
#pragma once

#include <algorithm>
#include <array>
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
  bool common = false;  // worth more build time
};

// A weight takes the first line that serves it.
inline constexpr std::array kInstances{
    Instance{Codes::kInt4, 128, true},    Instance{Codes::kInt4, 64},
    Instance{Codes::kInt4, 32},           Instance{Codes::kInt8, 0, true},
    Instance{Codes::kInt8, 32},           Instance{Codes::kInt8, 16},
    Instance{Codes::kE4m3, 0, true},      Instance{Codes::kE4m3, 128},
    Instance{Codes::kE4m3, 32},           Instance{Codes::kE5m2, 0},
    Instance{Codes::kInt2, 128, true},    Instance{Codes::kLookup2, 0, true},
    Instance{Codes::kLookup3, 0, true},   Instance{Codes::kLookup3, 128},
    Instance{Codes::kLookup4, 0, true},   Instance{Codes::kLookup4, 64},
    Instance{Codes::kLookup4, 32},        Instance{Codes::kLookup4, 16},
    Instance{Codes::kIntAnyWidth, 64},    Instance{Codes::kIntAnyWidth, 16},
    Instance{Codes::kLookupAnyWidth, 0},  Instance{Codes::kLookupAnyWidth, 64},
    Instance{Codes::kLookupAnyWidth, 16},
};

struct CodeTraits {
  int bits;            // 0: any
  int table_bytes;     // of shared memory
  double decode_cost;  // for the cost models; about the instructions for each weight
};

BITROOF_HOST_DEVICE constexpr CodeTraits traits_of(Codes codes) {
  constexpr int kEntryBytes = 128;  // one copy in each bank
  switch (codes) {
    case Codes::kInt2: return {2, 0, 2.0};
    case Codes::kInt4: return {4, 0, 1.9};
    case Codes::kInt8: return {8, 0, 2.4};
    case Codes::kE4m3: return {8, 0, 2.8};
    case Codes::kE5m2: return {8, 0, 2.6};
    case Codes::kLookup2: return {2, 16 * kEntryBytes, 2.8};
    case Codes::kLookup3: return {3, 64 * kEntryBytes, 3.5};
    case Codes::kLookup4: return {4, 256 * kEntryBytes, 2.4};
    case Codes::kIntAnyWidth: return {0, 0, 7.4};
    default: return {0, 256 * kEntryBytes, 10.6};
  }
}

// What a weight fills of its decoder's table.
inline int used_table_bytes(Codes codes, int bits) {
  return traits_of(codes).table_bytes >> (codes == Codes::kLookupAnyWidth ? 8 - bits : 0);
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

// The tuned kernels keep a grid's pitches in 32 bits.
inline bool has_short_strides(const Grid& grid) {
  return std::max(grid.values.row_stride, grid.values.col_stride) < int64_t{1} << 30;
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
