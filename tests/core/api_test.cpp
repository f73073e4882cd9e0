// The C ABI's argument checks: each names the argument, the rule and the value given.
#include <gtest/gtest.h>

#include <set>

#include "calls.h"

namespace bitroof::test {
namespace {

// A valid call, of a 6 × 64 weight in groups of 32 on 3 rows, for each test to spoil.
class Api : public testing::Test {
 protected:
  Api() {
    source.scale = {Array(BITROOF_F16, 6, 2), 1, 32};
    source.scale.values.fill_bits(0x3C00);
    x.fill_bits(0);
    restore();
  }

  void restore() {
    context = cpu_context();
    weight = source.describe();
    args = linear_args(x, y);
  }

  static void expect_error(bitroof_status status, const std::string& message,
                           bitroof_status expected = BITROOF_INVALID_ARGUMENT) {
    EXPECT_EQ(status, expected) << message;
    EXPECT_EQ(std::string(bitroof_last_error()).substr(0, message.size()), message);
  }

  void expect_refusal(const std::string& message,
                      bitroof_status expected = BITROOF_INVALID_ARGUMENT) {
    expect_error(bitroof_linear(&context, &weight, &args), message, expected);
    EXPECT_EQ(y.all_bits(), std::vector<uint32_t>(18, 0xFFFFFFFF)) << message;
    restore();
  }

  TestWeight source{6, 64, BITROOF_CODE_UNSIGNED, 4};
  Array x{BITROOF_F32, 3, 64};
  Array y{BITROOF_F32, 3, 6};
  bitroof_context context{};
  bitroof_weight weight{};
  bitroof_linear_args args{};
};

TEST_F(Api, StaysUsableAfterAnError) {
  weight.bits = 0;
  expect_refusal("bits must be 1 to 8, got 0");
  ASSERT_EQ(bitroof_linear(&context, &weight, &args), BITROOF_OK);
  EXPECT_EQ(y.all_bits(), std::vector<uint32_t>(18, 0));
}

TEST_F(Api, ChecksDescriptors) {
  expect_error(bitroof_linear(nullptr, &weight, &args), "context must not be NULL");
  expect_error(bitroof_linear(&context, nullptr, &args), "weight must not be NULL");
  expect_error(bitroof_linear(&context, &weight, nullptr), "args must not be NULL");
  expect_error(bitroof_plan_linear(&context, &weight, &args, 0, nullptr), "plan must not be NULL");
  weight.size = 8;
  expect_refusal("weight.size must be " + std::to_string(sizeof(weight)) +
                 " in ABI version 1, got 8");
  args.size = 0;
  expect_refusal("args.size must be ");
}

TEST_F(Api, ChecksTheContext) {
  context.backend = 7;
  expect_refusal("context.backend must be a bitroof_backend, got 7");
  context.threads = -1;
  expect_refusal("context.threads must not be negative, got -1");
  context.scratch_bytes = -2;
  expect_refusal("context.scratch_bytes must not be negative, got -2");
  context.scratch_bytes = 64;
  expect_refusal("context.scratch must not be NULL when scratch_bytes is 64");
  context.kernel = "no_such_kernel";
  expect_refusal("kernel 'no_such_kernel' ", BITROOF_UNSUPPORTED);
  bitroof_plan plan{sizeof(plan), nullptr, 0};
  expect_error(bitroof_plan_linear(&context, &weight, &args, -1, &plan),
               "scratch_limit must not be negative, got -1");
}

TEST_F(Api, ChecksCodes) {
  weight.k = 0;
  expect_refusal(
      "the weight's shape must have 0 <= N <= 67108864 and 1 <= K <= 67108864, got 6 x 0");
  weight.code_type = 0;
  expect_refusal("code_type must be a bitroof_code_type, got 0");
  weight.code_type = BITROOF_CODE_E4M3;
  expect_refusal("bits must be 8 for FP8 codes, got 4");
  weight.code_bytes = 191;
  expect_refusal("codes must hold 192 bytes for 6 x 64 codes of 4 bits, got 191");
  weight.codes = nullptr;
  expect_refusal("codes must not be NULL");
  weight.row_stride_bits = 255;
  expect_refusal("row_stride_bits must cover a row of 256 bits and stay within memory, got 255");
  weight.row_stride_bits = INT64_MAX;
  expect_refusal("row_stride_bits must cover a row");
  weight.code_type = BITROOF_CODE_TABLE;
  expect_refusal("table must be given for table codes, got none");
  weight.code_type = BITROOF_CODE_TABLE;
  weight.table = x.vector();
  expect_refusal("table must have 16 values, one for each code, got 64");
  weight.table = x.vector();
  expect_refusal("table needs table codes, got code_type 2");
}

TEST_F(Api, ChecksScalesAndShifts) {
  weight.scale.group_cols = 16;
  expect_refusal(
      "scale must be 6 x 4, one value for each 1 x 16 group of a 6 x 64 weight, got 6 x 2");
  weight.scale.group_rows = -1;
  expect_refusal("scale must not have negative group sizes, got -1 x 32");
  weight.scale.values.dtype = BITROOF_I32;
  expect_refusal("scale must be f32, f16, bf16, e4m3, e8m0, int8 or uint8, got int32");
  weight.scale.values.data = nullptr;
  expect_refusal("scale must not be NULL");
  weight.shift = {weight.scale.values, 1, 40};
  expect_refusal("shift must have scale's groups of 1 x 32, got 1 x 40");
  weight.coarse_shift = weight.scale;
  expect_refusal("coarse_shift needs a shift, got none");
  weight.coarse_scale = {weight.scale.values, 1, 40};
  expect_refusal("coarse_scale must have groups that are multiples of scale's 1 x 32, got 1 x 40");
}

TEST_F(Api, ChecksTheTransform) {
  const auto rotate = [&](int32_t rotation, int64_t block) {
    weight.transform.rotation = rotation;
    weight.transform.block = block;
  };
  rotate(3, 16);
  expect_refusal("rotation must be a bitroof_rotation, got 3");
  rotate(BITROOF_ROTATION_CONVROT, 32);
  expect_refusal("the rotation's block must be a power of 4 up to 1024, got 32");
  rotate(BITROOF_ROTATION_HADAMARD, 0);
  expect_refusal("the rotation's block must be a power of 2 up to 65536, got 0");
  rotate(BITROOF_ROTATION_HADAMARD, 128);
  expect_refusal("the rotation's block must divide K = 64, got 128");
  rotate(BITROOF_ROTATION_HADAMARD, 64);
  expect_refusal("scratch must hold one transformed row of x, 512 bytes, got 0");
  weight.transform.gather = x.vector();
  expect_refusal("gather must be int32, got f32");
  weight.transform.column_scale = y.vector();
  expect_refusal("column_scale must have 64 values, one for each input feature, got 6");
}

TEST_F(Api, ChecksOperands) {
  args.x.cols = 6;
  expect_refusal("x must have K = 64 features for a 6 x 64 weight, got 6");
  args.x.dtype = BITROOF_I8;
  expect_refusal("x must be f32, f16 or bf16, got int8");
  args.x.data = nullptr;
  expect_refusal("x must not be NULL");
  args.x.data = static_cast<char*>(args.x.data) + 2;
  expect_refusal("x must be aligned to its 4-byte elements, got address ");
  args.x.row_stride = -64;
  expect_refusal("x must have strides that are not negative and stay within memory, got (-64, 1)");
  args.x.col_stride = INT64_MAX / 2;
  expect_refusal("x must have strides that are not negative and stay within memory");
  args.y.rows = 2;
  expect_refusal("the output must be 3 x 6, got 2 x 6");
  args.y.data = nullptr;
  expect_refusal("the output must not be NULL");
  args.y.row_stride = 5;
  expect_refusal("the output must not overlap itself, got strides (5, 1) for 3 x 6");
  args.y.data = static_cast<float*>(args.x.data) + 60;
  expect_refusal("the output must not overlap x, got addresses ");
  args.bias = {args.y.data, BITROOF_F32, 6, 1};
  expect_refusal("the output must not overlap bias");
  args.bias = x.vector();
  expect_refusal("bias must have 6 values, one for each output feature, got 64");
}

TEST_F(Api, ChecksAdapters) {
  const Array hidden(BITROOF_F32, 3, 8);
  const Array up(BITROOF_F32, 6, 8);
  const auto with_lora = [&]() -> bitroof_linear_args& {
    args.lora_hidden = hidden.matrix();
    args.lora_up = up.matrix();
    return args;
  };
  with_lora().lora_up.cols = 7;
  expect_refusal("lora_hidden and lora_up must be 3 x R and 6 x R, got 3 x 8 and 6 x 7");
  with_lora().lora_hidden = {};
  expect_refusal("lora_hidden and lora_up must be 3 x R and 6 x R, got 0 x 0 and 6 x 8");
  with_lora().lora_up.dtype = BITROOF_F16;
  expect_refusal("lora_up must be f32, got f16");
  with_lora().lora_hidden.data = nullptr;
  expect_refusal("lora_hidden must not be NULL");
  with_lora().lora_hidden.data = y.matrix().data;
  expect_refusal("the output must not overlap lora_hidden");
  with_lora();
  expect_refusal("no kernel adds lora_hidden and lora_up to this call", BITROOF_UNSUPPORTED);
}

TEST_F(Api, AcceptsColumnsOfOneBufferThatDoNotOverlap) {
  const Array both(BITROOF_F32, 3, 70);
  args.x = {both.matrix().data, BITROOF_F32, 3, 64, 70, 1};
  args.y = {static_cast<float*>(args.x.data) + 64, BITROOF_F32, 3, 6, 70, 1};
  EXPECT_EQ(bitroof_validate(&weight, &args), BITROOF_OK) << bitroof_last_error();
  args.y.data = static_cast<float*>(args.x.data) + 65;
  expect_error(bitroof_validate(&weight, &args), "the output must not overlap x");
}

TEST_F(Api, ChecksDequantizeAndTransform) {
  expect_error(bitroof_dequantize(&context, &weight, nullptr), "out must not be NULL");
  expect_error(bitroof_dequantize(&context, &weight, &args.y), "out must be 6 x 64, got 3 x 6");
  expect_error(bitroof_apply_transform(&context, &weight.transform, &args.x, &args.y),
               "out must be 3 x 64, got 3 x 6");
  expect_error(bitroof_apply_transform(&context, &weight.transform, &args.x, &args.x),
               "out must not overlap x");
}

TEST_F(Api, HasNothingToDoForNoRows) {
  args.x = {nullptr, BITROOF_F32, 0, 64, 64, 1};
  args.y = {nullptr, BITROOF_F32, 0, 6, 6, 1};
  bitroof_plan plan{sizeof(plan), nullptr, -1};
  ASSERT_EQ(bitroof_plan_linear(&context, &weight, &args, 0, &plan), BITROOF_OK);
  EXPECT_EQ(plan.scratch_bytes, 0);
  EXPECT_EQ(bitroof_linear(&context, &weight, &args), BITROOF_OK);
}

TEST_F(Api, KeepsEachThreadsMessageApart) {
  expect_error(bitroof_validate(nullptr, nullptr), "weight must not be NULL");
  std::thread([&] {
    expect_error(bitroof_linear(nullptr, &weight, &args), "context must not be NULL");
  }).join();
  EXPECT_STREQ(bitroof_last_error(), "weight must not be NULL");
}

TEST(KernelNames, AreDistinctAndEndInNull) {
  const std::vector<std::string> names = cpu_kernel_names();
  EXPECT_GE(names.size(), 3U);
  EXPECT_EQ(std::set(names.begin(), names.end()).size(), names.size());
  EXPECT_EQ(bitroof_kernel_name(-1), nullptr);
}

}  // namespace
}  // namespace bitroof::test
