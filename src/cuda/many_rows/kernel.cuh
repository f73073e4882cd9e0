// The many-row kernel, for GPUs without wgmma: yᵀ = W · xᵀ by mma.sync.
//
// All of a block's threads copy x and codes into shared memory, a step of columns at a time. Each
// warp reads its operands from there a little ahead of its products. A Product says what the
// operands are.
#pragma once

#include "cuda/many_rows/stages.cuh"
#include "cuda/many_rows/writer.cuh"

namespace bitroof::cuda::many_rows {

// One warp's sums over one tile. Products trail the reads, so that the block meets with work left
// to cover the wait; the first few multiply zeros.
template <class Product>
class TileProduct {
  using Tile = typename Product::Tile;
  static constexpr int kRows = Product::kInputRows;
  static constexpr int kReads = Tile::kWarpM / kRows;  // of x, in a unit
  static constexpr int kAhead = std::min(kReads, 4);
  static constexpr int kUnits = Tile::kColumns / kUnitWeights;
  static_assert(kUnits * kReads % kAhead == 0);

 public:
  Sums<typename Product::Sum, Tile> sums;

  template <class Stages>
  BITROOF_DEVICE void multiply(const Weight& w, const Layout& layout, const Work& work,
                               Product& product, Stages& stages) {
    // A short last step takes a second round, which keeps its test out of the inner loop.
    int end = work.end_k / Tile::kColumns * Tile::kColumns;
#pragma unroll 1
    for (int k = work.first_k;; end = work.end_k) {
#pragma unroll 1
      for (; k < end; k += Tile::kColumns) step(w, layout, work, product, stages, k);
      if (k >= work.end_k) break;
      stages.copy_short_step(work.end_k - k);
    }
#pragma unroll
    for (int read = 0; read < kAhead; ++read)
      product.multiply(sums, trailing_, inputs_[read], (kReads - kAhead + read) * kRows, true);
  }

 private:
  template <class Stages>
  BITROOF_DEVICE void step(const Weight& w, const Layout& layout, const Work& work,
                           Product& product, Stages& stages, int k) {
    // Copies follow the first reads. Those that pass through registers take turns.
    const int inputs_at = kAhead - 1 + (ptx::has_async_copies() ? 0 : kUnits * kReads * 3 / 8);
    const bool next_is_whole = k + Tile::kStages * Tile::kColumns <= work.end_k;
    stages.advance();
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      const int column = unit * kUnitWeights;
      const auto weights = product.read_weights(w, layout, work, stages.codes(), k, column);
#pragma unroll
      for (int read = 0; read < kReads; ++read) {
        const int turn = unit * kReads + read;
        const bool trails = read < kAhead;
        product.multiply(sums, trails ? trailing_ : weights, inputs_[turn % kAhead],
                         (read + kReads - kAhead) % kReads * kRows,
                         unit == (trails ? 0 : kUnits - 1));
        product.read_inputs(inputs_[turn % kAhead], stages.inputs(), column, read * kRows);
        if (turn == kAhead - 1) stages.request_codes(next_is_whole);
        if (turn == inputs_at) stages.request_inputs(next_is_whole);
      }
      trailing_ = weights;
    }
    stages.finish_copies();
  }

  uint32_t inputs_[kAhead][4] = {};
  typename Product::Weights trailing_{};
};

template <class Product>
__global__ void __launch_bounds__(Product::Tile::kThreads, Product::Tile::kResident)
    kernel(const __grid_constant__ Problem p, const __grid_constant__ Layout layout) {
  using Tile = typename Product::Tile;
  // The planner never asks for this, and no code is then made for it.
  if (Tile::kNeedsAsyncCopies && !ptx::has_async_copies()) __trap();
  const uint32_t table = ptx::dynamic_shared();
  const Work work = Tile::find_work(p, layout);
  Stages<Tile, Product::kInputBits, Product::kCodeBits> stages(p, work,
                                                               table + layout.stage_offset);
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  stages.start(work);
  Product product(p, layout, work, table);
  stages.finish_copies();
  TileProduct<Product> tile;
  tile.multiply(p.w, layout, work, product, stages);

  const TileWriter<Product> writer(p, work);
  float units[Tile::kQuadRows];
  product.get_row_units(p.w, layout, work, units);
  writer.write(p, layout, tile.sums, units);
}

}  // namespace bitroof::cuda::many_rows
