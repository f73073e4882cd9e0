// Every CPU kernel of float activations, against the f64 reference.
#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cmath>
#include <numeric>

#include "cpu/compiler.h"
#include "kernel_fixture.h"

namespace bitroof::test {
namespace {

constexpr uint32_t kBf16One = 0x3F80;

class Linear : public EachKernel {
 protected:
  // One code that is not finite may send a whole call another way, so each has a call of its own.
  static void check_every_fp8_code() {
    for (const int32_t type : {BITROOF_CODE_E4M3, BITROOF_CODE_E5M2}) {
      for (uint32_t code = 0; code < 256; ++code) {
        TestWeight w(5, 64, type, 8);
        const int64_t row = code % w.n;
        w.set_code(row, code % 61, code);
        const Array x(BITROOF_BF16, 1, w.k);
        const Array y(BITROOF_BF16, 1, w.n);
        x.fill_bits(kBf16One);
        ASSERT_TRUE(run(w, {x, y}));
        for (int64_t n = 0; n < w.n; ++n) {
          const double value = w.code_value(n, code % 61);
          EXPECT_TRUE(std::isnan(value) ? std::isnan(y.at(0, n)) : y.at(0, n) == value) << code;
        }
      }
    }
  }
};

TEST_P(Linear, MatchesTheReferenceOnSmallShapes) { check_small_shapes(false); }

TEST_P(Linear, MatchesTheReferenceAcrossTilesAndSlabs) { check_tiles_and_slabs(false); }

// Sets the processor to treat subnormal floats as zero, as torch.set_flush_denormal does.
class FlushingSubnormals {
 public:
#if defined(BITROOF_X86)
  FlushingSubnormals() { _mm_setcsr(saved_ | 0x8040); }
  ~FlushingSubnormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

TEST_P(Linear, DecodesEveryFp8Code) { check_every_fp8_code(); }

TEST_P(Linear, DecodesEveryFp8CodeWhenSubnormalsAreFlushed) {
  [[maybe_unused]] const FlushingSubnormals flushing;
  check_every_fp8_code();
}

TEST_P(Linear, KeepsNanInItsRowAndColumnAndGivesZeroRowsTheBias) {
  Random random(2);
  TestWeight w(9, 45, BITROOF_CODE_E4M3, 8);
  for (int64_t i = 0; i < w.n * w.k; ++i) w.set_code(i / w.k, i % w.k, i % 100);
  w.set_code(4, 0, 0x7F);
  const Array x(BITROOF_BF16, 3, w.k);
  const Array y(BITROOF_BF16, 3, w.n);
  const Array bias = Array::filled(BITROOF_BF16, 1, w.n, random);
  x.fill_bits(0);
  x.set_bits(1, 0, 0x7FC0);
  ASSERT_TRUE(run(w, {x, y, bias}));
  for (int64_t m = 0; m < 3; ++m) {
    for (int64_t n = 0; n < w.n; ++n) {
      EXPECT_TRUE(m == 1 || n == 4 ? std::isnan(y.at(m, n)) : y.at(m, n) == bias.at(0, n))
          << m << ", " << n;
    }
  }
}

// Sizes at which kernels decode several blocks at once, or decode while they multiply.
TEST_P(Linear, MatchesTheReferenceOnWholeTiles) {
  Random random(5);
  for (int round = 0; round < 60 && !HasFailure(); ++round) {
    const Shape shape{most_rows(random.pick({1, 1, 16, 32})), random.between(24, 40),
                      128 * random.between(2, 6)};
    check_random_case(shape, random, BITROOF_DEFAULT_SCRATCH_LIMIT, false);
  }
}

TEST_P(Linear, FindsANanCodeAnywhere) {
  TestWeight w(25, 512, BITROOF_CODE_E4M3, 8);
  const Array x(BITROOF_BF16, most_rows(16), w.k);
  const Array y(BITROOF_BF16, most_rows(16), w.n);
  x.fill_bits(kBf16One);
  for (int64_t i = 0; i < 2 * w.n; ++i) {
    const int64_t k = i % 2 * 256 + i * 5;
    w.set_code(i / 2, k, 0xFF);
    ASSERT_TRUE(run(w, {x, y}));
    for (int64_t n = 0; n < w.n; ++n)
      EXPECT_EQ(std::isnan(y.at(0, n)), n == i / 2) << i << ", " << n;
    w.set_code(i / 2, k, 0);
  }
}

TEST_P(Linear, KeepsTheWholeRangeOfBf16) {
  for (const int bits : {2, 3, 4, 8}) {
    TestWeight w(1, 64, BITROOF_CODE_SIGNED, bits);
    w.set_code(0, 37, 1);
    const Array x(BITROOF_BF16, 2, w.k);
    const Array y(BITROOF_BF16, 2, 1);
    x.fill_bits(0);
    x.set_bits(0, 37, 0x7F7F);
    x.set_bits(1, 37, 0x0081);
    ASSERT_TRUE(run(w, {x, y}));
    EXPECT_EQ(y.all_bits(), (std::vector<uint32_t>{0x7F7F, 0x0081})) << bits << " bits";
  }
}

TEST_P(Linear, MultipliesFp8ByEveryPowerOfTwo) {
  for (const int32_t type : {BITROOF_CODE_E4M3, BITROOF_CODE_E5M2}) {
    TestWeight w(1, 64, type, 8);
    w.set_code(0, 37, type == BITROOF_CODE_E4M3 ? 0x38 : 0x3C);  // one
    const Array x(BITROOF_BF16, 1, w.k);
    const Array y(BITROOF_BF16, 1, 1);
    x.fill_bits(0);
    for (uint32_t exponent = 1; exponent < 255; ++exponent) {
      x.set_bits(0, 37, exponent << 7);
      ASSERT_TRUE(run(w, {x, y}));
      EXPECT_EQ(y.bits(0, 0), exponent << 7);
    }
  }
}

TEST_P(Linear, SumsAVeryLongRowAccurately) {
  TestWeight w(1, 188160, BITROOF_CODE_SIGNED, 8);
  for (int64_t k = 0; k < w.k; ++k) w.set_code(0, k, 127);
  const Array x(BITROOF_BF16, 1, w.k);
  const Array y(dtype_or_bf16(BITROOF_F32), 1, 1);
  x.fill_bits(0x3FAB);
  ASSERT_TRUE(run(w, {x, y}));
  const double sum = 188160 * 127 * x.at(0, 0);
  EXPECT_NEAR(y.at(0, 0), sum, sum * 0x1p-17 + rounding_error(y.matrix().dtype, sum));
}

// Activations of one sign are the hard case for a kernel that applies the shift to their sum.
TEST_P(Linear, IsAsAccurateInF32AsDequantizingFirst) {
  if (multiplies_in_bf16()) GTEST_SKIP() << "this kernel takes only bf16";
  Random random(4);
  TestWeight w(64, 4096, BITROOF_CODE_UNSIGNED, 4);
  for (int64_t i = 0; i < w.n * w.k; ++i) w.set_code(i / w.k, i % w.k, random.between(0, 15));
  w.scale = {Array(BITROOF_F32, w.n, 32), 1, 128};
  w.scale.values.randomize(random);
  w.shift = {Array(BITROOF_F32, w.n, 32), 1, 128};
  w.shift.values.fill_bits(std::bit_cast<uint32_t>(7.5F));
  w.shift_is_zero_point = true;
  const Array x(BITROOF_F32, 1, w.k);
  const Array y(BITROOF_F32, 1, w.n);
  x.randomize(random);
  for (int64_t k = 0; k < w.k; ++k) x.set_bits(0, k, x.bits(0, k) & 0x7FFFFFFF);
  ASSERT_TRUE(run(w, {x, y}));

  double squared_error = 0;
  double dense_squared_error = 0;
  for (int64_t n = 0; n < w.n; ++n) {
    double exact = 0;
    std::array<float, 16> lanes{};
    for (int64_t k = 0; k < w.k; ++k) {
      exact += x.at(0, k) * w.at(n, k).value;
      lanes[k % 16] += static_cast<float>(x.at(0, k)) * static_cast<float>(w.at(n, k).value);
    }
    squared_error += std::pow(y.at(0, n) - exact, 2);
    dense_squared_error += std::pow(std::accumulate(lanes.begin(), lanes.end(), 0.0F) - exact, 2);
  }
  EXPECT_LE(std::sqrt(squared_error / dense_squared_error), 1.5);
}

TEST_P(Linear, ReachesRowsBeyond32BitOffsets) {
  constexpr int64_t kFar = (int64_t{1} << 32) + 64;
  const Sparse memory(2 * kFar + 256);
  if (memory.data() == nullptr) GTEST_SKIP() << "no room to reserve 8 GiB of addresses";
  Random random(3);
  TestWeight w(2, 32, BITROOF_CODE_SIGNED, 8);
  for (int64_t i = 0; i < 64; ++i) w.set_code(i / 32, i % 32, i);
  const Array x(BITROOF_BF16, 2, 32);
  const Array y(BITROOF_BF16, 2, 2);
  x.randomize(random);
  ASSERT_TRUE(run(w, {x, y}));

  // The same call, with each operand's second row 4 GiB or more after its first.
  uint8_t* codes = memory.data();
  uint8_t* inputs = codes + 64;
  uint8_t* outputs = codes + 128;
  for (int64_t row = 0; row < 2; ++row) {
    std::copy_n(w.packed->data() + 32 * row, 32, codes + row * kFar);
    std::copy_n(static_cast<uint8_t*>(x.matrix().data) + 64 * row, 64, inputs + row * 2 * kFar);
  }
  bitroof_weight far = w.describe();
  far.codes = codes;
  far.code_bytes = kFar + 32;
  far.row_stride_bits = 8 * kFar;
  bitroof_linear_args args = linear_args(x, y);
  args.x = {inputs, BITROOF_BF16, 2, 32, kFar, 1};
  args.y = {outputs, BITROOF_BF16, 2, 2, kFar, 1};
  ASSERT_TRUE(run(far, args));
  for (int64_t i = 0; i < 4; ++i) {
    EXPECT_EQ(reinterpret_cast<uint16_t*>(outputs)[i / 2 * kFar + i % 2], y.bits(i / 2, i % 2));
  }
}

INSTANTIATE_TEST_SUITE_P(Kernels, Linear, Linear::kernels(false, true), Linear::name);

}  // namespace
}  // namespace bitroof::test
