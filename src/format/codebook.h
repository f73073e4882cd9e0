// OrbitQuant's version 2 codebooks: Lloyd-Max for one coordinate of a random unit vector.
#pragma once

#include <cstdint>
#include <span>

namespace bitroof {

inline constexpr int kMostLevels = 256;

// Fills in the ascending centroids, an even number up to kMostLevels, for vectors of k elements.
void solve_centroids(int64_t k, std::span<double> centroids);

// A codebook as the activation quantizers use it: a value with i boundaries below it stands for
// levels[i] · level_scale. Plain arrays, so that a GPU can get them with its launch.
struct Surrogates {
  float boundaries[kMostLevels - 1];
  int8_t levels[kMostLevels];
  float level_scale;
};

// Valid until the calling thread's next call.
const Surrogates& surrogates_for(int64_t k, int bits);

}  // namespace bitroof
