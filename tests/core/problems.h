// Problems for the planner, which touches no data.
#pragma once

#include <algorithm>

#include "format/kernel.h"

namespace bitroof::test {

// 4-bit codes and bf16 activations, with no memory behind them.
inline Problem problem_of(int64_t m, int64_t n, int64_t k, int64_t group = 128) {
  Problem problem{};
  Weight& w = problem.w;
  w.n = n;
  w.k = k;
  w.bits = 4;
  w.code_type = BITROOF_CODE_UNSIGNED;
  w.row_stride_bits = round_up<int64_t>(4 * k, 8);
  const int64_t groups = ceil_div(k, group);
  w.scale = {{nullptr, BITROOF_BF16, n, groups, groups, 1}, 1, std::min(group, k)};
  problem.x = {nullptr, BITROOF_BF16, m, k, k, 1};
  problem.y = {nullptr, BITROOF_BF16, m, n, n, 1};
  return problem;
}

inline Problem rotated(Problem problem) {
  problem.w.transform.rotation = BITROOF_ROTATION_HADAMARD;
  problem.w.transform.block = 1;
  return problem;
}

}  // namespace bitroof::test
