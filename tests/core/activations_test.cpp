// Input activations and the activation quantizers, in each instruction set, against f64.
#include <bit>
#include <cmath>
#include <numbers>

#include "format/codebook.h"
#include "instruction_sets.h"

namespace bitroof::test {
namespace {

class Activations : public EachInstructionSet {};

constexpr double kEpsilon = 32 * 0x1p-24;

void set_float(const Array& array, int64_t row, int64_t col, double value) {
  array.set_bits(row, col, std::bit_cast<uint32_t>(static_cast<float>(value)));
}

double activate(int32_t input_act, const Array& x, int64_t row, int64_t col) {
  const double v = x.at(row, col);
  if (input_act == BITROOF_INPUT_ACT_NONE) return v;
  if (input_act == BITROOF_INPUT_ACT_SWIGLU) {
    return v / (1 + std::exp(-v)) * x.at(row, x.matrix().cols / 2 + col);
  }
  return v / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (v + 0.044715 * v * v * v)));
}

// A random call, and each row of transform(input_act(x)).
struct Case {
  Case(uint64_t seed, int32_t activations) : random(seed) {
    k = seed % 16 == 0 ? random.pick({16384, 16385, 3 << 14, 40000})
                       : random.between(1, 9) << random.between(0, 7);
    m = random.between(1, k > 2000 ? 2 : 30);
    if (random.one_in(2)) transform = TestTransform::random(k, random);
    steps = {static_cast<int32_t>(random.between(0, 2)), transform.describe(), activations};
    x = Array::filled(random.float_dtype(), m, input_columns(steps.input_act, k), random);
    const Array activated(BITROOF_F32, m, k);
    for (int64_t row = 0; row < m; ++row) {
      for (int64_t col = 0; col < k; ++col) {
        set_float(activated, row, col, activate(steps.input_act, x, row, col));
      }
      rows.push_back(transform.apply(activated, row));
    }
    out = Array(prepared_dtype(activations, BITROOF_F32), m, k, random);
    scale = Array(BITROOF_F32, 1, m, random);
  }

  Random random;
  int64_t m, k;
  TestTransform transform;
  Steps steps;
  Array x, out, scale;
  std::vector<std::vector<Bounded>> rows;
};

TEST_P(Activations, AreAppliedBeforeTheTransform) {
  for (uint64_t seed = 0; seed < 80 && !HasFailure(); ++seed) {
    const Case c(seed, BITROOF_ACTIVATIONS_FLOAT);
    prepare(c.steps, c.x, c.out);
    for (int64_t i = 0; i < c.m * c.k; ++i) {
      const auto [value, magnitude] = c.rows[i / c.k][i % c.k];
      ASSERT_NEAR(c.out.at(i / c.k, i % c.k), value, kEpsilon * magnitude) << "seed " << seed;
    }
  }
}

TEST_P(Activations, GeluIsAccurateOverTheWholeRange) {
  const Array x(BITROOF_BF16, 1, 0x10000);
  const Array out(BITROOF_F32, 1, 0x10000);
  for (uint32_t i = 0; i < 0x10000; ++i) x.set_bits(0, i, i);
  prepare({.input_act = BITROOF_INPUT_ACT_GELU_TANH}, x, out);
  for (int64_t i = 0; i < 0x10000; ++i) {
    const double v = x.at(0, i);
    const double gate = std::sqrt(8 / std::numbers::pi) * (v + 0.044715 * v * v * v);
    const double expected = v / (1 + std::exp(-gate));
    if (!std::isfinite(expected)) {
      ASSERT_FALSE(std::isfinite(out.at(0, i))) << v;
      continue;
    }
    // The gate's own rounding is magnified where it is very negative.
    const double error = 0x1p-22 * (1 + std::clamp(-gate, 0.0, 100.0));
    ASSERT_NEAR(out.at(0, i), expected, error * std::abs(expected) + 0x1p-120) << v;
  }
}

TEST_P(Activations, Int8AndFp8AreTheNearestCodes) {
  for (uint64_t seed = 0; seed < 120 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    const bool fp8 = seed % 3 == 0;
    const Case c(seed, fp8 ? BITROOF_ACTIVATIONS_FP8 : BITROOF_ACTIVATIONS_INT8);
    prepare(c.steps, c.x, c.out, c.scale);
    for (int64_t row = 0; row < c.m; ++row) {
      Bounded greatest;
      for (const auto [value, magnitude] : c.rows[row]) {
        greatest = {std::max(greatest.value, std::abs(value)),
                    std::max(greatest.magnitude, magnitude)};
      }
      const double scale = c.scale.at(0, row);
      ASSERT_NEAR(scale * (fp8 ? 448 : 127), greatest.value, kEpsilon * greatest.magnitude + 1e-27);
      for (int64_t col = 0; col < c.k; ++col) {
        const auto [value, magnitude] = c.rows[row][col];
        const double step = fp8 ? std::exp2(std::max(std::logb(value / scale), -6.0) - 3) : 1;
        ASSERT_NEAR(c.out.at(row, col) * scale, value, step / 2 * scale + kEpsilon * magnitude);
      }
    }
  }
}

TEST_P(Activations, TiesGoToTheEvenCode) {
  for (const int32_t mode : {BITROOF_ACTIVATIONS_INT8, BITROOF_ACTIVATIONS_FP8}) {
    const int32_t dtype = prepared_dtype(mode, 0);
    const uint32_t top = dtype == BITROOF_I8 ? 127 : 126;
    const Array x(BITROOF_F32, 2, top + 1);
    const Array out(dtype, 2, top + 1);
    const Array scale(BITROOF_F32, 1, 2);
    for (uint32_t code = 0; code <= top; ++code) {
      const double next = element_value(dtype, std::min(code + 1, top));
      set_float(x, 0, code, (element_value(dtype, code) + next) / 2);
      set_float(x, 1, code, -x.at(0, code));
    }
    prepare({.activations = mode}, x, out, scale);
    for (uint32_t code = 0; code <= top; ++code) {
      const double even = element_value(dtype, std::min(code + code % 2, top));
      EXPECT_EQ(out.at(0, code), even);
      EXPECT_EQ(out.at(1, code), -even);
    }
  }
}

TEST_P(Activations, OrbitFindsTheLevelBetweenTwoBoundaries) {
  for (uint64_t seed = 0; seed < 112 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    const auto bits = static_cast<int32_t>(2 + seed % 7);
    const int count = 1 << bits;
    Case c(seed, bits);
    Surrogates book = surrogates_for(c.k, bits);
    if (c.random.one_in(2)) {
      for (int i = 0; i < count; ++i) book.levels[i] = static_cast<int8_t>(i * 37);
      book.level_scale = 1;
      c.steps.boundaries = {book.boundaries, BITROOF_F32, count - 1, 1};
      c.steps.levels = {book.levels, BITROOF_I8, count, 1};
      c.steps.epsilon = 0.25F;
    }
    prepare(c.steps, c.x, c.out, c.scale);
    for (int64_t row = 0; row < c.m; ++row) {
      Bounded norm;
      for (const auto [value, magnitude] : c.rows[row]) {
        norm = {std::hypot(norm.value, value), std::hypot(norm.magnitude, magnitude)};
      }
      ASSERT_NEAR(c.scale.at(0, row) / book.level_scale, norm.value, kEpsilon * norm.magnitude);
      const auto index_of = [&](double value) {
        const double unit = value / (norm.value + c.steps.epsilon);
        return std::lower_bound(book.boundaries, book.boundaries + count - 1, unit) -
               book.boundaries;
      };
      for (int64_t col = 0; col < c.k; ++col) {
        const auto [value, magnitude] = c.rows[row][col];
        const double error = 4 * kEpsilon * magnitude;
        const int8_t* end = book.levels + index_of(value + error) + 1;
        const int8_t* begin = book.levels + index_of(value - error);
        ASSERT_NE(std::find(begin, end, c.out.at(row, col)), end) << row << ", " << col;
      }
    }
  }
}

TEST_P(Activations, ScalesCoverTheRangeOfFloatsAndReportWhatIsNotFinite) {
  constexpr int64_t kCols = 20000;
  const std::array peaks{0.0, 0x1p-90, 0x1p110, HUGE_VAL, std::nan("")};
  const Array x(BITROOF_F32, std::ssize(peaks), kCols);
  x.fill_bits(0);
  for (int64_t row = 0; row < std::ssize(peaks); ++row) {
    set_float(x, row, row % 2 == 0 ? kCols - 1 : 5, -peaks[row]);
  }
  for (const int32_t mode :
       {BITROOF_ACTIVATIONS_INT8, BITROOF_ACTIVATIONS_FP8, BITROOF_ACTIVATIONS_ORBIT4}) {
    const Array out(prepared_dtype(mode, 0), std::ssize(peaks), kCols);
    const Array scale(BITROOF_F32, 1, std::ssize(peaks));
    prepare({.activations = mode}, x, out, scale);
    const double largest = mode == BITROOF_ACTIVATIONS_INT8 ? 127 : 448;
    const double unit = is_orbit(mode) ? surrogates_for(kCols, mode).level_scale : 1 / largest;
    EXPECT_EQ(scale.at(0, 0), is_orbit(mode) ? 0 : 1e-30F);
    EXPECT_NEAR(scale.at(0, 1) / peaks[1], unit, unit * kEpsilon);
    EXPECT_NEAR(scale.at(0, 2) / peaks[2], unit, unit * kEpsilon);
    EXPECT_TRUE(std::isnan(scale.at(0, 3)) && std::isnan(scale.at(0, 4)));
  }
}

INSTANTIATE_TEST_SUITE_P(InstructionSets, Activations, Activations::sets(), Activations::name);

}  // namespace
}  // namespace bitroof::test
