// The matrix-vector kernel, for one or two rows of x: codes go from memory straight to registers.
//
// Each warp works alone on items of 16 rows by four chunks. It issues all of an item's loads at
// once, and needs no barrier until the block adds up the items, in order.
//
// With so few rows, the eight columns of the tensor cores' B operand hold all four chunks of x.
// Chunk t's product is then right in columns 2t and 2t + 1, which belong to lane t of each quad.
// So that lane alone loads and applies the chunk's scale and shift, and one pass gives every Σx.
// For short groups and one row of x, the two columns hold the two halves of the chunk instead.
#include "cuda/decoders/all.cuh"
#include "cuda/factors.cuh"
#include "cuda/gemv/layout.h"

namespace bitroof::cuda::gemv {
namespace {

// Unless `exists`, the words are zeros if kZeros, and otherwise anything.
template <bool kReadOnce, bool kZeros, int kWords>
BITROOF_DEVICE void load_words(uint32_t (&words)[kWords], const char* address, bool exists) {
  constexpr int kPiece = kWords % 4 == 0 ? 4 : 2 - kWords % 2;
#pragma unroll
  for (int i = 0; i < kWords; i += kPiece) {
    // Pieces of one run share their sectors, so those should stay in L1.
    ptx::load_global<kPiece, kReadOnce && kPiece == kWords, kZeros>(words + i, address + 4 * i,
                                                                    exists);
  }
}

template <class T, Codes kCodes, int kSpan>
class Item {
  static constexpr bool kGrouped = kSpan != 0;
  static constexpr bool kTwoSpans = spans_per_chunk({kCodes, kSpan}) == 2;
  static constexpr int kRun = run_length({kCodes, kSpan});
  static constexpr int kChunk = 4 * kRun;
  static constexpr int kCodeWords = kRun * traits_of(kCodes).bits / 32;
  // Past the end of K the inputs are zeros, so the codes matter only if they could be NaN.
  static constexpr bool kZerosCodes = kCodes == Codes::kE4m3 || kCodes == Codes::kE5m2;
  using CodeDecoder = Decoder<T, kCodes>;
  static constexpr bool kOffsetLeavesLast = kGrouped && CodeDecoder::kOffsetIsSmall;

 public:
  // `rows` are the quad's two rows of W.
  BITROOF_DEVICE Item(const Layout& layout, const uint32_t (&rows)[2])
      : rows_{rows[0], rows[1]}, factors_{{layout.factors, rows}, {layout.factors, rows}} {}

  // The block's first item also waits for the previous kernel, with its addresses ready.
  BITROOF_DEVICE void request(const Problem& p, const Layout& layout, int first_k, bool first) {
    const Weight& w = p.w;
    const int own_k = first_k + lane_in_quad() * kRun;
    const int columns_left = static_cast<int>(w.k) - own_k;
    const int x_k = quad_index() / 2 * kChunk;
    const int64_t x_row = quad_index() % 2 < p.x.rows ? quad_index() % 2 * p.x.row_stride : 0;
    const char* inputs = static_cast<const char*>(p.x.data) + 2 * (x_row + own_k + x_k);
    const char* codes[2];
    for (int i = 0; i < 2; ++i) {
      codes[i] = static_cast<const char*>(w.codes) + rows_[i] * (w.row_stride_bits >> 3) +
                 own_k / kRun * (4 * kCodeWords);
    }
    const bool has_inputs =
        x_k < columns_left && (!kTwoSpans || lane_in_quad() / 2 == quad_index() % 2);
    if (first) {
      ptx::wait_for_previous_kernel_after(inputs, codes[0], codes[1]);
      ptx::let_next_kernel_start();
    }
#pragma unroll
    for (int chunk = 0; chunk < 4; ++chunk) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        load_words<true, kZerosCodes>(codes_[chunk][i], codes[i] + chunk * 16 * kCodeWords,
                                      chunk * kChunk < columns_left);
      }
    }
    load_words<false, true>(inputs_, inputs, has_inputs);
#pragma unroll
    for (int span = 0; span < (kGrouped ? spans_per_chunk({kCodes, kSpan}) : 0); ++span) {
      const int k = first_k + lane_in_quad() * kChunk + span * kSpan;
      factors_[span].request(w, layout.factors, PendingAffines<2>::group_of(w, layout.factors, k));
    }
  }

  // The sum for the quad's row lane_in_quad() / 2 and x's row lane_in_quad() % 2.
  BITROOF_DEVICE float multiply(const Weight& w, const CodeDecoder& decoder) const {
    float sums[4] = {};
    float x_sums[4] = {};
    if constexpr (kGrouped) {
#pragma unroll
      for (int i = 0; i < kRun / 2; i += 2) add_columns<T>(x_sums, inputs_[i], inputs_[i + 1]);
    }
#pragma unroll
    for (int chunk = 0; chunk < 4; ++chunk) {
      // Never taken, but no lookup is moved up past it, for which there are no registers.
      if (kGrouped && kCodes == Codes::kLookup3 && chunk == 2 && w.k == 0) return 0;
      float products[4] = {};
#pragma unroll
      for (int pair = 0; pair < kRun / 2; pair += 2) {
        uint32_t weights[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          weights[i] = decoder.pair_of(codes_[chunk][i % 2], pair + i / 2);
          if constexpr (!kOffsetLeavesLast) weights[i] = without_offset(decoder, weights[i]);
        }
        ptx::mma<T>(products, weights, inputs_[pair], inputs_[pair + 1]);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i)
        sums[i] = chunk == 0 || chunk == lane_in_quad() ? products[i] : sums[i];
    }
    if constexpr (kGrouped) {
      Affine affines[2][2];
      factors_[0].get(w, affines[0]);
      if constexpr (kTwoSpans) factors_[1].get(w, affines[1]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Affine affine = affines[kTwoSpans ? i % 2 : 0][i / 2];
        affine.scale *= decoder.unit;
        sums[i] = add_span<kOffsetLeavesLast>(0.0F, sums[i], x_sums[i], affine, decoder.offset,
                                              has_shift(w));
      }
    }
    if constexpr (kTwoSpans) {
      sums[0] += sums[1];
      sums[2] += sums[3];
    }
    // Each exchange halves the values that a lane keeps.
    const auto exchange = [](float low, float high, int bit) {
      const bool upper = (lane_in_quad() & bit) != 0;
      return (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, bit);
    };
    return exchange(exchange(sums[0], sums[2], 2), exchange(sums[1], sums[3], 2), 1);
  }

 private:
  uint32_t rows_[2];
  uint32_t codes_[4][2][kCodeWords];
  uint32_t inputs_[kRun / 2];
  PendingAffines<2> factors_[2];  // of each span
};

template <class T, Codes kCodes, int kSpan>
__global__ void __launch_bounds__(kMaxThreads, kResidentWarps* kWarpSize / kMaxThreads)
    kernel(const __grid_constant__ Problem p, const __grid_constant__ Layout layout) {
  const uint32_t table = ptx::dynamic_shared();
  const uint32_t item_sums = table + traits_of(kCodes).table_bytes;
  const int first_n = layout.shares.first(blockIdx.x);
  const int rows_n = layout.shares.count(blockIdx.x);
  const int items = ceil_div(rows_n, kTileRows) * layout.tile_items;
  const int warps = static_cast<int>(blockDim.x) / kWarpSize;
  // In the end, each thread finishes one element of y.
  const int own_row = static_cast<int>(threadIdx.x) / kMaxRows;
  const int own_m = static_cast<int>(threadIdx.x) % kMaxRows;
  RowFactors<kSpan == 0> row_factors(layout.factors, first_n + min(own_row, rows_n - 1));
  int index = warp_index();

  Decoder<T, kCodes> decoder(p.w);
#pragma unroll 1
  for (bool first = true; first || index < items; first = false, index += warps) {
    // A warp with no item repeats the last, so that it can still help to fill the table.
    const int own_index = min(index, items - 1);
    const int tile = static_cast<int>(layout.by_tile_items.divide(own_index));
    const auto row = [&](int i) -> uint32_t {
      return first_n + min(tile * kTileRows + 2 * quad_index() + i, rows_n - 1);
    };
    Item<T, kCodes, kSpan> item(layout, {row(0), row(1)});
    item.request(p, layout, (own_index - tile * layout.tile_items) * item_columns({kCodes, kSpan}),
                 first);
    if (first) {
      decoder.request(p.w);
      row_factors.request(p, layout.factors);
      decoder.prepare(p.w, table, static_cast<int>(blockDim.x));
      if constexpr (traits_of(kCodes).table_bytes > 0) __syncthreads();
    }
    const float sum = item.multiply(p.w, decoder);
    if (index < items)
      ptx::shared_at<float>(item_sums + index * kItemSumBytes + 4 * lane_index()) = sum;
  }
  __syncthreads();

  if (own_row >= rows_n || own_m >= p.x.rows) return;
  const uint32_t own_sums =
      item_sums + own_row / kTileRows * layout.tile_items * kItemSumBytes + 4 * lane_index();
  float sum = 0;
#pragma unroll 4
  for (int i = 0; i < layout.tile_items; ++i)
    sum += ptx::shared_at<float>(own_sums + i * kItemSumBytes);
  store(p.y, own_m, first_n + own_row, row_factors.apply(p, sum, decoder.unit));
}

}  // namespace

Entry& find_entry(int32_t input_dtype, int instance) {
  return *select_entry<kInstances.size()>(instance, [&]<class Line>(Line /*line*/) -> Entry* {
    constexpr Instance kInstance = kInstances[Line::value];
    if constexpr (serves(kInstance)) {
      return input_dtype == BITROOF_F16
                 ? &entry_of<kernel<F16, kInstance.codes, kInstance.span>>()
                 : &entry_of<kernel<Bf16, kInstance.codes, kInstance.span>>();
    } else {
      return nullptr;
    }
  });
}

}  // namespace bitroof::cuda::gemv
