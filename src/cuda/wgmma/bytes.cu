// The Hopper kernel for quantized activations: as kernel.cuh, with 8-bit operands.
#include "cuda/decoders/to_bytes.cuh"
#include "cuda/wgmma/tile_factors.cuh"

namespace bitroof::cuda::wgmma {
namespace {

constexpr int kUnits = kPromotionColumns / kUnitWeights;  // in a stage

// From a stage to the register operands of the thread's two rows.
template <ByteCodes kCodes, int kTileM>
class WeightReader : public ByteDecoder<kCodes> {
  static constexpr bool kDecodes = traits_of(kCodes).bits != 8;

 public:
  BITROOF_DEVICE explicit WeightReader(const Layout& layout) {
    if constexpr (kDecodes) {
      for (int i = 0; i < 2; ++i)
        offsets_[i] = kept(code_row_offset<kCodes, kTileM>(layout, own_row(i)));
    } else {
      // This lane names one row of one of ldmatrix's four tiles, as own_row deals them out.
      const int quad = lane_index() % 8;
      const int row = static_cast<int>(threadIdx.x) / kWarpSize * 16 + 2 * quad +
                      (lane_index() / 8 % 2 ^ quad / 4);
      offsets_[0] = kept(code_row_offset<kCodes, kTileM>(layout, row) ^ (lane_index() & 16));
    }
  }

  BITROOF_DEVICE void read(uint32_t stage, int unit, uint32_t (&words)[4]) const {
    if constexpr (kDecodes) {
      using Row = SharedRow<variant_of(kCodes, kTileM).swizzle_bytes() != 0>;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const ByteUnit levels = this->decode(Row{stage + offsets_[i]}, unit);
        words[i] = kept(levels.low);
        words[2 + i] = kept(levels.high);
      }
    } else {
      ptx::load_tiles(words, (stage + offsets_[0]) ^ (kUnitWeights * unit));
    }
  }

 private:
  uint32_t offsets_[kDecodes ? 2 : 1];
};

template <ByteCodes kCodes, int kTileM>
BITROOF_DEVICE void sum_integers(const Block& block, const WeightReader<kCodes, kTileM>& reader,
                                 Cursor& cursor, int (&sums)[kTileM / 2]) {
  const Layout& layout = block.layout;
  HeldStage<kTileM> held(block);
#pragma unroll 1
  for (int step = block.first_step; step < block.end_step; ++step) {
    const uint32_t stage = block.ring + cursor.slot * layout.stage_bytes;
    const uint64_t x = ptx::swizzled_operand(stage);
    ptx::barrier_wait(cursor.filled(block.barriers), cursor.lap);
#pragma unroll
    for (int unit = 0; unit < kUnits; unit += 2) {
      // These two units are read while the last two are multiplied.
      uint32_t weights[2][4];
#pragma unroll
      for (int i = 0; i < 2; ++i) reader.read(stage, unit + i, weights[i]);
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < 2; ++i) ptx::wgmma_int8(sums, weights[i], x + 2 * (unit + i));
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      if (unit == 0) held.release(layout);
    }
    held.hold(cursor);
    cursor.advance(layout);
  }
  ptx::wgmma_wait<0>();
  held.release(layout);
  for (int& sum : sums) ptx::pin(sum);
}

// A grouped weight's scales, for the thread's two rows and each stage. The four lanes of a quad
// load and convert four stages at a time, one batch ahead, and pass them round.
class StageScales {
 public:
  BITROOF_DEVICE StageScales(const Weight& w, const Block& block, uint32_t tile)
      : pending_(block.layout.factors, {0, 0}) {
    if (!is_grouped(w)) return;
    const int first = tile_at(tile, block.layout).n;
    const auto row = [&](int i) -> uint32_t {
      return min(first + own_row(i), static_cast<int>(w.n) - 1);
    };
    pending_ = PendingAffines<2>(block.layout.factors, {row(0), row(1)});
    request(w, block, block.first_step);
  }

  BITROOF_DEVICE void get(const Weight& w, const Block& block, int step, float (&scales)[2]) {
    const int index = step - block.first_step;
    if (index % 4 == 0) {
      pending_.get_scales(w, batch_);
      request(w, block, step + 4);
    }
    for (int i = 0; i < 2; ++i) scales[i] = __shfl_sync(kAllLanes, batch_[i], index, 4);
  }

 private:
  BITROOF_DEVICE void request(const Weight& w, const Block& block, int step) {
    const FactorLayout& factors = block.layout.factors;
    pending_.request_scales(
        w, factors,
        PendingAffines<2>::group_of(w, factors, (step + lane_in_quad()) * kPromotionColumns));
  }

  PendingAffines<2> pending_;
  float batch_[2] = {};
};

// The tensor cores keep only about 13 bits of an FP8 sum, so each stage's is added in f32, with its
// scale if that changes along K. One warpgroup adds while the other multiplies.
template <ByteCodes kCodes, int kTileM>
BITROOF_DEVICE void sum_fp8(const Weight& w, const Block& block,
                            const WeightReader<kCodes, kTileM>& reader, uint32_t tile,
                            Cursor& cursor, float (&sums)[kTileM / 2]) {
  constexpr bool kE5m2 = kCodes == ByteCodes::kE5m2;
  constexpr int kRows = promoted_rows(kTileM);
  const Layout& layout = block.layout;
  HeldStage<kTileM> held(block);
  StageScales stage_scales(w, block, tile);
  uint32_t weights[kUnits][4];
  const auto enter_stage = [&] {
    ptx::barrier_wait(cursor.filled(block.barriers), cursor.lap);
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit)
      reader.read(block.ring + cursor.slot * layout.stage_bytes, unit, weights[unit]);
  };
  enter_stage();
#pragma unroll 1
  for (int step = block.first_step; step < block.end_step; ++step) {
    const uint64_t x = ptx::swizzled_operand(block.ring + cursor.slot * layout.stage_bytes);
    float scales[2] = {1, 1};
#pragma unroll
    for (int first = 0; first < kTileM; first += kRows) {
      float rough[kRows / 2];
      const uint64_t rows = x + first * kBoxBytes / 16;
      ptx::wgmma_fence();
      ptx::wgmma_fp8<kE5m2, false>(rough, weights[0], rows);
#pragma unroll
      for (int unit = 1; unit < kUnits; ++unit)
        ptx::wgmma_fp8<kE5m2, true>(rough, weights[unit], rows + 2 * unit);
      ptx::wgmma_commit();
      if (first == 0 && is_grouped(w)) stage_scales.get(w, block, step, scales);
      ptx::wgmma_wait<0>();
      if (first + kRows == kTileM) {
        held.hold(cursor);
        held.release(layout);
        cursor.advance(layout);
        if (step + 1 < block.end_step) enter_stage();
      }
#pragma unroll
      for (int i = 0; i < kRows / 2; ++i) {
        float& sum = sums[first / 2 + i];
        sum = kept(fmaf(kept(rough[i]), scales[i / 2 % 2], sum));
      }
    }
  }
}

// Adds lora_hidden · lora_upᵀ to the scaled sums. lora_up goes from memory straight to registers.
template <class T, int kTileM>
BITROOF_DEVICE void add_lora(const Matrix& up, const Block& block, Tile tile, Cursor& cursor,
                             float (&sums)[kTileM / 2]) {
  constexpr int kProducts = kBoxBytes / 32;
  const Layout& layout = block.layout;
  const uint32_t* pairs[2];
  for (int i = 0; i < 2; ++i) {
    const int row = min(tile.n + own_row(i), static_cast<int>(up.rows) - 1);
    pairs[i] = static_cast<const uint32_t*>(up.data) + row * up.row_stride / 2 + lane_in_quad();
  }
  const int pairs_left = static_cast<int>(up.cols) / 2 - lane_in_quad();
  HeldStage<kTileM> held(block);
  for (float& sum : sums) ptx::pin(sum);
#pragma unroll 1
  for (int step = 0; step < layout.lora_steps; ++step, cursor.advance(layout)) {
    uint32_t words[kProducts][4];
#pragma unroll
    for (int j = 0; j < 4 * kProducts; ++j) {
      const int pair = 8 * kProducts * step + j / 2 * 4;
      ptx::load_global<1, false, true>(&words[j / 4][j % 4], pairs[j % 2] + pair,
                                       pair < pairs_left);
    }
    const uint64_t hidden = ptx::swizzled_operand(block.ring + cursor.slot * layout.stage_bytes);
    ptx::barrier_wait(cursor.filled(block.barriers), cursor.lap);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kProducts; ++i) ptx::wgmma<T>(sums, words[i], hidden + 2 * i);
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    held.hold(cursor);
    held.release(layout);
  }
  for (float& sum : sums) ptx::pin(sum);
}

// The usual end of a tall tile, in one pass, which keeps all of the processor's units busy.
template <class T, int kTileM, class Sum>
BITROOF_DEVICE void finish_at_once(const Block& block, const TileFactors<kTileM>& factors,
                                   const Sum (&sums)[kTileM / 2], bool is_last) {
  const auto own = factors.of_thread();
  const bool swapped = rows_are_swapped();
  store_through_buffer<kTileM>(block, factors.tile(), InRows::own_pair(), is_last, [&](int eighth) {
    float four[4];
    own.finish(eighth, sums + 4 * eighth, four);
    return uint2{in_order(Pairs<T>::make(four[0], four[2]), swapped),
                 in_order(Pairs<T>::make(four[1], four[3]), swapped)};
  });
  factors.release();
}

// Returns whether the block goes on to another tile.
template <int kTileM, class Sum>
BITROOF_DEVICE bool finish_tile(const Problem& p, const Block& block,
                                const TileFactors<kTileM>& factors, Cursor& cursor,
                                const Sum (&sums)[kTileM / 2], bool is_last) {
  const Layout& layout = block.layout;
  const bool is_bf16 = p.y.dtype == BITROOF_BF16;
  const bool shifts = std::is_integral_v<Sum> && layout.row_sums != nullptr && block.part == 0;
  if constexpr (kTileM >= kTallTile) {
    if (layout.buffered_rows > 0 && layout.lora_steps == 0 && !shifts) {
      if (is_bf16) {
        finish_at_once<Bf16>(block, factors, sums, is_last);
      } else {
        finish_at_once<F16>(block, factors, sums, is_last);
      }
      return !is_last;
    }
  }
  const auto own = factors.of_thread();
  float results[kTileM / 2];
#pragma unroll
  for (int i = 0; i < kTileM / 2; i += 4) {
    // The assembler would otherwise load all the scales first, and spill.
    if (kTileM >= kTallTile && i > 0 && i % 32 == 0) ptx::sync_warpgroup(block.warp / 4);
    own.finish(i / 4, sums + i, results + i);
  }
  if (shifts) factors.add_shifts(results);
  const Tile tile = factors.tile();
  factors.release();
  if constexpr (kTileM >= kTallTile) {
    if (layout.lora_steps > 0 && is_bf16)
      add_lora<Bf16, kTileM>(p.lora_up, block, tile, cursor, results);
    if (layout.lora_steps > 0 && !is_bf16)
      add_lora<F16, kTileM>(p.lora_up, block, tile, cursor, results);
  }
  return store_tile<Finished, kTileM>(p, block, tile, {}, results, is_last);
}

template <ByteCodes kCodes, int kTileM>
BITROOF_DEVICE void multiply_tiles(const Problem& p, const Block& block) {
  const Layout& layout = block.layout;
  WeightReader<kCodes, kTileM> reader(layout);
  const TileFactors<kTileM> factors(block);
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  reader.prepare(p, block.table, block.threads);
  if constexpr (traits_of(kCodes).table_bytes > 0) ptx::sync_first(block.threads);

  Cursor cursor;
#pragma unroll 1
  for (uint32_t index = block.first_tile, lap = 0;; lap ^= 1) {
    std::conditional_t<is_fp8(kCodes), float, int> sums[kTileM / 2] = {};
    if constexpr (is_fp8(kCodes)) {
      sum_fp8(p.w, block, reader, index, cursor, sums);
    } else {
      sum_integers(block, reader, cursor, sums);
    }
    factors.wait(lap);
    index += layout.clusters;
    if (!finish_tile(p, block, factors, cursor, sums, index >= layout.m_tiles * layout.n_tiles))
      return;
  }
}

template <ByteCodes kCodes, int kTileM>
__global__ void __launch_bounds__(variant_of(kCodes, kTileM).max_threads(), 1)
    bytes_kernel(const __grid_constant__ Problem p, const __grid_constant__ Layout layout,
                 const __grid_constant__ Maps maps) {
  run_block<kCodes, kTileM>(
      layout, maps, [&](const Block& block) { multiply_tiles<kCodes, kTileM>(p, block); },
      [&](const Block& block) { TileFactors<kTileM>(block).fetch_all(p); });
}

}  // namespace

Entry& find_entry(ByteCodes codes, int tile_m) {
  return select_tile<kByteCodeCount>(
      static_cast<size_t>(codes), tile_m,
      []<class Line, class Height>(Line /*line*/, Height /*height*/) -> Entry* {
        constexpr auto kCodes = static_cast<ByteCodes>(Line::value);
        if constexpr (has_tile(kCodes, Height::value)) {
          return &entry_of<bytes_kernel<kCodes, Height::value>>();
        } else {
          return nullptr;
        }
      });
}

}  // namespace bitroof::cuda::wgmma
