// bitroof_quantize_weight, in each instruction set.
#include <bit>
#include <cmath>

#include "api/checks.h"
#include "instruction_sets.h"

namespace bitroof::test {
namespace {

class QuantizeWeight : public EachInstructionSet {};

TestWeight empty_weight(int64_t n, int64_t k, int32_t bits, int64_t group, int32_t dtype,
                        Random& random) {
  TestWeight w(n, k, BITROOF_CODE_UNSIGNED, bits);
  w.row_stride_bits = round_up<int64_t>(k * bits, 8);
  w.packed = std::make_shared<Guarded>(n * w.row_stride_bits / 8);
  w.scale = {Array(dtype, n, ceil_div(k, group), random), 1, group};
  w.shift = {Array(dtype, n, ceil_div(k, group), random), 1, group};
  return w;
}

void check_group(const Array& dense, const TestWeight& w, int64_t n, int64_t first, int64_t end) {
  const double top = (1 << w.bits) - 1;
  const double scale = w.scale.at(n, first, 0);
  const double shift = w.shift.at(n, first, 0);
  double low = HUGE_VAL;
  double high = -HUGE_VAL;
  for (int64_t k = first; k < end; ++k) {
    const double value = dense.at(n, k);
    low = std::min(low, value);
    high = std::max(high, value);
    uint32_t code = 0;
    for (int64_t i = 0, bit = n * w.row_stride_bits + k * w.bits; i < w.bits; ++i, ++bit) {
      code |= (w.packed->data()[bit / 8] >> bit % 8 & 1U) << i;
    }
    const double nearest = std::clamp(value, shift, shift + top * scale);
    ASSERT_NEAR(code * scale + shift, nearest, 0.5001 * scale) << "at " << n << ", " << k;
  }
  // The levels span the group's range, give or take two of them and the rounding of the dtype.
  const double step = (high - low) / top;
  EXPECT_NEAR(scale * top, high - low, 2 * step + (high - low) / 128);
  EXPECT_NEAR(shift, low, 2 * step + (high - low) / 64);
}

TEST_P(QuantizeWeight, PacksTheNearestCodesOfLevelsThatSpanEachGroup) {
  for (uint64_t seed = 0; seed < 150 && !HasFailure(); ++seed) {
    Random random(seed);
    const int64_t k = random.between(1, seed % 5 == 0 ? 10000 : 300);
    const int64_t group = std::min<int64_t>(k, random.pick({1, 7, 32, 128, 2050, 10000}));
    const auto bits = static_cast<int32_t>(random.between(1, 8));
    const int32_t dtype = random.float_dtype();
    const TestWeight w = empty_weight(random.between(1, 6), k, bits, group, dtype, random);
    const Array dense = Array::filled(dtype, w.n, k, random);
    SCOPED_TRACE(testing::Message() << "seed " << seed << ", " << w.summary());
    const bitroof_weight given = w.describe();
    Weight checked;
    ASSERT_EQ(check_weight(&given, checked), BITROOF_OK) << bitroof_last_error();
    cpu::quantize_weight(dense.matrix(), checked, device(), context());
    EXPECT_TRUE(w.packed->bands_are_intact() && w.scale.values.is_intact() &&
                w.shift.values.is_intact());
    for (int64_t n = 0; n < w.n; ++n) {
      for (int64_t first = 0; first < k && !HasFailure(); first += group) {
        if (dtype == BITROOF_F16 && std::isnan(w.scale.at(n, first, 0)) && group < 32) continue;
        check_group(dense, w, n, first, std::min(k, first + group));
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(InstructionSets, QuantizeWeight, QuantizeWeight::sets(),
                         QuantizeWeight::name);

TEST(QuantizeWeightArguments, AreChecked) {
  Random random(0);
  const TestWeight w = empty_weight(2, 64, 4, 32, BITROOF_F32, random);
  const Array dense = Array::filled(BITROOF_F32, 2, 64, random);
  const bitroof_context context = cpu_context();
  const auto error = [&](const auto& change) -> std::string {
    bitroof_weight weight = w.describe();
    bitroof_matrix matrix = dense.matrix();
    change(weight, matrix);
    const bitroof_status status = bitroof_quantize_weight(&context, &matrix, &weight);
    return status == BITROOF_OK ? "" : bitroof_last_error();
  };
  EXPECT_EQ(error([](auto&, auto&) {}), "");
  EXPECT_EQ(error([](auto&, auto& matrix) { matrix.rows = 1; }),
            "dense must be 2 x 64, as the weight is, got 1 x 64");
  EXPECT_TRUE(error([](auto& weight, auto&) { weight.shift = {}; }).ends_with("without a shift"));
  EXPECT_EQ(error([](auto& weight, auto&) { weight.shift.values.dtype = BITROOF_F16; }),
            "shift must be f32, got f16");
  EXPECT_TRUE(error([](auto& weight, auto&) { weight.shift = weight.scale; }).starts_with("scale"));
}

}  // namespace
}  // namespace bitroof::test
