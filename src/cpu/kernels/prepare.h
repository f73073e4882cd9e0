// Backend::prepare: each row of transform(input_act(x)), as floats or quantized.
#pragma once

#include "cpu/kernels/encoders.h"
#include "cpu/kernels/transform.h"

namespace bitroof::cpu::BITROOF_ISA::prepare {

using transform::kSpan;

// Calls body(m, span, values) for `spans` spans of every row; `values` has room for one.
template <class Body>
void for_each_span(const Matrix& out, int64_t spans, int workers, const Context& context,
                   const Body& body) {
  constexpr int64_t kTaskValues = 8192;
  const int64_t task_rows = ceil_div(kTaskValues, out.cols);
  const int64_t tasks = ceil_div(out.rows, task_rows) * spans;
  run_tasks(context, workers, tasks, [&](int64_t task, int64_t /*worker*/) {
    Buffer<kSpan> values;
    const int64_t first = task / spans * task_rows;
    for (int64_t m = first; m < std::min(out.rows, first + task_rows); ++m) {
      body(m, task % spans, values.data());
    }
  });
}

// A row's codes are those of v / divisor.
struct RowScale {
  float divisor, scale;
};

// measure(total, values, count) folds in each span of a row, and finish(total) gives its RowScale.
// A row of several spans is computed twice, which needs no scratch.
template <class Encoder, class Measure, class Finish>
void quantize_rows(const Preparation& p, int workers, const Context& context,
                   const Encoder& encoder, const Measure& measure, const Finish& finish) {
  const int64_t cols = p.out.cols;
  for_each_span(p.out, 1, workers, context, [&](int64_t m, int64_t /*span*/, float* values) {
    double total = 0;
    for (int64_t k = (cols - 1) / kSpan * kSpan; k >= 0; k -= kSpan) {
      const int64_t count = std::min(kSpan, cols - k);
      transform::load_span(p.steps, p.x, m, k, count, values);
      total = measure(total, values, count);
    }
    const RowScale row = finish(total);
    static_cast<float*>(p.scale.data)[m * p.scale.stride] = row.scale;
    for (int64_t k = 0; k < cols; k += kSpan) {
      const int64_t count = std::min(kSpan, cols - k);
      if (std::isnan(row.scale)) {
        std::fill_n(values, kSpan, 0.0F);
      } else if (k > 0) {
        transform::load_span(p.steps, p.x, m, k, count, values);
      }
      encode(encoder, values, count, std::isnan(row.scale) ? 1 : row.divisor,
             reinterpret_cast<uint8_t*>(address_of(p.out, m, k)), p.out.col_stride);
    }
  });
}

template <class Encoder>
void quantize_by_greatest(const Preparation& p, float largest_code, int workers,
                          const Context& context) {
  const auto measure = [](double greatest, const float* values, int64_t count) {
    const double own = greatest_magnitude(values, count);
    return own > greatest || std::isnan(own) ? own : greatest;
  };
  quantize_rows(p, workers, context, Encoder{}, measure, [&](double greatest) {
    const float scale = absmax_scale(static_cast<float>(greatest), largest_code);
    return RowScale{scale, scale};
  });
}

inline void quantize_by_norm(const Preparation& p, const LevelEncoder& encoder, float level_scale,
                             int workers, const Context& context) {
  const auto measure = [](double squares, const float* values, int64_t count) {
    return squares + sum_of_squares(values, count);
  };
  quantize_rows(p, workers, context, encoder, measure, [&](double squares) {
    const auto norm = static_cast<float>(std::sqrt(squares));
    return RowScale{norm + p.steps.epsilon, if_finite(norm, norm * level_scale)};
  });
}

inline void quantize_to_codebook(const Preparation& p, int workers, const Context& context) {
  const Steps& steps = p.steps;
  const int bits = steps.activations;
  if (steps.levels.data != nullptr) {
    const LevelEncoder encoder(
        bits, [&](int i) { return load(steps.boundaries, i); },
        [&](int i) { return static_cast<int>(load(steps.levels, i)); });
    quantize_by_norm(p, encoder, 1, workers, context);
    return;
  }
  const Surrogates& book = surrogates_for(p.out.cols, bits);
  const LevelEncoder encoder(
      bits, [&](int i) { return book.boundaries[i]; }, [&](int i) { return book.levels[i]; });
  quantize_by_norm(p, encoder, book.level_scale, workers, context);
}

inline void run(const Preparation& p, int workers, const Context& context) {
  if (p.steps.activations == BITROOF_ACTIVATIONS_INT8) {
    quantize_by_greatest<Int8Encoder>(p, kLargestInt8, workers, context);
  } else if (p.steps.activations == BITROOF_ACTIVATIONS_FP8) {
    quantize_by_greatest<Fp8Encoder<3>>(p, kLargestE4m3, workers, context);
  } else if (is_orbit(p.steps.activations)) {
    quantize_to_codebook(p, workers, context);
  } else {
    const auto copy = [&](int64_t m, int64_t span, float* values) {
      const int64_t count = std::min(kSpan, p.out.cols - span * kSpan);
      transform::load_span(p.steps, p.x, m, span * kSpan, count, values);
      store_floats(p.out, m, span * kSpan, count, values);
    };
    for_each_span(p.out, ceil_div(p.out.cols, kSpan), workers, context, copy);
  }
}

}  // namespace bitroof::cpu::BITROOF_ISA::prepare
