// Describes a matrix to Hopper's copy engine.
#pragma once

#include <cuda.h>

#include "format/status.h"

namespace bitroof::cuda {

inline constexpr int64_t kMaxMapPitch = (int64_t{1} << 40) - 16;

// A matrix of bytes.
struct BoxedMatrix {
  const void* data;
  int64_t rows, cols;
  int64_t pitch;  // a multiple of 16
  int64_t box_rows, box_cols;
  int swizzle_bytes;           // 0, 32, 64 or 128
  bool fetches_ahead = false;  // L2 reads 256 bytes of a row at a time rather than 128
  // Boxes may then be up to 1024 bytes wide rather than 256, and copies count columns in words.
  bool in_words = false;
};

// The device must be current.
Status encode_map(const BoxedMatrix& matrix, CUtensorMap& map);

}  // namespace bitroof::cuda
