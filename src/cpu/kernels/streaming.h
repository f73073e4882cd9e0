// What the few-row kernels share: a walk down W in kStreams places at once.
//
// One core reads memory a third faster in a few long streams than in one, or in adjacent rows.
#pragma once

#include "cpu/kernels/affines.h"

namespace bitroof::cpu::BITROOF_ISA {

inline constexpr int64_t kStreams = FewRowsLayout::kTileN;

// The next `depth` rows of each stream, and up to kTileM rows of x. Row j of stream s has the slot
// s · depth + j. A slot that its stream has no row for is multiplied all the same, and ignored.
struct Batch {
  int64_t n, apart;  // the first stream's first row, and the rows to the next stream's
  int64_t depth;
  int64_t m, x_rows;
  const float* scales;  // [slot][group]
  const float* shifts;  // the same
  float* out;           // [m][kMostBatchRows slots]
};

// Row j of some adjacent streams, from `stream` on.
struct Strip {
  int64_t stream, j;
};

template <int kN, class Body>
BITROOF_INLINE void for_each_strip(const Batch& batch, const Body& body) {
  for (int64_t stream = 0; stream < kStreams; stream += kN) {
    for (int64_t j = 0; j < batch.depth; ++j) body(Strip{stream, j});
  }
}

BITROOF_INLINE int64_t first_slot(const Batch& batch, Strip strip) {
  return strip.stream * batch.depth + strip.j;
}

template <class Lanes, int kN, int kM>
using Sums = std::array<std::array<Lanes, kM>, kN>;

// The codes of a strip of kN rows, a unit at a time.
template <int kN, int64_t kUnitCodes, int64_t kOverreach>
class StripReader {
 public:
  // The end of a row is read from a copy if it is ragged, or if a codec would leave the buffer.
  using Tails = std::array<std::array<uint8_t, kUnitCodes + 2 * kOverreach + 16>, kN>;

  BITROOF_INLINE StripReader(const Weight& w, const Batch& batch, Strip strip, int64_t unit_bytes,
                             Tails& tails)
      : unit_bytes_(unit_bytes), tails_(tails) {
    const int64_t row_bytes = w.row_stride_bits / 8;
    const int64_t first = batch.n + strip.stream * batch.apart + strip.j;
    const int64_t last = std::min(first + (kN - 1) * batch.apart, w.n - 1);
    int64_t units = w.k / kUnitCodes;
    while (units > 0 && last * row_bytes + units * unit_bytes + kOverreach > w.code_bytes) --units;
    tail_offset_ = units * unit_bytes;
    BITROOF_UNROLL
    for (int n = 0; n < kN; ++n) {
      const int64_t row = std::min(first + n * batch.apart, last);
      rows_[n] = static_cast<const uint8_t*>(w.codes) + row * row_bytes;
      if (batch.m == 0 && is_grouped(w)) prefetch_affines(w, row + batch.depth);
      const int64_t k = units * kUnitCodes;
      if (k < w.k) copy_codes(w, row, k, w.k - k, tails[n].data(), std::ssize(tails[n]));
    }
  }

  // Call before each unit.
  BITROOF_INLINE void begin_unit() {
    if (offset_ == tail_offset_) [[unlikely]] {
      BITROOF_UNROLL
      for (int n = 0; n < kN; ++n) rows_[n] = tails_[n].data();
      offset_ = 0;
      tail_offset_ = -1;
    }
    BITROOF_UNROLL
    for (int n = 0; n < kN; ++n) prefetch<Cache::kL1>(unit(n), kAhead);
  }

  BITROOF_INLINE const uint8_t* unit(int n) const { return rows_[n] + offset_; }

  BITROOF_INLINE void end_unit() { offset_ += unit_bytes_; }

 private:
  // Intel's own prefetcher stops at each page.
  static constexpr int64_t kAhead = 1024;

  int64_t unit_bytes_;
  const Tails& tails_;
  std::array<const uint8_t*, kN> rows_;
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
    const int64_t first = task * schedule.tile_n;
    const int64_t apart = ceil_div(std::min(schedule.tile_n, w.n - first), kStreams);
    Buffer<Layout::kTileM * Layout::kMostBatchRows> out;
    for (int64_t n = first; n < first + apart; n += layout.batch_rows / kStreams) {
      const int64_t depth = std::min(layout.batch_rows / kStreams, first + apart - n);
      const auto rows_of = [&](int64_t s) {
        return std::clamp<int64_t>(w.n - n - s * apart, 0, depth);
      };
      for (int64_t s = 0; s < kStreams; ++s) {
        const int64_t at = s * depth * groups;
        if (rows_of(s) > 0) {
          load_affines(w, step, {n + s * apart, rows_of(s), 0, groups}, scales + at, shifts + at);
        }
        for (int64_t i = rows_of(s) * groups; i < depth * groups; ++i)
          scales[at + i] = shifts[at + i] = 0;
      }
      for (int64_t i = 0; center != 0 && i < kStreams * depth * groups; ++i)
        shifts[i] += center * scales[i];
      for (int64_t m = 0; m < problem.x.rows; m += Layout::kTileM) {
        const int64_t x_rows = std::min(Layout::kTileM, problem.x.rows - m);
        multiply(Batch{n, apart, depth, m, x_rows, scales, shifts, out.data()});
        for (int64_t i = 0; i < x_rows; ++i) {
          for (int64_t s = 0; s < kStreams && rows_of(s) > 0; ++s) {
            store_outputs(problem, m + i, n + s * apart, rows_of(s),
                          &out[i * Layout::kMostBatchRows + s * depth]);
          }
        }
      }
    }
  });
}

}  // namespace bitroof::cpu::BITROOF_ISA
