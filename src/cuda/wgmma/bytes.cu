// The Hopper kernel for quantized activations: as kernel.cuh, with 8-bit operands.
#include "cuda/decoders/to_bytes.cuh"
#include "cuda/wgmma/epilogue.cuh"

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
                                 Cursor& cursor, float (&sums)[kTileM / 2]) {
  const Layout& layout = block.layout;
  int exact[kTileM / 2] = {};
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
      for (int i = 0; i < 2; ++i) ptx::wgmma_int8(exact, weights[i], x + 2 * (unit + i));
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      if (unit == 0) held.release(layout);
    }
    held.hold(cursor);
    cursor.advance(layout);
  }
  ptx::wgmma_wait<0>();
  held.release(layout);
#pragma unroll
  for (int i = 0; i < kTileM / 2; ++i) sums[i] = static_cast<float>(kept(exact[i]));
}

// The scales of the thread's two rows for each stage. The four lanes of a quad load and convert
// four stages at a time, one batch ahead, and pass them round.
class StageScales {
 public:
  BITROOF_DEVICE StageScales(const Weight& w, const Block& block, const uint32_t (&rows)[2])
      : pending_(block.layout.factors, rows) {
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

  // For a weight with one scale a row.
  BITROOF_DEVICE void get_only(const Weight& w, float (&scales)[2]) const {
    pending_.get_scales(w, scales);
  }

 private:
  BITROOF_DEVICE void request(const Weight& w, const Block& block, int step) {
    const FactorLayout& factors = block.layout.factors;
    pending_.request_scales(
        w, factors, pending_.group_of(w, factors, (step + lane_in_quad()) * kPromotionColumns));
  }

  PendingAffines<2> pending_;
  float batch_[2] = {};
};

// The tensor cores keep only about 13 bits of an FP8 sum, so each stage's is added in f32, with its
// scale if that changes along K. One warpgroup adds while the other multiplies.
template <ByteCodes kCodes, int kTileM>
BITROOF_DEVICE void sum_fp8(const Weight& w, const Block& block,
                            const WeightReader<kCodes, kTileM>& reader, StageScales& stage_scales,
                            Cursor& cursor, float (&sums)[kTileM / 2]) {
  constexpr bool kE5m2 = kCodes == ByteCodes::kE5m2;
  constexpr int kRows = promoted_rows(kTileM);
  const Layout& layout = block.layout;
  HeldStage<kTileM> held(block);
  uint32_t weights[kUnits][4];
  const auto enter_stage = [&] {
    ptx::barrier_wait(cursor.filled(block.barriers), cursor.lap);
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit)
      reader.read(block.ring + cursor.slot * layout.stage_bytes, unit, weights[unit]);
  };
#pragma unroll
  for (float& sum : sums) sum = 0;
  enter_stage();
#pragma unroll 1
  for (int step = block.first_step; step < block.end_step; ++step) {
    const uint64_t x = ptx::swizzled_operand(block.ring + cursor.slot * layout.stage_bytes);
    float scales[2] = {1, 1};
#pragma unroll
    for (int first = 0; first < kTileM; first += kRows) {
      float rough[kRows / 2];
      const uint64_t rows = x + first * kBoxBytes / 16;
      if (layout.pingpong) asm volatile("bar.sync %0, 256;" ::"r"(8 + block.warp / 4) : "memory");
      ptx::wgmma_fence();
      ptx::wgmma_fp8<kE5m2, false>(rough, weights[0], rows);
#pragma unroll
      for (int unit = 1; unit < kUnits; ++unit)
        ptx::wgmma_fp8<kE5m2, true>(rough, weights[unit], rows + 2 * unit);
      ptx::wgmma_commit();
      if (layout.pingpong) asm volatile("bar.arrive %0, 256;" ::"r"(9 - block.warp / 4) : "memory");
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

// A warpgroup's copy of x_scale for its tile, and behind that of the row sums.
template <int kTileM, bool kHasRowSums>
class InputFactors {
 public:
  BITROOF_DEVICE explicit InputFactors(const Block& block)
      : group_(block.warp / 4),
        address_(block.table + block.layout.row_factor_offset +
                 group_ * block.layout.row_factor_bytes) {}

  BITROOF_DEVICE void request(const Problem& p, const Layout& layout, Tile tile) const {
#pragma unroll
    for (int first = 0; first < kTileM; first += kGroupThreads) {
      const int row = min(first + static_cast<int>(threadIdx.x % kGroupThreads), kTileM - 1);
      const int m = tile.m + min(row, tile.rows_m - 1);
      ptx::copy_async<4>(address_ + 4 * row,
                         static_cast<const float*>(p.x_scale.data) + m * p.x_scale.stride, 4);
      if (kHasRowSums && layout.row_sums != nullptr)
        ptx::copy_async<4>(address_ + 4 * (kTileM + row), layout.row_sums + m, 4);
    }
    ptx::commit_copies();
  }

  BITROOF_DEVICE void wait() const {
    ptx::wait_for_copies<0>();
    ptx::sync_warpgroup(group_);
  }

  // Calls update(sum, factor, which of the thread's rows of W) for every sum.
  template <class Update>
  BITROOF_DEVICE void apply(bool row_sums, float (&sums)[kTileM / 2], Update update) const {
    const uint32_t own = address_ + (row_sums ? 4 * kTileM : 0) + 8 * lane_in_quad();
#pragma unroll
    for (int eighth = 0; eighth < kTileM / 8; ++eighth) {
      const auto factors = ptx::shared_at<float2>(own + 32 * eighth);
#pragma unroll
      for (int j = 0; j < 4; ++j)
        update(sums[4 * eighth + j], j % 2 == 0 ? factors.x : factors.y, j / 2);
    }
  }

 private:
  int group_;
  uint32_t address_;
};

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

template <ByteCodes kCodes, int kTileM>
BITROOF_DEVICE void multiply_tiles(const Problem& p, const Block& block) {
  const Layout& layout = block.layout;
  const Weight& w = p.w;
  WeightReader<kCodes, kTileM> reader(layout);
  const InputFactors<kTileM, !is_fp8(kCodes)> input_factors(block);
  Tile tile = tile_at(block.first_tile, layout);
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  reader.prepare(p, block.table, block.threads);
  if constexpr (traits_of(kCodes).table_bytes > 0) ptx::sync_first(block.threads);

  if (is_fp8(kCodes) && layout.pingpong && block.warp >= 4)
    asm volatile("bar.arrive 8, 256;" ::: "memory");
  Cursor cursor;
#pragma unroll 1
  for (uint32_t index = block.first_tile;; tile = tile_at(index, layout)) {
    uint32_t rows[2];
    for (int i = 0; i < 2; ++i) rows[i] = min(tile.n + own_row(i), static_cast<int>(w.n) - 1);
    PendingBias<2> bias;
    if (block.part == 0) bias.request(p, rows);
    input_factors.request(p, layout, tile);

    float sums[kTileM / 2];
    float scales[2] = {1, 1};
    if constexpr (is_fp8(kCodes)) {
      StageScales stage_scales(w, block, rows);
      sum_fp8(w, block, reader, stage_scales, cursor, sums);
      if (!is_grouped(w)) stage_scales.get_only(w, scales);
      input_factors.wait();
    } else {
      PendingAffines<2> pending(layout.factors, rows);
      pending.request(w, layout.factors, 0);
      sum_integers(block, reader, cursor, sums);
      Affine affines[2];
      pending.get(w, affines);
      for (int i = 0; i < 2; ++i) scales[i] = affines[i].scale * reader.step;
      input_factors.wait();
      if (layout.row_sums != nullptr && block.part == 0) {
        for (Affine& affine : affines) affine.shift += affine.scale * level_offset(w);
        input_factors.apply(true, sums, [&](float& sum, float row_sum, int i) {
          sum = sum * scales[i] + row_sum * affines[i].shift;
        });
        scales[0] = scales[1] = 1;
      }
    }
    const float biases[2] = {bias.get(p, 0), bias.get(p, 1)};
    input_factors.apply(false, sums, [&](float& sum, float x_scale, int i) {
      sum = sum * scales[i] * x_scale + biases[i];
    });
    if constexpr (kTileM >= kTallTile) {
      if (layout.lora_steps > 0) {
        for (float& sum : sums) ptx::pin(sum);
        if (p.y.dtype == BITROOF_BF16) {
          add_lora<Bf16, kTileM>(p.lora_up, block, tile, cursor, sums);
        } else {
          add_lora<F16, kTileM>(p.lora_up, block, tile, cursor, sums);
        }
      }
    }
    // The next tile's factors must not arrive before all have read these.
    if (layout.buffered_rows == 0) input_factors.wait();
    index += layout.clusters;
    const bool is_last = index >= layout.m_tiles * layout.n_tiles;
    if (!store_tile<Finished, kTileM>(p, block, tile, {}, sums, is_last)) return;
  }
}

template <ByteCodes kCodes, int kTileM>
__global__ void __launch_bounds__(variant_of(kCodes, kTileM).max_threads(), 1)
    bytes_kernel(const __grid_constant__ Problem p, const __grid_constant__ Layout layout,
                 const __grid_constant__ Maps maps) {
  run_block<kCodes, kTileM>(layout, maps,
                            [&](const Block& block) { multiply_tiles<kCodes, kTileM>(p, block); });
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
