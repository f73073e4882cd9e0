// What the tuned kernels' cost models share.
//
// A model adds a fixed cost to the largest of a few limits: device memory, L2, issue slots and
// tensor cores, on the busiest processor. Its constants are fitted to random shapes and schedules
// on an H100, and scale with the device's processors, clock and memory.
#pragma once

#include <algorithm>
#include <cmath>

#include "cuda/instances.h"
#include "format/kernel.h"

namespace bitroof::cuda {

// The driver keeps this much shared memory for each block.
inline constexpr int kReservedSharedBytes = 1024;

// All that a tuned kernel's schedule depends on, besides the device.
struct Shape {
  int64_t m = 0, n = 0, k = 0;
  int line = 0;  // of kInstances
  int bits = 0;
  double bytes_per_weight = 0;  // with its factors
  bool stores_pairs = false;    // y has x's dtype, and neighbours along N can be stored together
  bool has_scratch = false;

  [[nodiscard]] const Instance& instance() const { return kInstances[static_cast<size_t>(line)]; }
  [[nodiscard]] double weights() const { return static_cast<double>(n) * static_cast<double>(k); }
  bool operator==(const Shape&) const = default;
};

inline Shape shape_of(const Problem& p, int line) {
  const Weight& w = p.w;
  const int factor_bytes =
      dtype_bytes(w.scale.values.dtype) + (has_shift(w) ? dtype_bytes(w.shift.values.dtype) : 0);
  return Shape{
      p.x.rows,
      w.n,
      w.k,
      line,
      w.bits,
      w.bits / 8.0 + factor_bytes / static_cast<double>(w.scale.group_rows * w.scale.group_cols),
      p.y.dtype == p.x.dtype && w.n % 2 == 0 && has_aligned_rows(p.y, 4)};
}

// Nothing, if the tuned kernels cannot read the operands in place.
inline std::optional<Shape> shape_of(const Problem& p) {
  const auto line = find_instance(p.w, p.x);
  return line ? std::optional(shape_of(p, *line)) : std::nullopt;
}

// Tables are filled anew by each block.
inline double table_kib(const Shape& shape) {
  return traits_of(shape.instance().codes).table_bytes / 1024.0;
}

inline double decode_cost(const Shape& shape) {
  return traits_of(shape.instance().codes).decode_cost;
}

// Limits of like size overlap imperfectly, so together they cost more than the largest.
inline double soft_max(std::initializer_list<double> limits) {
  double sum = 0;
  for (const double limit : limits) sum += limit * limit * limit * limit;
  return std::sqrt(std::sqrt(sum));
}

inline double memory_us(const Shape& shape, const Device& device) {
  return (shape.weights() * shape.bytes_per_weight +
          2 * static_cast<double>(shape.m * (shape.n + shape.k))) /
         device.bytes_per_us;
}

// How many blocks the busiest processor runs.
struct Load {
  int together;
  int64_t in_all;
};

inline Load load_of(const Device& device, int64_t clusters, int split, int shared_bytes,
                    int most_resident) {
  const int resident =
      std::clamp(device.processor_shared_bytes / (shared_bytes + kReservedSharedBytes), 1,
                 std::min(most_resident, Device::kMostResident));
  const auto room = [&](int blocks) {
    return device.clusters[static_cast<size_t>(blocks - 1)][static_cast<size_t>(split - 1)];
  };
  const int64_t full_waves = (clusters - 1) / room(resident);
  int last = 1;
  while (room(last) < clusters - full_waves * room(resident)) ++last;
  return {full_waves > 0 ? resident : last, full_waves * resident + last};
}

// A search takes longer than a small layer does, and models repeat a few shapes without end.
template <std::optional<Schedule> (*kSearch)(const Shape&, const Device&)>
std::optional<Schedule> remembered(const Shape& shape, const Device& device) {
  constexpr int kSlotBits = 6;
  struct Slot {
    Shape shape;
    std::optional<Schedule> schedule;
  };
  struct Memory {
    Device device;
    std::array<Slot, 1 << kSlotBits> slots;
  };
  thread_local Memory memory;
  if (memory.device != device) memory = {device, {}};
  uint64_t hash = 0;
  for (const int64_t part : {shape.m, shape.n, shape.k, int64_t{shape.line}}) {
    hash = (hash ^ hash >> 29 ^ static_cast<uint64_t>(part)) * 0x9E3779B97F4A7C15;
  }
  // Two slots to choose from, so that two layers of one model do not keep evicting each other.
  Slot* pair = &memory.slots[hash >> (64 - kSlotBits) & ~uint64_t{1}];
  if (pair[1].shape == shape) return pair[1].schedule;
  if (pair[0].shape != shape) {
    pair[1] = pair[0];
    pair[0] = {shape, kSearch(shape, device)};
  }
  return pair[0].schedule;
}

}  // namespace bitroof::cuda
