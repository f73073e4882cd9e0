// The CUDA backend's planning, over described GPUs. It needs no GPU.
#include <gtest/gtest.h>

#include <random>
#include <string>

#include "cuda/backend.h"
#include "cuda/indexing.h"
#include "plan/planner.h"
#include "problems.h"

namespace bitroof::test {
namespace {

Device gpu(int architecture, int processors, int shared_kib, double terabytes_per_second) {
  Device device;
  device.backend = BITROOF_CUDA;
  device.processors = processors;
  device.architecture = architecture;
  device.has_wgmma = architecture == 90;
  device.block_shared_bytes = shared_kib << 10;
  device.processor_shared_bytes = (architecture == 75 ? shared_kib : shared_kib + 1) << 10;
  device.bytes_per_us = terabytes_per_second * 1e6;
  device.cycles_per_us = 1800;
  for (int resident = 1; auto& row : device.clusters) {
    for (int size = 1; int& clusters : row) {
      if (size == 1 || architecture >= 90) clusters = resident * processors / size;
      ++size;
    }
    ++resident;
  }
  return device;
}

Device turing() { return gpu(75, 46, 64, 0.4); }
Device ampere() { return gpu(86, 82, 99, 0.9); }
Device hopper() { return gpu(90, 132, 227, 3.1); }
Device blackwell() { return gpu(120, 170, 99, 1.7); }

Plan plan_for(const Problem& problem, const Device& device,
              int64_t limit = BITROOF_DEFAULT_SCRATCH_LIMIT) {
  Plan plan;
  if (make_plan(cuda::backend(), device, problem, limit, nullptr, plan) != BITROOF_OK) {
    throw std::runtime_error(last_error());
  }
  return plan;
}

bool is_general(const Plan& plan) { return std::string(plan.kernel->name) == "cuda_general"; }

Problem with_dtype(Problem problem, int32_t dtype) {
  problem.x.dtype = problem.y.dtype = dtype;
  return problem;
}

Problem with_codes(Problem problem, int32_t code_type, int bits) {
  problem.w.code_type = code_type;
  problem.w.bits = bits;
  problem.w.row_stride_bits = bits * problem.w.k;
  return problem;
}

TEST(CudaPlanner, GivesCommonLayersATunedKernelWithoutScratch) {
  for (const Device& device : {ampere(), hopper(), blackwell()}) {
    for (const int64_t m : {1, 2, 8, 16, 64}) {
      const Problem int4 = problem_of(m, 4096, 4096);
      for (const Problem& problem : {int4, with_codes(int4, BITROOF_CODE_TABLE, 4),
                                     with_codes(int4, BITROOF_CODE_E4M3, 8)}) {
        EXPECT_FALSE(is_general(plan_for(problem, device, 0)))
            << "sm_" << device.architecture << ", M = " << m << ", type " << problem.w.code_type;
      }
    }
  }
}

TEST(CudaPlanner, SplitsANarrowLayerAlongK) {
  for (const int64_t m : {1, 16, 64})
    EXPECT_GT(plan_for(problem_of(m, 32, 188160), hopper()).schedule.split, 1);
}

TEST(CudaPlanner, KeepsTuringFromBf16TensorCores) {
  const Problem problem = problem_of(16, 4096, 4096);
  EXPECT_TRUE(is_general(plan_for(problem, turing())));
  EXPECT_FALSE(is_general(plan_for(with_dtype(problem, BITROOF_F16), turing())));
}

TEST(CudaPlanner, AlignsAwkwardRowsOnlyWhereScratchAllows) {
  const Problem problem = problem_of(512, 5472, 3420);
  const Plan roomy = plan_for(problem, hopper());
  EXPECT_FALSE(is_general(roomy));
  EXPECT_EQ(roomy.weight_rows, 5472);
  const Plan bare = plan_for(problem, hopper(), 0);
  EXPECT_TRUE(is_general(bare));
  EXPECT_EQ(bare.scratch_bytes, 0);
}

TEST(CudaPlanner, PlansAnyShapeWithinTheDevicesMeans) {
  std::mt19937 random(1);
  const auto size = [&](int most_bits) {
    return 1 + static_cast<int64_t>(random() % (1U << random() % most_bits));
  };
  for (int round = 0; round < 2000; ++round) {
    const int64_t k = round % 2 == 0 ? 128 * size(12) : size(19);
    Problem problem = with_dtype(problem_of(size(21), size(21), k), BITROOF_F16);
    if (round % 3 == 0) problem = rotated(problem);
    for (const Device& device : {turing(), ampere(), hopper(), blackwell()}) {
      const Plan plan = plan_for(problem, device);
      EXPECT_LE(plan.scratch_bytes, BITROOF_DEFAULT_SCRATCH_LIMIT);
      const int largest_cluster = device.architecture >= 90 ? Device::kLargestCluster : 1;
      EXPECT_TRUE(plan.schedule.split <= largest_cluster || plan.schedule.scratch_bytes > 0);
      EXPECT_TRUE(device.has_wgmma || std::string(plan.kernel->name) != "cuda_wgmma");
      EXPECT_EQ(plan_for(problem, device, plan.scratch_bytes).kernel, plan.kernel);
    }
  }
}

TEST(CudaIndexing, DivisorIsExactAroundEveryKindOfMultiple) {
  constexpr uint32_t kLargest = (1U << 30) - 1;
  for (const uint32_t divisor :
       {1U, 2U, 3U, 7U, 16U, 48U, 127U, 3420U, 188160U, (1U << 26) - 1, 1U << 26}) {
    const cuda::Divisor fast(divisor);
    for (const uint32_t multiple : {divisor, 15 * divisor, kLargest / divisor * divisor}) {
      for (const uint32_t value : {0U, multiple - 1, multiple, kLargest}) {
        EXPECT_EQ(fast.divide(value), value / divisor) << value << " / " << divisor;
      }
    }
  }
}

TEST(CudaIndexing, RowSharesCoverEveryRowOnce) {
  for (const int unit : {1, 2, 16}) {
    for (int rows = 1; rows < 200; rows += 7) {
      for (int count = 1; count <= ceil_div(rows, unit); ++count) {
        const cuda::RowShares shares(rows, count, unit);
        int next = 0;
        for (int share = 0; share < count; ++share) {
          ASSERT_EQ(shares.first(share), next);
          ASSERT_EQ(next % unit, 0);
          ASSERT_GT(shares.count(share), 0);
          ASSERT_LE(shares.count(share), shares.count(0));
          next += shares.count(share);
        }
        ASSERT_EQ(next, rows);
      }
    }
  }
}

}  // namespace
}  // namespace bitroof::test
