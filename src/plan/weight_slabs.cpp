#include "plan/weight_slabs.h"

#include <algorithm>

#include "format/layouts.h"

namespace bitroof {
namespace {

// Slabs are whole tiles of every layout.
constexpr int64_t kUnitRows = kMarlinTileRows;

int64_t even_slab(int64_t n, int64_t slabs) {
  return std::min(round_up(ceil_div(n, slabs), kUnitRows), n);
}

int64_t row_bytes(const Weight& w) {
  return ceil_div(w.k * w.bits, 8 * kRowAlignment) * kRowAlignment;
}

int64_t code_bytes(const Weight& w, int64_t rows) {
  return round_up(rows * row_bytes(w), kScratchAlignment);
}

int64_t table_bytes(const Weight& w, const Matrix& table, int64_t rows) {
  if (table.data == nullptr || !has_permuted_factors(w)) return 0;
  return round_up(rows * table.cols * dtype_bytes(table.dtype), kScratchAlignment);
}

}  // namespace

int64_t tallest_slab(const Weight& w, int64_t most_bytes) {
  if (is_in_rows(w)) return w.n;
  return even_slab(w.n, ceil_div(w.n * row_bytes(w), most_bytes));
}

int64_t shorter_slab(const Weight& w, int64_t rows) {
  return is_in_rows(w) || rows <= kUnitRows ? 0 : even_slab(rows, 2);
}

int64_t slab_bytes(const Weight& w, int64_t rows) {
  return code_bytes(w, rows) + table_bytes(w, w.scale.values, rows) +
         table_bytes(w, w.shift.values, rows);
}

Problem slab_problem(Problem problem, int64_t first, int64_t rows, char* scratch) {
  const Weight whole = problem.w;
  Weight& w = problem.w;
  w.layout = BITROOF_LAYOUT_ROWS;
  w.n = rows;
  w.codes = scratch;
  w.code_bytes = code_bytes(whole, rows);
  w.row_stride_bits = 8 * row_bytes(whole);
  if (is_in_rows(whole)) return problem;

  int64_t offset = w.code_bytes;
  for (Grid* grid : {&w.scale, &w.shift}) {
    Matrix& table = grid->values;
    if (table.data == nullptr) continue;
    if (has_permuted_factors(whole)) {
      table = {in_scratch(scratch, offset), table.dtype, rows, table.cols, 1, rows};
      offset += table_bytes(whole, table, rows);
    } else if (grid->group_rows == 1) {
      table = row_slice(table, first, rows);
    } else {
      grid->group_rows = rows;
    }
  }
  return output_slice(problem, first, rows);
}

}  // namespace bitroof
