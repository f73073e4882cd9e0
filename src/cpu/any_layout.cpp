#include "cpu/any_layout.h"

#include "cpu/tasks.h"
#include "format/patches.h"

namespace bitroof::cpu {
namespace {

constexpr double kElementUs = 0.01;

double weights_in(const Weight& w) { return static_cast<double>(w.n) * static_cast<double>(w.k); }

// A task takes 64 rows, and goes through them in the order of the source.
template <int32_t kLayout>
void copy_rows(const SlabCopy& copy, int64_t task) {
  constexpr int64_t kAcross = kLayout == BITROOF_LAYOUT_MARLIN ? 8 : 16;
  const SlabCopy own = copy;  // or every store to the slab might have changed it
  const PatchCounts counts = count_patches(own.slab, kLayout);
  const int64_t first = task * kAcross;
  const int64_t end = std::min(first + kAcross, counts.across);
  if constexpr (kLayout == BITROOF_LAYOUT_AWQ) {
    for (int64_t across = first; across < end; ++across) {
      for (int64_t along = 0; along < counts.along; ++along)
        copy_patch<kLayout>(own, across, along);
    }
  } else {
    for (int64_t along = 0; along < counts.along; ++along) {
      for (int64_t across = first; across < end; ++across) copy_patch<kLayout>(own, across, along);
    }
  }
  if (!has_permuted_factors(own.w)) return;
  for (int group = 0; group < own.w.scale.values.cols; ++group) {
    for (int row = 0; row < kMarlinTileRows; ++row)
      copy_factors(own, static_cast<int>(task) * kMarlinTileRows + row, group);
  }
}

}  // namespace

Status copy_slab(const SlabCopy& copy, const Device& device, const Context& context) {
  with_layout(copy.w, [&]<class Kind>(Kind /*kind*/) {
    run_tasks(context, workers_for(copy_slab_cost_us(copy.slab, device), device),
              ceil_div<int64_t>(copy.slab.n, kMarlinTileRows),
              [&](int64_t task, int64_t /*worker*/) { copy_rows<Kind::value>(copy, task); });
  });
  return BITROOF_OK;
}

double copy_slab_cost_us(const Weight& slab, const Device& /*device*/) {
  constexpr double kBytesPerUs = 1500;
  return static_cast<double>(slab.code_bytes) / kBytesPerUs;
}

Status dequantize_any_layout(const Weight& w, const Matrix& out, const Device& device,
                             const Context& context) {
  run_tasks(context, workers_for(kElementUs * weights_in(w), device), w.n,
            [&](int64_t n, int64_t /*worker*/) {
              for (int64_t k = 0; k < w.k; ++k) store(out, n, k, weight_in_layout(w, n, k));
            });
  return BITROOF_OK;
}

std::optional<Schedule> schedule_any_layout(const Problem& p, const Device& device,
                                            int64_t /*scratch_limit*/) {
  const double cost_us = kElementUs * weights_in(p.w) * static_cast<double>(p.x.rows);
  return Schedule{.cost_us = cost_us, .split = workers_for(cost_us, device)};
}

Status run_any_layout(const Problem& p, const Schedule& schedule, const Device& /*device*/,
                      const Context& context) {
  const float step = level_step(p.w, p.x);
  run_tasks(context, schedule.split, p.w.n, [&](int64_t n, int64_t /*worker*/) {
    for (int64_t m = 0; m < p.x.rows; ++m)
      store_product(p, m, n, dot_in_layout(p, m, n, step, 0, 1));
  });
  return BITROOF_OK;
}

}  // namespace bitroof::cpu
