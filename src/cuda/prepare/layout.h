// What the host and device sides of the kernels that prepare x share.
#pragma once

#include "cuda/launch.h"
#include "format/codebook.h"

namespace bitroof::cuda::preparing {

// Floats, codes scaled by the row's greatest magnitude, or levels of a codebook.
enum class Output : uint8_t { kFloats, kScaled, kLevels };
inline constexpr size_t kOutputCount = 3;

// The values of a row that each kernel's threads hold side by side.
inline constexpr int kGeneralLength = 8;
inline constexpr int kGeneralThreads = 512;
inline constexpr int kPlainLength = 16;
inline constexpr int kPlainThreads = 1024;
inline constexpr int kPlainLargestBlock = 256;
inline constexpr int kGatherLength = 32;

// All that a processor has registers for. Turing's code needs more of them.
BITROOF_HOST_DEVICE constexpr int gather_threads(int architecture) {
  return architecture < 80 ? 512 : 896;
}

// The gathering kernel's shared memory holds a zero, the row of x, and a padded run of floats for
// each thread. Offsets into the first two have 16 bits.
inline constexpr int kZeroBytes = 16;
inline constexpr int kRunPitch = kGatherLength + 4;
static_assert(kZeroBytes + 2 * gather_threads(90) * kGatherLength <= 1 << 16);

struct Layout {
  int block;         // of the rotation; 1 if there is none
  float normalizer;  // 1 / √block
  int pieces;        // of a row, each as much as a block of threads holds at once
};

// Only the kernels for Output::kLevels declare this last parameter.
template <Output kOutput>
using BuiltIn = std::conditional_t<kOutput == Output::kLevels, Surrogates, char>;

Entry& general_entry(Output output);
// Not for Output::kLevels. Each thread holds `runs` runs: 1 or 2.
Entry& plain_entry(Output output, int runs);
Entry& gather_entry(Output output);

}  // namespace bitroof::cuda::preparing
