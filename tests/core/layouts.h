// A test weight in the layouts other than rows. Nothing here uses the library's own addressing.
#pragma once

#include <utility>

#include "reference.h"

namespace bitroof::test {

struct Position {
  int64_t n, k;
};

// The weight that each stored code belongs to, in the order of memory.
inline std::vector<Position> stored_order(const TestWeight& w, int32_t layout) {
  std::vector<Position> order;
  if (layout == BITROOF_LAYOUT_TRANSPOSED) {
    const int64_t per_byte = 8 / w.bits;
    for (int64_t k = 0; k < w.k; k += per_byte) {
      for (int64_t i = 0; i < w.n * per_byte; ++i)
        order.push_back({i / per_byte, k + i % per_byte});
    }
    return order;
  }
  for (int64_t index = 0; index < w.n * w.k; ++index) {
    int64_t rest = index;
    const auto digit = [&](int64_t base) { return std::exchange(rest, rest / base) % base; };
    Position at{};
    if (layout == BITROOF_LAYOUT_AWQ) {
      for (const auto& [base, step] : {std::pair{4, 8}, {2, 1}, {4, 2}, {2, 32}})
        at.k += step * digit(base);
      at.n = digit(4);
      at.k += 64 * digit(w.k / 64);
      at.n += 4 * rest;
    } else {
      at.k = 8 * digit(2);
      if (w.bits == 8) at.k += digit(2);
      at.n = 8 * digit(2);
      if (w.bits == 4) at.k += digit(2);
      at.n += 16 * digit(4);
      at.k += 2 * digit(4);
      at.n += digit(8);
      at.n += 64 * digit(w.n / 64);
      at.k += 16 * rest;
    }
    order.push_back(at);
  }
  return order;
}

// Stored as [groups, N].
inline Array stored_table(const Array& table, int32_t layout) {
  const bitroof_matrix& shape = table.matrix();
  const Array stored(shape.dtype, shape.cols, shape.rows);
  for (int64_t row = 0; row < shape.rows; ++row) {
    const int64_t permuted = shape.cols > 1
                                 ? row / 64 * 64 + row % 8 * 8 + row % 64 / 8
                                 : row / 32 * 32 + row % 8 / 2 * 8 + row % 32 / 8 * 2 + row % 2;
    const int64_t served = layout == BITROOF_LAYOUT_MARLIN && shape.rows > 1 ? permuted : row;
    for (int64_t col = 0; col < shape.cols; ++col)
      stored.set_bits(col, row, table.bits(served, col));
  }
  return stored;
}

// Holds the memory that `described` points to. `band` bytes lie between the codes and a guard page.
struct LaidOut {
  LaidOut(const TestWeight& w, int32_t layout, int64_t band = 0)
      : described(w.describe()), codes(w.n * ((w.k * w.bits + 7) / 8), band) {
    std::fill_n(codes.data(), codes.size(), uint8_t{0});
    for (int64_t bit = 0; const auto [n, k] : stored_order(w, layout)) {
      if (k < w.k) codes.data()[bit / 8] |= static_cast<uint8_t>(w.codes[n * w.k + k] << bit % 8);
      bit += w.bits;
    }
    described.layout = layout;
    described.codes = codes.data();
    described.code_bytes = codes.size();
    described.row_stride_bits = w.k * w.bits;
    const auto lay_out = [&](const Array& table, Array& stored, bitroof_matrix& view) {
      if (!table.is_present()) return;
      stored = stored_table(table, layout);
      view = {stored.matrix().data, view.dtype, view.rows, view.cols, 1, view.rows};
    };
    lay_out(w.scale.values, scale, described.scale.values);
    lay_out(w.shift.values, shift, described.shift.values);
  }

  bitroof_weight described;
  Guarded codes;
  Array scale, shift;
};

}  // namespace bitroof::test
