// Any problem, with no scratch: pieces of x and W are decoded onto the stack and multiplied there.
#pragma once

#include "cpu/kernels/decoder.h"
#include "cpu/kernels/math.h"

namespace bitroof::cpu::BITROOF_ISA::general {

inline constexpr int64_t kChunk = Decoder::kMostCount;
inline constexpr int64_t kPitch = kChunk + kLineFloats;
inline constexpr int kStripRows = 4;
// The products of 8-bit integers in one chunk add up exactly in f32, and the chunks in f64.
static_assert(kChunk * 255 * 128 <= 1 << 24);

// sums[m][n] += x[m] · weights[n], for kRows rows of x and a strip of W.
template <int kRows>
BITROOF_NOINLINE void add_dots(const float* x, const float* weights, int64_t count, double* sums) {
  std::array<std::array<Floats, kStripRows>, kRows> dots{};
  for (int64_t k = 0; k < count; k += kLanes) {
    BITROOF_UNROLL
    for (int64_t n = 0; n < kStripRows; ++n) {
      const Floats weight = load_f32(weights + n * kPitch + k);
      BITROOF_UNROLL
      for (int64_t m = 0; m < kRows; ++m) {
        dots[m][n] = mul_add(load_f32(x + m * kPitch + k), weight, dots[m][n]);
      }
    }
  }
  BITROOF_UNROLL
  for (int64_t m = 0; m < kRows; ++m) {
    BITROOF_UNROLL
    for (int64_t n = 0; n < kStripRows; ++n) sums[m * kGeneralTileN + n] += sum_lanes(dots[m][n]);
  }
}

// sums = scale · sums + shift · Σ x, for the rows of a tile whose codes were summed unscaled.
inline void apply_row_affines(const Weight& w, float step, int64_t first_n, int64_t cols,
                              std::span<const double> x_sums, double* sums) {
  Buffer<kGeneralTileN> scales;
  Buffer<kGeneralTileN> shifts{};
  load_affines(w, step, {first_n, cols, 0, 1}, scales.data(), shifts.data());
  for (const double x_sum : x_sums) {
    for (int64_t n = 0; n < cols; ++n) sums[n] = scales[n] * sums[n] + shifts[n] * x_sum;
    sums += kGeneralTileN;
  }
}

inline void run_tile(const Problem& problem, const CodeTable& table, int64_t first_m,
                     int64_t first_n) {
  const Weight& w = problem.w;
  const int64_t rows = std::min(kGeneralTileM, problem.x.rows - first_m);
  const int64_t cols = std::min(kGeneralTileN, w.n - first_n);
  Decoder decoder(w, table);
  Buffer<kGeneralTileM * kPitch> x;
  Buffer<kStripRows * kPitch> weights;
  std::array<double, kGeneralTileM * kGeneralTileN> sums;
  std::fill_n(sums.data(), rows * kGeneralTileN, 0.0);
  const bool in_integers = has_integer_sums(problem);
  std::array<double, kGeneralTileM> x_sums{};
  if (cols < kStripRows) weights.fill(0);

  for (int64_t k = 0; k < w.k; k += kChunk) {
    const int64_t count = std::min(kChunk, w.k - k);
    const int64_t padded = round_up(count, kBlock);
    for (int64_t m = 0; m < rows; ++m) {
      load_slots(problem.x, table.kind, first_m + m, k, count, &x[m * kPitch]);
      if (in_integers && has_shift(w)) x_sums[m] += sum_of(&x[m * kPitch], padded);
    }
    for (int64_t n = 0; n < cols; n += kStripRows) {
      const Patch patch{first_n + n, std::min<int64_t>(kStripRows, cols - n), k, count};
      if (in_integers) {
        decoder.values<F32Operands>(patch, weights.data(), kPitch);
      } else {
        decoder.weights<F32Operands>(patch, k + count, weights.data(), kPitch);
      }
      for (int row = 0; row < kStripRows; ++row)
        prefetch_codes(w, patch.n + row + kRowsAhead, k, count);
      for (int64_t m = 0; m < rows; m += 3) {
        constexpr std::array kByRows{add_dots<1>, add_dots<2>, add_dots<3>};
        kByRows[std::min<int64_t>(rows - m, 3) - 1](&x[m * kPitch], weights.data(), padded,
                                                    &sums[m * kGeneralTileN + n]);
      }
    }
  }
  if (in_integers) {
    apply_row_affines(w, table.step, first_n, cols, std::span(x_sums).first(rows), sums.data());
  }
  for (int64_t m = 0; m < rows; ++m) {
    for (int64_t n = 0; n < cols; ++n) x[n] = static_cast<float>(sums[m * kGeneralTileN + n]);
    store_outputs(problem, first_m + m, first_n, cols, x.data());
  }
}

// Multiplies x by table.input_gain(), for a kernel that scales a sum only after adding it up.
// Returns false if either could overflow. Such a call is left to this kernel, which scales each
// weight first.
inline bool amplify(const CodeTable& table, float* x, int64_t count) {
  const float gain = table.input_gain();
  const float most = std::min(0x1p64F, FLT_MAX / std::abs(gain));
  int found = 0;  // an int, so that the loop is vectorized
  for (int64_t i = 0; i < count; ++i) {
    found |= static_cast<int>(std::abs(x[i]) > most);
    x[i] *= gain;
  }
  return found == 0;
}

inline Status run(const Problem& problem, const Schedule& schedule, const Device& /*device*/,
                  const Context& context) {
  const CodeTable table(problem.w, problem.x);
  const int64_t tiles_n = ceil_div(problem.w.n, kGeneralTileN);
  const int64_t tiles = ceil_div(problem.x.rows, kGeneralTileM) * tiles_n;
  run_tasks(context, schedule.split, tiles, [&](int64_t tile, int64_t /*worker*/) {
    run_tile(problem, table, tile / tiles_n * kGeneralTileM, tile % tiles_n * kGeneralTileN);
  });
  return BITROOF_OK;
}

}  // namespace bitroof::cpu::BITROOF_ISA::general
