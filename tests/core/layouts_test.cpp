// The layouts other than rows, on the CPU, against the f64 reference.
#include <gtest/gtest.h>

#include <array>
#include <cmath>

#include "calls.h"
#include "layouts.h"

namespace bitroof::test {
namespace {

TestWeight draw(int32_t layout, Random& random) {
  const std::array<Position, 4> units{{{}, {1, 1}, {4, 64}, {64, 16}}};
  const auto [n, k] = units[static_cast<size_t>(layout)];
  while (true) {
    TestWeight w =
        TestWeight::random(n * random.between(1, 200 / n), k * random.between(1, 200 / k), random);
    const bool width_fits = layout == BITROOF_LAYOUT_TRANSPOSED
                                ? 8 % w.bits == 0
                                : w.bits == 4 || (w.bits == 8 && layout == BITROOF_LAYOUT_MARLIN);
    w.coarse_scale = w.coarse_shift = {};
    if (width_fits && w.scale.group_rows <= 1) return w;
  }
}

class Layouts : public testing::TestWithParam<int32_t> {};

TEST_P(Layouts, DequantizeToTheBitsOfRows) {
  for (uint64_t seed = 0; seed < 20; ++seed) {
    Random random(seed);
    const TestWeight w = draw(GetParam(), random);
    const LaidOut own(w, GetParam(), random.pick({0, 0, 1, 2, 4}));
    const bitroof_weight rows = w.describe();
    const bitroof_context context = cpu_context(random.pick({1, 3}));
    const Array expected(BITROOF_F32, rows.n, rows.k);
    const Array out(BITROOF_F32, rows.n, rows.k, random);
    ASSERT_EQ(bitroof_dequantize(&context, &rows, &expected.matrix()), BITROOF_OK);
    ASSERT_EQ(bitroof_dequantize(&context, &own.described, &out.matrix()), BITROOF_OK)
        << bitroof_last_error();
    for (int64_t i = 0; i < rows.n * rows.k; ++i) {
      const auto [n, k] = Position{i / rows.k, i % rows.k};
      ASSERT_NEAR(out.at(n, k), w.at(n, k).value, 0x1p-22 * w.at(n, k).magnitude)
          << w.summary() << ", seed " << seed << ", at " << n << ", " << k;
      ASSERT_EQ(out.at(n, k), expected.at(n, k));
    }
    EXPECT_TRUE(out.is_intact());
  }
}

TEST_P(Layouts, MultiplyWholeInSlabsAndWithoutScratch) {
  int in_place = 0;
  for (uint64_t seed = 0; seed < 60; ++seed) {
    Random random(seed);
    const TestWeight w = draw(GetParam(), random);
    const LaidOut own(w, GetParam(), random.pick({0, 0, 1, 2, 4}));
    SCOPED_TRACE(testing::Message() << w.summary() << ", seed " << seed);
    const Array x = Array::filled(random.float_dtype(), random.pick({1, 3, 17}), w.k, random);
    const Array y(BITROOF_F32, x.matrix().rows, w.n, random);
    const Array bias = Array::filled(random.float_dtype(), 1, w.n, random);
    const bitroof_linear_args args = linear_args(x, y, bias);
    bitroof_context context = cpu_context(random.pick({1, 3}));
    const int64_t limit =
        std::array{int64_t{0}, w.n * w.k * w.bits / 12, int64_t{1} << 24}[seed % 3];
    bitroof_plan plan{sizeof(plan), nullptr, 0};
    ASSERT_EQ(bitroof_plan_linear(&context, &own.described, &args, limit, &plan), BITROOF_OK);
    EXPECT_LE(plan.scratch_bytes, limit);
    in_place += plan.scratch_bytes == 0 ? 1 : 0;
    const Guarded scratch(plan.scratch_bytes, w.k % 3);
    context.scratch = scratch.data();
    context.scratch_bytes = scratch.size();
    ASSERT_EQ(bitroof_linear(&context, &own.described, &args), BITROOF_OK) << bitroof_last_error();
    for (int64_t i = 0; i < x.matrix().rows * w.n; ++i) {
      const int64_t m = i / w.n;
      Bounded sum{bias.at(0, i % w.n), std::abs(bias.at(0, i % w.n))};
      for (int64_t k = 0; k < w.k; ++k) {
        const Bounded weight = w.at(i % w.n, k);
        sum = {sum.value + x.at(m, k) * weight.value,
               sum.magnitude + std::abs(x.at(m, k)) * weight.magnitude};
      }
      ASSERT_NEAR(y.at(m, i % w.n), sum.value, 0x1p-17 * sum.magnitude) << "at " << i;
    }
    EXPECT_TRUE(y.is_intact() && scratch.bands_are_intact());
  }
  EXPECT_LT(in_place, 40) << "a tight limit should still allow slabs";
}

INSTANTIATE_TEST_SUITE_P(Each, Layouts,
                         testing::Values(BITROOF_LAYOUT_TRANSPOSED, BITROOF_LAYOUT_AWQ,
                                         BITROOF_LAYOUT_MARLIN));

TEST(LayoutChecks, NameTheRuleAndTheValue) {
  const auto refusal = [](int32_t layout, int64_t n, int64_t k, int bits, int64_t missing = 0) {
    const TestWeight w(n, k, BITROOF_CODE_UNSIGNED, bits);
    bitroof_weight weight = w.describe();
    weight.layout = layout;
    weight.code_bytes -= missing;
    EXPECT_EQ(bitroof_validate(&weight, nullptr), BITROOF_INVALID_ARGUMENT);
    return std::string(bitroof_last_error());
  };
  EXPECT_EQ(refusal(4, 64, 64, 4), "layout must be a bitroof_layout, got 4");
  EXPECT_EQ(refusal(BITROOF_LAYOUT_AWQ, 64, 64, 8), "bits must be 4 in the AWQ layout, got 8");
  EXPECT_EQ(refusal(BITROOF_LAYOUT_AWQ, 64, 32, 4),
            "the AWQ layout needs N to be a multiple of 4 and K of 64, got 64 x 32");
  EXPECT_EQ(refusal(BITROOF_LAYOUT_MARLIN, 32, 64, 8),
            "the Marlin layout needs N to be a multiple of 64 and K of 16, got 32 x 64");
  EXPECT_EQ(refusal(BITROOF_LAYOUT_TRANSPOSED, 8, 8, 3),
            "bits must be 1, 2, 4 or 8 in the transposed layout, got 3");
  EXPECT_EQ(refusal(BITROOF_LAYOUT_TRANSPOSED, 8, 3, 4),
            "codes must hold 16 bytes for 8 x 3 codes of 4 bits, got 12");
  EXPECT_EQ(refusal(BITROOF_LAYOUT_MARLIN, 64, 16, 4, 1),
            "codes must hold 512 bytes for 64 x 16 codes of 4 bits, got 511");
}

}  // namespace
}  // namespace bitroof::test
