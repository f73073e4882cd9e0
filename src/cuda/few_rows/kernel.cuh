// The few-row kernel: streams W once, at the speed of memory, against up to 16 rows of x.
//
// A block owns up to 256 rows of W. All its threads copy codes and x into a ring of
// stages; each warp then multiplies 32 rows by one chunk of the stage's columns. Codes enter
// the tensor cores as exact values, and each span's scale and shift · Σx are applied in f32.
// Partial sums, from the warps and from the blocks of a cluster, are added in a fixed order.
#pragma once

#include "cuda/few_rows/copier.cuh"
#include "cuda/few_rows/finisher.cuh"
#include "cuda/few_rows/product.cuh"

namespace bitroof::cuda::few_rows {

template <class T, Codes kCodes, int kInstanceSpan, int kTileM>
__global__ void __launch_bounds__(kThreads,
                                  resident_blocks({kCodes, kInstanceSpan}, kTileM, ptx::kIsHopper))
    kernel(const __grid_constant__ Problem p, const __grid_constant__ Layout layout) {
  constexpr int kChunk = chunk_columns(kCodes);
  constexpr int kSpans = spans_per_chunk({kCodes, kInstanceSpan});
  const uint32_t table = ptx::dynamic_shared();
  const uint32_t ring = table + layout.ring_offset;
  const Weight& w = p.w;
  const Work work = find_work<kTileM>(p, layout);
  const int first_k = work.first_step * kChunk << layout.k_warps_log2;
  const int warp = warp_index();
  const int k_warp = warp & ((1 << layout.k_warps_log2) - 1);
  const int first_row = (warp >> layout.k_warps_log2) * kWarpRows;

  const int64_t code_stride = w.row_stride_bits / 8;
  const int columns_left = static_cast<int>(w.k) - first_k;
  PieceCopier codes(
      layout.codes,
      static_cast<const char*>(w.codes) + work.first_n * code_stride + first_k / 8 * w.bits,
      code_stride, work.rows_n, (columns_left * w.bits + 7) >> 3);
  PieceCopier inputs(
      layout.x, static_cast<const char*>(p.x.data) + 2 * (work.first_m * p.x.row_stride + first_k),
      2 * p.x.row_stride, work.rows_m, 2 * columns_left);
  int steps_to_copy = work.steps;
  const auto fill_stage = [&](uint32_t stage) {
    if (steps_to_copy-- > 0) {
      codes.copy_next<4>(layout.codes, stage);
      inputs.copy_next<kTileM / 8>(layout.x, stage + layout.x_offset);
    }
    ptx::commit_copies();
  };
  uint32_t rows[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    rows[i] = work.first_n + min(first_row + 8 * i + quad_index(), work.rows_n - 1);
  SpanFactors<(kSpans > 0 ? kSpans : 1), kChunk> factors(layout, rows, first_k + k_warp * kChunk);
  const ChunkProduct<T, kCodes, kInstanceSpan, kTileM> product(layout, w.bits, work.rows_m,
                                                               first_row, k_warp);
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
  return *select_entry<kInstances.size()>(instance, [&]<class Line>(Line /*line*/) {
    constexpr Instance kInstance = kInstances[Line::value];
    return tile_m == 8 ? &entry_of<kernel<T, kInstance.codes, kInstance.span, 8>>()
                       : &entry_of<kernel<T, kInstance.codes, kInstance.span, 16>>();
  });
}

}  // namespace bitroof::cuda::few_rows
