// The Hopper kernel, for any number of rows: yᵀ = W · xᵀ, with W decoded into wgmma's register
// operand and x read by the tensor cores from shared memory.
//
// A block is one to four warpgroups, each with 64 rows of W, against 16 to 256 rows of x. The copy
// engine fills a ring of stages, which runs on from one tile into the next.
#pragma once

#include "cuda/scalers.cuh"
#include "cuda/wgmma/epilogue.cuh"

namespace bitroof::cuda::wgmma {

template <class T, Codes kCodes, int kInstanceSpan, int kTileM, class Source>
BITROOF_DEVICE void multiply_tiles(const Problem& p, const Block& block) {
  constexpr int kColumns = variant_of(kCodes, kTileM).columns;
  constexpr int kSwizzle = variant_of(kCodes, kTileM).swizzle_bytes();
  constexpr int kBoxColumns = kBoxBytes / 2;
  constexpr int kSpan = kInstanceSpan == 0 || kInstanceSpan > kColumns ? kColumns : kInstanceSpan;
  // These two, where the registers allow it.
  constexpr bool kReadsAhead = traits_of(kCodes).bits != 8 || (kTileM != 64 && kTileM != 192);
  constexpr bool kHoldsBias = can_stay(kInstanceSpan, kTileM);
  using Scaler =
      std::conditional_t<kInstanceSpan == 0, RowScaler<T, kCodes>, GroupScaler<T, kCodes, kSpan>>;
  const Layout& layout = block.layout;
  const Weight& w = p.w;
  uint32_t own_codes[2];
  for (int i = 0; i < 2; ++i)
    own_codes[i] = kept(Source::template code_offset<kCodes, kTileM>(layout, own_row<Source>(i)));
  const auto own_address = [&](uint32_t stage, int i) {
    // Swizzled neighbours differ in known bits, which spares a register.
    if constexpr (kSwizzle != 0 && std::is_same_v<Source, InRows>) {
      return (stage + own_codes[0]) ^ i * (kSwizzle | (kSwizzle >> 3 & 16));
    } else {
      return stage + own_codes[i];
    }
  };
  const int first_k = block.first_step * kColumns;
  Tile tile = tile_at(block.first_tile, layout);
  const auto row_in = [&](int i) -> uint32_t {
    return min(tile.n + own_row<Source>(i), static_cast<int>(w.n) - 1);
  };
  const auto make_scaler = [&] {
    return Scaler(layout.factors,
                  {Source::factor_row(w, row_in(0)), Source::factor_row(w, row_in(1))});
  };
  Scaler scaler = make_scaler();
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  typename Source::template CodeDecoder<T, kCodes> decoder(w);
  decoder.request(w);
  scaler.request(w, layout.factors, first_k);
  if constexpr (traits_of(kCodes).table_bytes > 0) {
    decoder.prepare(w, block.table, block.threads);
    ptx::sync_first(block.threads);
  }

  Cursor cursor;
#pragma unroll 1
  for (uint32_t index = block.first_tile;;) {
    PendingBias<2> bias;
    if constexpr (kHoldsBias) {
      bias.request(p, {row_in(0), row_in(1)});
    } else if (p.bias.data != nullptr) {
      ptx::prefetch(
          address_of({p.bias.data, p.bias.dtype, 1, w.n, 0, p.bias.stride}, 0, row_in(0)));
    }
    scaler.fit_range(w, layout.factors, decoder, first_k, block.end_step * kColumns);

    float sums[kTileM / 2] = {};
    HeldStage<kTileM> held(block);
#pragma unroll 1
    for (int step = block.first_step; step < block.end_step; ++step) {
      const uint32_t stage = block.ring + cursor.slot * layout.stage_bytes;
      const uint64_t x = ptx::swizzled_operand(stage);
      const auto enter_span_at = [&](int col) {
        if constexpr (kInstanceSpan > 0) {
          if (col % kSpan != 0) return;
          scaler.enter_span(w, layout.factors, decoder,
                            (step - block.first_step) * (kColumns / kSpan) + col / kSpan,
                            step * kColumns + col);
        }
      };
      const auto read = [&](int i, int unit) {
        return decoder.read(SharedRow<kSwizzle != 0>{own_address(stage, i)}, unit);
      };
      enter_span_at(0);
      ptx::barrier_wait(cursor.filled(block.barriers), cursor.lap);
      decltype(read(0, 0)) codes[2] = {read(0, 0), read(1, 0)};
      const auto read_unit = [&](int unit) {
        if (unit == kColumns / kUnitWeights) return;
        for (int i = 0; i < 2; ++i) codes[i] = read(i, unit);
      };
#pragma unroll
      for (int unit = 0; unit < kColumns / kUnitWeights; ++unit) {
        // This unit is decoded while the last one's products run.
        if (!kReadsAhead && unit > 0) read_unit(unit);
        const Unit decoded[2] = {decoder.decode(codes[0]), decoder.decode(codes[1])};
        if (kReadsAhead) read_unit(unit + 1);
        uint32_t weights[2][4];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          if (unit + half > 0) enter_span_at(unit * kUnitWeights + 16 * half);
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            weights[half][i] = scaler.apply(decoded[i % 2].pairs[2 * half + i / 2], i % 2);
            ptx::pin(weights[half][i]);
          }
        }
        ptx::wgmma_fence();
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int col = unit * kUnitWeights + 16 * half;
          ptx::wgmma<T>(sums, weights[half],
                        x + (col / kBoxColumns * kBoxColumns * kTileM + col % kBoxColumns) / 8);
        }
        ptx::wgmma_commit();
        ptx::wgmma_wait<1>();
        if (unit == 0) held.release(layout);
      }
      held.hold(cursor);
      cursor.advance(layout);
    }
    if constexpr (!kHoldsBias) bias.request(p, {row_in(0), row_in(1)});
    ptx::wgmma_wait<0>();
    held.release(layout);

    float units[2];
    scaler.get_row_units(w, units);
#pragma unroll
    for (int i = 0; i < kTileM / 2; ++i) {
      ptx::pin(sums[i]);
      sums[i] *= units[i / 2 % 2];
    }
    const Tile finished = tile;
    // The next tile's factors travel while this one is stored.
    index += layout.clusters;
    const bool is_last =
        !can_stay(kInstanceSpan, kTileM) || index >= layout.m_tiles * layout.n_tiles;
    if (!is_last) {
      tile = tile_at(index, layout);
      scaler = make_scaler();
      scaler.request(w, layout.factors, first_k);
    }
    if (!store_tile<T, kTileM, Source>(p, block, finished, bias, sums, is_last)) return;
  }
}

template <class T, Codes kCodes, int kInstanceSpan, int kTileM, class Source = InRows>
__global__ void __launch_bounds__(variant_of(kCodes, kTileM).max_threads(), 1)
    kernel(const __grid_constant__ Problem p, const __grid_constant__ Layout layout,
           const __grid_constant__ Maps maps) {
  run_block<kCodes, kTileM, Source>(layout, maps, [&](const Block& block) {
    multiply_tiles<T, kCodes, kInstanceSpan, kTileM, Source>(p, block);
  });
}

template <int32_t kInputDtype>
Entry& find_entry(int instance, int tile_m) {
  using T = std::conditional_t<kInputDtype == BITROOF_BF16, Bf16, F16>;
  return select_tile<kInstances.size()>(
      instance, tile_m, []<class Line, class Height>(Line /*line*/, Height /*height*/) -> Entry* {
        constexpr Instance kInstance = kInstances[Line::value];
        if constexpr (has_tile(kInstance, Height::value)) {
          return &entry_of<kernel<T, kInstance.codes, kInstance.span, Height::value>>();
        } else {
          return nullptr;
        }
      });
}

}  // namespace bitroof::cuda::wgmma
