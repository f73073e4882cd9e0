// What the tuned kernels' cost models share.
//
// A model adds a fixed cost to the largest of a few limits: device memory, L2, issue slots and
// tensor cores, on the busiest processor. Its constants are fitted to random shapes and schedules
// on an H100, and scale with the device's processors, clock and memory.
#pragma once

#include <algorithm>
#include <cmath>

#include "cuda/byte_codes.h"

namespace bitroof::cuda {

// The driver keeps this much shared memory for each block.
inline constexpr int kReservedSharedBytes = 1024;

// All that a tuned kernel's schedule depends on, besides the device.
struct Shape {
  int64_t m = 0, n = 0, k = 0;
  int line = 0;  // of kInstances or, for quantized x, of ByteCodes
  int bits = 0;
  double bytes_per_weight = 0;  // with its factors
  // y has 16 bits, and the dtype of x unless that is quantized. Neighbours along N can be stored
  // two, or eight, at a time.
  bool stores_pairs = false;
  bool stores_eights = false;
  bool has_scratch = false;
  bool quantized = false;
  bool has_row_sums = false;
  bool has_lora = false;
  bool in_tiles = false;  // of AWQ or Marlin
  bool dense = false;     // W has x's dtype, and both count as twice as many int8 values

  [[nodiscard]] const Instance& instance() const { return kInstances[static_cast<size_t>(line)]; }
  [[nodiscard]] ByteCodes byte_codes() const { return static_cast<ByteCodes>(line); }
  [[nodiscard]] CodeTraits traits() const {
    return quantized ? traits_of(byte_codes()) : traits_of(instance().codes);
  }
  [[nodiscard]] int x_bytes() const { return quantized ? 1 : 2; }
  [[nodiscard]] double weights() const { return static_cast<double>(n) * static_cast<double>(k); }
  bool operator==(const Shape&) const = default;
};

inline Shape shape_of(const Problem& p, int line) {
  const Weight& w = p.w;
  const int factor_bytes =
      dtype_bytes(w.scale.values.dtype) + (has_shift(w) ? dtype_bytes(w.shift.values.dtype) : 0);
  const bool quantized = is_quantized(p.x);
  const bool stores_halves = quantized ? p.y.dtype != BITROOF_F32 : p.y.dtype == p.x.dtype;
  return Shape{.m = p.x.rows,
               .n = w.n,
               .k = w.k,
               .line = line,
               .bits = w.bits,
               .bytes_per_weight =
                   w.bits / 8.0 +
                   factor_bytes / static_cast<double>(w.scale.group_rows * w.scale.group_cols),
               .stores_pairs = stores_halves && w.n % 2 == 0 && has_aligned_rows(p.y, 4),
               .stores_eights = stores_halves && w.n % 8 == 0 && has_aligned_rows(p.y, 16),
               .quantized = quantized,
               .has_row_sums = quantized && needs_row_sums(w),
               .in_tiles = w.layout != BITROOF_LAYOUT_ROWS};
}

// Nothing, if the tuned kernels cannot read the operands in place.
inline std::optional<Shape> shape_of(const Problem& p) {
  const auto line = find_instance(p.w, p.x);
  return line ? std::optional(shape_of(p, *line)) : std::nullopt;
}

// The same for quantized x.
inline std::optional<Shape> quantized_shape_of(const Problem& p) {
  const auto codes = find_byte_codes(p.w, p.x);
  return codes ? std::optional(shape_of(p, static_cast<int>(*codes))) : std::nullopt;
}

// Tables are filled anew by each block.
inline double table_kib(const Shape& shape) { return shape.traits().table_bytes / 1024.0; }

inline double decode_cost(const Shape& shape) { return shape.traits().decode_cost; }

// Limits of like size overlap imperfectly, so together they cost more than the largest.
inline double soft_max(std::initializer_list<double> limits) {
  double sum = 0;
  for (const double limit : limits) sum += limit * limit * limit * limit;
  return std::sqrt(std::sqrt(sum));
}

inline double memory_us(const Shape& shape, const Device& device) {
  return (shape.weights() * shape.bytes_per_weight +
          static_cast<double>(shape.m * (2 * shape.n + shape.x_bytes() * shape.k))) /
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
