// A few rows of x: W streams from memory once, and its values never leave the registers.
//
// Each run of codes adds scale · Σ value·x + shift · Σ x to a row's sum, lane by lane.
#pragma once

#include "cpu/kernels/general.h"

namespace bitroof::cpu::BITROOF_ISA::few_rows {

using Layout = FewRowsLayout;

// Some rows of W, and up to kTileM rows of x.
struct Batch {
  const Weight& w;
  const CodeTable& table;
  const Layout& layout;
  int64_t n, rows;
  const float* scales;  // [row][group]
  const float* shifts;  // the same
  const float* x;       // [block][m][kBlock]
  const float* x_sums;  // [run][m][kLanes], or null if W has no shift
  float* out;           // [m][kMostBatchRows]
};

template <int kN, int kM>
using Sums = std::array<std::array<Floats, kM>, kN>;

// sums[n][m] += factors[n · pitch] · term(n, m)
template <int kN, int kM, class Term>
BITROOF_INLINE void add_scaled(Sums<kN, kM>& sums, const float* factors, int64_t pitch,
                               const Term& term) {
  BITROOF_UNROLL
  for (int n = 0; n < kN; ++n) {
    const Floats factor = splat(factors[n * pitch]);
    BITROOF_UNROLL
    for (int m = 0; m < kM; ++m) sums[n][m] = mul_add(term(n, m), factor, sums[n][m]);
  }
}

// The end of a row is read from a copy if it is ragged, or if a codec would leave the buffer.
using Tail = std::array<uint8_t, 2 * kBlock + 16>;

// Rows [first, first + kN) of the batch, by kM rows of x.
template <class Codec, int kM, int kN>
BITROOF_INLINE void multiply_strip(const Batch& batch, const Codec& codec, int64_t first) {
  // Enough independent sums to hide the latency of a multiply-add.
  constexpr int kChains = kM == 1 ? 2 : 1;
  const Weight& w = batch.w;
  const int64_t block_bytes = codec.block_bytes();
  const int64_t row_bytes = w.row_stride_bits / 8;
  const int64_t last = batch.n + std::min(first + kN, batch.rows) - 1;
  const bool overruns =
      last * row_bytes + w.k / kBlock * block_bytes + Codec::kOverreach > w.code_bytes;
  const int64_t in_place = std::max<int64_t>(w.k / kBlock - (overruns ? 1 : 0), 0);

  std::array<const uint8_t*, kN> codes;
  std::array<Tail, kN> tails;
  BITROOF_UNROLL
  for (int n = 0; n < kN; ++n) {
    const int64_t row = std::min(batch.n + first + n, last);
    codes[n] = static_cast<const uint8_t*>(w.codes) + row * row_bytes;
    if (in_place == batch.layout.blocks) continue;
    copy_codes(w, row, in_place * kBlock, w.k - in_place * kBlock, tails[n].data(), sizeof(Tail));
  }
  // Several short rows at once defeat the hardware's prefetcher, so fetch later rows in order.
  const uint8_t* strip = codes[0];
  int64_t ahead = std::max<int64_t>(kN * row_bytes, 4096);

  const int64_t groups = w.scale.values.cols;
  const int64_t group_step = groups > 1 ? 1 : 0;
  const float* scales = batch.scales + first * groups;
  const float* shifts = batch.shifts + first * groups;
  const float* x = batch.x;
  const float* x_sums = batch.x_sums;
  const float* x_tail = x + in_place * kM * kBlock;
  const float* x_end = x + batch.layout.blocks * kM * kBlock;
  const int64_t run_floats = batch.layout.run_blocks * kM * kBlock;
  int64_t offset = 0;
  Sums<kN, kM> totals{};
  do {
    std::array<Sums<kN, kM>, kChains> sums{};
    const float* run_end = x + std::min(run_floats, x_end - x);
    do {
      if (x == x_tail) [[unlikely]] {
        BITROOF_UNROLL
        for (int n = 0; n < kN; ++n) codes[n] = tails[n].data();
        offset = 0;
      }
      prefetch(strip, ahead);
      if (kN * block_bytes > 64) prefetch(strip, ahead + 64);
      BITROOF_UNROLL
      for (int n = 0; n < kN; ++n) {
        const Block values = codec.decode(codes[n] + offset);
        BITROOF_UNROLL
        for (int64_t v = 0; v < kBlockVectors; ++v) {
          BITROOF_UNROLL
          for (int64_t m = 0; m < kM; ++m) {
            Floats& sum = sums[v % kChains][n][m];
            sum = mul_add(values[v], load_f32(x + m * kBlock + v * kLanes), sum);
          }
        }
      }
      ahead += kN * block_bytes;
      offset += block_bytes;
      x += kM * kBlock;
    } while (x != run_end);
    add_scaled<kN, kM>(totals, scales, groups, [&](int n, int m) {
      return kChains == 1 ? sums[0][n][m] : sums[0][n][m] + sums[kChains - 1][n][m];
    });
    scales += group_step;
    if (x_sums == nullptr) continue;
    add_scaled<kN, kM>(totals, shifts, groups,
                       [&](int /*n*/, int64_t m) { return load_f32(x_sums + m * kLanes); });
    shifts += group_step;
    x_sums += int64_t{kM} * kLanes;
  } while (x != x_end);

  BITROOF_UNROLL
  for (int n = 0; n < kN; ++n) {
    BITROOF_UNROLL
    for (int m = 0; m < kM; ++m) {
      batch.out[m * Layout::kMostBatchRows + first + n] =
          sum_lanes(totals[n][m] * load_f32(Codec::kGains.data()));
    }
  }
}

template <class Codec, int kM>
void multiply_batch(const Batch& batch) {
  constexpr int kN = kM <= kRegisters / 8 ? 4 : 2;
  const Codec codec(batch.table);
  for (int64_t first = 0; first < batch.rows; first += kN) {
    multiply_strip<Codec, kM, kN>(batch, codec, first);
  }
}

// What the kernel needs of one codec.
struct Variant {
  std::array<void (*)(const Batch&), Layout::kTileM> multiply;
  void (*into_slots)(float*, int64_t);
  Gains gains;
};

template <class Codec>
inline constexpr Variant kVariant{{multiply_batch<Codec, 1>, multiply_batch<Codec, 2>,
                                   multiply_batch<Codec, 3>, multiply_batch<Codec, 4>},
                                  reorder<Codec, Into::kSlots>,
                                  Codec::kGains};

// Writes rows [first, first + rows) of x as a Batch wants them, and their sums if they are needed.
inline void stage_x(const Problem& problem, const Layout& layout, const Variant& variant,
                    int64_t first, int64_t rows, float* x, float* x_sums) {
  constexpr int64_t kPiece = 512;
  Buffer<kPiece> piece;
  Gains inverse;
  for (int lane = 0; lane < kLanes; ++lane) inverse[lane] = 1 / variant.gains[lane];
  for (int64_t m = 0; m < rows; ++m) {
    for (int64_t k = 0; k < problem.w.k; k += kPiece) {
      const int64_t count = std::min(kPiece, problem.w.k - k);
      load_blocks(problem.x, first + m, k, count, piece.data());
      variant.into_slots(piece.data(), count);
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
      store_f32(x_sums + (run * rows + m) * kLanes, sum * load_f32(inverse.data()));
    }
  }
}

// Unsigned codes and their shift cancel each other's leading digits. A 16-bit output cannot show
// that; for an f32 output the codes are taken from their middle, and the shift moved to match.
inline float center_of_codes(const Problem& problem) {
  const Weight& w = problem.w;
  const bool centered = problem.y.dtype == BITROOF_F32 && has_shift(w) &&
                        w.code_type == BITROOF_CODE_UNSIGNED && w.bits <= 4;
  return centered ? static_cast<float>(1 << (w.bits - 1)) : 0.0F;
}

template <class Masked = MaskedNibbles>
const Variant& choose_variant(const Weight& w, CodecKind kind, float center) {
  if constexpr (!std::is_void_v<Masked>) {
    if (w.code_type == BITROOF_CODE_UNSIGNED && w.bits == 4 && center == 0) return kVariant<Masked>;
  }
  const Variant* variant = nullptr;
  with_codec(kind, [&]<class Codec>(std::type_identity<Codec>) { variant = &kVariant<Codec>; });
  return *variant;
}

inline Status run(const Problem& problem, const Schedule& schedule, const Device& device,
                  const Context& context) {
  const Weight& w = problem.w;
  const int64_t rows = problem.x.rows;
  const Layout layout(w, rows, kLanes);
  const float center = center_of_codes(problem);
  const CodeTable table(w, problem.x, center);
  const Variant& variant = choose_variant(w, table.kind, center);

  auto* scratch = static_cast<float*>(context.scratch);
  const auto x_at = [&](int64_t m) { return scratch + m * layout.blocks * kBlock; };
  const auto sums_at = [&](int64_t m) {
    return has_shift(w) ? x_at(rows) + m * layout.runs * kLanes : nullptr;
  };
  for (int64_t m = 0; m < rows; m += Layout::kTileM) {
    stage_x(problem, layout, variant, m, std::min(Layout::kTileM, rows - m), x_at(m), sums_at(m));
  }
  if (general::has_huge_values(scratch, layout.x_floats)) {
    return general::run(problem, schedule, device, context);
  }

  const int64_t tasks = ceil_div(w.n, schedule.tile_n);
  run_tasks(context, schedule.split, tasks, [&](int64_t task, int64_t worker) {
    float* scales = scratch + layout.shared_floats + worker * layout.worker_floats;
    float* shifts = scales + layout.worker_floats / 2;
    const int64_t groups = w.scale.values.cols;
    const int64_t end = std::min(w.n, (task + 1) * schedule.tile_n);
    Buffer<Layout::kTileM * Layout::kMostBatchRows> out;
    for (int64_t n = task * schedule.tile_n; n < end; n += layout.batch_rows) {
      const int64_t count = std::min(layout.batch_rows, end - n);
      load_affines(w, table.step, {n, count, 0, groups}, scales, shifts);
      for (int64_t i = 0; center != 0 && i < count * groups; ++i) shifts[i] += center * scales[i];
      for (int64_t i = count * groups; i < round_up(count, Layout::kTileN) * groups; ++i) {
        scales[i] = shifts[i] = 0;
      }
      for (int64_t m = 0; m < rows; m += Layout::kTileM) {
        const int64_t tile_rows = std::min(Layout::kTileM, rows - m);
        variant.multiply[tile_rows - 1](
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
