// A few rows of x: W streams from memory once, and its values never leave the registers.
//
// Each run of codes adds scale · Σ value·x + shift · Σ x to a row's sum, lane by lane.
#pragma once

#include "cpu/kernels/affines.h"
#include "cpu/kernels/codecs.h"

namespace bitroof::cpu::BITROOF_ISA::few_rows {

using Layout = FewRowsLayout;

// Some rows of W, and up to kTileM rows of x.
struct Batch {
  const Weight& w;
  const CodeTable& table;
  const Layout& layout;
  int64_t n, rows;
  const float* scales;  // [row][group]
  const float* shifts;  // the same, or null
  const float* x;       // [block][m][kBlock]
  const float* x_sums;  // [run][m][kLanes]
  float* out;           // [m][kMostBatchRows]
};

// Rows [first, first + kN) of the batch, by kM rows of x.
template <class Codec, int kM, int kN>
BITROOF_INLINE void multiply_strip(const Batch& batch, const Codec& codec, int64_t first) {
  constexpr int64_t kBlockBytes = kBlock / 8 * Codec::kBits;
  constexpr int64_t kStripBytes = kN * kBlockBytes;
  // Enough independent sums to hide the latency of a multiply-add.
  constexpr int kChains = kM * kN < 8 && kRegisters > 16 ? 2 : 1;
  const Weight& w = batch.w;
  const Layout& layout = batch.layout;
  const int64_t row_bytes = w.row_stride_bits / 8;
  const int64_t whole_blocks = w.k / kBlock;
  const int64_t groups = w.scale.values.cols;

  std::array<const uint8_t*, kN> codes;
  std::array<std::array<uint8_t, kBlockBytes>, kN> tails;
  BITROOF_UNROLL
  for (int n = 0; n < kN; ++n) {
    const int64_t row = batch.n + std::min(first + n, batch.rows - 1);
    codes[n] = static_cast<const uint8_t*>(w.codes) + row * row_bytes;
    if (whole_blocks < layout.blocks) {
      copy_codes(w, row, whole_blocks * kBlock, w.k % kBlock, tails[n].data(), kBlockBytes);
    }
  }
  // Several short rows at once defeat the hardware's prefetcher, so fetch later rows in order.
  const uint8_t* strip = codes[0];
  int64_t ahead = std::max<int64_t>(kN * row_bytes, 4096);

  std::array<std::array<Floats, kM>, kN> totals{};
  const float* x = batch.x;
  for (int64_t run = 0, block = 0; run < layout.runs; ++run) {
    std::array<std::array<std::array<Floats, kChains>, kM>, kN> sums{};
    const int64_t end = std::min(block + layout.run_blocks, layout.blocks);
    for (; block < end; ++block, x += kM * kBlock, ahead += kStripBytes) {
      if (block == whole_blocks) [[unlikely]] {
        BITROOF_UNROLL
        for (int n = 0; n < kN; ++n) codes[n] = tails[n].data();
      }
      BITROOF_UNROLL
      for (int64_t line = 0; line < kStripBytes; line += 64) prefetch(strip, ahead + line);
      BITROOF_UNROLL
      for (int n = 0; n < kN; ++n) {
        const Block values = codec.decode(codes[n]);
        codes[n] += kBlockBytes;
        BITROOF_UNROLL
        for (int64_t v = 0; v < kBlockVectors; ++v) {
          BITROOF_UNROLL
          for (int64_t m = 0; m < kM; ++m) {
            Floats& sum = sums[n][m][v % kChains];
            sum = mul_add(values[v], load_f32(x + m * kBlock + v * kLanes), sum);
          }
        }
      }
    }
    const int64_t group = first * groups + std::min(run, groups - 1);
    BITROOF_UNROLL
    for (int64_t n = 0; n < kN; ++n) {
      const Floats scale = splat(batch.scales[group + n * groups]);
      BITROOF_UNROLL
      for (int m = 0; m < kM; ++m) {
        const Floats sum = kChains == 1 ? sums[n][m][0] : sums[n][m][0] + sums[n][m][kChains - 1];
        totals[n][m] = mul_add(sum, scale, totals[n][m]);
      }
    }
    if (batch.shifts == nullptr) continue;
    BITROOF_UNROLL
    for (int64_t n = 0; n < kN; ++n) {
      const Floats shift = splat(batch.shifts[group + n * groups]);
      BITROOF_UNROLL
      for (int m = 0; m < kM; ++m) {
        totals[n][m] =
            mul_add(load_f32(batch.x_sums + (run * kM + m) * kLanes), shift, totals[n][m]);
      }
    }
  }
  BITROOF_UNROLL
  for (int n = 0; n < kN; ++n) {
    BITROOF_UNROLL
    for (int m = 0; m < kM; ++m) {
      batch.out[m * Layout::kMostBatchRows + first + n] = sum_lanes(totals[n][m]) * Codec::kGain;
    }
  }
}

template <class Codec, int kM>
void multiply_batch(const Batch& batch) {
  constexpr int kN = kM <= kRegisters / 16 ? 4 : 2;
  const Codec codec(batch.table);
  for (int64_t first = 0; first < batch.rows; first += kN) {
    multiply_strip<Codec, kM, kN>(batch, codec, first);
  }
}

// Writes rows [first, first + rows) of x as a Batch wants them, and their sums if they are needed.
inline void stage_x(const Problem& problem, const Layout& layout, CodecKind kind, int64_t first,
                    int64_t rows, float gain, float* x, float* x_sums) {
  constexpr int64_t kPiece = 512;
  Buffer<kPiece> piece;
  for (int64_t m = 0; m < rows; ++m) {
    for (int64_t k = 0; k < problem.w.k; k += kPiece) {
      const int64_t count = std::min(kPiece, problem.w.k - k);
      load_slots(problem.x, kind, first + m, k, count, piece.data());
      for (int64_t i = 0; i < count; i += kBlock) {
        std::memcpy(x + (k + i) * rows + m * kBlock, &piece[i], kBlock * sizeof(float));
      }
    }
    for (int64_t run = 0, block = 0; has_shift(problem.w) && run < layout.runs; ++run) {
      Floats sum{};
      for (; block < std::min((run + 1) * layout.run_blocks, layout.blocks); ++block) {
        for (int64_t v = 0; v < kBlockVectors; ++v) {
          sum = sum + load_f32(x + (block * rows + m) * kBlock + v * kLanes);
        }
      }
      store_f32(x_sums + (run * rows + m) * kLanes, sum * splat(1 / gain));
    }
  }
}

inline Status run(const Problem& problem, const Schedule& schedule, const Device& /*device*/,
                  const Context& context) {
  const Weight& w = problem.w;
  const int64_t rows = problem.x.rows;
  const Layout layout(w, rows, kLanes);
  // Around their middle, unsigned codes and their shift do not cancel each other's leading digits.
  const bool centered = has_shift(w) && w.code_type == BITROOF_CODE_UNSIGNED && w.bits <= 4;
  const float center = centered ? static_cast<float>(1 << (w.bits - 1)) : 0.0F;
  const CodeTable table(w, center);

  std::array<void (*)(const Batch&), Layout::kTileM> multiply{};
  float gain = 1;
  with_codec(table.kind, [&]<class Codec>(std::type_identity<Codec>) {
    if constexpr (Codec::kOverreach == 0) {
      multiply = {multiply_batch<Codec, 1>, multiply_batch<Codec, 2>, multiply_batch<Codec, 3>,
                  multiply_batch<Codec, 4>};
      gain = Codec::kGain;
    }
  });

  auto* scratch = static_cast<float*>(context.scratch);
  const auto x_at = [&](int64_t m) { return scratch + m * layout.blocks * kBlock; };
  const auto sums_at = [&](int64_t m) { return x_at(rows) + m * layout.runs * kLanes; };
  for (int64_t m = 0; m < rows; m += Layout::kTileM) {
    stage_x(problem, layout, table.kind, m, std::min(Layout::kTileM, rows - m), gain, x_at(m),
            sums_at(m));
  }

  const int64_t tasks = ceil_div(w.n, schedule.tile_n);
  run_tasks(context, schedule.split, tasks, [&](int64_t task, int64_t worker) {
    float* scales = scratch + layout.shared_floats + worker * layout.worker_floats;
    float* shifts = has_shift(w) ? scales + layout.worker_floats / 2 : nullptr;
    const int64_t groups = w.scale.values.cols;
    const int64_t end = std::min(w.n, (task + 1) * schedule.tile_n);
    Buffer<Layout::kTileM * Layout::kMostBatchRows> out;
    for (int64_t n = task * schedule.tile_n; n < end; n += layout.batch_rows) {
      const int64_t count = std::min(layout.batch_rows, end - n);
      load_affines(w, {n, count, 0, groups}, scales, shifts);
      for (int64_t i = 0; centered && i < count * groups; ++i) shifts[i] += center * scales[i];
      for (int64_t i = count * groups; i < round_up(count, Layout::kTileN) * groups; ++i) {
        scales[i] = 0;
        if (shifts != nullptr) shifts[i] = 0;
      }
      for (int64_t m = 0; m < rows; m += Layout::kTileM) {
        const int64_t tile_rows = std::min(Layout::kTileM, rows - m);
        multiply[tile_rows - 1](
            {w, table, layout, n, count, scales, shifts, x_at(m), sums_at(m), out.data()});
        for (int64_t i = 0; i < tile_rows; ++i) {
          store_outputs(problem, m + i, n, count, &out[i * Layout::kMostBatchRows]);
        }
      }
    }
  });
  return BITROOF_OK;
}

}  // namespace bitroof::cpu::BITROOF_ISA::few_rows
