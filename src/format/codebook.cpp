// With t = sin(angle), the density (1 - t²)^((k - 3) / 2) dt is cos(angle)^(k - 2) d(angle), which
// is smooth for every k. Only the positive half is solved.
#include "format/codebook.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>

#include "format/activations.h"

namespace bitroof {
namespace {

using Half = std::array<double, kMostLevels / 2>;

double cosine_power(double sine, double power) {
  return power == 0 ? 1 : std::exp(power / 2 * std::log1p(-sine * sine));
}

// Beyond 12 standard deviations, the density is below 1e-31 of its peak.
double last_angle(double k) { return std::min(std::numbers::pi / 2, 12 / std::sqrt(k)); }

// Five-point Gauss-Legendre quadrature, on pieces of a quarter of a standard deviation.
double mass_between(double k, double from, double to) {
  constexpr std::array kNodes{0.0, 0.5384693101056831, 0.9061798459386640};
  constexpr std::array kWeights{0.2844444444444444, 0.4786286704993665, 0.2369268850561891};
  const int pieces = 1 + static_cast<int>(4 * (to - from) * std::sqrt(k));
  const double radius = (to - from) / (2 * pieces);
  double sum = 0;
  for (int piece = 0; piece < pieces; ++piece) {
    const double middle = from + (2 * piece + 1) * radius;
    for (size_t i = 0; i < kNodes.size(); ++i) {
      sum += kWeights[i] * (cosine_power(std::sin(middle - radius * kNodes[i]), k - 2) +
                            cosine_power(std::sin(middle + radius * kNodes[i]), k - 2));
    }
  }
  return sum * radius;
}

// Fine quantizers space their points by the cube root of the density.
void guess(double k, std::span<double> centroids) {
  constexpr int kSteps = 1 << 12;
  const auto sine_at = [&](int step) { return std::sin(last_angle(k) * (step + 0.5) / kSteps); };
  double total = 0;
  for (int step = 0; step < kSteps; ++step) total += cosine_power(sine_at(step), k / 3);
  double passed = 0;
  int step = 0;
  for (size_t i = 0; i < centroids.size(); ++i) {
    const double share = (static_cast<double>(i) + 0.5) / static_cast<double>(centroids.size());
    for (; passed < share * total; ++step) passed += cosine_power(sine_at(step), k / 3);
    centroids[i] = sine_at(step - 1);
  }
}

// One step of Newton's method on "each centroid is the mean of its cell". A mean follows its two
// edges, and they two centroids each, so the system is tridiagonal. Returns the longest move.
double improve(double k, std::span<double> centroids) {
  Half ahead{};
  Half moves{};
  const size_t last = centroids.size() - 1;
  double lower = 0;
  for (size_t i = 0; i <= last; ++i) {
    const double upper = i < last ? (centroids[i] + centroids[i + 1]) / 2 : 1;
    const double mass =
        mass_between(k, std::asin(lower), i < last ? std::asin(upper) : last_angle(k));
    const double mean = (cosine_power(lower, k - 1) - cosine_power(upper, k - 1)) / (k - 1) / mass;
    const auto pull = [&](double edge) {
      return cosine_power(edge, k - 3) * std::abs(edge - mean) / mass / 2;
    };
    const double by_lower = i > 0 ? pull(lower) : 0;
    const double by_upper = i < last ? pull(upper) : 0;
    const double pivot = 1 - by_lower - by_upper - (i > 0 ? by_lower * ahead[i - 1] : 0);
    ahead[i] = by_upper / pivot;
    moves[i] = (mean - centroids[i] + (i > 0 ? by_lower * moves[i - 1] : 0)) / pivot;
    lower = upper;
  }
  double longest = 0;
  double move = 0;
  for (size_t i = centroids.size(); i-- > 0;) {
    move = moves[i] + ahead[i] * move;
    centroids[i] += move;
    longest = std::max(longest, std::abs(move));
  }
  return longest;
}

double level_of(double centroid, double scale) {
  return std::clamp<double>(std::nearbyint(centroid / scale), -kLargestInt8, kLargestInt8);
}

// OrbitQuant's search: the first of 3001 scales with the least squared error.
double best_level_scale(std::span<const double> centroids) {
  double best = 0;
  double least_error = std::numeric_limits<double>::infinity();
  for (int trial = 0; trial <= 3000; ++trial) {
    const double scale = centroids.back() / kLargestInt8 * (0.5 + trial / 2000.0);
    double error = 0;
    for (const double centroid : centroids.last(centroids.size() / 2)) {
      const double miss = level_of(centroid, scale) * scale - centroid;
      error += miss * miss;
    }
    if (error < least_error) {
      least_error = error;
      best = scale;
    }
  }
  return best;
}

Surrogates make_surrogates(int64_t k, int bits) {
  std::array<double, kMostLevels> all{};
  const std::span centroids(all.data(), size_t{1} << bits);
  solve_centroids(k, centroids);
  Surrogates surrogates{};
  for (size_t i = 0; i + 1 < centroids.size(); ++i)
    surrogates.boundaries[i] = static_cast<float>((centroids[i] + centroids[i + 1]) / 2);
  for (double& centroid : centroids) centroid = static_cast<float>(centroid);
  const double scale = best_level_scale(centroids);
  for (size_t i = 0; i < centroids.size(); ++i)
    surrogates.levels[i] = static_cast<int8_t>(level_of(centroids[i], scale));
  surrogates.level_scale = static_cast<float>(scale);
  return surrogates;
}

}  // namespace

void solve_centroids(int64_t k, std::span<double> centroids) {
  constexpr int kMostSteps = 30;  // it takes under ten
  const size_t count = centroids.size() / 2;
  const std::span positive = centroids.last(count);
  if (k == 1) {
    // The coordinate is 1 or -1, so any table that holds those is exact.
    for (size_t i = 0; i < count; ++i)
      positive[i] = static_cast<double>(i + 1) / static_cast<double>(count);
  } else {
    guess(static_cast<double>(k), positive);
    for (int step = 0; step < kMostSteps; ++step) {
      if (improve(static_cast<double>(k), positive) < 1e-9 * positive.back()) break;
    }
  }
  for (size_t i = 0; i < count; ++i) centroids[count - 1 - i] = -positive[i];
}

const Surrogates& surrogates_for(int64_t k, int bits) {
  // Solving takes longer than a layer does, and a model has only a few widths.
  struct Slot {
    int64_t k;
    int bits;
    Surrogates surrogates;
  };
  thread_local std::array<Slot, 16> slots{};
  thread_local size_t made = 0;
  for (const Slot& slot : slots) {
    if (slot.k == k && slot.bits == bits) return slot.surrogates;
  }
  Slot& oldest = slots[made++ % slots.size()];
  oldest = {k, bits, make_surrogates(k, bits)};
  return oldest.surrogates;
}

}  // namespace bitroof
