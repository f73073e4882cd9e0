// The CUDA backend's planning, over described GPUs. It needs no GPU.
#include <gtest/gtest.h>

#include <random>
#include <string>
#include <vector>

#include "cuda/backend.h"
#include "cuda/indexing.h"
#include "cuda_devices.h"
#include "plan/planner.h"
#include "problems.h"

namespace bitroof::test {
namespace {

Device turing() { return described_gpu(75, 46, 0.4); }
Device ampere() { return described_gpu(86, 82, 0.9); }
Device ada() { return described_gpu(89, 128, 0.9); }
Device hopper() { return described_gpu(90, 132, 3.1); }
Device blackwell() { return described_gpu(120, 170, 1.7); }

std::vector<Device> gpus_without_wgmma() {
  return {turing(),   described_gpu(80, 108, 1.8), described_gpu(86, 20, 0.2), ampere(), ada(),
          blackwell()};
}

std::vector<Device> all_gpus() {
  std::vector<Device> all = gpus_without_wgmma();
  all.push_back(hopper());
  return all;
}

Plan plan_for(const Problem& problem, const Device& device,
              int64_t limit = BITROOF_DEFAULT_SCRATCH_LIMIT) {
  Plan plan;
  if (make_plan(cuda::backend(), device, problem, limit, nullptr, plan) != BITROOF_OK) {
    throw std::runtime_error(last_error());
  }
  return plan;
}

std::string name_of(const Plan& plan) { return plan.kernel->name; }
bool is_general(const Plan& plan) { return name_of(plan) == "cuda_general"; }

bool is_for_many_rows(const Plan& plan) {
  return name_of(plan) == "cuda_many_rows" || name_of(plan) == "cuda_expanded";
}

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

// One scale a row, and x quantized during the call.
Problem quantizing(Problem problem, int32_t activations, int32_t code_type, int bits) {
  problem = with_codes(problem_of(problem.x.rows, problem.w.n, problem.w.k, problem.w.k), code_type,
                       bits);
  problem.activations = activations;
  return problem;
}

bool last_error_has(const char* text) {
  return std::string(last_error()).find(text) != std::string::npos;
}

TEST(CudaPlanner, GivesCommonLayersATunedKernel) {
  for (const Device& device : all_gpus()) {
    for (const int64_t m : {1, 2, 8, 16, 64, 300, 4608}) {
      const Problem int4 = with_dtype(problem_of(m, 4096, 4096), BITROOF_F16);
      for (const Problem& problem : {int4, with_codes(int4, BITROOF_CODE_TABLE, 4),
                                     with_codes(int4, BITROOF_CODE_E4M3, 8)}) {
        SCOPED_TRACE(testing::Message() << "sm_" << device.architecture << ", M = " << m
                                        << ", type " << problem.w.code_type);
        EXPECT_FALSE(is_general(plan_for(problem, device)));
        // With a table in shared memory and K unsplit, too few blocks may be left for a large GPU.
        const bool needs_scratch =
            problem.w.code_type == BITROOF_CODE_TABLE && device.architecture < 90;
        EXPECT_TRUE(needs_scratch || !is_general(plan_for(problem, device, 0)));
      }
    }
  }
}

TEST(CudaPlanner, GivesManyRowsToMmaOnlyWithoutWgmma) {
  for (const int64_t m : {256, 4608, 32760}) {
    const Problem floats = with_dtype(problem_of(m, 5120, 5120), BITROOF_F16);
    for (const Problem& problem :
         {floats, with_codes(floats, BITROOF_CODE_E4M3, 8),
          with_codes(floats, BITROOF_CODE_TABLE, 5),
          quantizing(floats, BITROOF_ACTIVATIONS_INT8, BITROOF_CODE_SIGNED, 8),
          quantizing(floats, BITROOF_ACTIVATIONS_ORBIT4, BITROOF_CODE_TABLE, 3)}) {
      for (const Device& device : gpus_without_wgmma())
        EXPECT_TRUE(is_for_many_rows(plan_for(problem, device))) << device.architecture;
    }
  }
#if defined(BITROOF_WITH_WGMMA)
  for (int64_t m = 1; m < 40000; m += 1 + m / 2) {
    for (const int64_t n : {64, 1024, 4096, 28672})
      EXPECT_FALSE(is_for_many_rows(plan_for(problem_of(m, n, 4096), hopper()))) << m;
  }
#endif
}

TEST(CudaPlanner, KeepsTwoLevelsOfScalesFromTheGeneralKernel) {
  for (const Device& device : all_gpus()) {
    for (const int64_t m : {1, 16, 4608}) {
      for (const int64_t n : {4096, 128256}) {
        Problem problem = with_dtype(problem_of(m, n, 4096, 32), BITROOF_F16);
        problem.w.coarse_scale = {{in_scratch(nullptr, 0), BITROOF_F16, n, 16, 16, 1}, 1, 256};
        EXPECT_FALSE(is_general(plan_for(problem, device))) << device.architecture << ", " << m;
        EXPECT_TRUE(is_general(plan_for(problem, device, 0)));
      }
    }
  }
}

TEST(CudaPlanner, MultipliesFp8OnlyFromAdaOn) {
  const Problem problem =
      quantizing(problem_of(4608, 3072, 3072), BITROOF_ACTIVATIONS_FP8, BITROOF_CODE_E4M3, 8);
  for (const Device& device : gpus_without_wgmma()) {
    Plan plan;
    const Status status = make_plan(cuda::backend(), device, problem, BITROOF_DEFAULT_SCRATCH_LIMIT,
                                    "cuda_many_rows", plan);
    EXPECT_EQ(status, device.architecture >= 89 ? BITROOF_OK : BITROOF_UNSUPPORTED);
  }
}

TEST(CudaPlanner, SplitsANarrowLayerAlongK) {
  for (const Device& device : all_gpus()) {
    for (const int64_t m : {3, 16, 64}) {
      const Plan plan = plan_for(with_dtype(problem_of(m, 32, 188160), BITROOF_F16), device);
      EXPECT_GT(plan.schedule.split, 1) << "sm_" << device.architecture << ", M = " << m;
    }
  }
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

TEST(CudaPlanner, ReadsTilesInPlaceAndCopiesOtherLayoutsInSlabs) {
  for (const Device& device : all_gpus()) {
    for (const int64_t m : {1, 16, 64}) {
      Problem problem = with_dtype(problem_of(m, 28672, 4096), BITROOF_F16);
      problem.w.scale.values = {nullptr, BITROOF_F16, 28672, 32, 1, 28672};
      for (const int32_t layout : {BITROOF_LAYOUT_AWQ, BITROOF_LAYOUT_MARLIN}) {
        problem.w.layout = layout;
        EXPECT_TRUE(std::string(plan_for(problem, device).kernel->name).starts_with("tiled"))
            << "sm_" << device.architecture << ", M = " << m;
      }
      problem.w.layout = BITROOF_LAYOUT_TRANSPOSED;
      const Plan plan = plan_for(problem, device, int64_t{16} << 20);
      EXPECT_TRUE(plan.kernel->reads_rows);
      EXPECT_GE(plan.weight_rows, 28672 / 8);
      EXPECT_LE(plan.scratch_bytes, int64_t{16} << 20);
    }
  }
}

TEST(CudaPlanner, PlansAnyShapeWithinTheDevicesMeans) {
  std::mt19937 random(1);
  const auto size = [&](int most_bits) {
    return 1 + static_cast<int64_t>(random() % (1U << random() % most_bits));
  };
  for (int round = 0; round < 1000; ++round) {
    const int64_t k = round % 2 == 0 ? 128 * size(12) : size(19);
    Problem problem = with_dtype(problem_of(size(21), size(21), k), BITROOF_F16);
    if (round % 3 == 0) problem = rotated(problem);
    for (const Device& device : all_gpus()) {
      const Plan plan = plan_for(problem, device);
      EXPECT_LE(plan.scratch_bytes, BITROOF_DEFAULT_SCRATCH_LIMIT);
      const int largest_cluster = device.architecture >= 90 ? Device::kLargestCluster : 1;
      EXPECT_TRUE(plan.schedule.split <= largest_cluster || plan.schedule.scratch_bytes > 0);
      EXPECT_TRUE(device.has_wgmma || name_of(plan) != "cuda_wgmma");
      EXPECT_EQ(name_of(plan_for(problem, device, plan.scratch_bytes)), name_of(plan))
          << problem.x.rows << " x " << problem.w.n << " x " << k << " in round " << round
          << ", sm_" << device.architecture;
    }
  }
}

TEST(CudaArchitectures, PlanAsOnlyTakesAway) {
  Device device = hopper();
  ASSERT_EQ(cuda::restrict_to(86, device), BITROOF_OK);
  EXPECT_FALSE(device.has_wgmma);
  EXPECT_EQ(device.block_shared_bytes, 99 << 10);
  EXPECT_EQ(device.clusters[0][0], 132);
  EXPECT_EQ(device.clusters[0][1], 0);
  ASSERT_EQ(cuda::restrict_to(80, device), BITROOF_OK);
  EXPECT_EQ(device.block_shared_bytes, 99 << 10);
  EXPECT_EQ(cuda::restrict_to(120, device), BITROOF_UNSUPPORTED);
  EXPECT_TRUE(last_error_has("context.plan_as is 120, but this device runs code for sm_80"));
  // As on an RTX 30 card, which runs sm_80's code.
  EXPECT_EQ(cuda::restrict_to(86, device), BITROOF_OK);
  EXPECT_EQ(cuda::restrict_to(61, device), BITROOF_INVALID_ARGUMENT);
  EXPECT_TRUE(last_error_has("got 61"));
}

TEST(CudaArchitectures, ExplainsAnOldCardOrDriver) {
  EXPECT_EQ(cuda::check_capability(0, 75), BITROOF_OK);
  EXPECT_EQ(cuda::check_capability(1, 61), BITROOF_UNSUPPORTED);
  EXPECT_TRUE(last_error_has("device 1 is sm_61, but bitroof's GPU kernels need sm_75 or later"));
  EXPECT_EQ(cuda::check_driver(13000, 13020), BITROOF_OK);
  EXPECT_EQ(cuda::check_driver(12080, 13000), BITROOF_UNSUPPORTED);
  EXPECT_TRUE(last_error_has("supports CUDA 12.8"));
  EXPECT_TRUE(last_error_has("release 580 or later"));
  EXPECT_EQ(cuda::check_driver(0, 13000), BITROOF_UNSUPPORTED);
  EXPECT_TRUE(last_error_has("no NVIDIA driver"));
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
