// The layouts other than rows, on the CPU, against the f64 reference.
#include <gtest/gtest.h>

#include <array>
#include <cmath>

#include "calls.h"

namespace bitroof::test {
namespace {

struct Position {
  int64_t n, k;
};

// The weight that each stored code belongs to, in the order of memory.
std::vector<Position> stored_order(const TestWeight& w, int32_t layout) {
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

Array in_marlin_order(const Array& table, Random& random) {
  const bitroof_matrix& shape = table.matrix();
  const Array stored(shape.dtype, shape.rows, shape.cols, random);
  for (int64_t row = 0; row < shape.rows; ++row) {
    const int64_t served = shape.cols > 1
                               ? row / 64 * 64 + row % 8 * 8 + row % 64 / 8
                               : row / 32 * 32 + row % 8 / 2 * 8 + row % 32 / 8 * 2 + row % 2;
    for (int64_t col = 0; col < shape.cols; ++col)
      stored.set_bits(row, col, table.bits(served, col));
  }
  return stored;
}

// A random weight, and the same again in another layout.
struct Case {
  Case(int32_t layout, Random& random) : w(draw(layout, random)), described(w.describe()) {
    codes = std::make_shared<Guarded>(w.n * ((w.k * w.bits + 7) / 8), random.pick({0, 0, 1, 2, 4}));
    std::fill_n(codes->data(), codes->size(), uint8_t{0});
    for (int64_t bit = 0; const auto [n, k] : stored_order(w, layout)) {
      if (k < w.k) codes->data()[bit / 8] |= static_cast<uint8_t>(w.codes[n * w.k + k] << bit % 8);
      bit += w.bits;
    }
    described.layout = layout;
    described.codes = codes->data();
    described.code_bytes = codes->size();
    described.row_stride_bits = 0;
    if (layout != BITROOF_LAYOUT_MARLIN || w.scale.group_rows == 0) return;
    scale = in_marlin_order(w.scale.values, random);
    described.scale.values = scale.matrix();
    if (!w.shift.values.is_present()) return;
    shift = in_marlin_order(w.shift.values, random);
    described.shift.values = shift.matrix();
  }

  static TestWeight draw(int32_t layout, Random& random) {
    const std::array<Position, 4> units{{{}, {1, 1}, {4, 64}, {64, 16}}};
    const auto [n, k] = units[static_cast<size_t>(layout)];
    while (true) {
      TestWeight w = TestWeight::random(n * random.between(1, 200 / n),
                                        k * random.between(1, 200 / k), random);
      const bool width_fits = layout == BITROOF_LAYOUT_TRANSPOSED
                                  ? 8 % w.bits == 0
                                  : w.bits == 4 || (w.bits == 8 && layout == BITROOF_LAYOUT_MARLIN);
      w.coarse_scale = w.coarse_shift = {};
      if (width_fits && w.scale.group_rows <= 1) return w;
    }
  }

  TestWeight w;
  bitroof_weight described;
  std::shared_ptr<Guarded> codes;
  Array scale, shift;
};

class Layouts : public testing::TestWithParam<int32_t> {};

TEST_P(Layouts, DequantizeToTheBitsOfRows) {
  for (uint64_t seed = 0; seed < 20; ++seed) {
    Random random(seed);
    const Case own(GetParam(), random);
    const bitroof_weight rows = own.w.describe();
    const bitroof_context context = cpu_context(random.pick({1, 3}));
    const Array expected(BITROOF_F32, rows.n, rows.k);
    const Array out(BITROOF_F32, rows.n, rows.k, random);
    ASSERT_EQ(bitroof_dequantize(&context, &rows, &expected.matrix()), BITROOF_OK);
    ASSERT_EQ(bitroof_dequantize(&context, &own.described, &out.matrix()), BITROOF_OK)
        << bitroof_last_error();
    for (int64_t i = 0; i < rows.n * rows.k; ++i) {
      const auto [n, k] = Position{i / rows.k, i % rows.k};
      ASSERT_NEAR(out.at(n, k), own.w.at(n, k).value, 0x1p-22 * own.w.at(n, k).magnitude)
          << own.w.summary() << ", seed " << seed << ", at " << n << ", " << k;
      ASSERT_EQ(out.at(n, k), expected.at(n, k));
    }
    EXPECT_TRUE(out.is_intact());
  }
}

TEST_P(Layouts, MultiplyWholeInSlabsAndWithoutScratch) {
  int in_place = 0;
  for (uint64_t seed = 0; seed < 60; ++seed) {
    Random random(seed);
    const Case own(GetParam(), random);
    const TestWeight& w = own.w;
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
