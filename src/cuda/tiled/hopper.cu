// The wgmma kernel's instances that read tiles.
#include "cuda/tiled/hopper.h"
#include "cuda/tiled/sources.cuh"
#include "cuda/wgmma/kernel.cuh"

namespace bitroof::cuda::tiled {

Entry& find_wgmma_entry(const Problem& p, int tile_m) {
  constexpr size_t kKinds = 3;
  const size_t kind = p.w.layout == BITROOF_LAYOUT_AWQ ? 0 : p.w.bits / 4;
  return wgmma::select_tile<2 * kKinds>(
      kind + (p.x.dtype == BITROOF_BF16 ? kKinds : 0), tile_m,
      []<class Line, class Height>(Line /*line*/, Height /*height*/) -> Entry* {
        constexpr int kKind = Line::value % kKinds;
        constexpr Instance kInstance = kKind == 2 ? kBytes : kNibbles;
        using T = std::conditional_t<Line::value >= kKinds, Bf16, F16>;
        using Source = std::conditional_t<kKind == 0, AwqSource, MarlinSource<4 * kKind>>;
        if constexpr (has_wgmma_tile(Height::value)) {
          return &entry_of<
              wgmma::kernel<T, kInstance.codes, kInstance.span, Height::value, Source>>();
        } else {
          return nullptr;
        }
      });
}

}  // namespace bitroof::cuda::tiled
