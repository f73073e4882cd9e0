// The many-row kernel, for GPUs without wgmma: yᵀ = W · xᵀ by mma.sync.
//
// All of a block's threads copy x and codes into a ring of stages. Each warp reads its operands
// from there one unit of columns ahead of its products. A Product says what the operands are.
#pragma once

#include "cuda/many_rows/ring.cuh"
#include "cuda/many_rows/writer.cuh"

namespace bitroof::cuda::many_rows {

template <class Product, class Tile, class Ring>
BITROOF_DEVICE void multiply_tile(Sums<typename Product::Sum, Tile>& sums, const Weight& w,
                                  const Layout& layout, const Work& work, Product& product,
                                  Ring& ring) {
  constexpr int kRows = Product::kInputRows;
  constexpr int kReads = Tile::kWarpM / kRows;  // of x, in a unit
  constexpr int kAhead = kReads < 4 ? kReads : 4;
  // Products trail the reads, so the block meets with work left to cover the wait. The first few
  // multiply these zeros.
  uint32_t inputs[kAhead][4] = {};
  typename Product::Weights trailing{};
  product.start(w, layout, work);
#pragma unroll 1
  for (int k = work.first_k; k < work.end_k; k += Tile::kColumns) {
    ring.advance();
#pragma unroll
    for (int column = 0; column < Tile::kColumns; column += kUnitWeights) {
      const auto weights =
          product.read_weights(w, layout, work, ring.stage() + Ring::kCodeOffset, k, column);
#pragma unroll
      for (int read = 0; read < kReads; ++read) {
        const bool trails = read < kAhead;
        product.multiply(sums, trails ? trailing : weights, inputs[read % kAhead],
                         (read + kReads - kAhead) % kReads * kRows,
                         column == (trails ? 0 : Tile::kColumns - kUnitWeights));
        product.read_inputs(inputs[read % kAhead], ring.stage(), column, read * kRows);
        if (column == 0 && read == kAhead - 1) ring.refill();
      }
      trailing = weights;
    }
  }
#pragma unroll
  for (int read = 0; read < kAhead; ++read)
    product.multiply(sums, trailing, inputs[read], (kReads - kAhead + read) * kRows, true);
}

template <class Product>
__global__ void __launch_bounds__(Product::Tile::kThreads, Product::Tile::kResident)
    kernel(const __grid_constant__ Problem p, const __grid_constant__ Layout layout) {
  using Tile = typename Product::Tile;
  const uint32_t table = ptx::dynamic_shared();
  Ring<Tile, Product::kInputBits, Product::kCodeBits> ring(p, layout, table + layout.ring_offset);
  Work work = Tile::find_work(p, layout, blockIdx.x);
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  ring.start(p, work);
  Product product(p, layout, work, table);

#pragma unroll 1
  for (uint32_t item = blockIdx.x; item < layout.items;) {
    Sums<typename Product::Sum, Tile> sums;
    multiply_tile(sums, p.w, layout, work, product, ring);
    product.request_row_units(p.w, layout, work);
    const TileWriter<Product> writer(p, work);
    // The next tile's first stages travel while this one is stored.
    item += gridDim.x;
    if (item < layout.items) {
      work = Tile::find_work(p, layout, item);
      __syncthreads();
      ring.start(p, work);
    }
    float units[Tile::kQuadRows];
    product.get_row_units(p.w, units);
    writer.write(p, layout, sums, units);
  }
}

}  // namespace bitroof::cuda::many_rows
