// What the few-row kernels share: a walk down W, in batches and then strips of its rows.
#pragma once

#include "cpu/kernels/affines.h"

namespace bitroof::cpu::BITROOF_ISA {

// Some rows of W, and up to kTileM rows of x.
struct Batch {
  int64_t n, rows;
  int64_t m, x_rows;
  const float* scales;  // [row][group], then zeros up to a whole strip
  const float* shifts;  // the same
  float* out;           // [m][kMostBatchRows]
};

template <class Lanes, int kN, int kM>
using Sums = std::array<std::array<Lanes, kM>, kN>;

// The codes of rows [first, first + kN) of a batch, a unit at a time. The last row may repeat.
template <int kN, int64_t kUnitCodes, int64_t kOverreach>
class StripReader {
 public:
  // The end of a row is read from a copy if it is ragged, or if a codec would leave the buffer.
  using Tails = std::array<std::array<uint8_t, kUnitCodes + 2 * kOverreach + 16>, kN>;

  BITROOF_INLINE StripReader(const Weight& w, const Batch& batch, int64_t first, int64_t unit_bytes,
                             Tails& tails)
      : unit_bytes_(unit_bytes), tails_(tails) {
    const int64_t row_bytes = w.row_stride_bits / 8;
    const int64_t last = batch.n + std::min(first + kN, batch.rows) - 1;
    int64_t units = w.k / kUnitCodes;
    while (units > 0 && last * row_bytes + units * unit_bytes + kOverreach > w.code_bytes) --units;
    tail_offset_ = units * unit_bytes;
    BITROOF_UNROLL
    for (int n = 0; n < kN; ++n) {
      const int64_t row = std::min(batch.n + first + n, last);
      rows_[n] = static_cast<const uint8_t*>(w.codes) + row * row_bytes;
      const int64_t k = units * kUnitCodes;
      if (k < w.k) copy_codes(w, row, k, w.k - k, tails[n].data(), std::ssize(tails[n]));
    }
    // Several short rows at once defeat the hardware's prefetcher, so fetch later rows in order.
    ahead_ = offset_address(rows_[0], std::max<int64_t>(kN * row_bytes, 4096));
  }

  // Call before each unit.
  BITROOF_INLINE void begin_unit() {
    if (offset_ == tail_offset_) [[unlikely]] {
      BITROOF_UNROLL
      for (int n = 0; n < kN; ++n) rows_[n] = tails_[n].data();
      offset_ = 0;
      tail_offset_ = -1;
    }
    for (int64_t line = 0; line < kN * unit_bytes_; line += 64) prefetch(ahead_, line);
  }

  BITROOF_INLINE const uint8_t* unit(int n) const { return rows_[n] + offset_; }

  BITROOF_INLINE void end_unit() {
    ahead_ = offset_address(ahead_, kN * unit_bytes_);
    offset_ += unit_bytes_;
  }

 private:
  int64_t unit_bytes_;
  const Tails& tails_;
  std::array<const uint8_t*, kN> rows_;
  const void* ahead_;
  int64_t offset_ = 0;
  int64_t tail_offset_;
};

// Calls multiply(batch) for each batch of W and tile of x, and stores what it leaves in batch.out.
// `center` is how far the codecs have lowered the codes' values.
template <class Multiply>
void stream_batches(const Problem& problem, const FewRowsLayout& layout, float step, float center,
                    const Schedule& schedule, const Context& context, const Multiply& multiply) {
  using Layout = FewRowsLayout;
  const Weight& w = problem.w;
  const int64_t tasks = ceil_div(w.n, schedule.tile_n);
  run_tasks(context, schedule.split, tasks, [&](int64_t task, int64_t worker) {
    float* scales =
        static_cast<float*>(context.scratch) + layout.shared_floats + worker * layout.worker_floats;
    float* shifts = scales + layout.worker_floats / 2;
    const int64_t groups = w.scale.values.cols;
    const int64_t end = std::min(w.n, (task + 1) * schedule.tile_n);
    Buffer<Layout::kTileM * Layout::kMostBatchRows> out;
    for (int64_t n = task * schedule.tile_n; n < end; n += layout.batch_rows) {
      const int64_t count = std::min(layout.batch_rows, end - n);
      load_affines(w, step, {n, count, 0, groups}, scales, shifts);
      for (int64_t i = 0; center != 0 && i < count * groups; ++i) shifts[i] += center * scales[i];
      for (int64_t i = count * groups; i < round_up(count, Layout::kTileN) * groups; ++i) {
        scales[i] = shifts[i] = 0;
      }
      for (int64_t m = 0; m < problem.x.rows; m += Layout::kTileM) {
        const int64_t x_rows = std::min(Layout::kTileM, problem.x.rows - m);
        multiply(Batch{n, count, m, x_rows, scales, shifts, out.data()});
        for (int64_t i = 0; i < x_rows; ++i) {
          store_outputs(problem, m + i, n, count, &out[i * Layout::kMostBatchRows]);
        }
      }
    }
  });
}

}  // namespace bitroof::cpu::BITROOF_ISA
