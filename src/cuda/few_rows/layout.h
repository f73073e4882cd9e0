// What the few-row kernel's host and device sides share.
#pragma once

#include "cuda/indexing.h"
#include "cuda/instances.h"
#include "cuda/launch.h"

namespace bitroof::cuda::few_rows {

inline constexpr int kWarps = 8;
inline constexpr int kThreadsLog2 = 8;
inline constexpr int kThreads = 1 << kThreadsLog2;
inline constexpr int kWarpRows = 32;  // of W
inline constexpr int kMaxStages = 3;  // a deeper ring only delays its own first stage

// The columns that one warp takes from one stage: at most 64 bytes of each row.
BITROOF_HOST_DEVICE constexpr int chunk_columns(Codes codes) {
  return traits_of(codes).bits >= 1 && traits_of(codes).bits <= 4 ? 128 : 64;
}

BITROOF_HOST_DEVICE constexpr int spans_per_chunk(Instance instance) {
  return instance.span == 0 ? 0 : ceil_div(chunk_columns(instance.codes), instance.span);
}

// At four bits each lane can take a whole word, which is cheaper to read and to decode, unless
// spans cut through a unit. Its inputs are then read 16 bytes at a time rather than by ldmatrix,
// and need another padding to stay free of bank conflicts.
BITROOF_HOST_DEVICE constexpr bool reads_whole_words(Instance instance) {
  return traits_of(instance.codes).bits == 4 && instance.span % 32 == 0;
}

// The blocks that a processor has registers for. Two of the narrowest weights' would spill, except
// on Hopper; most other GPUs have shared memory for only one anyway.
BITROOF_HOST_DEVICE constexpr int resident_blocks(Instance instance, int tile_m, bool on_hopper) {
  const int bits = traits_of(instance.codes).bits;
  return !on_hopper && tile_m > 8 && instance.span != 0 && (bits == 2 || bits == 3) ? 1 : 2;
}

// How a block copies one operand into a stage: each thread takes the same 16-byte piece of every
// few rows. Kept here, these numbers take no registers.
struct CopyLayout {
  int row_bytes;  // in one stage
  int pitch;      // of a stage's rows
  int threads_per_row_log2;
  // From one of a thread's rows to its next.
  int stage_stride;
  int64_t source_stride;
};

// Offsets are bytes of shared memory. The decoder's table comes first, then the ring of stages,
// then a barrier and the partial sums; a lone block puts its sums in the ring instead.
// A stage holds codes, then x.
struct Layout {
  uint32_t m_tiles, n_tiles;
  RowShares shares;  // of W, among the tiles
  int k_warps_log2;  // warps side by side along K; the others are stacked along N
  // K is cut into parts, with a block for each. Either they are one cluster, or each block is alone
  // (split_log2 is 0) and stores its sums part_rows rows of y further down than the last.
  int parts_log2, split_log2, part_rows;
  int steps;   // stages of K in all; no fewer than there are parts
  int stages;  // in the ring
  CopyLayout codes, x;
  int ring_offset, x_offset, stage_bytes;
  int sum_offset, sum_pitch;
  int shared_bytes;
  FactorLayout factors;
};

// Defined for each 16-bit dtype by its own source file, so that they compile side by side.
template <int32_t kInputDtype>
Entry& find_entry(int instance, int tile_m);

}  // namespace bitroof::cuda::few_rows
