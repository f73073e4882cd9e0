// Every CPU row of the kernel table, against the f64 reference.
#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cmath>
#include <numeric>

#include "calls.h"
#include "cpu/compiler.h"

namespace bitroof::test {
namespace {

constexpr uint32_t kBf16One = 0x3F80;

class Linear : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    const TestWeight w(1, 1, BITROOF_CODE_SIGNED, 8);
    if (!run(w, Array(BITROOF_BF16, 1, 1), Array(BITROOF_BF16, 1, 1))) {
      GTEST_SKIP() << "this processor lacks the instruction set";
    }
  }

  static bool multiplies_in_bf16() { return GetParam().ends_with("bf16"); }
  static int32_t dtype_or_bf16(int32_t dtype) {
    return multiplies_in_bf16() ? BITROOF_BF16 : dtype;
  }
  static int64_t most_rows(int64_t rows) {
    return GetParam().starts_with("cpu_few_rows") ? std::min<int64_t>(rows, 12) : rows;
  }

  // Runs with exactly the planned scratch. False if the kernel does not serve the call.
  static bool run(const bitroof_weight& weight, const bitroof_linear_args& args, int32_t threads,
                  int64_t limit) {
    bitroof_context context = cpu_context(threads, GetParam().c_str());
    bitroof_plan plan{sizeof(plan), nullptr, 0};
    const bitroof_status status = bitroof_plan_linear(&context, &weight, &args, limit, &plan);
    if (status == BITROOF_UNSUPPORTED) return false;
    EXPECT_EQ(status, BITROOF_OK) << bitroof_last_error();
    EXPECT_LE(plan.scratch_bytes, limit);
    const Guarded scratch(plan.scratch_bytes, weight.k % 3);
    context.scratch = scratch.data();
    context.scratch_bytes = scratch.size();
    EXPECT_EQ(bitroof_linear(&context, &weight, &args), BITROOF_OK) << bitroof_last_error();
    EXPECT_TRUE(scratch.bands_are_intact());
    return true;
  }

  static bool run(const TestWeight& w, const Array& x, const Array& y, const Array& bias = {},
                  int32_t threads = 1, int64_t limit = BITROOF_DEFAULT_SCRATCH_LIMIT) {
    return run(w.describe(), linear_args(x, y, bias), threads, limit);
  }

  static void expect_right(const TestWeight& w, const Array& x, const Array& y, const Array& bias) {
    // A kernel adds at most 256 terms in a row, and on average half of them pass each rounding.
    const double epsilon = 128 * 0x1p-24 + (multiplies_in_bf16() ? 0x1p-8 : 0);
    // The transform's result is rounded to x's dtype; its own test checks it more tightly.
    const double x_epsilon = w.transform.is_identity() ? 0 : rounding_error(x.matrix().dtype, 1);
    const int32_t y_dtype = y.matrix().dtype;
    std::vector<Bounded> weights;
    weights.reserve(w.n * w.k);
    for (int64_t i = 0; i < w.n * w.k; ++i) weights.push_back(w.at(i / w.k, i % w.k));
    for (int64_t m = 0; m < x.matrix().rows; ++m) {
      const std::vector<Bounded> row = w.transform.apply(x, m);
      for (int64_t n = 0; n < w.n; ++n) {
        double sum = bias.is_present() ? bias.at(0, n) : 0;
        double bound = epsilon * std::abs(sum);
        for (int64_t k = 0; k < w.k; ++k) {
          const Bounded& weight = weights[n * w.k + k];
          sum += row[k].value * weight.value;
          bound +=
              (epsilon * row[k].magnitude + x_epsilon * std::abs(row[k].value)) * weight.magnitude;
        }
        if (y_dtype == BITROOF_F16 && std::abs(sum) + bound > 65504 && std::isinf(y.at(m, n))) {
          continue;
        }
        bound += rounding_error(y_dtype, std::abs(sum) + bound);
        ASSERT_NEAR(y.at(m, n), sum, bound) << "at " << m << ", " << n;
      }
    }
    EXPECT_TRUE(y.is_intact());
  }

  static void check_every_fp8_code() {
    for (const int32_t type : {BITROOF_CODE_E4M3, BITROOF_CODE_E5M2}) {
      TestWeight w(256, 64, type, 8);
      for (uint32_t code = 0; code < 256; ++code) w.set_code(code, code % 61, code);
      const Array x(BITROOF_BF16, 1, w.k);
      const Array y(BITROOF_BF16, 1, w.n);
      x.fill_bits(kBf16One);
      ASSERT_TRUE(run(w, x, y));
      for (int64_t code = 0; code < 256; ++code) {
        const double value = w.code_value(code, code % 61);
        EXPECT_TRUE(std::isnan(value) ? std::isnan(y.at(0, code)) : y.at(0, code) == value) << code;
      }
    }
  }

  struct Shape {
    int64_t m, n, k;
  };

  // Draws formats and layouts until the kernel serves one.
  static void check_random_case(Shape shape, Random& random, int64_t limit) {
    for (int attempt = 0; attempt < 100; ++attempt) {
      TestWeight w = TestWeight::random(shape.n, shape.k, random);
      if (random.one_in(6)) w.transform = TestTransform::random(w.k, random);
      const Array x = Array::filled(dtype_or_bf16(random.float_dtype()), shape.m, w.k, random);
      const int32_t y_dtype = dtype_or_bf16(random.one_in(2) ? BITROOF_F32 : random.float_dtype());
      const Array y(y_dtype, shape.m, w.n, random);
      const Array bias =
          random.one_in(2) ? Array::filled(random.float_dtype(), 1, w.n, random) : Array();
      SCOPED_TRACE(testing::Message() << "M = " << shape.m << ", " << w.summary());
      if (!run(w, x, y, bias, 1, limit)) {
        ASSERT_FALSE(GetParam().starts_with("cpu_general"));
        continue;
      }
      expect_right(w, x, y, bias);
      const Array threaded(y_dtype, shape.m, w.n);
      ASSERT_TRUE(run(w, x, threaded, bias, random.pick({2, 3, 16}), limit));
      EXPECT_EQ(threaded.all_bits(), y.all_bits());
      return;
    }
    FAIL() << "the kernel served none of 100 formats";
  }
};

TEST_P(Linear, MatchesTheReferenceOnSmallShapes) {
  for (uint64_t seed = 0; seed < 300 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Random random(seed);
    const int64_t k = random.one_in(2) ? random.between(1, 200) : 32 * random.between(1, 20);
    const int64_t m = random.between(1, most_rows(random.pick({4, 12, 40})));
    check_random_case({m, random.between(1, 40), k}, random, BITROOF_DEFAULT_SCRATCH_LIMIT);
  }
}

TEST_P(Linear, MatchesTheReferenceAcrossTilesAndSlabs) {
  Random random(1);
  for (const Shape shape : {Shape{1, 301, 1100}, Shape{5, 70, 4304}, Shape{17, 29, 9000},
                            Shape{140, 50, 1300}, Shape{35, 800, 96}, Shape{1100, 20, 70}}) {
    for (const int64_t limit : {BITROOF_DEFAULT_SCRATCH_LIMIT, 80 * shape.k + 100000}) {
      check_random_case({most_rows(shape.m), shape.n, shape.k}, random, limit);
    }
  }
}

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
  ASSERT_TRUE(run(w, x, y, bias));
  for (int64_t m = 0; m < 3; ++m) {
    for (int64_t n = 0; n < w.n; ++n) {
      EXPECT_TRUE(m == 1 || n == 4 ? std::isnan(y.at(m, n)) : y.at(m, n) == bias.at(0, n))
          << m << ", " << n;
    }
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
    ASSERT_TRUE(run(w, x, y));
    EXPECT_EQ(y.all_bits(), (std::vector<uint32_t>{0x7F7F, 0x0081})) << bits << " bits";
  }
}

TEST_P(Linear, SumsAVeryLongRowAccurately) {
  TestWeight w(1, 188160, BITROOF_CODE_SIGNED, 8);
  for (int64_t k = 0; k < w.k; ++k) w.set_code(0, k, 127);
  const Array x(BITROOF_BF16, 1, w.k);
  const Array y(dtype_or_bf16(BITROOF_F32), 1, 1);
  x.fill_bits(0x3FAB);
  ASSERT_TRUE(run(w, x, y));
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
  ASSERT_TRUE(run(w, x, y));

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
  ASSERT_TRUE(run(w, x, y));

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
  ASSERT_TRUE(run(far, args, 1, BITROOF_DEFAULT_SCRATCH_LIMIT));
  for (int64_t i = 0; i < 4; ++i) {
    EXPECT_EQ(reinterpret_cast<uint16_t*>(outputs)[i / 2 * kFar + i % 2], y.bits(i / 2, i % 2));
  }
}

INSTANTIATE_TEST_SUITE_P(Kernels, Linear, testing::ValuesIn(cpu_kernel_names()),
                         [](const auto& row) { return row.param; });

}  // namespace
}  // namespace bitroof::test
