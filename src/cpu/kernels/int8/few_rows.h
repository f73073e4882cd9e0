// A few rows of int8 x: W streams from memory once, and its bytes never leave the registers.
//
// A run of units is summed in integers. Each lane then lies within one group, and takes its scale.
#pragma once

#include "cpu/kernels/int8/operands.h"
#include "cpu/kernels/streaming.h"

namespace bitroof::cpu::BITROOF_ISA::int8::few_rows {

using Layout = FewRowsLayout;

// What every batch of a call needs.
struct Call {
  Call(const Problem& problem, const Layout& scratch_layout, float* scratch_floats)
      : w(problem.w),
        table(problem, kLeastWeightByte),
        layout(scratch_layout),
        scratch(scratch_floats) {
    const int64_t lanes_in_group = kLanes / layout.run_groups;
    const int64_t in_last_run = w.scale.values.cols - (layout.runs - 1) * layout.run_groups;
    for (int lane = 0; lane < kLanes; ++lane) {
      lane_groups[0][lane] = static_cast<int32_t>(lane / lanes_in_group);
      lane_groups[1][lane] = static_cast<int32_t>(std::min(lane / lanes_in_group, in_last_run - 1));
    }
  }

  // For the tile of x from row m on: [unit][m][vector], and the sums' starts as [run][m].
  float* inputs(int64_t m) const { return scratch + m * layout.row_floats; }
  float* starts(int64_t m) const { return scratch + layout.x_floats + m * layout.runs * kLanes; }
  // For row m alone, Σ x over each group.
  float* group_sums(int64_t m) const {
    return scratch + layout.group_sums + m * layout.runs * layout.run_groups;
  }

  const Weight& w;
  LevelTable table;
  const Layout& layout;
  float* scratch;
  // The group of each lane within a run, and within the last run, where some may be missing.
  std::array<std::array<int32_t, kLanes>, 2> lane_groups;
};

template <int kVectors, class Dot>
void stage_tile(const Call& call, const Matrix& x, int64_t first, int64_t rows) {
  constexpr int64_t kUnitVectors = kVectors * Dot::kParts;
  const Layout& layout = call.layout;
  const int64_t pitch = rows * kUnitVectors * kLanes;
  for (int64_t m = 0; m < rows; ++m) {
    float* inputs = call.inputs(first) + m * kUnitVectors * kLanes;
    stage_inputs<kVectors, Dot>(x, first + m, 0, x.cols, inputs, pitch);
    float* group_sums = call.group_sums(first + m);
    std::fill_n(group_sums, layout.runs * layout.run_groups, 0.0F);
    for (int64_t run = 0, unit = 0; run < layout.runs; ++run, group_sums += layout.run_groups) {
      Ints sum{};
      Ints biased{};
      for (; unit < std::min((run + 1) * layout.run_units, layout.units); ++unit) {
        sum = add_multiple<Dot>(sum, 1, inputs + unit * pitch, kUnitVectors);
        biased = add_multiple<Dot>(biased, call.table.bias, inputs + unit * pitch, kUnitVectors);
      }
      store_words(call.starts(first) + (run * rows + m) * kLanes, splat_int(0) - biased);
      const auto lanes = std::bit_cast<std::array<float, kLanes>>(to_floats(sum));
      for (int lane = 0; has_shift(call.w) && lane < kLanes; ++lane) {
        group_sums[call.lane_groups[0][lane]] += lanes[lane];
      }
    }
  }
}

// sums[m] += a unit of one row of W, times that unit of kM rows of x.
template <class Dot, int kM, size_t kVectors>
BITROOF_INLINE void add_unit(const std::array<Ints, kVectors>& levels, const float* x,
                             std::array<Ints, kM>& sums) {
  std::array<Ints, kM> partial;
  BITROOF_UNROLL
  for (int m = 0; m < kM; ++m) partial[m] = Dot::begin(sums[m]);
  BITROOF_UNROLL
  for (size_t j = 0; j < kVectors; ++j) {
    const auto parts = Dot::split_weights(levels[j]);
    BITROOF_UNROLL
    for (int i = 0; i < Dot::kParts; ++i) {
      BITROOF_UNROLL
      for (int m = 0; m < kM; ++m) {
        const Ints inputs = load_words(x + ((m * kVectors + j) * Dot::kParts + i) * kLanes);
        partial[m] = pinned(Dot::multiply_add(parts[i], inputs, partial[m]));
      }
    }
  }
  BITROOF_UNROLL
  for (int m = 0; m < kM; ++m) sums[m] = Dot::end(partial[m], sums[m]);
}

template <class Codec, class Dot, int kM, int kN>
BITROOF_INLINE void multiply_strip(const Call& call, const Batch& batch, const Codec& codec,
                                   Strip strip) {
  constexpr int64_t kUnitFloats = kM * Codec::kVectors * Dot::kParts * kLanes;
  using Reader = StripReader<kN, Codec::kCodes, Codec::kOverreach>;
  typename Reader::Tails tails;
  Reader reader(call.w, batch, strip, codec.unit_bytes(), tails);
  const int64_t groups = call.w.scale.values.cols;
  const int64_t run_groups = call.layout.run_groups;
  const int64_t run_floats = call.layout.run_units * kUnitFloats;
  const int64_t first = first_slot(batch, strip);
  const int64_t pitch = batch.depth * groups;
  const float* scales = batch.scales + first * groups;
  const float* starts = call.starts(batch.m);
  const float* x = call.inputs(batch.m);
  const float* x_end = x + call.layout.units * kUnitFloats;
  float* out = batch.out + first;

  Sums<Floats, kN, kM> totals{};
  do {
    Sums<Ints, kN, kM> sums;
    for_each_sum<kN, kM>([&](int n, int m) { sums[n][m] = load_words(starts + m * kLanes); });
    const float* run_end = x + std::min(run_floats, x_end - x);
    do {
      reader.begin_unit();
      BITROOF_UNROLL
      for (int n = 0; n < kN; ++n) add_unit<Dot, kM>(codec.decode(reader.unit(n)), x, sums[n]);
      reader.end_unit();
      x += kUnitFloats;
    } while (x != run_end);
    if (groups == 1) [[unlikely]] {
      for_each_sum<kN, kM>([&](int n, int m) {
        out[m * Layout::kMostBatchRows + n * batch.depth] =
            static_cast<float>(sum_lanes(sums[n][m])) * scales[n * pitch];
      });
      return;
    }
    const Ints lane_groups = load_bytes(call.lane_groups[x == x_end ? 1 : 0].data());
    for_each_sum<kN, kM>([&](int n, int m) {
      const Floats scale = permute(load_f32(scales + n * pitch), lane_groups);
      totals[n][m] = mul_add(to_floats(sums[n][m]), scale, totals[n][m]);
    });
    scales += run_groups;
    starts += kM * kLanes;
  } while (x != x_end);
  for_each_sum<kN, kM>([&](int n, int m) {
    out[m * Layout::kMostBatchRows + n * batch.depth] = sum_lanes(totals[n][m]);
  });
}

template <class Codec, class Dot, int kM>
void multiply_batch(const Call& call, const Batch& batch) {
  constexpr int kN = kM <= kRegisters / 8 ? 4 : 2;
  const Codec codec(call.table);
  for_each_strip<kN>(
      batch, [&](Strip strip) { multiply_strip<Codec, Dot, kM, kN>(call, batch, codec, strip); });
}

inline void add_shifts(const Call& call, const Batch& batch) {
  const int64_t groups = call.w.scale.values.cols;
  for (int64_t m = 0; m < batch.x_rows; ++m) {
    for (int64_t n = 0; n < kStreams * batch.depth; ++n) {
      batch.out[m * Layout::kMostBatchRows + n] +=
          inner_product(batch.shifts + n * groups, call.group_sums(batch.m + m), groups);
    }
  }
}

// What the kernel needs of one codec.
struct Variant {
  void (*stage)(const Call&, const Matrix&, int64_t first, int64_t rows);
  std::array<void (*)(const Call&, const Batch&), Layout::kTileM> multiply;
};

inline Status run(const Problem& problem, const Schedule& schedule, const Device& /*device*/,
                  const Context& context) {
  const Weight& w = problem.w;
  const auto kind = static_cast<LevelCodec>(schedule.variant);
  const Layout layout = Layout::of_bytes(w, problem.x.rows, kind, kLanes, WideDot::kParts);
  const Call call(problem, layout, static_cast<float*>(context.scratch));
  const Variant variant = with_operands(w, kind, []<class Codec, class Dot>() {
    return Variant{stage_tile<Codec::kVectors, Dot>,
                   {multiply_batch<Codec, Dot, 1>, multiply_batch<Codec, Dot, 2>,
                    multiply_batch<Codec, Dot, 3>, multiply_batch<Codec, Dot, 4>}};
  });
  for (int64_t m = 0; m < problem.x.rows; m += Layout::kTileM) {
    variant.stage(call, problem.x, m, std::min(Layout::kTileM, problem.x.rows - m));
  }
  stream_batches(problem, layout, call.table.step, 0, schedule, context, [&](const Batch& batch) {
    variant.multiply[batch.x_rows - 1](call, batch);
    if (has_shift(w)) add_shifts(call, batch);
  });
  return BITROOF_OK;
}

}  // namespace bitroof::cpu::BITROOF_ISA::int8::few_rows
