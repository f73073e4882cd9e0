// The scalar conversions, exhaustively, against the formats' definitions.
#include "format/scalar.h"

#include <gtest/gtest.h>

#include <limits>

#include "reference.h"

namespace bitroof::test {
namespace {

TEST(Scalar, WidensEveryCodeExactly) {
  const auto same = [](float got, double expected) {
    if (std::isnan(expected)) return std::isnan(got);
    return got == expected && std::signbit(got) == std::signbit(expected);
  };
  for (const int32_t dtype :
       {BITROOF_F16, BITROOF_BF16, BITROOF_E4M3, BITROOF_E8M0, BITROOF_I8, BITROOF_U8}) {
    ASSERT_EQ(dtype_bytes(dtype), element_bytes(dtype));
    for (uint32_t bits = 0; bits < 1U << (8 * element_bytes(dtype)); ++bits) {
      ASSERT_PRED2(same, to_float(dtype, bits), element_value(dtype, bits))
          << "dtype " << dtype << ", bits " << bits;
    }
  }
  for (uint32_t bits = 0; bits < 256; ++bits) {
    ASSERT_PRED2(same, e5m2_to_float(static_cast<uint8_t>(bits)), ieee_value(bits, 5, 2)) << bits;
  }
}

TEST(Scalar, TheReferenceHasThePublishedExtremes) {
  EXPECT_EQ(element_value(BITROOF_F16, 0x7BFF), 65504);
  EXPECT_EQ(element_value(BITROOF_F16, 0x0001), 0x1p-24);
  EXPECT_EQ(element_value(BITROOF_BF16, 0xC0A0), -5);
  EXPECT_EQ(element_value(BITROOF_E4M3, 0x7E), 448);
  EXPECT_EQ(element_value(BITROOF_E4M3, 0x81), -0x1p-9);
  EXPECT_EQ(ieee_value(0x7B, 5, 2), 57344);
}

// Rounding is monotonic, so it is settled by what happens on each side of every tie.
void check_narrowing(int32_t dtype, uint16_t (*narrow)(float), uint32_t infinity) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  for (uint32_t below = 0; below < infinity; ++below) {
    const double low = element_value(dtype, below);
    const double step = below + 1 < infinity ? element_value(dtype, below + 1) - low
                                             : low - element_value(dtype, below - 1);
    const auto tie = static_cast<float>(low + step / 2);
    for (const float sign : {1.0F, -1.0F}) {
      const uint32_t code = below + (sign < 0 ? 0x8000 : 0);
      ASSERT_EQ(narrow(sign * static_cast<float>(low)), code);
      ASSERT_EQ(narrow(sign * std::nextafter(tie, 0.0F)), code);
      ASSERT_EQ(narrow(sign * tie), code + code % 2);
      ASSERT_EQ(narrow(sign * std::nextafter(tie, kInfinity)), code + 1);
    }
  }
  EXPECT_EQ(narrow(std::numeric_limits<float>::max()), infinity);
  EXPECT_EQ(narrow(-kInfinity), infinity + 0x8000);
  for (const uint32_t nan : {0x7F800001U, 0x7FC00000U, 0x7FFFFFFFU, 0xFF800001U, 0xFFFFFFFFU}) {
    EXPECT_TRUE(std::isnan(element_value(dtype, narrow(bit_cast<float>(nan))))) << nan;
  }
}

TEST(Scalar, RoundsToTheNearestEvenF16) { check_narrowing(BITROOF_F16, float_to_f16, 0x7C00); }

TEST(Scalar, RoundsToTheNearestEvenBf16) { check_narrowing(BITROOF_BF16, float_to_bf16, 0x7F80); }

}  // namespace
}  // namespace bitroof::test
