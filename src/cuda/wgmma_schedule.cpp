// Schedules and launches the wgmma kernel.
#include "cuda/wgmma.h"

#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>

#include <algorithm>

#include "cuda/kernels.h"

namespace bitroof::cuda {
extern int g_prefetch;
extern int g_early;
int g_persist = 1;
namespace wgmma {
namespace {

bool can_store_pairs(const Problem& p) {
  return p.y.dtype == p.x.dtype && p.w.n % 2 == 0 && has_aligned_rows(p.y, 4);
}

int threads_of(const Schedule& schedule) {
  return static_cast<int>(schedule.tile_n) / kGroupRows * kGroupThreads;
}

Layout make_layout(const Problem& p, Codes codes, const Schedule& schedule, const Device& device) {
  const auto tile_m = static_cast<int>(schedule.tile_m);
  const auto tile_n = static_cast<int>(schedule.tile_n);
  const int columns = stage_columns(codes, tile_m);
  Layout layout{};
  layout.m_tiles = static_cast<uint32_t>(ceil_div(p.x.rows, schedule.tile_m));
  layout.n_tiles = static_cast<uint32_t>(ceil_div(p.w.n, schedule.tile_n));
  layout.band = static_cast<uint32_t>(2048 / tile_m);
  layout.tile_n = tile_n;
  layout.split = schedule.split;
  layout.by_split = Divisor(schedule.split);
  layout.steps = ceil_div(static_cast<int>(p.w.k), columns);
  layout.stages = schedule.stages;
  layout.code_bytes = columns * p.w.bits / 8;
  layout.code_pitch = swizzle_bytes(codes, tile_m) != 0 ? layout.code_bytes : layout.code_bytes | 16;
  layout.stage_bytes = 2 * tile_m * columns + tile_n * layout.code_pitch;
  layout.stores_pairs = can_store_pairs(p);
  layout.clusters = layout.m_tiles * layout.n_tiles;
  int ring_bytes = layout.stages * layout.stage_bytes;
  if (layout.split == 1 && layout.stores_pairs) {
    layout.clusters = std::min(layout.clusters, static_cast<uint32_t>(g_persist * device.processors));
  } else {
    ring_bytes = std::max(ring_bytes, round_up(tile_m / 8, layout.split) * threads_of(schedule) * 16);
  }
  layout.barrier_offset = traits_of(codes).table_bytes + ring_bytes;
  layout.shared_bytes = layout.barrier_offset + 16 * layout.stages + threads_of(schedule) / 32 * 8;
  layout.delay = g_prefetch; layout.once = g_early & 1;
  layout.factors = factor_layout(p.w);
  return layout;
}

// Two-dimensional extents, innermost first.
using Extent = std::array<int64_t, 2>;

Status encode_map(CUtensorMap& map, CUtensorMapDataType type, const void* data, Extent size,
                  int64_t pitch, Extent box, CUtensorMapSwizzle swizzle) {
  // Through the runtime, so that the library loads on machines without a driver.
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  if (encode == nullptr) return fail(BITROOF_DEVICE_ERROR, "the driver lacks cuTensorMapEncodeTiled");
  const std::array sizes{static_cast<cuuint64_t>(size[0]), static_cast<cuuint64_t>(size[1])};
  const std::array boxes{static_cast<cuuint32_t>(box[0]), static_cast<cuuint32_t>(box[1])};
  // A single row may have any stride, but the map insists on an aligned one.
  const auto stride = static_cast<cuuint64_t>(size[1] == 1 ? 16 : pitch);
  const std::array<cuuint32_t, 2> every_element{1, 1};
  const CUresult result =
      encode(&map, type, 2, const_cast<void*>(data), sizes.data(), &stride, boxes.data(),
             every_element.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
             g_early & 2 ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result == CUDA_SUCCESS) return BITROOF_OK;
  return fail(BITROOF_DEVICE_ERROR, "CUDA failed while describing a tensor: error %d", result);
}

CUtensorMapSwizzle swizzle_of(int bytes) {
  if (bytes == 0) return CU_TENSOR_MAP_SWIZZLE_NONE;
  if (bytes == 32) return CU_TENSOR_MAP_SWIZZLE_32B;
  return bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B;
}

}  // namespace
}  // namespace wgmma

std::optional<Schedule> schedule_wgmma(const Problem& p, const Device& device,
                                       int64_t /*scratch_limit*/) {
  using namespace wgmma;
  const auto line = find_instance(p.w, p.x);
  if (!line || !device.has_wgmma) return std::nullopt;
  const Codes codes = kInstances[static_cast<size_t>(*line)].codes;
  Schedule schedule;
  schedule.tile_m = 16;
  while (schedule.tile_m < std::min<int64_t>(p.x.rows, 128)) schedule.tile_m *= 2;
  schedule.tile_n = p.x.rows > 64 ? 256 : 128;
  schedule.split = p.x.rows > 256 || p.w.k < 1024 ? 1 : 3;
  schedule.stages = 4;
  schedule.cost_us = 2;
  while (make_layout(p, codes, schedule, device).shared_bytes > device.block_shared_bytes) --schedule.stages;
  return schedule;
}

Status run_wgmma(const Problem& p, const Schedule& schedule, const Device& device,
                 const Context& context) {
  using namespace wgmma;
  const int line = find_instance(p.w, p.x).value_or(0);
  const Codes codes = kInstances[static_cast<size_t>(line)].codes;
  const Layout layout = make_layout(p, codes, schedule, device);
  const DeviceScope scope(context.device);
  BITROOF_TRY(scope.status());
  CUtensorMap x_map;
  CUtensorMap code_map;
  BITROOF_TRY(encode_map(x_map, CU_TENSOR_MAP_DATA_TYPE_UINT16, p.x.data, {p.x.cols, p.x.rows},
                         2 * p.x.row_stride, {kBoxColumns, schedule.tile_m}, CU_TENSOR_MAP_SWIZZLE_128B));
  BITROOF_TRY(encode_map(code_map, CU_TENSOR_MAP_DATA_TYPE_UINT8, p.w.codes,
                         {ceil_div<int64_t>(p.w.k * p.w.bits, 8), p.w.n}, p.w.row_stride_bits / 8,
                         {layout.code_pitch, schedule.tile_n}, swizzle_of(swizzle_bytes(codes, static_cast<int>(schedule.tile_m)))));
  const auto tile_m = static_cast<int>(schedule.tile_m);
  Entry& entry = p.x.dtype == BITROOF_BF16 ? find_entry<BITROOF_BF16>(line, tile_m)
                                           : find_entry<BITROOF_F16>(line, tile_m);
  const LaunchShape shape{int64_t{layout.clusters} * layout.split, threads_of(schedule) + loader_threads(tile_m),
                          layout.shared_bytes, layout.split};
  return launch(entry, shape, device, context, {&p, &layout, &x_map, &code_map});
}

}  // namespace bitroof::cuda
