// The transform and dequantize, in each instruction set, against the f64 reference.
#include <gtest/gtest.h>

#include <cmath>

#include "api/checks.h"
#include "instruction_sets.h"

namespace bitroof::test {
namespace {

class Elementwise : public EachInstructionSet {
 protected:
  static void transform(const TestTransform& steps, const Array& x, const Array& out) {
    prepare({.transform = steps.describe()}, x, out);
  }

  static void dequantize(const TestWeight& w, const Array& out) {
    const bitroof_weight given = w.describe();
    Weight checked;
    ASSERT_EQ(check_weight(&given, checked), BITROOF_OK) << bitroof_last_error();
    ASSERT_EQ(cpu::backend().dequantize(checked, out.matrix(), device(), context()), BITROOF_OK);
    EXPECT_TRUE(out.is_intact());
  }

  static void check_transform(const TestTransform& steps, int64_t m, int64_t k, Random& random) {
    SCOPED_TRACE(testing::Message() << m << " x " << k << ", rotation " << steps.rotation
                                    << " of block " << steps.block);
    const Array x = Array::filled(random.float_dtype(), m, k, random);
    const Array out(random.float_dtype(), m, k, random);
    transform(steps, x, out);
    for (int64_t row = 0; row < m; ++row) {
      const std::vector<Bounded> expected = steps.apply(x, row);
      for (int64_t col = 0; col < k; ++col) {
        const auto [value, magnitude] = expected[col];
        if (std::abs(value) > 65504 && out.matrix().dtype == BITROOF_F16) continue;
        const double bound = 16 * 0x1p-24 * magnitude + rounding_error(out.matrix().dtype, value);
        ASSERT_NEAR(out.at(row, col), value, bound) << "at " << row << ", " << col;
      }
    }
  }
};

// NaNs may differ in sign and payload.
void expect_bits(const Array& out, int64_t row, int64_t col, float value) {
  uint32_t bits = 0;
  uint16_t half = 0;
  const int32_t dtype = out.matrix().dtype;
  if (dtype == BITROOF_F32) {
    bits = bit_cast<uint32_t>(value);
  } else {
    store_float(&half, dtype, 0, value);
    bits = half;
  }
  if (std::isnan(value) && std::isnan(out.at(row, col))) return;
  ASSERT_EQ(out.bits(row, col), bits) << "at " << row << ", " << col;
}

TEST_P(Elementwise, TransformMatchesTheReference) {
  for (uint64_t seed = 0; seed < 200 && !HasFailure(); ++seed) {
    Random random(seed);
    const int64_t odd = random.between(1, 9);
    const int64_t k = odd << random.between(0, seed % 8 == 0 ? 11 : 7);
    const TestTransform steps = TestTransform::random(k, random);
    check_transform(steps, random.between(1, 5), k, random);
  }
}

TEST_P(Elementwise, TransformRotatesBlocksOfEverySize) {
  Random random(1);
  for (int64_t block = 1; block <= BITROOF_MAX_HADAMARD_BLOCK; block *= 2) {
    const int64_t k = block * (block < BITROOF_MAX_HADAMARD_BLOCK ? 3 : 1);
    TestTransform steps = TestTransform::random(k, random);
    steps.block = block;
    steps.rotation = BITROOF_ROTATION_HADAMARD;
    check_transform(steps, 1, k, random);
    if (block > BITROOF_MAX_CONVROT_BLOCK || std::countr_zero(uint64_t(block)) % 2 != 0) continue;
    steps.rotation = BITROOF_ROTATION_CONVROT;
    check_transform(steps, 30, k, random);
  }
}

// The scalar conversions, which these must equal, have their own exhaustive tests.
TEST_P(Elementwise, CopyConvertsAsTheScalarFunctionsDo) {
  constexpr int64_t kCount = 65536;
  for (const int32_t half_dtype : {BITROOF_F16, BITROOF_BF16}) {
    const Array halves(half_dtype, 1, kCount);
    const Array singles(BITROOF_F32, 1, kCount);
    for (uint32_t i = 0; i < kCount; ++i) halves.set_bits(0, i, i);
    transform({}, halves, singles);
    for (int64_t i = 0; i < kCount && !HasFailure(); ++i) {
      expect_bits(singles, 0, i, static_cast<float>(halves.at(0, i)));
    }
    for (const uint32_t low : {0x0001U, 0x1000U, 0x3000U, 0x7FFFU, 0x8000U, 0xFFFFU}) {
      for (uint32_t i = 0; i < kCount; ++i) singles.set_bits(0, i, i << 16 | low);
      transform({}, singles, halves);
      for (int64_t i = 0; i < kCount && !HasFailure(); ++i) {
        expect_bits(halves, 0, i, bit_cast<float>(singles.bits(0, i)));
      }
    }
  }
}

// Each step is exact in f64, or rounds as it would directly to f32.
float weight_in_f32(const TestWeight& w, int64_t n, int64_t k) {
  const auto rounded = [](double value) -> double { return static_cast<float>(value); };
  const double scale = rounded(w.scale.at(n, k, 1) * w.coarse_scale.at(n, k, 1));
  double shift = rounded(w.shift.at(n, k, 0) * w.coarse_shift.at(n, k, 1));
  if (w.shift_is_zero_point) shift = rounded(-scale * shift);
  return static_cast<float>(rounded(scale * w.code_value(n, k)) + shift);
}

TEST_P(Elementwise, DequantizeIsExact) {
  for (uint64_t seed = 0; seed < 300 && !HasFailure(); ++seed) {
    Random random(seed);
    const int64_t k = random.between(1, seed % 10 == 0 ? 3000 : 200);
    TestWeight w = TestWeight::random(random.between(1, seed % 50 == 0 ? 70 : 9), k, random);
    // FP8's infinities and NaNs too.
    for (int64_t col = 0; w.bits == 8 && col < k; ++col) w.set_code(0, col, (col + seed) % 256);
    SCOPED_TRACE(testing::Message() << "seed " << seed << ", " << w.summary());
    const Array out(random.float_dtype(), w.n, k, random);
    dequantize(w, out);
    for (int64_t i = 0; i < w.n * k && !HasFailure(); ++i) {
      expect_bits(out, i / k, i % k, weight_in_f32(w, i / k, i % k));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(InstructionSets, Elementwise, Elementwise::sets(), Elementwise::name);

}  // namespace
}  // namespace bitroof::test
