// Fills the few-row kernel's ring of stages.
#pragma once

#include "cuda/few_rows/layout.h"
#include "cuda/pairs.cuh"

namespace bitroof::cuda::few_rows {

// This thread's part in copying one operand, a step at a time: the same 16-byte piece of every
// `row_step`th row. Past the end of a row it writes zeros, so the tail of K needs no other care.
class PieceCopier {
 public:
  // `first_row` and `row_bytes` count from the block's first step.
  BITROOF_DEVICE PieceCopier(const char* first_row, int64_t pitch, int rows, int row_bytes,
                             int step_bytes, int threads_per_row_log2, int shared_pitch) {
    const int row = static_cast<int>(threadIdx.x) >> threads_per_row_log2;
    const int piece = 16 * (static_cast<int>(threadIdx.x) & ((1 << threads_per_row_log2) - 1));
    const int row_step = kThreads >> threads_per_row_log2;
    from_ = first_row + row * pitch + piece;
    from_step_ = row_step * pitch;
    to_ = kept(row * shared_pitch + piece);
    to_step_ = kept(row_step * shared_pitch);
    passes_ = kept(piece < step_bytes
                       ? (rows - row + row_step - 1) >> (kThreadsLog2 - threads_per_row_log2)
                       : 0);
    bytes_left_ = row_bytes - piece;
  }

  // Whole pieces in at most kUsualPasses passes need no loop.
  template <int kUsualPasses>
  BITROOF_DEVICE void copy_next(uint32_t to, int step_bytes) {
    const char* from = from_;
    to += to_;
    if (__builtin_expect(bytes_left_ >= 16 && passes_ <= kUsualPasses, 1)) {
#pragma unroll
      for (int pass = 0; pass < kUsualPasses; ++pass, to += to_step_, from += from_step_) {
        if (pass < passes_) ptx::copy_async<16>(to, from, 16);
      }
    } else {
#pragma unroll 1
      for (int pass = 0; pass < passes_; ++pass, to += to_step_, from += from_step_) {
        ptx::copy_async<16>(to, from, max(0, min(16, bytes_left_)));
      }
    }
    from_ += step_bytes;
    bytes_left_ -= step_bytes;
  }

 private:
  const char* from_;
  int64_t from_step_;
  int to_, to_step_, passes_, bytes_left_;
};

BITROOF_DEVICE void wait_for_oldest_stage(int stages) {
  ptx::wait_for_copies<kMaxStages - 2>();
  if (stages < kMaxStages) ptx::wait_for_copies<0>();
}

}  // namespace bitroof::cuda::few_rows
