// What the planner and the backends agree on: a problem, a device, and a row of the kernel table.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <type_traits>

#include "format/activations.h"
#include "format/status.h"

namespace bitroof {

// A kernel's scratch starts on this boundary.
inline constexpr int64_t kScratchAlignment = 256;

using Context = bitroof_context;

// y = x · Wᵀ + bias with M, N and K at least 1. If x is_quantized, y = x_scale · (x · Wᵀ) + bias,
// with code_level for each code. Kernels ignore w.transform, input_act and activations: the planner
// has applied them to x.
struct Problem {
  Weight w;
  Matrix x;
  Matrix y;
  Vector bias;
  Vector x_scale;
  int32_t input_act;
  int32_t activations;
  Matrix lora_hidden, lora_up;  // as in bitroof_linear_args
};

inline bool has_lora(const Problem& problem) { return problem.lora_up.cols > 0; }

// The part of a problem that gives columns [first, first + count) of y, but for its weight.
inline Problem output_slice(Problem problem, int64_t first, int64_t count) {
  problem.y.cols = count;
  if (first > 0) problem.y.data = address_of(problem.y, 0, first);
  if (Vector& bias = problem.bias; bias.data != nullptr) {
    bias.data = static_cast<char*>(bias.data) + first * bias.stride * dtype_bytes(bias.dtype);
    bias.length = count;
  }
  return problem;
}

// While planning, `scratch` is null. So is a table that is absent, so a plan's get a placeholder.
inline char* in_scratch(char* scratch, int64_t offset) {
  alignas(kScratchAlignment) static char placeholder;
  return scratch != nullptr ? scratch + offset : &placeholder;
}

// All that a choice of kernel may depend on, so that planning can be tested without the hardware.
struct Device {
  bitroof_backend backend = BITROOF_CPU;
  int processors = 1;  // threads, or multiprocessors

  uint32_t cpu_features = 0;

  int architecture = 0;        // that the running code was compiled for: 80 is sm_80
  bool has_wgmma = false;      // the running code is sm_90a
  bool has_fp8_mma = false;    // sm_89 or later, but not sm_90, which only imitates it
  int block_shared_bytes = 0;  // the most that one block may ask for
  int processor_shared_bytes = 0;
  double bytes_per_us = 0;  // from device memory
  double cycles_per_us = 0;
  // That one mma.sync takes on one of a processor's four tensor cores: of 16 bits, and of int8.
  double mma_cycles = 0, int8_mma_cycles = 0;
  // clusters[r - 1][s - 1] clusters of s blocks fit at once, with r blocks on each processor.
  static constexpr int kMostResident = 5;
  static constexpr int kLargestCluster = 8;
  std::array<std::array<int, kLargestCluster>, kMostResident> clusters{};

  bool operator==(const Device&) const = default;
};

// How one kernel would run one problem.
struct Schedule {
  double cost_us = 0;  // an estimate, compared only with other kernels' on the same device
  int64_t scratch_bytes = 0;
  // The rest is the kernel's own business.
  int variant = 0;
  int64_t tile_m = 0;
  int64_t tile_n = 0;
  int64_t tile_k = 0;
  int split = 1;  // parts that share the work: blocks along K on a GPU, tasks on a CPU
  int stages = 0;
  int64_t blocks = 0;
  int warps = 0;
  int resident = 0;       // blocks on each processor
  bool paired = false;    // two blocks share each tile of x
  int buffered_rows = 0;  // of y, that wait in shared memory for the copy engine
};

template <class Choice>
void keep_cheaper(std::optional<Choice>& best,
                  const std::type_identity_t<std::optional<Choice>>& candidate) {
  if (candidate && (!best || candidate->cost_us < best->cost_us)) best = candidate;
}

struct Kernel {
  const char* name;
  // Pure: reads shapes, types and the alignment of pointers, and no data. Returns nothing if the
  // kernel cannot serve the problem on this device within the limit. Given the returned
  // scratch_bytes as its limit, it returns the same schedule.
  std::optional<Schedule> (*schedule)(const Problem&, const Device&, int64_t scratch_limit);
  // The schedule may have been made for more rows than the problem has.
  Status (*run)(const Problem&, const Schedule&, const Device&, const Context&);
  // The planner shows a kernel only weights in rows, or only the others.
  bool reads_rows = true;
  // The planner shows only such a kernel a problem that has_lora.
  bool adds_lora = false;
};

// Rows of `w`, from `first_row` on, are to be copied to where `slab`, a weight in aligned rows,
// says. Its scale and shift are w's own unless w has_permuted_factors.
struct SlabCopy {
  Weight w;
  int64_t first_row;
  Weight slab;
};

// How a backend brings a weight into the form that most of its kernels read.
struct SlabCopier {
  Status (*copy)(const SlabCopy&, const Device&, const Context&);
  double (*cost_us)(const Weight& slab, const Device&);
  int64_t cached_bytes;  // a slab no larger is still in the cache when the kernel reads it
  bool aligns_rows;      // also takes a whole weight whose rows do not start on 16 bytes
};

struct Backend {
  std::span<const Kernel> kernels;
  Status (*describe)(const Context&, Device&);
  // For M and K of at least 1. Needs no scratch.
  Status (*prepare)(const Preparation&, const Device&, const Context&);
  double (*prepare_cost_us)(const Preparation&, const Device&);
  Status (*dequantize)(const Weight&, const Matrix& out, const Device&, const Context&);
  SlabCopier slabs;
};

}  // namespace bitroof
