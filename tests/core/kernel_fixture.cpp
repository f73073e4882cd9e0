#include "kernel_fixture.h"

namespace bitroof::test {

bool EachKernel::run(const bitroof_weight& weight, const bitroof_linear_args& args, int32_t threads,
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

void EachKernel::expect_right(const TestWeight& w, const Operands& operands) {
  const auto& [x, y, bias, x_scale] = operands;
  // A kernel adds at most 256 terms in a row, and on average half of them pass each rounding.
  const double epsilon = 128 * 0x1p-24 + (multiplies_in_bf16() ? 0x1p-8 : 0);
  // The transform's result is rounded to x's dtype; its own test checks it more tightly.
  const double x_epsilon = w.transform.is_identity() ? 0 : rounding_error(x.matrix().dtype, 1);
  const int32_t y_dtype = y.matrix().dtype;
  const double step = x.matrix().dtype == BITROOF_I8 ? w.table_step() : 0;
  std::vector<Bounded> weights;
  weights.reserve(w.n * w.k);
  for (int64_t i = 0; i < w.n * w.k; ++i) weights.push_back(w.at(i / w.k, i % w.k, step));
  for (int64_t m = 0; m < x.matrix().rows; ++m) {
    std::vector<Bounded> row = w.transform.apply(x, m);
    const double scale = x_scale.is_present() ? x_scale.at(0, m) : 1;
    for (Bounded& term : row) term = {term.value * scale, term.magnitude * std::abs(scale)};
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

void EachKernel::check_random_case(Shape shape, Random& random, int64_t limit, bool quantized) {
  for (int attempt = 0; attempt < 100; ++attempt) {
    TestWeight w = TestWeight::random(shape.n, shape.k, random);
    if (!quantized && random.one_in(6)) w.transform = TestTransform::random(w.k, random);
    const int32_t code_dtype = w.is_fp8() ? BITROOF_E4M3 : BITROOF_I8;
    const int32_t x_dtype = quantized ? code_dtype : dtype_or_bf16(random.float_dtype());
    const int32_t y_dtype = dtype_or_bf16(random.one_in(2) ? BITROOF_F32 : random.float_dtype());
    Operands operands{Array::filled(x_dtype, shape.m, w.k, random),
                      Array(y_dtype, shape.m, w.n, random)};
    if (random.one_in(2)) operands.bias = Array::filled(random.float_dtype(), 1, w.n, random);
    if (quantized) operands.x_scale = Array::filled(BITROOF_F32, 1, shape.m, random);
    SCOPED_TRACE(testing::Message() << "M = " << shape.m << ", " << w.summary());
    if (!run(w.describe(), operands.describe(), 1, limit)) {
      ASSERT_FALSE(is_general());
      continue;
    }
    expect_right(w, operands);
    Operands threaded = operands;
    threaded.y = Array(y_dtype, shape.m, w.n);
    ASSERT_TRUE(run(w.describe(), threaded.describe(), random.pick({2, 3, 16}), limit));
    EXPECT_EQ(threaded.y.all_bits(), operands.y.all_bits());
    return;
  }
  FAIL() << "the kernel served none of 100 formats";
}

void EachKernel::check_small_shapes(bool quantized) {
  for (uint64_t seed = 0; seed < 300 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Random random(seed);
    const int64_t k = random.one_in(2) ? random.between(1, 200) : 32 * random.between(1, 20);
    const int64_t m = random.between(1, most_rows(random.pick({4, 12, 40})));
    check_random_case({m, random.between(1, 40), k}, random, BITROOF_DEFAULT_SCRATCH_LIMIT,
                      quantized);
  }
}

void EachKernel::check_tiles_and_slabs(bool quantized) {
  Random random(1);
  for (const Shape shape : {Shape{1, 301, 1100}, Shape{5, 70, 4304}, Shape{17, 29, 9000},
                            Shape{140, 50, 1300}, Shape{35, 800, 96}, Shape{1100, 20, 70}}) {
    for (const int64_t limit : {BITROOF_DEFAULT_SCRATCH_LIMIT, 80 * shape.k + 100000}) {
      check_random_case({most_rows(shape.m), shape.n, shape.k}, random, limit, quantized);
    }
  }
}

}  // namespace bitroof::test
