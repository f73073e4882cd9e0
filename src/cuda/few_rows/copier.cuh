// Fills the few-row kernel's ring of stages.
#pragma once

#include "cuda/few_rows/layout.h"
#include "cuda/pairs.cuh"

namespace bitroof::cuda::few_rows {

// This thread's part in copying one operand, a step at a time. Past the end of a row it writes
// zeros, so the tail of K needs no other care.
class PieceCopier {
 public:
  // `first_row` and `row_bytes` count from the block's first step.
  BITROOF_DEVICE PieceCopier(const CopyLayout& layout, const char* first_row, int64_t pitch,
                             int rows, int row_bytes) {
    const int across_log2 = layout.threads_per_row_log2;
    const int row = static_cast<int>(threadIdx.x) >> across_log2;
    const int piece = 16 * (static_cast<int>(threadIdx.x) & ((1 << across_log2) - 1));
    const int row_step = kThreads >> across_log2;
    from_ = first_row + row * pitch + piece;
    to_ = kept(row * layout.pitch + piece);
    passes_ = kept(
        piece < layout.row_bytes ? (rows - row + row_step - 1) >> (kThreadsLog2 - across_log2) : 0);
    bytes_left_ = row_bytes - piece;
  }

  // Whole pieces in at most kUsualPasses passes need no loop.
  template <int kUsualPasses>
  BITROOF_DEVICE void copy_next(const CopyLayout& layout, uint32_t to) {
    const char* from = from_;
    to += to_;
    const auto next_pass = [&] {
      to += layout.stage_stride;
      from += layout.source_stride;
    };
    if (__builtin_expect(bytes_left_ >= 16 && passes_ <= kUsualPasses, 1)) {
#pragma unroll
      for (int pass = 0; pass < kUsualPasses; ++pass, next_pass()) {
        if (pass < passes_) ptx::copy_async<16>(to, from, 16);
      }
    } else {
#pragma unroll 1
      for (int pass = 0; pass < passes_; ++pass, next_pass())
        ptx::copy_async<16>(to, from, max(0, min(16, bytes_left_)));
    }
    from_ += layout.row_bytes;
    bytes_left_ -= layout.row_bytes;
  }

 private:
  const char* from_;
  int to_, passes_, bytes_left_;
};

BITROOF_DEVICE void wait_for_oldest_stage(int stages) {
  ptx::wait_for_copies<kMaxStages - 2>();
  if (stages < kMaxStages) ptx::wait_for_copies<0>();
}

}  // namespace bitroof::cuda::few_rows
