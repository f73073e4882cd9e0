// Weights with two levels of factors, such as GGUF's K types. Their products go to scratch in f32,
// and a tuned kernel reads them beside the codes, which stay in place.
#include "cuda/backend.h"
#include "cuda/factors.cuh"
#include "cuda/instances.h"
#include "cuda/kernels.h"
#include "cuda/rewriting.h"

namespace bitroof::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kRows = 8;
constexpr int64_t kCachedBytes = int64_t{24} << 20;

// One of the weight's grids, which may be absent.
struct Source {
  Grid grid;
  GridPitch pitch;
  Divisor by_rows, by_cols;
};

Source source_of(const Grid& grid) {
  if (grid.values.data == nullptr) return {};
  return {grid, pitch_of(grid.values), Divisor(grid.group_rows), Divisor(grid.group_cols)};
}

struct Folding {
  Source sources[4];  // scale, coarse scale, shift and coarse shift
  uint32_t first_row, rows, groups;
  Divisor by_groups;
  float *scales, *shifts;
};

// Each thread takes one group of kRows rows, which share the tests of dtypes.
__global__ void __launch_bounds__(kThreads)
    fold_kernel(const __grid_constant__ Weight w, const __grid_constant__ Folding folding) {
  const uint32_t index = blockIdx.x * kThreads + threadIdx.x;
  const uint32_t batch = folding.by_groups.divide(index);
  const uint32_t group = index - batch * folding.groups;
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  PendingFloats<kRows> pending[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const Source& source = folding.sources[i];
    if (source.grid.values.data == nullptr) continue;
    uint32_t rows[kRows];
    for (uint32_t j = 0; j < kRows; ++j)
      rows[j] = source.by_rows.divide(folding.first_row + min(batch * kRows + j, folding.rows - 1));
    pending[i].request(source.grid, source.pitch, rows,
                       source.by_cols.divide(group * static_cast<uint32_t>(w.scale.group_cols)));
  }
  float factors[4][kRows];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const Matrix& values = folding.sources[i].grid.values;
    for (float& factor : factors[i]) factor = 1;
    if (values.data != nullptr) pending[i].get(values.dtype, factors[i]);
  }
#pragma unroll
  for (uint32_t j = 0; j < kRows; ++j) {
    if (batch * kRows + j >= folding.rows) break;
    const uint32_t place = (batch * kRows + j) * folding.groups + group;
    const Affine affine =
        make_affine(w, factors[0][j] * factors[1][j], factors[2][j] * factors[3][j]);
    folding.scales[place] = affine.scale;
    if (folding.shifts != nullptr) folding.shifts[place] = affine.shift;
  }
}

int64_t groups_of(const Weight& w) { return ceil_div(w.k, w.scale.group_cols); }

// A shift that all rows share, such as Q6_K's zero point, stays as it is.
bool folds_shift(const Weight& w) {
  return has_shift(w) && (w.coarse_shift.values.data != nullptr || w.shift.values.row_stride != 0);
}

Weight describe_folded(const Weight& w, int64_t first, int64_t rows, char* scratch) {
  const int64_t groups = groups_of(w);
  const int64_t skipped_bytes = first * w.row_stride_bits / 8;
  const auto grid = [&](int64_t index) -> Grid {
    return {{in_scratch(scratch, index * rows * groups * dtype_bytes(BITROOF_F32)), BITROOF_F32,
             rows, groups, groups, 1},
            1,
            w.scale.group_cols};
  };
  Weight slab = w;
  slab.n = rows;
  slab.codes = static_cast<const char*>(w.codes) + skipped_bytes;
  slab.code_bytes -= skipped_bytes;
  slab.scale = grid(0);
  slab.shift.group_rows = 1;
  slab.shift.values.rows = rows;
  if (folds_shift(w)) {
    slab.shift = grid(1);
    slab.shift_is_zero_point = 0;
  }
  slab.coarse_scale = slab.coarse_shift = {};
  return slab;
}

Status fold(const Weight& w, int64_t first, const Problem& slab, const Device& device,
            const Context& context) {
  const Folding folding{{source_of(w.scale), source_of(w.coarse_scale), source_of(w.shift),
                         source_of(w.coarse_shift)},
                        static_cast<uint32_t>(first),
                        static_cast<uint32_t>(slab.w.n),
                        static_cast<uint32_t>(groups_of(w)),
                        Divisor(groups_of(w)),
                        static_cast<float*>(slab.w.scale.values.data),
                        folds_shift(w) ? static_cast<float*>(slab.w.shift.values.data) : nullptr};
  const int64_t threads = ceil_div<int64_t>(slab.w.n, kRows) * groups_of(w);
  return launch(entry_of<fold_kernel>(), {ceil_div<int64_t>(threads, kThreads), kThreads}, device,
                context, w, folding);
}

Rewriter folder(const Weight& w) {
  const int64_t row_bytes = groups_of(w) * (folds_shift(w) ? 2 : 1) * dtype_bytes(BITROOF_F32);
  return {backend().kernels, row_bytes, kCachedBytes, describe_folded, fold};
}

}  // namespace

std::optional<Schedule> schedule_folded(const Problem& p, const Device& device,
                                        int64_t scratch_limit) {
  if (!has_coarse_factors(p.w) || !has_aligned_rows(p.w, 16)) return std::nullopt;
  for (const Grid* grid : {&p.w.scale, &p.w.shift, &p.w.coarse_scale, &p.w.coarse_shift}) {
    if (!has_short_strides(*grid)) return std::nullopt;
  }
  return schedule_rewritten(folder(p.w), p, device, scratch_limit);
}

Status run_folded(const Problem& p, const Schedule& schedule, const Device& device,
                  const Context& context) {
  return run_rewritten(folder(p.w), p, schedule, device, context);
}

}  // namespace bitroof::cuda
