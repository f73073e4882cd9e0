// Launches the wgmma kernels.
#include "cuda/kernels.h"
#include "cuda/tiled/hopper.h"
#include "cuda/wgmma/host.h"
#include "cuda/wgmma/tensor_map.h"

namespace bitroof::cuda {
namespace wgmma {
namespace {

BoxedMatrix code_boxes(const Weight& w, const Variant& variant, const Layout& layout) {
  if (!is_in_rows(w)) return tiled::tile_boxes(w, variant.columns);
  // That keeps memory pages open on a long stream, but delays the first stage of a short one.
  const bool fetches_ahead = layout.code_bytes >= 128 && layout.split == 1;
  return {w.codes,
          w.n,
          ceil_div<int64_t>(w.k * w.bits, 8),
          w.row_stride_bits / 8,
          layout.n_shares.count(0),
          layout.code_pitch,
          variant.swizzle_bytes(),
          fetches_ahead};
}

Status encode_maps(const Problem& p, const Variant& variant, const Layout& layout, Maps& maps) {
  const Weight& w = p.w;
  BITROOF_TRY(
      encode_map({p.x.data, p.x.rows, w.k * variant.x_bytes, p.x.row_stride * variant.x_bytes,
                  layout.x_box_rows, kBoxBytes, kBoxBytes},
                 maps.x));
  BITROOF_TRY(encode_map(code_boxes(w, variant, layout), maps.codes));
  if (const Matrix& hidden = p.lora_hidden; has_lora(p)) {
    BITROOF_TRY(encode_map({hidden.data, hidden.rows, 2 * hidden.cols, 2 * hidden.row_stride,
                            layout.x_box_rows, kBoxBytes, kBoxBytes},
                           maps.lora_hidden));
  }
  if (layout.buffered_rows == 0) return BITROOF_OK;
  return encode_map(
      {p.y.data, p.y.rows, 2 * w.n, 2 * p.y.row_stride, kStoredRows, kBoxBytes, kBoxBytes}, maps.y);
}

Entry& entry_for(const Problem& p, const Shape& shape, int tile_m) {
  if (shape.quantized) return find_entry(shape.byte_codes(), tile_m);
  if (!is_in_rows(p.w)) return tiled::find_wgmma_entry(p, tile_m);
  return p.x.dtype == BITROOF_BF16 ? find_entry<BITROOF_BF16>(shape.line, tile_m)
                                   : find_entry<BITROOF_F16>(shape.line, tile_m);
}

}  // namespace
}  // namespace wgmma

Status run_wgmma(const Problem& p, const Schedule& schedule, const Device& device,
                 const Context& context) {
  using namespace wgmma;
  const Shape shape = shape_of(p, schedule.variant);
  const Variant variant = variant_of(shape, schedule.tile_m);
  Layout layout = make_layout(shape, schedule);
  layout.factors = factor_layout(p.w);
  layout.lora_steps = static_cast<int>(ceil_div<int64_t>(2 * p.lora_up.cols, kBoxBytes));
  if (stores_directly(shape, schedule))
    layout.clusters =
        std::min(layout.clusters, static_cast<uint32_t>(schedule.blocks >> layout.paired));
  const DeviceScope scope(context.device);
  BITROOF_TRY(scope.status());
  Maps maps{};
  BITROOF_TRY(encode_maps(p, variant, layout, maps));
  auto* scratch = static_cast<float*>(context.scratch);
  if (shape.has_row_sums) {
    layout.row_sums = scratch;
    BITROOF_TRY(sum_rows(p.x, scratch, device, context));
    scratch += row_sum_bytes(shape) / 4;
  }
  Entry& entry = entry_for(p, shape, variant.tile_m);
  const LaunchShape grid{int64_t{layout.clusters} * layout.parts << layout.paired,
                         block_threads(shape, schedule), layout.shared_bytes,
                         cluster_size(schedule), schedule.resident};
  if (!splits_through_scratch(schedule))
    return launch(entry, grid, device, context, p, layout, maps);

  Problem parts = p;
  parts.y = {scratch, BITROOF_F32, layout.parts * shape.m, shape.n, shape.n, 1};
  parts.bias = {};
  BITROOF_TRY(launch(entry, grid, device, context, parts, layout, maps));
  return add_parts(p, scratch, layout.parts, device, context);
}

}  // namespace bitroof::cuda
