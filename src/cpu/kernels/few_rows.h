// A few rows of x: W streams from memory once, and its values never leave the registers.
//
// Each run of codes adds scale · Σ value·x + shift · Σ x to a row's sum, lane by lane.
#pragma once

#include "cpu/kernels/general.h"
#include "cpu/kernels/streaming.h"

namespace bitroof::cpu::BITROOF_ISA::few_rows {

using Layout = FewRowsLayout;

// What every batch of a call needs.
struct Call {
  // For the tile of x from row m on: [block][m][kBlock], and its sums as [run][m][kLanes].
  float* inputs(int64_t m) const { return scratch + m * layout.row_floats; }
  float* x_sums(int64_t m) const {
    return has_shift(w) ? scratch + layout.x_floats + m * layout.runs * kLanes : nullptr;
  }

  const Weight& w;
  const CodeTable& table;
  const Layout& layout;
  float* scratch;
  mutable std::atomic<bool> failed = false;
};

// sums[n][m] += factors[n · pitch] · term(n, m)
template <int kN, int kM, class Term>
BITROOF_INLINE void add_scaled(Sums<Floats, kN, kM>& sums, const float* factors, int64_t pitch,
                               const Term& term) {
  BITROOF_UNROLL
  for (int n = 0; n < kN; ++n) {
    const Floats factor = splat(factors[n * pitch]);
    BITROOF_UNROLL
    for (int m = 0; m < kM; ++m) sums[n][m] = mul_add(term(n, m), factor, sums[n][m]);
  }
}

// A strip of kN rows of W, by kM rows of x.
template <class Codec, int kM, int kN>
BITROOF_INLINE void multiply_strip(const Call& call, const Batch& batch, const Codec codec,
                                   Strip strip) {
  // Enough independent sums to hide the latency of a multiply-add.
  constexpr int kChains = kM == 1 && kBlockVectors > 2 ? 2 : 1;
  using Reader = StripReader<kN, Codec::kBlocks * kBlock, Codec::kOverreach>;
  const Weight& w = call.w;
  typename Reader::Tails tails;
  Reader reader(w, batch, strip, Codec::kBlocks * codec.block_bytes(), tails);
  const int64_t groups = w.scale.values.cols;
  const int64_t group_step = groups > 1 ? 1 : 0;
  const int64_t first = first_slot(batch, strip);
  const int64_t pitch = batch.depth * groups;
  const float* scales = batch.scales + first * groups;
  const float* shifts = batch.shifts + first * groups;
  const float* x = call.inputs(batch.m);
  const float* x_sums = call.x_sums(batch.m);
  const float* x_end = x + call.layout.units * kM * kBlock;
  const int64_t run_floats = call.layout.run_units * kM * kBlock;
  Sums<Floats, kN, kM> totals{};
  do {
    std::array<Sums<Floats, kN, kM>, kChains> sums{};
    const float* run_end = x + std::min(run_floats, x_end - x);
    do {
      reader.begin_unit();
      BITROOF_UNROLL
      for (int n = 0; n < kN; ++n) {
        const auto values = codec.decode(reader.unit(n));
        BITROOF_UNROLL
        for (int64_t v = 0; v < Codec::kBlocks * kBlockVectors; ++v) {
          const float* inputs = x + v / kBlockVectors * kM * kBlock + v % kBlockVectors * kLanes;
          BITROOF_UNROLL
          for (int64_t m = 0; m < kM; ++m) {
            Floats& sum = sums[v % kChains][n][m];
            sum = pinned(mul_add(values[v], load_f32(inputs + m * kBlock), sum));
          }
        }
      }
      reader.end_unit();
      x += Codec::kBlocks * kM * kBlock;
    } while (x != run_end);
    add_scaled<kN, kM>(totals, scales, pitch, [&](int n, int m) {
      return kChains == 1 ? sums[0][n][m] : sums[0][n][m] + sums[kChains - 1][n][m];
    });
    scales += group_step;
    if (x_sums == nullptr) continue;
    add_scaled<kN, kM>(totals, shifts, pitch,
                       [&](int /*n*/, int64_t m) { return load_f32(x_sums + m * kLanes); });
    shifts += group_step;
    x_sums += int64_t{kM} * kLanes;
  } while (x != x_end);
  if (has_failed(codec)) call.failed = true;

  for_each_sum<kN, kM>([&](int n, int m) {
    batch.out[m * Layout::kMostBatchRows + first + n * batch.depth] =
        sum_lanes(totals[n][m] * load_f32(Codec::kGains.data()));
  });
}

template <class Codec, int kM>
void multiply_batch(const Call& call, const Batch& batch) {
  constexpr int kN = kM <= kRegisters / 8 ? 4 : 2;
  const Codec codec(call.table);
  for_each_strip<kN>(
      batch, [&](Strip strip) { multiply_strip<Codec, kM, kN>(call, batch, codec, strip); });
}

// What the kernel needs of one codec.
struct Variant {
  std::array<void (*)(const Call&, const Batch&), Layout::kTileM> multiply;
  void (*into_slots)(float*, int64_t);
  Gains gains;
};

template <class Codec>
inline constexpr Variant kVariant{{multiply_batch<Codec, 1>, multiply_batch<Codec, 2>,
                                   multiply_batch<Codec, 3>, multiply_batch<Codec, 4>},
                                  reorder<Codec, Into::kSlots>,
                                  Codec::kGains};

// Writes the tile of x from row `first` on as a Batch wants it, and its sums if they are needed.
// Returns false if x is too large.
inline bool stage_x(const Call& call, const Variant& variant, const Matrix& source, int64_t first) {
  constexpr int64_t kPiece = 512;
  const Layout& layout = call.layout;
  const int64_t rows = std::min(Layout::kTileM, source.rows - first);
  float* x = call.inputs(first);
  float* x_sums = call.x_sums(first);
  Buffer<kPiece> piece;
  const Floats inverse = splat(1 / call.table.input_gain()) / load_f32(variant.gains.data());
  for (int64_t m = 0; m < rows; ++m) {
    for (int64_t k = 0; k < source.cols; k += kPiece) {
      const int64_t count = std::min(kPiece, source.cols - k);
      load_blocks(source, first + m, k, count, piece.data());
      if (!general::amplify(call.table, piece.data(), count)) return false;
      variant.into_slots(piece.data(), count);
      for (int64_t i = 0; i < count; i += kBlock) {
        std::memcpy(x + (k + i) * rows + m * kBlock, &piece[i], kBlock * sizeof(float));
      }
    }
    for (int64_t run = 0, block = 0; x_sums != nullptr && run < layout.runs; ++run) {
      Floats sum{};
      for (; block < std::min((run + 1) * layout.run_units, layout.units); ++block) {
        for (int64_t v = 0; v < kBlockVectors; ++v) {
          sum = mul_add(load_f32(x + (block * rows + m) * kBlock + v * kLanes), inverse, sum);
        }
      }
      store_f32(x_sums + (run * rows + m) * kLanes, sum);
    }
  }
  return true;
}

// Unsigned codes and their shift cancel each other's leading digits. A 16-bit output cannot show
// that; for an f32 output the codes are taken from their middle, and the shift moved to match.
inline float center_of_codes(const Problem& problem) {
  const Weight& w = problem.w;
  const bool centered = problem.y.dtype == BITROOF_F32 && has_shift(w) &&
                        w.code_type == BITROOF_CODE_UNSIGNED && w.bits <= 4;
  return centered ? static_cast<float>(1 << (w.bits - 1)) : 0.0F;
}

template <class Masked = MaskedNibbles, class Line = LineNibbles>
const Variant& choose_variant(const Problem& problem, CodecKind kind, float center) {
  const Weight& w = problem.w;
  if constexpr (!std::is_void_v<Masked>) {
    if (w.code_type == BITROOF_CODE_UNSIGNED && w.bits == 4 && center == 0) return kVariant<Masked>;
  }
  if constexpr (!std::is_void_v<Line>) {
    // With more rows, its values would crowd the sums out of the registers.
    using Codec = LongCodec<Line, 4>;
    static constexpr Variant kOneRow{
        {multiply_batch<Codec, 1>}, reorder<Codec, Into::kSlots>, Codec::kGains};
    if (w.bits == 4 && problem.x.rows == 1 && fits<Line>(w)) return kOneRow;
  }
  const Variant* variant = nullptr;
  with_codec(kind, [&]<class Codec>(std::type_identity<Codec>) {
    constexpr bool kIsFp8 = std::is_same_v<Codec, ByteCodec<CodecKind::kE4m3>> ||
                            std::is_same_v<Codec, ByteCodec<CodecKind::kE5m2>>;
    constexpr bool kReplaced = kIsFp8 && kHasTinyFp8 && QuickFp8<CodecKind::kE4m3>::kBlocks == 1;
    if constexpr (!kReplaced) variant = &kVariant<Codec>;
  });
  return *variant;
}

inline Status run(const Problem& problem, const Schedule& schedule, const Device& device,
                  const Context& context) {
  const Weight& w = problem.w;
  const int64_t rows = problem.x.rows;
  const Layout layout = Layout::of_floats(w, rows, kLanes);
  const float center = center_of_codes(problem);
  CodeTable table(w, problem.x, center);
  use_quick_fp8(w, table);
  const Variant& variant = choose_variant(problem, table.kind, center);

  const Call call{w, table, layout, static_cast<float*>(context.scratch)};
  for (int64_t m = 0; m < rows; m += Layout::kTileM) {
    if (!stage_x(call, variant, problem.x, m))
      return general::run(problem, schedule, device, context);
  }
  stream_batches(problem, layout, table.step, center, schedule, context,
                 [&](const Batch& batch) { variant.multiply[batch.x_rows - 1](call, batch); });
  return call.failed ? general::run(problem, schedule, device, context) : BITROOF_OK;
}

}  // namespace bitroof::cpu::BITROOF_ISA::few_rows
