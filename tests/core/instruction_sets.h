// A fixture that runs the CPU backend's functions in each instruction set.
#pragma once

#include <gtest/gtest.h>

#include "calls.h"
#include "cpu/backend.h"
#include "cpu/features.h"

namespace bitroof::test {

struct InstructionSet {
  const char* name;
  uint32_t features;
};

class EachInstructionSet : public testing::TestWithParam<InstructionSet> {
 public:
  static auto sets() {
    return testing::Values(InstructionSet{"portable", 0}, InstructionSet{"avx2", cpu::kAvx2},
                           InstructionSet{"avx512", cpu::kAvx2 | cpu::kAvx512},
                           InstructionSet{"neon", cpu::kNeon});
  }
  static std::string name(const testing::TestParamInfo<InstructionSet>& set) {
    return set.param.name;
  }

 protected:
  void SetUp() override {
    if ((cpu::host_features() & GetParam().features) != GetParam().features) {
      GTEST_SKIP() << "this processor lacks the instruction set";
    }
  }

  static Context context() { return cpu_context(kThreads); }

  static Device device() {
    Device described;
    described.processors = kThreads;
    described.cpu_features = GetParam().features;
    return described;
  }

  static void prepare(const Steps& steps, const Array& x, const Array& out,
                      const Array& scale = {}) {
    const Preparation preparation{steps, x.matrix(), out.matrix(), scale.vector()};
    ASSERT_EQ(cpu::backend().prepare(preparation, device(), context()), BITROOF_OK);
    EXPECT_TRUE(out.is_intact());
    EXPECT_TRUE(!scale.is_present() || scale.is_intact());
  }

 private:
  static constexpr int kThreads = 3;
};

}  // namespace bitroof::test
