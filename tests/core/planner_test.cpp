// The planner, over described processors and scratch limits. Planning touches no data.
#include "plan/planner.h"

#include <gtest/gtest.h>

#include <array>

#include "cpu/backend.h"
#include "cpu/compiler.h"
#include "cpu/features.h"
#include "problems.h"
#include "reference.h"

namespace bitroof::test {
namespace {

constexpr int64_t kDefault = BITROOF_DEFAULT_SCRATCH_LIMIT;
constexpr uint32_t kSkylake = cpu::kAvx2 | cpu::kAvx512;
constexpr uint32_t kSapphireRapids = kSkylake | cpu::kAvx512Bf16 | cpu::kAvx512Vnni | cpu::kAvxVnni;
constexpr uint32_t kZen4 = kSapphireRapids | cpu::kFullRateBf16;

Device processor(uint32_t features, int threads = 1) {
  Device device;
  device.cpu_features = features;
  device.processors = threads;
  return device;
}

Plan plan_for(const Problem& problem, const Device& device, int64_t limit = kDefault,
              const char* kernel = nullptr) {
  Plan plan;
  if (make_plan(cpu::backend(), device, problem, limit, kernel, plan) != BITROOF_OK) {
    throw std::runtime_error(last_error());
  }
  return plan;
}

const char* kernel_for(const Problem& problem, uint32_t features, int64_t limit = kDefault) {
  return plan_for(problem, processor(features), limit).kernel->name;
}

TEST(Planner, ChoosesAKernelByRowsGroupsAndScratch) {
  EXPECT_STREQ(kernel_for(problem_of(1, 4096, 4096), 0), "cpu_few_rows_portable");
  EXPECT_STREQ(kernel_for(problem_of(512, 4096, 4096), 0), "cpu_many_rows_portable");
  EXPECT_STREQ(kernel_for(problem_of(1, 4096, 4096, 7), 0), "cpu_general_portable");
  EXPECT_STREQ(kernel_for(problem_of(1, 4096, 4096), 0, 0), "cpu_general_portable");
  EXPECT_STREQ(kernel_for(problem_of(512, 4096, 4096), 0, 0), "cpu_general_portable");
}

TEST(Planner, ChoosesTheFastestInstructionSet) {
  Problem many = problem_of(512, 4096, 4096);
#if defined(BITROOF_X86)
  EXPECT_STREQ(kernel_for(problem_of(1, 576, 576), cpu::kAvx2), "cpu_few_rows_avx2");
  EXPECT_STREQ(kernel_for(problem_of(1, 576, 576), kZen4), "cpu_few_rows_avx512");
  EXPECT_STREQ(kernel_for(many, cpu::kAvx2), "cpu_many_rows_avx2");
  EXPECT_STREQ(kernel_for(many, kSkylake), "cpu_many_rows_avx512");
  EXPECT_STREQ(kernel_for(many, kSapphireRapids), "cpu_many_rows_avx512");
  EXPECT_STREQ(kernel_for(many, kZen4), "cpu_many_rows_avx512_bf16");
  many.y.dtype = BITROOF_F32;
  EXPECT_STREQ(kernel_for(many, kZen4), "cpu_many_rows_avx512");
#elif defined(BITROOF_ARM)
  EXPECT_STREQ(kernel_for(many, cpu::kNeon), "cpu_many_rows_neon");
#endif
  EXPECT_STREQ(kernel_for(many, 0), "cpu_many_rows_portable");
}

Problem with_int8(Problem problem) {
  problem.activations = BITROOF_ACTIVATIONS_INT8;
  return problem;
}

TEST(Planner, MultipliesInt8ActivationsWithTheBestDotProduct) {
  const Problem few = with_int8(problem_of(1, 4096, 4096, 32));
  const Problem many = with_int8(problem_of(512, 4096, 4096, 32));
#if defined(BITROOF_X86)
  EXPECT_STREQ(kernel_for(few, cpu::kAvx2), "cpu_int8_few_rows_avx2");
  EXPECT_STREQ(kernel_for(few, kSapphireRapids), "cpu_int8_few_rows_avx512_vnni");
  EXPECT_STREQ(kernel_for(many, cpu::kAvx2), "cpu_int8_many_rows_avx2");
  EXPECT_STREQ(kernel_for(many, cpu::kAvx2 | cpu::kAvxVnni), "cpu_int8_many_rows_avx_vnni");
  EXPECT_STREQ(kernel_for(many, kSapphireRapids), "cpu_int8_many_rows_avx512_vnni");
  // Neither a row too long for 32 bits nor groups that split a word.
  EXPECT_STREQ(kernel_for(with_int8(problem_of(512, 32, 188160, 188160)), kZen4),
               "cpu_general_avx512");
  EXPECT_STREQ(kernel_for(with_int8(problem_of(512, 4096, 4096, 7)), kZen4),
               "cpu_many_rows_avx512");
#elif defined(BITROOF_ARM_DOT)
  EXPECT_STREQ(kernel_for(many, cpu::kNeon | cpu::kNeonDot), "cpu_int8_many_rows_neon_dot");
  EXPECT_STREQ(kernel_for(many, cpu::kNeon), "cpu_many_rows_neon");
#endif
  EXPECT_STREQ(kernel_for(few, 0), "cpu_few_rows_portable");
  EXPECT_STREQ(kernel_for(many, 0), "cpu_many_rows_portable");
}

TEST(Planner, RunsAForcedKernelOrFails) {
  const Problem problem = problem_of(512, 4096, 4096);
  EXPECT_STREQ(plan_for(problem, processor(kZen4), kDefault, "cpu_general_portable").kernel->name,
               "cpu_general_portable");
  for (const char* name : {"cpu_few_rows_portable", "cpu_many_rows_avx512", "cpu_many_rows_neon"}) {
    Plan plan;
    EXPECT_EQ(make_plan(cpu::backend(), processor(cpu::kAvx2), problem, kDefault, name, plan),
              BITROOF_UNSUPPORTED);
    EXPECT_NE(std::string(last_error()).find(name), std::string::npos);
  }
}

TEST(Planner, KeepsSmallLayersOnOneThread) {
  const Device device = processor(cpu::kAvx2 | cpu::kNeon, 64);
  EXPECT_EQ(plan_for(problem_of(1, 192, 576), device).schedule.split, 1);
  EXPECT_LE(plan_for(problem_of(1, 576, 576), device).schedule.split, 4);
  EXPECT_EQ(plan_for(problem_of(512, 4096, 4096), device).schedule.split, 64);
}

TEST(Planner, ScratchStopsGrowingWithRows) {
  const Device device = processor(kZen4, 16);
  const int64_t bytes = plan_for(problem_of(512, 13824, 5120), device).scratch_bytes;
  EXPECT_LE(bytes, kDefault / 4);
  for (const int64_t m : {int64_t{75600}, BITROOF_MAX_ROWS}) {
    EXPECT_EQ(plan_for(problem_of(m, 13824, 5120), device).scratch_bytes, bytes);
  }
}

TEST(Planner, TransformsInSlabsThatFitTheLimit) {
  const Problem problem = rotated(problem_of(75600, 13824, 5120));
  const Plan roomy = plan_for(problem, processor(0));
  EXPECT_STREQ(roomy.kernel->name, "cpu_many_rows_portable");
  EXPECT_GE(roomy.staged_rows, 512);
  EXPECT_LE(roomy.scratch_bytes, kDefault);

  const int64_t one_row = 2 * problem.x.cols + kScratchAlignment;
  EXPECT_EQ(plan_for(problem, processor(0), one_row).staged_rows, 1);
  Plan plan;
  EXPECT_EQ(make_plan(cpu::backend(), processor(0), problem, one_row - 1, nullptr, plan),
            BITROOF_INVALID_ARGUMENT);
}

TEST(Planner, KeepsItsChoiceForThePlannedScratchAndForAnyThreads) {
  for (uint64_t seed = 0; seed < 5000 && !HasFailure(); ++seed) {
    Random random(seed);
    const auto size = [&](int most_bits) {
      return random.between(1, int64_t{1} << random.between(0, most_bits));
    };
    const std::array shape{size(17), size(16), size(16)};
    Problem problem = problem_of(shape[0], shape[1], shape[2], random.pick({7, 32, 128, 1 << 20}));
    int64_t limit = size(27) - 1;
    if (random.one_in(2)) {
      problem = rotated(problem);
      limit += 2 * (problem.x.cols + kScratchAlignment);
    }
    if (random.one_in(3)) {
      problem = with_int8(problem);
      limit += problem.x.cols + 3 * kScratchAlignment;
    }
    const uint32_t features = random.pick({0U, cpu::kAvx2, kSkylake, kZen4, cpu::kNeon});
    const Device device = processor(features, random.pick({1, 2, 8, 192}));
    SCOPED_TRACE(testing::Message() << "seed " << seed << ": " << shape[0] << " x (" << shape[1]
                                    << ", " << shape[2] << ") within " << limit);

    const Plan plan = plan_for(problem, device, limit);
    EXPECT_LE(plan.scratch_bytes, limit);
    EXPECT_STREQ(kernel_for(problem, features, limit), plan.kernel->name);
    const Plan again = plan_for(problem, device, plan.scratch_bytes);
    EXPECT_STREQ(again.kernel->name, plan.kernel->name);
    EXPECT_LE(again.scratch_bytes, plan.scratch_bytes);
  }
}

}  // namespace
}  // namespace bitroof::test
