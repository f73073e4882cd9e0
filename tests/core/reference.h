// Random operands, and what they mean in f64. Nothing here uses the library's own decoding.
#pragma once

#include <initializer_list>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "bitroof.h"
#include "guarded.h"

namespace bitroof::test {

// The same sequence with every standard library, which the standard distributions do not promise.
class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  int64_t between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(engine_() % static_cast<uint64_t>(high - low + 1));
  }
  bool one_in(int64_t count) { return between(1, count) == 1; }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, std::ssize(choices) - 1)];
  }
  int32_t float_dtype() { return pick({BITROOF_F32, BITROOF_F16, BITROOF_BF16}); }
  int32_t factor_dtype() { return static_cast<int32_t>(between(BITROOF_F32, BITROOF_U8)); }

 private:
  std::mt19937_64 engine_;
};

double ieee_value(uint32_t bits, int exponent_bits, int fraction_bits);
double element_value(int32_t dtype, uint32_t bits);
int element_bytes(int32_t dtype);

// The most that rounding `value` to a float dtype can change it.
double rounding_error(int32_t dtype, double value);

// A matrix in guarded memory. Until it is set, every element is all ones.
class Array {
 public:
  Array() = default;
  // Contiguous, and ending at a guard page.
  Array(int32_t dtype, int64_t rows, int64_t cols);
  // With random strides and alignment.
  Array(int32_t dtype, int64_t rows, int64_t cols, Random& random);
  // The same with finite random elements; strides may then be 0.
  static Array filled(int32_t dtype, int64_t rows, int64_t cols, Random& random);

  const bitroof_matrix& matrix() const { return view_; }
  bitroof_vector vector() const { return {view_.data, view_.dtype, view_.cols, view_.col_stride}; }
  bool is_present() const { return view_.data != nullptr; }

  uint32_t bits(int64_t row, int64_t col) const;
  void set_bits(int64_t row, int64_t col, uint32_t bits) const;
  void fill_bits(uint32_t bits) const;
  void randomize(Random& random) const;
  double at(int64_t row, int64_t col) const { return element_value(view_.dtype, bits(row, col)); }
  std::vector<uint32_t> all_bits() const;

  // Whether the bands, and the gaps between elements, are untouched.
  bool is_intact() const;

 private:
  void allocate(int64_t band, bool at_start);
  int64_t offset(int64_t row, int64_t col) const;

  bitroof_matrix view_{};
  std::shared_ptr<Guarded> memory_;
};

// A number, and the sum of the magnitudes that went into it, which rounding errors are relative to.
struct Bounded {
  double value = 0;
  double magnitude = 0;
};

struct TestTransform {
  static TestTransform random(int64_t k, Random& random);

  bitroof_transform describe() const;
  bool is_identity() const;
  std::vector<Bounded> apply(const Array& x, int64_t row) const;

  Array gather;
  Array column_scale;
  int32_t rotation = BITROOF_ROTATION_NONE;
  int64_t block = 0;
};

struct TestGrid {
  bitroof_grid describe() const { return {values.matrix(), group_rows, group_cols}; }
  double at(int64_t n, int64_t k, double if_absent) const;

  Array values;
  int64_t group_rows = 0;
  int64_t group_cols = 0;
};

struct TestWeight {
  // Contiguous codes of 0, and one f32 scale of 1.
  TestWeight(int64_t rows, int64_t cols, int32_t type, int32_t width);
  static TestWeight random(int64_t n, int64_t k, Random& random);

  bitroof_weight describe() const;
  std::string summary() const;
  void set_code(int64_t row, int64_t col, uint32_t code);
  double code_value(int64_t row, int64_t col) const;
  bool is_fp8() const { return code_type == BITROOF_CODE_E4M3 || code_type == BITROOF_CODE_E5M2; }
  // What integer activations round the table to multiples of; 0 if they leave the values alone.
  float table_step() const;
  Bounded at(int64_t row, int64_t col, double step = 0) const;

  int64_t n, k;
  int32_t code_type, bits;
  int64_t row_stride_bits;
  std::vector<uint8_t> codes;  // one to a byte
  std::shared_ptr<Guarded> packed;
  Array table;
  TestGrid scale, shift, coarse_scale, coarse_shift;
  bool shift_is_zero_point = false;
  TestTransform transform;
};

}  // namespace bitroof::test
