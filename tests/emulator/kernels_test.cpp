// The mma.sync kernels, run by the emulator, against the f64 reference.
#include <gtest/gtest.h>

#include <cmath>

#include "cuda/byte_codes.h"
#include "cuda/gemv/layout.h"
#include "cuda/kernels.h"
#include "cuda/many_rows/layout.h"
#include "cuda/tiled/kernels.h"
#include "cuda_devices.h"
#include "layouts.h"

namespace bitroof::test {
namespace {

using cuda::Codes;

constexpr Kernel kGemv{"gemv", cuda::schedule_gemv, cuda::run_gemv};
constexpr Kernel kFewRows{"few rows", cuda::schedule_few_rows, cuda::run_few_rows};
constexpr Kernel kManyRows{"many rows", cuda::schedule_many_rows, cuda::run_many_rows};
constexpr Kernel kExpanded{"expanded", cuda::schedule_expanded, cuda::run_expanded};
constexpr Kernel kFma{"fma", cuda::schedule_fma, cuda::run_fma};
constexpr Kernel kTiled{"tiled", cuda::schedule_tiled, cuda::run_tiled};

struct Format {
  int32_t code_type, bits;
  int64_t group = 0;
  bool may_shift = false;
};

// The first `cols` columns of a wider array, so that its rows and its start are aligned.
Array aligned_array(int32_t dtype, int64_t rows, int64_t cols, Random& random) {
  const Array array(dtype, rows, round_up<int64_t>(cols, 16));
  array.randomize(random);
  return array;
}

TestWeight aligned_weight(Format format, int64_t n, int64_t k, Random& random) {
  TestWeight w(n, k, format.code_type, format.bits);
  w.row_stride_bits = round_up<int64_t>(k * w.bits, 128);
  w.packed = std::make_shared<Guarded>(n * w.row_stride_bits / 8);
  const bool is_fp8 = w.code_type == BITROOF_CODE_E4M3 || w.code_type == BITROOF_CODE_E5M2;
  for (int64_t i = 0; i < n * k; ++i) {
    do {
      w.set_code(i / k, i % k, static_cast<uint32_t>(random.between(0, (1 << w.bits) - 1)));
    } while (is_fp8 && !(std::abs(w.code_value(i / k, i % k)) <= 16));
  }
  if (w.code_type == BITROOF_CODE_TABLE) {
    w.table = Array(BITROOF_F32, 1, int64_t{1} << w.bits);
    w.table.randomize(random);
  }
  const int64_t group_rows = random.pick({1, 1, 5});
  const auto grid = [&] {
    const int64_t groups = format.group == 0 ? 1 : ceil_div(k, format.group);
    return TestGrid{Array::filled(random.float_dtype(), ceil_div(n, group_rows), groups, random),
                    group_rows, format.group};
  };
  w.scale = grid();
  if (format.may_shift && !random.one_in(3)) {
    w.shift = grid();
    w.shift_is_zero_point = random.one_in(3);
  }
  return w;
}

// One call, with its operands between guard pages.
struct Case {
  Case(Format format, int32_t x_dtype, int64_t m, int64_t n, int64_t k, Random& random)
      : w(aligned_weight(format, n, k, random)), x(aligned_array(x_dtype, m, k, random)) {
    // What lies between rows must not reach a sum.
    for (int64_t i = 0; i < m * (x.matrix().cols - k); ++i) x.set_bits(i % m, k + i / m, ~0U);
    const int32_t wide = x_dtype == BITROOF_F16 || x_dtype == BITROOF_BF16 ? x_dtype : BITROOF_BF16;
    const int32_t y_dtype = random.pick<int32_t>({wide, BITROOF_F32, random.float_dtype()});
    y = random.one_in(3) ? Array(y_dtype, m, n, random) : Array(y_dtype, m, n);
    if (!random.one_in(3)) bias = Array::filled(random.float_dtype(), 1, n, random);
    if (is_quantized(x.matrix())) x_scale = Array::filled(BITROOF_F32, 1, m, random);
  }

  // Nothing, if the kernel declines.
  std::optional<Schedule> run(const Kernel& kernel, const Device& device, int64_t limit) const {
    Problem problem{laid_out ? laid_out->described : w.describe(), x.matrix(), y.matrix(),
                    bias.vector(), x_scale.vector()};
    problem.x.cols = w.k;
    for (Grid* grid : {&problem.w.scale, &problem.w.shift}) {
      if (grid->group_rows == 0 || grid->group_rows > w.n) grid->group_rows = w.n;
      if (grid->group_cols == 0 || grid->group_cols > w.k) grid->group_cols = w.k;
    }
    const auto schedule = kernel.schedule(problem, device, limit);
    if (!schedule) return std::nullopt;
    const Guarded scratch(round_up<int64_t>(schedule->scratch_bytes, 16));
    Context context{};
    context.scratch = scratch.data();
    context.scratch_bytes = schedule->scratch_bytes;
    EXPECT_EQ(kernel.run(problem, *schedule, device, context), BITROOF_OK) << last_error();
    EXPECT_TRUE(scratch.bands_are_intact());
    return schedule;
  }

  void expect_right() const {
    const int32_t x_dtype = x.matrix().dtype;
    const int32_t y_dtype = y.matrix().dtype;
    // Tables, and the weights of groups, are rounded to x's dtype. Their errors average out.
    const bool rounds =
        dtype_bytes(x_dtype) == 2 && (w.table.is_present() || w.scale.group_cols != 0);
    const double rounding = rounds ? 8 * rounding_error(x_dtype, 1) : 0;
    const double step = x_dtype == BITROOF_I8 ? w.table_step() : 0;
    std::vector<double> inputs;
    inputs.reserve(x.matrix().rows * w.k);
    for (int64_t i = 0; i < x.matrix().rows * w.k; ++i)
      inputs.push_back(x.at(i / w.k, i % w.k) *
                       (x_scale.is_present() ? x_scale.at(0, i / w.k) : 1));
    std::vector<Bounded> weights(w.k);
    for (int64_t n = 0; n < w.n; ++n) {
      for (int64_t k = 0; k < w.k; ++k) weights[k] = w.at(n, k, step);
      for (int64_t m = 0; m < x.matrix().rows; ++m) {
        double sum = bias.is_present() ? bias.at(0, n) : 0;
        double magnitudes = std::abs(sum);
        double squares = 0;
        for (int64_t k = 0; k < w.k; ++k) {
          const double magnitude = std::abs(inputs[m * w.k + k]) * weights[k].magnitude;
          sum += inputs[m * w.k + k] * weights[k].value;
          magnitudes += magnitude;
          squares += magnitude * magnitude;
        }
        double bound = 0x1p-17 * magnitudes + rounding * std::sqrt(squares);
        if (y_dtype == BITROOF_F16 && std::abs(sum) + bound > 65504 && std::isinf(y.at(m, n)))
          continue;
        bound += rounding_error(y_dtype, std::abs(sum) + bound);
        ASSERT_NEAR(y.at(m, n), sum, bound) << "at " << m << ", " << n;
      }
    }
    EXPECT_TRUE(y.is_intact());
  }

  TestWeight w;
  Array x, y, bias, x_scale;
  std::shared_ptr<LaidOut> laid_out;
};

// A weight that takes this line of the instances.
Format format_of(cuda::Instance instance, Random& random) {
  const int32_t integer = random.pick({BITROOF_CODE_SIGNED, BITROOF_CODE_UNSIGNED});
  Format format{BITROOF_CODE_TABLE, traits_of(instance.codes).bits, instance.span,
                instance.span != 0};
  if (format.bits == 0) format.bits = random.pick({1, 5, 6, 7});
  switch (instance.codes) {
    case Codes::kInt2:
    case Codes::kInt4:
    case Codes::kIntAnyWidth: format.code_type = integer; break;
    case Codes::kInt8: format.code_type = BITROOF_CODE_SIGNED; break;
    case Codes::kE4m3: format.code_type = BITROOF_CODE_E4M3; break;
    case Codes::kE5m2: format.code_type = BITROOF_CODE_E5M2; break;
    default: break;
  }
  return format;
}

// With so few processors, small problems take tall tiles.
Device small_gpu(int architecture, int processors = 1) {
  return described_gpu(architecture, processors, 0.01 * processors);
}

Schedule check(const Kernel& kernel, const Device& device, const Case& call,
               int64_t limit = BITROOF_DEFAULT_SCRATCH_LIMIT) {
  SCOPED_TRACE(testing::Message() << kernel.name << " on sm_" << device.architecture
                                  << ", M = " << call.x.matrix().rows << ", " << call.w.summary());
  const auto schedule = call.run(kernel, device, limit);
  EXPECT_TRUE(schedule);
  if (schedule) call.expect_right();
  return schedule.value_or(Schedule{});
}

// Runs one whole tile of the many-row kernel, whatever the planner would choose.
void check_tile(int variant, Format format, int32_t dtype, int architecture, Random& random) {
  static Schedule forced;
  const cuda::many_rows::TileShape& tile = cuda::many_rows::kTileShapes.at(variant);
  if (architecture < 80 && tile.needs_async_copies()) return;
  forced = {.variant = variant, .tile_m = tile.m, .tile_n = tile.n, .blocks = 1};
  const Kernel kernel{"one tile",
                      [](const Problem&, const Device&, int64_t) { return std::optional(forced); },
                      cuda::run_many_rows};
  Device device = small_gpu(architecture);
  device.block_shared_bytes = 128 << 10;
  SCOPED_TRACE(testing::Message() << "tile " << variant);
  const int64_t k = tile.stages * tile.columns + random.between(1, tile.columns);
  check(
      kernel, device,
      Case(format, dtype, tile.m - random.between(0, 3), tile.n - random.between(0, 4), k, random));
}

class EachInstance : public testing::TestWithParam<size_t> {
 protected:
  // Turing copies through registers, and has no bf16.
  void check_on_two_gpus(const Kernel& kernel, int64_t m, int64_t n, int64_t k) {
    check(kernel, small_gpu(86), make_case(BITROOF_BF16, m, n, k));
    check(kernel, small_gpu(75), make_case(BITROOF_F16, m, n, k));
  }

  Case make_case(int32_t dtype, int64_t m, int64_t n, int64_t k) {
    return {format_of(cuda::kInstances[GetParam()], random), dtype, m, n, k, random};
  }

  Random random{GetParam()};
};

TEST_P(EachInstance, Gemv) {
  if (!cuda::gemv::serves(cuda::kInstances[GetParam()])) GTEST_SKIP() << "it has no such kernel";
  check_on_two_gpus(kGemv, 1, 37, 1120);
}

TEST_P(EachInstance, FewRows) {
  check_on_two_gpus(kFewRows, random.between(1, 8), 70, random.between(1100, 1300));
  check(kFewRows, small_gpu(80), make_case(BITROOF_F16, random.between(9, 20), 33, 700));
}

TEST_P(EachInstance, ManyRows) {
  check_on_two_gpus(kManyRows, random.between(1, 32), random.between(129, 140),
                    random.between(513, 700));
  const cuda::Instance instance = cuda::kInstances[GetParam()];
  for (int tile = 0; tile < std::ssize(cuda::many_rows::kTileShapes); ++tile) {
    if (!cuda::many_rows::has_tile(instance, tile)) continue;
    check_tile(tile, format_of(instance, random), random.pick({BITROOF_F16, BITROOF_BF16}), 86,
               random);
    check_tile(tile, format_of(instance, random), BITROOF_F16, 75, random);
  }
}

INSTANTIATE_TEST_SUITE_P(Emulated, EachInstance,
                         testing::Range<size_t>(0, cuda::kInstances.size()));

constexpr Format kInt4{BITROOF_CODE_UNSIGNED, 4, 128, true};
constexpr Format kInt8{BITROOF_CODE_SIGNED, 8};

TEST(Emulated, MultipliesQuantizedInputs) {
  Random random(1);
  for (const Format format :
       {kInt8, Format{BITROOF_CODE_SIGNED, 8, 0, true}, Format{BITROOF_CODE_UNSIGNED, 8, 0, true},
        Format{BITROOF_CODE_TABLE, 2}, Format{BITROOF_CODE_TABLE, 3}, Format{BITROOF_CODE_TABLE, 4},
        Format{BITROOF_CODE_UNSIGNED, 4, 0, true}, Format{BITROOF_CODE_TABLE, 5},
        Format{BITROOF_CODE_SIGNED, 1}, Format{BITROOF_CODE_E4M3, 8},
        Format{BITROOF_CODE_E4M3, 8, 128}, Format{BITROOF_CODE_E5M2, 8}}) {
    const bool fp8 = format.code_type == BITROOF_CODE_E4M3 || format.code_type == BITROOF_CODE_E5M2;
    for (const int64_t m : {random.between(1, 16), random.between(33, 70)}) {
      const Case call(format, fp8 ? BITROOF_E4M3 : BITROOF_I8, m, random.between(129, 140),
                      random.between(257, 400), random);
      check(kManyRows, small_gpu(fp8 || random.one_in(2) ? 89 : 75), call);
    }
  }
}

TEST(Emulated, MultipliesQuantizedInputsInEveryTile) {
  using cuda::ByteCodes;
  Random random(8);
  for (const auto& [codes, format] : {std::pair{ByteCodes::kInt8, kInt8},
                                      {ByteCodes::kE4m3, {BITROOF_CODE_E4M3, 8, 128}},
                                      {ByteCodes::kE5m2, {BITROOF_CODE_E5M2, 8}},
                                      {ByteCodes::kLevels2, {BITROOF_CODE_SIGNED, 2}},
                                      {ByteCodes::kLevels3, {BITROOF_CODE_TABLE, 3}},
                                      {ByteCodes::kLevels4, {BITROOF_CODE_TABLE, 4}},
                                      {ByteCodes::kLevelsAnyWidth, {BITROOF_CODE_TABLE, 7}}}) {
    for (int tile = 0; tile < std::ssize(cuda::many_rows::kTileShapes); ++tile) {
      if (!cuda::many_rows::has_tile(codes, tile)) continue;
      check_tile(tile, format, is_fp8(codes) ? BITROOF_E4M3 : BITROOF_I8, 89, random);
      if (!is_fp8(codes)) check_tile(tile, format, BITROOF_I8, 75, random);
    }
  }
}

TEST(Emulated, CoversYWithTiles) {
  Random random(2);
  for (const int architecture : {75, 80, 86}) {
    for (const int32_t dtype : {BITROOF_F16, BITROOF_I8}) {
      const Case call(dtype == BITROOF_I8 ? kInt8 : kInt4, dtype, 250, 500, 200, random);
      const Schedule schedule = check(kManyRows, small_gpu(architecture), call);
      EXPECT_LT(schedule.tile_m, 250);
      EXPECT_LT(schedule.tile_n, 500);
    }
  }
}

TEST(Emulated, SplitsKThroughScratchOnlyIfThereIsSome) {
  Random random(3);
  const Device device = described_gpu(86, 40, 0.9);
  const Format shifted_bytes{BITROOF_CODE_UNSIGNED, 8, 0, true};
  for (const int64_t n : {8, 13}) {
    EXPECT_GT(check(kFewRows, device, Case(kInt4, BITROOF_BF16, 5, n, 30000, random)).split, 1);
    EXPECT_GT(check(kManyRows, device, Case(kInt4, BITROOF_F16, 20, n, 2900, random)).split, 1);
    EXPECT_GT(check(kManyRows, device, Case(shifted_bytes, BITROOF_I8, 3, n, 9000, random)).split,
              1);
  }
  EXPECT_EQ(check(kFewRows, device, Case(kInt4, BITROOF_BF16, 5, 8, 30000, random), 0).split, 1);
  EXPECT_EQ(check(kManyRows, device, Case(kInt4, BITROOF_F16, 20, 8, 2900, random), 0).split, 1);
}

TEST(Emulated, ExpandsAnyWeightInSlabs) {
  Random random(9);
  for (const Format format :
       {kInt4, kInt8, Format{BITROOF_CODE_TABLE, 8}, Format{BITROOF_CODE_E4M3, 8, 24, true}}) {
    for (const int architecture : {75, 86}) {
      const Case call(format, architecture == 75 ? BITROOF_F16 : BITROOF_BF16,
                      random.between(32, 200), random.between(130, 150), random.between(70, 130),
                      random);
      EXPECT_LT(check(kExpanded, small_gpu(architecture), call, 30000).tile_n, call.w.n);
    }
  }
  const Case wide(kInt4, BITROOF_BF16, 125, 253, 300, random);
  for (const int architecture : {80, 86}) check(kExpanded, small_gpu(architecture), wide);
  const Case deep(kInt4, BITROOF_F16, 33, 9, 4200, random);
  EXPECT_GT(check(kExpanded, described_gpu(86, 40, 0.9), deep).scratch_bytes, 100000);
}

TEST(Emulated, MultipliesManyRowsWithoutTensorCores) {
  Random random(10);
  const Format ragged{BITROOF_CODE_TABLE, 5, 12, true};
  EXPECT_EQ(check(kFma, small_gpu(75), Case(kInt4, BITROOF_BF16, 250, 251, 150, random)).tile_m,
            128);
  EXPECT_EQ(check(kFma, small_gpu(86, 9), Case(ragged, BITROOF_F32, 70, 131, 45, random)).tile_m,
            64);
}

// Tiles come with scales and shifts of x's dtype.
Case tiled_case(int32_t layout, int bits, int32_t dtype, int64_t m, int64_t n, int64_t k,
                Random& random) {
  const Format format = bits == 4 ? kInt4 : Format{BITROOF_CODE_E4M3, 8};
  Case call(format, dtype, m, n, k, random);
  const auto grid = [&] {
    return TestGrid{Array::filled(dtype, n, call.w.scale.values.matrix().cols, random), 1,
                    format.group};
  };
  call.w.scale = grid();
  if (call.w.shift.values.is_present()) call.w.shift = grid();
  call.w.shift_is_zero_point = false;
  call.laid_out = std::make_shared<LaidOut>(call.w, layout);
  return call;
}

TEST(Emulated, ReadsTilesInPlace) {
  Random random(7);
  for (const auto& [layout, bits] :
       {std::pair{BITROOF_LAYOUT_AWQ, 4}, {BITROOF_LAYOUT_MARLIN, 4}, {BITROOF_LAYOUT_MARLIN, 8}}) {
    const int64_t unit = layout == BITROOF_LAYOUT_AWQ ? 64 : 16;
    for (const int64_t m : {3, 13, 29, 100}) {
      const int architecture = random.pick({75, 80, 86});
      const int32_t dtype = architecture == 75 ? BITROOF_F16 : BITROOF_BF16;
      check(kTiled, small_gpu(architecture),
            tiled_case(layout, bits, dtype, m, 64 * random.between(1, 5), 256 + unit, random));
    }
    const Case narrow = tiled_case(layout, bits, BITROOF_F16, 5, 64, 16384, random);
    EXPECT_GT(check(kTiled, described_gpu(86, 40, 0.9), narrow).split, 1);
  }
}

TEST(Emulated, TakesRowsShorterThanAStage) {
  Random random(4);
  for (const int64_t k : {1, 12, 33}) {
    for (const int architecture : {75, 86}) {
      check(kFewRows, small_gpu(architecture), Case(kInt4, BITROOF_F16, 3, 5, k, random));
      check(kManyRows, small_gpu(architecture), Case(kInt4, BITROOF_F16, 40, 5, k, random));
      check(kManyRows, small_gpu(architecture), Case(kInt8, BITROOF_I8, 40, 1, k, random));
    }
  }
}

TEST(Emulated, KeepsIntegerSumsFromWrapping) {
  constexpr int64_t kColumns = cuda::kMostIntegerColumns + 1;
  Random random(5);
  Case call(kInt8, BITROOF_I8, 1, 1, kColumns, random);
  for (int64_t k = 0; k < kColumns; ++k) call.w.set_code(0, k, 0x80);
  call.x.fill_bits(0x80);
  call.y = Array(BITROOF_F32, 1, 1);
  EXPECT_FALSE(call.run(kManyRows, small_gpu(86), 0));
  check(kManyRows, small_gpu(86), call);
}

TEST(Emulated, DecodesEveryFp8CodeWithoutFp8Hardware) {
  Random random(6);
  for (const int32_t type : {BITROOF_CODE_E4M3, BITROOF_CODE_E5M2}) {
    for (const int32_t dtype : {BITROOF_F16, BITROOF_BF16}) {
      Case call({type, 8}, dtype, 1, 256, 1, random);
      call.w = TestWeight(256, 16, type, 8);
      for (uint32_t code = 0; code < 256; ++code) call.w.set_code(code, code % 16, code);
      call.x.fill_bits(dtype == BITROOF_F16 ? 0x3C00 : 0x3F80);
      call.bias = {};
      for (const Kernel& kernel : {kGemv, kFewRows, kManyRows}) {
        call.y = Array(BITROOF_F32, 1, 256);
        call.y.fill_bits(0);
        ASSERT_TRUE(call.run(kernel, small_gpu(86), 0));
        for (int64_t code = 0; code < 256; ++code) {
          const double value = call.w.code_value(code, code % 16);
          const double y = call.y.at(0, code);
          EXPECT_TRUE(std::isnan(value) ? std::isnan(y) : y == value) << kernel.name << " " << code;
        }
      }
    }
  }
}

}  // namespace
}  // namespace bitroof::test
