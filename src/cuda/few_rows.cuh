// The few-row kernel: streams W once, at the speed of memory, against up to 16 rows of x.
//
// A block owns up to 256 rows of W. All its threads copy codes and x into a ring of
// stages; each warp then multiplies 32 rows by one chunk of the stage's columns. Codes enter
// the tensor cores as exact values, and each span's scale and shift · Σx are applied in f32. Partial
// sums, from the warps and from the blocks of a cluster, are added in a fixed order.
#pragma once

#include <utility>

#include "cuda/decoders.cuh"
#include "cuda/factors.cuh"
#include "cuda/few_rows.h"
#include "cuda/tiles.cuh"

namespace bitroof::cuda::few_rows {

// One block's share of the problem.
struct Work {
  int64_t first_m;
  int first_n;
  int rows_m, rows_n;  // that exist
  int first_step, steps;
  int rank;  // in the cluster
};

template <int kTileM>
BITROOF_DEVICE Work find_work(const Problem& p, const Layout& layout) {
  const auto tile =
      tile_position<uint32_t>(blockIdx.x >> layout.split_log2, layout.m_tiles, layout.n_tiles, 32);
  Work work;
  work.rank = static_cast<int>(blockIdx.x) & ((1 << layout.split_log2) - 1);
  work.first_m = int64_t{tile.m} * kTileM;
  work.first_n = layout.shares.first(tile.n);
  work.rows_m = static_cast<int>(min(p.x.rows - work.first_m, int64_t{kTileM}));
  work.rows_n = layout.shares.count(tile.n);
  work.first_step = work.rank * layout.steps >> layout.split_log2;
  work.steps = ((work.rank + 1) * layout.steps >> layout.split_log2) - work.first_step;
  return work;
}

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
    passes_ = kept(piece < step_bytes ? (rows - row + row_step - 1) >> (kThreadsLog2 - threads_per_row_log2) : 0);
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

// A warp's sums: rows 8 · i + quad_index() of W, for i from 0 to 3, against kTileM rows of x.
template <int kTileM>
struct Sums {
  float tiles[2][kTileM / 8][4] = {};

  // Column j is x's row j / 2 · 8 + 2 · lane_in_quad() + j % 2.
  BITROOF_DEVICE float& at(int i, int j) { return tiles[i / 2][j / 2][i % 2 * 2 + j % 2]; }
};

// The scale and shift of each span in a warp's chunks, for the quad's four rows. Its four lanes
// load and convert four spans at a time, one batch ahead, and pass them round.
template <int kSpans, int kChunk>
class SpanFactors {
 public:
  BITROOF_DEVICE SpanFactors(const Layout& layout, const uint32_t (&rows)[4], int first_k)
      : pending_(layout.factors, rows),
        own_k_(first_k + (lane_in_quad() / kSpans * kChunk << layout.k_warps_log2) +
               lane_in_quad() % kSpans * (kChunk / kSpans)) {}

  BITROOF_DEVICE void request_batch(const Weight& w, const Layout& layout) {
    pending_.request(w, layout.factors, pending_.group_of(w, layout.factors, own_k_));
    // Eight spans make two batches of one chunk; fewer make one batch of whole chunks.
    const bool ends_chunk = kSpans <= 4 || own_k_ % kChunk >= kChunk / 2;
    const int chunks = kSpans <= 4 ? 4 / kSpans : 1;
    own_k_ += ends_chunk ? (chunks * kChunk << layout.k_warps_log2) - (kSpans > 4 ? kChunk / 2 : 0) : kChunk / 2;
  }

  // `span` counts from the warp's first.
  BITROOF_DEVICE void get(const Weight& w, const Layout& layout, uint32_t span, float unit, Affine (&affines)[4]) {
    if (span % 4 == 0) {
      pending_.get(w, batch_);
      for (Affine& affine : batch_) affine.scale *= unit;
      request_batch(w, layout);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      affines[i] = {__shfl_sync(kAllLanes, batch_[i].scale, span, 4), __shfl_sync(kAllLanes, batch_[i].shift, span, 4)};
    }
  }

 private:
  PendingAffines<4> pending_;
  Affine batch_[4] = {};
  int own_k_;
};

// Multiplies a warp's chunk of each stage.
template <class T, Codes kCodes, int kSpans, int kTileM>
class ChunkProduct {
  static constexpr int kChunk = chunk_columns(kCodes);
  static constexpr int kMTiles = kTileM / 8;
  static constexpr bool kWholeWords = reads_whole_words(kCodes);
  using CodeDecoder = Decoder<T, kCodes>;
  static constexpr bool kOffsetLeavesLast = kSpans > 0 && CodeDecoder::kOffsetIsSmall;

 public:
  BITROOF_DEVICE ChunkProduct(const Layout& layout, int bits, int rows_m, int first_row, int k_warp) {
    const int chunk = k_warp * (kChunk / 8) * bits;
#pragma unroll
    for (int i = 0; i < (kWholeWords ? 1 : 4); ++i) {
      const int row = kWholeWords ? lane_index() : 8 * i + quad_index();
      codes_[i] = kept((first_row + row) * layout.code_pitch + chunk);
    }
#pragma unroll
    for (int j = 0; j < kMTiles; ++j) {
      // Rows past the last repeat it; their sums are dropped.
      const int row = min(8 * j + (kWholeWords ? quad_index() : lane_index() % 8), rows_m - 1);
      const int piece = kWholeWords ? lane_in_quad() : lane_index() / 8;
      x_[j] = kept(layout.x_offset + row * layout.x_pitch + 2 * k_warp * kChunk + 16 * piece);
    }
  }

  // get_factors(span, affines) gives the factors of each of the chunk's spans in turn.
  template <class GetFactors>
  BITROOF_DEVICE void add(Sums<kTileM>& sums, const CodeDecoder& decoder, uint32_t stage, bool shifted,
                          GetFactors get_factors) const {
    constexpr int kStepsPerSpan = kChunk / 16 / (kSpans > 0 ? kSpans : 1);
    Sums<kTileM> span_sums;
    Sums<kTileM>& products = kSpans == 0 ? sums : span_sums;
    float x_sums[kMTiles][4] = {};
    Affine affines[4];
    Unit weights[4];
    uint32_t inputs[kMTiles][4];
#pragma unroll
    for (int step = 0; step < kChunk / 16; ++step) {
      const int half = 2 * (step % 2);
      if (kSpans > 0 && step % kStepsPerSpan == 0) get_factors(step / kStepsPerSpan, affines);
      if (half == 0) read_unit(weights, inputs, decoder, stage, step / 2);
#pragma unroll
      for (int j = 0; j < kMTiles; ++j) {
        const uint32_t* b = inputs[j] + half;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const uint32_t* upper = weights[2 * i].pairs + half;
          const uint32_t* lower = weights[2 * i + 1].pairs + half;
          ptx::mma<T>(products.tiles[i][j], {upper[0], lower[0], upper[1], lower[1]}, b[0], b[1]);
        }
        if constexpr (kSpans > 0) add_columns<T>(x_sums[j], b[0], b[1]);
      }
      if (kSpans > 0 && (step + 1) % kStepsPerSpan == 0) {
        fold(sums, span_sums, x_sums, affines, decoder.offset, shifted);
        span_sums = {};
        memset(x_sums, 0, sizeof(x_sums));
      }
    }
  }

 private:
  BITROOF_DEVICE void read_unit(Unit (&weights)[4], uint32_t (&inputs)[kMTiles][4], const CodeDecoder& decoder,
                                uint32_t stage, int unit) const {
    if constexpr (kWholeWords) {
      uint32_t words[4];
      ptx::load_tiles(words, stage + codes_[0] + 16 * unit);
#pragma unroll
      for (int i = 0; i < 16; ++i) weights[i / 4].pairs[i % 4] = decoder.pair_of(words, i);
#pragma unroll
      for (int j = 0; j < kMTiles; ++j) {
        const auto eight = ptx::shared_at<uint4>(stage + x_[j] + 64 * unit);
        memcpy(inputs[j], &eight, sizeof(eight));
      }
    } else {
#pragma unroll
      for (int j = 0; j < kMTiles; ++j) ptx::load_tiles(inputs[j], stage + x_[j] + 64 * unit);
#pragma unroll
      for (int i = 0; i < 4; ++i) weights[i] = decoder.decode(decoder.read(SharedRow<false>{stage + codes_[i]}, unit));
    }
    if constexpr (!kOffsetLeavesLast) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        uint32_t& pair = weights[i / 4].pairs[i % 4];
        pair = without_offset(decoder, pair);
      }
    }
  }

  static BITROOF_DEVICE void fold(Sums<kTileM>& sums, Sums<kTileM>& span_sums, const float (&x_sums)[kMTiles][4],
                                  const Affine (&affines)[4], float offset, bool shifted) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int j = 0; j < 2 * kMTiles; ++j) {
        sums.at(i, j) = add_span<kOffsetLeavesLast>(sums.at(i, j), span_sums.at(i, j), x_sums[j / 2][j % 2], affines[i], offset, shifted);
      }
    }
  }

  int codes_[4];
  int x_[kMTiles];
};

BITROOF_DEVICE void wait_for_oldest_stage(int stages) {
  ptx::wait_for_copies<kMaxStages - 2>();
  if (stages < kMaxStages) ptx::wait_for_copies<0>();
}

// Gathers the partial sums. Each block of the cluster finishes an equal share of the tile's rows.
template <bool kScales>
class Finisher {
 public:
  BITROOF_DEVICE Finisher(const Layout& layout, const Work& work, uint32_t partial_sums)
      : share_log2_(kThreadsLog2 - layout.k_warps_log2 - layout.split_log2),
        row_(static_cast<int>(threadIdx.x) & ((1 << share_log2_) - 1)),
        exists_((work.rank << share_log2_) + row_ < work.rows_n),
        n_(work.first_n + (exists_ ? (work.rank << share_log2_) + row_ : 0)),
        partial_sums_(partial_sums),
        factors_(layout.factors, n_) {
    static_assert(kWarps * kWarpRows == kThreads);
    if constexpr (ptx::kHasClusters) {
      if (layout.split_log2 == 0) return;
      if (threadIdx.x == 0) {
        const int remote_parts = ((1 << layout.split_log2) - 1) << layout.k_warps_log2;
        ptx::barrier_init(barrier(), 1);
        ptx::barrier_arrive_expecting(barrier(), remote_parts * work.rows_m * 4 << share_log2_);
      }
      ptx::cluster_arrive();
    }
  }

  BITROOF_DEVICE void request(const Problem& p, const Layout& layout) {
    factors_.request(p, layout.factors);
  }

  template <int kTileM>
  BITROOF_DEVICE void hand_over(Sums<kTileM>& sums, const Layout& layout, const Work& work, int first_row,
                                int k_warp) const {
    const bool split = ptx::kHasClusters && layout.split_log2 > 0;
    const int part = (work.rank << layout.k_warps_log2) + k_warp;
    const uint32_t own_part = partial_sums_ + (part * work.rows_m + 2 * lane_in_quad()) * layout.sum_pitch;
    if constexpr (ptx::kHasClusters) {
      if (split) ptx::cluster_wait();
    }
#pragma unroll
    for (int j = 0; j < kTileM / 4; ++j) {
      const int m = j / 2 * 8 + j % 2;
      if (m + 2 * lane_in_quad() >= work.rows_m) continue;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = first_row + 8 * i + quad_index();
        const uint32_t to = own_part + m * layout.sum_pitch + 4 * (row & ((1 << share_log2_) - 1));
        if (row >> share_log2_ == work.rank) {
          ptx::shared_at<float>(to) = sums.at(i, j);
        } else if constexpr (ptx::kHasClusters) {
          ptx::send(to, row >> share_log2_, barrier(), sums.at(i, j));
        }
      }
    }
    __syncthreads();
    if constexpr (ptx::kHasClusters) {
      if (split) ptx::barrier_wait(barrier(), 0);
    }
  }

  BITROOF_DEVICE void finish(const Problem& p, const Layout& layout, const Work& work, float unit) const {
    const int first_m = static_cast<int>(threadIdx.x) >> share_log2_;
    if (!exists_ || first_m >= work.rows_m) return;
    const int parts = 1 << (layout.k_warps_log2 + layout.split_log2);
#pragma unroll 1
    for (int m = first_m; m < work.rows_m; m += kThreads >> share_log2_) {
      float sum = 0;
#pragma unroll 4
      for (int part = 0; part < parts; ++part) {
        sum += ptx::shared_at<float>(partial_sums_ + (part * work.rows_m + m) * layout.sum_pitch + 4 * row_);
      }
      store(p.y, work.first_m + m, n_, factors_.apply(p, sum, unit));
    }
  }

 private:
  [[nodiscard]] BITROOF_DEVICE uint32_t barrier() const { return partial_sums_ - ptx::kBarrierBytes; }

  int share_log2_, row_;
  bool exists_;
  uint32_t n_;
  uint32_t partial_sums_;
  RowFactors<kScales> factors_;
};

template <class T, Codes kCodes, int kInstanceSpan, int kTileM>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    kernel(const __grid_constant__ Problem p, const __grid_constant__ Layout layout) {
  constexpr int kChunk = chunk_columns(kCodes);
  constexpr int kSpans = kInstanceSpan == 0 ? 0 : ceil_div(kChunk, kInstanceSpan);
  extern __shared__ uint4 shared_memory[];
  const uint32_t table = ptx::shared_address(shared_memory);
  const uint32_t ring = table + traits_of(kCodes).table_bytes;
  const Weight& w = p.w;
  const Work work = find_work<kTileM>(p, layout);
  const int first_k = work.first_step * kChunk << layout.k_warps_log2;
  const int warp = warp_index();
  const int k_warp = warp & ((1 << layout.k_warps_log2) - 1);
  const int first_row = (warp >> layout.k_warps_log2) * kWarpRows;

  const int64_t code_stride = w.row_stride_bits / 8;
  const int columns_left = static_cast<int>(w.k) - first_k;
  const int x_bytes = 2 * kChunk << layout.k_warps_log2;
  PieceCopier codes(static_cast<const char*>(w.codes) + work.first_n * code_stride + first_k / 8 * w.bits,
                    code_stride, work.rows_n, (columns_left * w.bits + 7) >> 3, layout.code_bytes,
                    layout.k_warps_log2 + 2, layout.code_pitch);
  PieceCopier inputs(static_cast<const char*>(p.x.data) + 2 * (work.first_m * p.x.row_stride + first_k),
                     2 * p.x.row_stride, work.rows_m, 2 * columns_left, x_bytes,
                     layout.k_warps_log2 + (kChunk == 128 ? 4 : 3), layout.x_pitch);
  int steps_to_copy = work.steps;
  const auto fill_stage = [&](uint32_t stage) {
    if (steps_to_copy-- > 0) {
      codes.copy_next<4>(stage, layout.code_bytes);
      inputs.copy_next<kTileM / 8>(stage + layout.x_offset, x_bytes);
    }
    ptx::commit_copies();
  };
  uint32_t rows[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) rows[i] = work.first_n + min(first_row + 8 * i + quad_index(), work.rows_n - 1);
  SpanFactors<(kSpans > 0 ? kSpans : 1), kChunk> factors(layout, rows, first_k + k_warp * kChunk);
  const ChunkProduct<T, kCodes, kSpans, kTileM> product(layout, w.bits, work.rows_m, first_row, k_warp);
  Finisher<kSpans == 0> finisher(layout, work, table + layout.sum_offset);

  ptx::wait_for_previous_kernel();
  // Blocks that start later would crowd onto the first processors to fall free.
  ptx::let_next_kernel_start();

  // Loads return in order, so the small ones must not queue behind the whole ring.
  fill_stage(ring);
  Decoder<T, kCodes> decoder(w);
  decoder.request(w);
  if constexpr (kSpans > 0) factors.request_batch(w, layout);
  static_assert(kMaxStages == 3);
  if (layout.stages == kMaxStages) fill_stage(ring + layout.stage_bytes);
  decoder.prepare(w, table, kThreads);

  Sums<kTileM> sums;
  const uint32_t last_stage = ring + (layout.stages - 1) * layout.stage_bytes;
  uint32_t stage = ring;
  uint32_t free_stage = last_stage;
#pragma unroll 1
  for (int step = 0; step < work.steps; ++step) {
    wait_for_oldest_stage(layout.stages);
    __syncthreads();
    fill_stage(free_stage);
    if (step == 0) finisher.request(p, layout);
    if (first_row < work.rows_n) {
    product.add(sums, decoder, stage, has_shift(w), [&](int span, Affine(&affines)[4]) {
      factors.get(w, layout, step * kSpans + span, decoder.unit, affines);
    });
}
    free_stage = stage;
    stage = stage == last_stage ? ring : stage + layout.stage_bytes;
  }
  finisher.hand_over(sums, layout, work, first_row, k_warp);
  finisher.finish(p, layout, work, decoder.unit);
}

template <int32_t kInputDtype>
Entry& find_entry(int instance, int tile_m) {
  using T = std::conditional_t<kInputDtype == BITROOF_BF16, Bf16, F16>;
  return [&]<size_t... kLines>(std::index_sequence<kLines...>) -> Entry& {
    static constexpr Entry& (*kEntries[][2])() = {{entry_of<kernel<T, kInstances[kLines].codes, kInstances[kLines].span, 8>>,
                                                  entry_of<kernel<T, kInstances[kLines].codes, kInstances[kLines].span, 16>>}...};
    return kEntries[instance][tile_m / 16]();
  }(std::make_index_sequence<kInstances.size()>());
}

}  // namespace bitroof::cuda::few_rows
