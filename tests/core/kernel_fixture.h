// A fixture that forces one CPU row of the kernel table, and compares it with the f64 reference.
#pragma once

#include <gtest/gtest.h>

#include <cmath>

#include "calls.h"

namespace bitroof::test {

struct Shape {
  int64_t m, n, k;
};

// x is quantized if x_scale is present.
struct Operands {
  Operands(Array input, Array output, Array added = {})
      : x(std::move(input)), y(std::move(output)), bias(std::move(added)) {}

  bitroof_linear_args describe() const {
    bitroof_linear_args args = linear_args(x, y, bias);
    args.x_scale = x_scale.vector();
    return args;
  }

  Array x, y, bias, x_scale;
};

class EachKernel : public testing::TestWithParam<std::string> {
 public:
  // Kernels of 8-bit integers, or the others.
  static auto kernels(bool with_integers, bool with_floats) {
    std::vector<std::string> names = cpu_kernel_names();
    std::erase_if(names, [&](const std::string& name) {
      return !(name.starts_with("cpu_int8") ? with_integers : with_floats);
    });
    return testing::ValuesIn(names);
  }
  static std::string name(const testing::TestParamInfo<std::string>& row) { return row.param; }

 protected:
  void SetUp() override {
    const TestWeight w(1, 1, BITROOF_CODE_SIGNED, 8);
    Operands operands{Array(BITROOF_BF16, 1, 1), Array(BITROOF_BF16, 1, 1)};
    if (multiplies_integers()) {
      operands.x = Array(BITROOF_I8, 1, 1);
      operands.x_scale = Array(BITROOF_F32, 1, 1);
    }
    if (!run(w, operands)) GTEST_SKIP() << "this processor lacks the instruction set";
  }

  static bool is_general() { return GetParam().starts_with("cpu_general"); }
  static bool multiplies_integers() { return GetParam().starts_with("cpu_int8"); }
  static bool multiplies_in_bf16() { return GetParam().ends_with("bf16"); }
  static int32_t dtype_or_bf16(int32_t dtype) {
    return multiplies_in_bf16() ? BITROOF_BF16 : dtype;
  }
  static int64_t most_rows(int64_t rows) {
    return GetParam().find("few_rows") != std::string::npos ? std::min<int64_t>(rows, 12) : rows;
  }

  // Runs with exactly the planned scratch. False if the kernel does not serve the call.
  static bool run(const bitroof_weight& weight, const bitroof_linear_args& args,
                  int32_t threads = 1, int64_t limit = BITROOF_DEFAULT_SCRATCH_LIMIT);
  static bool run(const TestWeight& w, const Operands& operands) {
    return run(w.describe(), operands.describe());
  }

  static void expect_right(const TestWeight& w, const Operands& operands);

  // Draw formats and layouts until the kernel serves one.
  static void check_random_case(Shape shape, Random& random, int64_t limit, bool quantized);
  static void check_small_shapes(bool quantized);
  static void check_tiles_and_slabs(bool quantized);
};

}  // namespace bitroof::test
