// The CPU backend, one element at a time.
#include "cpu/backend.h"

#include <array>
#include <bit>

namespace bitroof::cpu {
namespace {

Status describe(const Context& /*context*/, Device& device) {
  device = {};
  return BITROOF_OK;
}

std::optional<Schedule> schedule_general(const Problem& /*problem*/, const Device& /*device*/,
                                         int64_t /*scratch_limit*/) {
  return Schedule{};
}

Status run_general(const Problem& p, const Schedule& /*schedule*/, const Device& /*device*/,
                   const Context& /*context*/) {
  for (int64_t m = 0; m < p.x.rows; ++m) {
    for (int64_t n = 0; n < p.w.n; ++n) {
      double sum = p.bias.data != nullptr ? load(p.bias, n) : 0.0F;
      for (int64_t k = 0; k < p.w.k; ++k) sum += load(p.x, m, k) * weight_at(p.w, n, k);
      store(p.y, m, n, static_cast<float>(sum));
    }
  }
  return BITROOF_OK;
}

Status transform(const Transform& t, const Matrix& x, const Matrix& out, const Device& /*device*/,
                 const Context& /*context*/) {
  const int64_t block = t.rotation == BITROOF_ROTATION_NONE ? 1 : t.block;
  for (int64_t m = 0; m < x.rows; ++m) {
    for (int64_t k = 0; k < x.cols; ++k) {
      double sum = 0;
      for (int64_t j = 0; j < block; ++j) {
        const int64_t i = k % block;
        const int64_t col = k - i + j;
        const int64_t flips =
            t.rotation == BITROOF_ROTATION_CONVROT ? (i ^ j) & (i ^ j) >> 1 & 0x55555555 : i & j;
        double value = load(x, m, source_column(t, col, x.cols));
        if (t.column_scale.data != nullptr) value *= load(t.column_scale, col);
        sum += std::popcount(static_cast<uint64_t>(flips)) % 2 == 0 ? value : -value;
      }
      store(out, m, k, static_cast<float>(sum / std::sqrt(static_cast<double>(block))));
    }
  }
  return BITROOF_OK;
}

double transform_cost_us(const Matrix& /*x*/, const Device& /*device*/) { return 0; }

Status dequantize(const Weight& w, const Matrix& out, const Device& /*device*/,
                  const Context& /*context*/) {
  for (int64_t n = 0; n < w.n; ++n) {
    for (int64_t k = 0; k < w.k; ++k) store(out, n, k, weight_at(w, n, k));
  }
  return BITROOF_OK;
}

constexpr std::array kKernels{Kernel{"cpu_general", schedule_general, run_general}};

}  // namespace

const Backend& backend() {
  static constexpr Backend kBackend{kKernels, describe, transform, transform_cost_us, dequantize};
  return kBackend;
}

}  // namespace bitroof::cpu
