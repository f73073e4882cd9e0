// The few-row kernel: streams W once, at the speed of memory, against up to 16 rows of x.
//
// A block owns 32 to 256 rows of W. All its threads copy codes, x and the groups' factors into a
// ring of stages; each warp then multiplies 32 rows by one chunk of the stage's columns. Codes enter
// the tensor cores as exact values, and each span's scale and shift · Σx are applied in f32. Partial
// sums, from the warps and from the blocks of a cluster, are added in a fixed order.
#pragma once

#include <utility>

#include "cuda/decoders.cuh"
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

BITROOF_DEVICE int tile_rows(const Layout& layout) { return kWarpRows * kWarps >> layout.k_warps_log2; }

template <int kTileM, int kChunk>
BITROOF_DEVICE Work find_work(const Problem& p, const Layout& layout) {
  const auto tile =
      tile_position<uint32_t>(blockIdx.x >> layout.split_log2, layout.m_tiles, layout.n_tiles, 32);
  Work work;
  work.rank = static_cast<int>(blockIdx.x) & ((1 << layout.split_log2) - 1);
  work.first_m = int64_t{tile.m} * kTileM;
  work.first_n = static_cast<int>(tile.n) * tile_rows(layout);
  work.rows_m = static_cast<int>(min(p.x.rows - work.first_m, int64_t{kTileM}));
  work.rows_n = min(static_cast<int>(p.w.n) - work.first_n, tile_rows(layout));
  work.first_step = work.rank * layout.steps;
  const int all_steps = ((static_cast<int>(p.w.k) - 1) / kChunk >> layout.k_warps_log2) + 1;
  work.steps = min(layout.steps, all_steps - work.first_step);
  return work;
}

// This thread's part in copying one operand: the same 16-byte piece of every `row_step`th row.
// Past the end of a row it writes zeros, so that the tail of K needs no other care.
class PieceCopier {
 public:
  BITROOF_DEVICE PieceCopier(const char* first_row, int64_t pitch, int rows, int row_bytes,
                             int step_bytes, int threads_per_row_log2, int shared_pitch) {
    const int row = static_cast<int>(threadIdx.x) >> threads_per_row_log2;
    const int piece = 16 * (static_cast<int>(threadIdx.x) & ((1 << threads_per_row_log2) - 1));
    const int row_step = kThreads >> threads_per_row_log2;
    from_ = first_row + row * pitch + piece;
    from_step_ = row_step * pitch;
    to_ = row * shared_pitch + piece;
    to_step_ = row_step * shared_pitch;
    passes_ = piece < step_bytes ? (rows - row + row_step - 1) / row_step : 0;
    bytes_left_ = row_bytes - piece;
  }

  template <int kMaxPasses>
  BITROOF_DEVICE void copy(uint32_t to, int offset) const {
    const int bytes = max(0, min(16, bytes_left_ - offset));
    const char* from = from_ + offset;
    to += to_;
#pragma unroll(kMaxPasses == 4 ? 4 : 1)
    for (int pass = 0; pass < (kMaxPasses == 4 ? 4 : passes_); ++pass) {
      if (pass < passes_) ptx::copy_async<16>(to, from, bytes);
      to += to_step_;
      from += from_step_;
    }
  }

 private:
  const char* from_;
  int64_t from_step_;
  int to_, to_step_, passes_, bytes_left_;
};

// Brings each span's scale and shift into the stage as two floats. The thread that copies an entry
// converts it in place once it has landed, so any dtype and stride costs the products nothing.
template <int kSpans, int kChunk>
class FactorCopier {
 public:
  BITROOF_DEVICE FactorCopier(const Weight& w, const Layout& layout, const Work& work) {
    const int row = min(static_cast<int>(threadIdx.x) >> layout.k_warps_log2, work.rows_n - 1);
    const int k_warp = static_cast<int>(threadIdx.x) & ((1 << layout.k_warps_log2) - 1);
    const int n = grid_row(w, work.first_n + row);
    scales_ = address_of(w.scale.values, n, 0);
    shifts_ = address_of(w.shift.values, n, 0);
    own_k_ = k_warp * kChunk;
    own_entry_ = entry(layout, static_cast<int>(threadIdx.x) >> layout.k_warps_log2, k_warp, 0);
  }

  static BITROOF_DEVICE int entry(const Layout& layout, int row, int k_warp, int span) {
    return layout.factor_offset + (span * kThreads + k_warp * tile_rows(layout) + row) * 8;
  }

  BITROOF_DEVICE void prefetch(const Weight& w, int k) const {
    const int group = group_of(w, k + own_k_);
    ptx::prefetch_line_to_l2(element(w.scale, scales_, group));
    if (has_shift(w)) ptx::prefetch_line_to_l2(element(w.shift, shifts_, group));
  }

  BITROOF_DEVICE void copy(const Weight& w, uint32_t stage, int k) const {
    for_each_entry(w, stage, k, [&](uint32_t to, int group) {
      copy_word(to, w.scale, element(w.scale, scales_, group));
      if (has_shift(w)) copy_word(to + 4, w.shift, element(w.shift, shifts_, group));
    });
  }

  BITROOF_DEVICE void convert(const Weight& w, uint32_t stage, int k) const {
    for_each_entry(w, stage, k, [&](uint32_t at, int group) {
      const uint2 words = ptx::shared_at<uint2>(at);
      const float scale = value_in(words.x, w.scale, element(w.scale, scales_, group));
      const float shift =
          has_shift(w) ? value_in(words.y, w.shift, element(w.shift, shifts_, group)) : 0.0F;
      const Affine affine = make_affine(w, scale, shift);
      ptx::shared_at<uint2>(at) = {bit_cast<uint32_t>(affine.scale), bit_cast<uint32_t>(affine.shift)};
    });
  }

 private:
  template <class Visit>
  BITROOF_DEVICE void for_each_entry(const Weight& w, uint32_t stage, int k, Visit visit) const {
#pragma unroll 1
    for (int span = 0; span < kSpans; ++span) {
      visit(stage + own_entry_ + span * kThreads * 8, group_of(w, k + own_k_ + span * (kChunk / kSpans)));
    }
  }

  static BITROOF_DEVICE const char* element(const Grid& grid, const char* row, int group) {
    return row + group * (grid.values.col_stride * dtype_bytes(grid.values.dtype));
  }

  static BITROOF_DEVICE int place_in_word(const char* element) {
    return static_cast<int>(reinterpret_cast<uintptr_t>(element) % 4);
  }

  // The smallest asynchronous copy is an aligned word.
  static BITROOF_DEVICE void copy_word(uint32_t to, const Grid& grid, const char* element) {
    const int place = place_in_word(element);
    ptx::copy_async<4>(to, element - place, place + dtype_bytes(grid.values.dtype));
  }

  static BITROOF_DEVICE float value_in(uint32_t word, const Grid& grid, const char* element) {
    return to_float(grid.values.dtype, word >> 8 * place_in_word(element));
  }

  const char* scales_;
  const char* shifts_;
  int own_k_, own_entry_;
};

// A warp's sums: rows 8 · i + quad_index() of W, for i from 0 to 3, against kTileM rows of x.
template <int kTileM>
using Sums = float[2][kTileM / 8][4];

// Adds one chunk to `sums`. `codes` is the quad's first row, `x` the lane's row for each tile of
// eight, and `factors` the first row's entry for the first span.
template <class T, Codes kCodes, int kSpans, int kTileM>
BITROOF_DEVICE void multiply_chunk(Sums<kTileM>& sums, const Decoder<T, kCodes>& decoder,
                                   uint32_t codes, int code_pitch, const uint32_t (&x)[kTileM / 8],
                                   uint32_t factors, bool shifted) {
  constexpr int kMTiles = kTileM / 8;
  constexpr int kSteps = chunk_columns(kCodes) / 16;
  constexpr int kStepsPerSpan = kSpans == 0 ? kSteps : kSteps / kSpans;
  constexpr uint32_t kOnes = kIsBf16<T> ? 0x3F803F80 : 0x3C003C00;
  Sums<kTileM> span_sums = {};
  Sums<kTileM>& products = kSpans == 0 ? sums : span_sums;
  float x_sums[kMTiles][4] = {};
  Unit weights[4];
  uint32_t inputs[kMTiles][4];
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const int half = 2 * (step % 2);
    if (half == 0) {
#pragma unroll
      for (int j = 0; j < kMTiles; ++j) ptx::load_tiles(inputs[j], x[j] + 32 * step);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        weights[i] = decode_values(decoder, SharedRow<false>{codes + 8 * i * code_pitch}, step / 2);
      }
    }
#pragma unroll
    for (int j = 0; j < kMTiles; ++j) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint32_t* upper = weights[2 * i].pairs + half;
        const uint32_t* lower = weights[2 * i + 1].pairs + half;
        ptx::mma<T>(products[i][j], {upper[0], lower[0], upper[1], lower[1]}, inputs[j][half],
                    inputs[j][half + 1]);
      }
      if constexpr (kSpans > 0) {
        ptx::mma<T>(x_sums[j], {kOnes, kOnes, kOnes, kOnes}, inputs[j][half], inputs[j][half + 1]);
      }
    }
    if (kSpans == 0 || (step + 1) % kStepsPerSpan != 0) continue;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto affine = ptx::shared_at<uint2>(factors + (step / kStepsPerSpan * kThreads + 8 * i) * 8);
      const float scale = bit_cast<float>(affine.x) * decoder.unit;
#pragma unroll
      for (int j = 0; j < 2 * kMTiles; ++j) {
        float& sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
        float& product = span_sums[i / 2][j / 2][i % 2 * 2 + j % 2];
        sum += scale * product;
        // Without a shift, an infinite input must not meet a factor of zero.
        if (shifted) sum += bit_cast<float>(affine.y) * x_sums[j / 2][j % 2];
        product = 0;
      }
    }
    memset(x_sums, 0, sizeof(x_sums));
  }
}

BITROOF_DEVICE void wait_for_oldest_stage(int stages) {
  static_assert(kMaxStages == 6);
  if (stages == 2) ptx::wait_for_copies<0>();
  if (stages == 3) ptx::wait_for_copies<1>();
  if (stages == 4) ptx::wait_for_copies<2>();
  if (stages == 5) ptx::wait_for_copies<3>();
  if (stages == 6) ptx::wait_for_copies<4>();
}

// Each block of the cluster finishes an equal share of the tile's rows of W.
class Finisher {
 public:
  BITROOF_DEVICE Finisher(const Problem& p, const Layout& layout, const Work& work, bool scales) {
    share_log2_ = 8 - layout.k_warps_log2 - layout.split_log2;
    static_assert(kWarps * kWarpRows == 1 << 8);
    row_ = static_cast<int>(threadIdx.x) & ((1 << share_log2_) - 1);
    n_ = work.first_n + (work.rank << share_log2_) + row_;
    if (n_ >= p.w.n) return;
    bias_ = request_bias(p, n_);
    if (scales) scale_ = request_factor(p.w.scale, grid_row(p.w, n_), 0);
  }

  template <int kTileM>
  BITROOF_DEVICE void hand_over(const Sums<kTileM>& sums, const Layout& layout, const Work& work,
                                uint32_t partial_sums, int first_row, int k_warp) const {
    const int part = (work.rank << layout.k_warps_log2) + k_warp;
    if (layout.split_log2 > 0) ptx::cluster_wait();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = first_row + 8 * i;
      const uint32_t column = partial_sums + part * work.rows_m * layout.sum_pitch +
                              4 * (row & ((1 << share_log2_) - 1));
#pragma unroll
      for (int j = 0; j < kTileM / 4; ++j) {
        const int m = j / 2 * 8 + 2 * lane_in_quad() + j % 2;
        if (m >= work.rows_m) continue;
        ptx::store_in_cluster(column + m * layout.sum_pitch, row >> share_log2_,
                              sums[i / 2][j / 2][i % 2 * 2 + j % 2]);
      }
    }
    if (layout.split_log2 > 0) {
      ptx::cluster_sync();
    } else {
      __syncthreads();
    }
  }

  BITROOF_DEVICE void finish(const Problem& p, const Layout& layout, const Work& work,
                             uint32_t partial_sums, float scale) const {
    if (n_ >= p.w.n) return;
    const int parts = 1 << (layout.k_warps_log2 + layout.split_log2);
    const float bias = bias_value(p, bias_);
#pragma unroll 1
    for (int m = threadIdx.x >> share_log2_; m < work.rows_m; m += kThreads >> share_log2_) {
      float sum = 0;
#pragma unroll 4
      for (int part = 0; part < parts; ++part) {
        sum += ptx::shared_at<float>(partial_sums + (part * work.rows_m + m) * layout.sum_pitch + 4 * row_);
      }
      store(p.y, work.first_m + m, n_, sum * scale + bias);
    }
  }

  [[nodiscard]] BITROOF_DEVICE float row_scale(const Weight& w) const {
    return scale_.get(w.scale.values.dtype);
  }

 private:
  int share_log2_, row_, n_;
  PendingFloat bias_, scale_;
};

template <class T, Codes kCodes, int kInstanceSpan, int kTileM>
__global__ void __launch_bounds__(kThreads, 2)
    kernel(const __grid_constant__ Problem p, const __grid_constant__ Layout layout) {
  constexpr int kChunk = chunk_columns(kCodes);
  constexpr int kSpans = spans_per_chunk({kCodes, kInstanceSpan});
  using Factors = FactorCopier<kSpans, kChunk>;
  extern __shared__ uint4 shared_memory[];
  const uint32_t table = ptx::shared_address(shared_memory);
  const uint32_t ring = table + traits_of(kCodes).table_bytes;
  const Weight& w = p.w;
  const Work work = find_work<kTileM, kChunk>(p, layout);
  const int stage_columns = kChunk << layout.k_warps_log2;
  if (layout.split_log2 > 0) ptx::cluster_announce();

  const int64_t code_stride = w.row_stride_bits / 8;
  const char* first_row = static_cast<const char*>(w.codes) + work.first_n * code_stride;
  const int row_bytes = ceil_div(static_cast<int>(w.k) * w.bits, 8);
  const PieceCopier codes(first_row, code_stride, work.rows_n, row_bytes, layout.code_bytes,
                          layout.k_warps_log2 + 2, layout.code_pitch);
  const PieceCopier inputs(address_of(p.x, work.first_m, 0), 2 * p.x.row_stride, work.rows_m,
                           2 * static_cast<int>(w.k), 2 * stage_columns,
                           layout.k_warps_log2 + (kChunk == 128 ? 4 : 3), layout.x_pitch);
  const Factors factors(w, layout, work);
  const auto fill_stage = [&](uint32_t stage, int own_step) {
    const int step = work.first_step + own_step;
    if (own_step < work.steps) {
      codes.copy<4>(stage, step * layout.code_bytes);
      inputs.copy<kTileM>(stage + layout.x_offset, step * 2 * stage_columns);
      if constexpr (kSpans > 0) factors.copy(w, stage, step * stage_columns);
    }
    ptx::commit_copies();
  };

  const int warp = static_cast<int>(threadIdx.x) / kWarpSize;
  const int k_warp = warp & ((1 << layout.k_warps_log2) - 1);
  const int own_row = (warp >> layout.k_warps_log2) * kWarpRows + quad_index();
  const int own_codes = own_row * layout.code_pitch + k_warp * (kChunk / 8) * w.bits;
  const int own_factors = Factors::entry(layout, own_row, k_warp, 0);
  int own_x[kTileM / 8];
#pragma unroll
  for (int j = 0; j < kTileM / 8; ++j) {
    // Rows past the last repeat it; their sums are dropped.
    own_x[j] = layout.x_offset + min(8 * j + lane_index() % 8, work.rows_m - 1) * layout.x_pitch +
               2 * k_warp * kChunk + lane_index() / 8 * 16;
  }

  // Memory would idle while the previous kernel drains and this one starts.
  if (layout.prefetch_steps > 0 && work.steps > 0) {
    const int first = work.first_step * layout.code_bytes;
    const int bytes = min(min(layout.prefetch_steps, work.steps) * layout.code_bytes, (row_bytes - first) & -16);
    if (threadIdx.x < work.rows_n && bytes > 0) {
      ptx::prefetch_to_l2(first_row + threadIdx.x * code_stride + first, bytes);
    }
    if constexpr (kSpans > 0) factors.prefetch(w, work.first_step * stage_columns);
  }
  ptx::wait_for_previous_kernel();
  if (layout.early == 1) ptx::let_next_kernel_start();

  Decoder<T, kCodes> decoder(w);
#pragma unroll 1
  for (int step = 0; step < layout.stages - 1; ++step) fill_stage(ring + step * layout.stage_bytes, step);
  const Finisher finisher(p, layout, work, kSpans == 0);
  decoder.prepare(w, table);

  Sums<kTileM> sums = {};
  const uint32_t last_stage = ring + (layout.stages - 1) * layout.stage_bytes;
  uint32_t stage = ring;
  uint32_t free_stage = last_stage;
#pragma unroll 1
  for (int step = 0; step < work.steps; ++step) {
    wait_for_oldest_stage(layout.stages);
    if constexpr (kSpans > 0) factors.convert(w, stage, (work.first_step + step) * stage_columns);
    __syncthreads();
    fill_stage(free_stage, step + layout.stages - 1);
    if (layout.early == 2 && step + layout.stages >= work.steps) ptx::let_next_kernel_start();
    uint32_t x[kTileM / 8];
#pragma unroll
    for (int j = 0; j < kTileM / 8; ++j) x[j] = stage + own_x[j];
    multiply_chunk<T, kCodes, kSpans, kTileM>(sums, decoder, stage + own_codes, layout.code_pitch, x,
                                         stage + own_factors, has_shift(w));
    free_stage = stage;
    stage = stage == last_stage ? ring : stage + layout.stage_bytes;
  }
  if (layout.early == 0) ptx::let_next_kernel_start();

  const uint32_t partial_sums = table + layout.sum_offset;
  finisher.hand_over<kTileM>(sums, layout, work, partial_sums, own_row, k_warp);
  finisher.finish(p, layout, work, partial_sums,
                  kSpans == 0 ? finisher.row_scale(w) * decoder.unit : 1.0F);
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
