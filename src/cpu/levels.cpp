#include "cpu/levels.h"

#include <algorithm>

namespace bitroof::cpu {

LevelTable::LevelTable(const Problem& problem, int least)
    : bits(problem.w.bits), bias(least), step(level_step(problem.w, problem.x)) {
  const Weight& w = problem.w;
  if (w.code_type == BITROOF_CODE_TABLE) bias += 128;
  if (w.code_type == BITROOF_CODE_SIGNED) bias += 1 << (bits - 1);
  const uint32_t codes = 1U << bits;
  for (uint32_t code = 0; code < codes; ++code) {
    // A table of NaNs is the caller's error, but must not be undefined behaviour.
    const float level = std::max(-128.0F, code_level(w, problem.x, code, step));
    bytes[code] = static_cast<uint8_t>(static_cast<int>(level) + bias);
  }
  for (uint32_t size = codes; size < bytes.size(); size *= 2) {
    std::copy_n(bytes.begin(), size, bytes.begin() + size);
  }
}

}  // namespace bitroof::cpu
