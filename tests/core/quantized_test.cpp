// Every CPU kernel that takes quantized activations.
#include <bit>

#include "kernel_fixture.h"

namespace bitroof::test {
namespace {

class Quantized : public EachKernel {
 protected:
  void SetUp() override {
    if (multiplies_in_bf16()) GTEST_SKIP() << "this kernel takes only bf16";
    EachKernel::SetUp();
  }

  static Operands unscaled(Shape shape) {
    Operands operands{Array(BITROOF_I8, shape.m, shape.k), Array(BITROOF_F32, shape.m, shape.n)};
    operands.x_scale = Array(BITROOF_F32, 1, shape.m);
    operands.x_scale.fill_bits(std::bit_cast<uint32_t>(1.0F));
    return operands;
  }

  // With scales of 1, each output is the whole integer sum, rounded once.
  static void expect_exact(const TestWeight& w, const Operands& operands) {
    for (int64_t m = 0; m < operands.x.matrix().rows; ++m) {
      for (int64_t n = 0; n < w.n; ++n) {
        double sum = 0;
        for (int64_t k = 0; k < w.k; ++k) sum += operands.x.at(m, k) * w.code_value(n, k);
        ASSERT_EQ(operands.y.at(m, n), static_cast<float>(sum)) << "at " << m << ", " << n;
      }
    }
  }
};

TEST_P(Quantized, MatchesTheReferenceOnSmallShapes) { check_small_shapes(true); }

TEST_P(Quantized, MatchesTheReferenceAcrossTilesAndSlabs) { check_tiles_and_slabs(true); }

// The extreme codes saturate a 16-bit sum of two products, and wrap a 32-bit sum of a long row.
TEST_P(Quantized, AddsExtremeCodesExactlyOrDeclines) {
  struct Row {
    int32_t type, bits;
    int64_t k;
  };
  for (const auto [type, bits, k] :
       {Row{BITROOF_CODE_SIGNED, 8, 65536}, Row{BITROOF_CODE_UNSIGNED, 8, 65536},
        Row{BITROOF_CODE_SIGNED, 4, 4096}, Row{BITROOF_CODE_UNSIGNED, 4, 4096},
        Row{BITROOF_CODE_UNSIGNED, 7, 4096}, Row{BITROOF_CODE_SIGNED, 8, 188160}}) {
    TestWeight w(3, k, type, bits);
    const Operands operands = unscaled({2, w.n, k});
    const uint32_t sign = type == BITROOF_CODE_SIGNED ? 1U << (bits - 1) : 0;
    const uint32_t greatest = ((1U << bits) - 1) ^ sign;
    for (int64_t col = 0; col < k; ++col) {
      w.set_code(0, col, greatest);
      w.set_code(1, col, sign);
      w.set_code(2, col, col == 7 ? 1 : greatest);
      operands.x.set_bits(0, col, 0x80);
      operands.x.set_bits(1, col, col < k / 2 ? 0x7F : 0x81);
    }
    SCOPED_TRACE(w.summary());
    if (run(w, operands)) {
      expect_exact(w, operands);
    } else {
      EXPECT_FALSE(is_general() || (multiplies_integers() && k <= 65536));
    }
  }
}

TEST_P(Quantized, KeepsANanScaleInItsRowAndZeroWeightsZero) {
  Random random(1);
  TestWeight w(5, 256, BITROOF_CODE_SIGNED, 4);
  w.scale = {Array::filled(BITROOF_F32, w.n, 2, random), 1, 128};
  const Operands operands = unscaled({3, w.n, w.k});
  operands.x.randomize(random);
  operands.x_scale.set_bits(0, 1, 0x7FC00000);
  ASSERT_TRUE(run(w, operands));
  for (int64_t i = 0; i < 3 * w.n; ++i) {
    const double y = operands.y.at(i / w.n, i % w.n);
    EXPECT_TRUE(i / w.n == 1 ? std::isnan(y) : y == 0) << i;
  }
}

INSTANTIATE_TEST_SUITE_P(Kernels, Quantized, Quantized::kernels(true, true), Quantized::name);

}  // namespace
}  // namespace bitroof::test
