// The many-row kernel's operands for int8 and e4m3 inputs, and for dense weights of 16 bits, whose
// bytes tensor cores take in the same order.
//
// Integer sums are exact, and scaled at the end. FP8 tensor cores keep too few bits of a long sum,
// so each stage's is scaled and added in f32; those scales may therefore change along K.
#include "cuda/decoders/to_bytes.cuh"
#include "cuda/many_rows/kernel.cuh"

namespace bitroof::cuda::many_rows {
namespace {

template <ByteCodes kCodes, int kShape, class T = uint8_t>
class ByteProduct {
  static constexpr bool kIsDense = sizeof(T) == 2;
  static constexpr bool kIsFp8 = is_fp8(kCodes);

 public:
  using Tile = many_rows::Tile<kShape>;
  using Input = T;
  using Sum = std::conditional_t<kIsFp8 || kIsDense, float, int>;
  static constexpr int kInputBits = 8;
  static constexpr int kCodeBits = traits_of(kCodes).bits;
  static constexpr int kInputRows = 16;  // in one read

  struct Weights {
    uint32_t tiles[Tile::kWarpN / 16][4];
    float scales[Tile::kQuadRows];  // for FP8
  };

  BITROOF_DEVICE ByteProduct(const Problem& p, const Layout& layout, const Work& work,
                             uint32_t table) {
    const int lane = lane_index();
    own_inputs_ = kept(place_in_stage<Tile::kColumns, kInputBits>(
        Tile::warp_first_m() + lane % 8 + lane / 16 * 8, lane / 8 % 2 * 16));
    own_codes_ = kept(place_in_stage<Tile::kColumns, kCodeBits>(
        Tile::warp_first_n() + (kCodeBits == 8 ? lane % 16 : quad_index()),
        kCodeBits == 8 ? lane / 16 * 16 : 0));
    decoder_.prepare(p, table, Tile::kThreads);
    if constexpr (kIsFp8) request_scales(p.w, layout, work, work.first_k);
  }

  BITROOF_DEVICE Weights read_weights(const Weight& w, const Layout& layout, const Work& work,
                                      uint32_t codes, int k, int column) {
    Weights weights;
    if constexpr (kIsFp8) {
      static_assert(kPromotionColumns % Tile::kColumns == 0);
      if (column == 0) {
        pending_.get(w.scale.values.dtype, scales_);
        request_scales(w, layout, work, k + Tile::kColumns);
      }
      memcpy(weights.scales, scales_, sizeof(scales_));
    }
#pragma unroll
    for (int i = 0; i < Tile::kWarpN / 16; ++i) {
      const auto row = [&](int half) {
        return stage_row<Tile::kColumns, kCodeBits>(codes + own_codes_, 16 * i + 8 * half);
      };
      if constexpr (kCodeBits == 8) {
        ptx::load_tiles(weights.tiles[i], row(0).at(column));
      } else {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const ByteUnit unit = decoder_.decode(row(half), column / kUnitWeights);
          weights.tiles[i][half] = unit.low;
          weights.tiles[i][2 + half] = unit.high;
        }
      }
    }
    return weights;
  }

  BITROOF_DEVICE void read_inputs(uint32_t (&inputs)[4], uint32_t stage, int column,
                                  int first_row) const {
    const auto row = stage_row<Tile::kColumns, kInputBits>(stage + own_inputs_, first_row);
    ptx::load_tiles(inputs, row.at(column));
  }

  BITROOF_DEVICE void multiply(Sums<Sum, Tile>& sums, const Weights& weights,
                               const uint32_t (&inputs)[4], int first_row, bool ends_stage) {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
#pragma unroll
      for (int i = 0; i < Tile::kWarpN / 16; ++i) {
        Sum(&tile)[4] = sums.tiles[i][first_row / 8 + j];
        if constexpr (kIsFp8) {
          float (&partial)[4] = stage_sums_.tiles[i][first_row / 8 + j];
          ptx::mma_fp8<kCodes == ByteCodes::kE5m2>(partial, weights.tiles[i], inputs[2 * j],
                                                   inputs[2 * j + 1]);
#pragma unroll
          for (int element = 0; element < 4 && ends_stage; ++element) {
            tile[element] += partial[element] * weights.scales[2 * i + element / 2];
            partial[element] = 0;
          }
        } else if constexpr (kIsDense) {
          ptx::mma<T>(tile, weights.tiles[i], inputs[2 * j], inputs[2 * j + 1]);
        } else {
          ptx::mma_int8(tile, weights.tiles[i], inputs[2 * j], inputs[2 * j + 1]);
        }
      }
    }
  }

  BITROOF_DEVICE void get_row_units(const Weight& w, const Layout& layout, const Work& work,
                                    float (&units)[Tile::kQuadRows]) {
    if constexpr (!kIsFp8) {
      request_scales(w, layout, work, 0);
      pending_.get(w.scale.values.dtype, units);
    }
#pragma unroll
    for (float& unit : units) unit = kIsFp8 ? 1.0F : unit * decoder_.step;
  }

 private:
  BITROOF_DEVICE void request_scales(const Weight& w, const Layout& layout, const Work& work,
                                     int k) {
    uint32_t rows[Tile::kQuadRows];
#pragma unroll
    for (int i = 0; i < Tile::kQuadRows; ++i)
      rows[i] = layout.factors.group_rows.divide(Tile::nearest_row(w, work, i));
    const uint32_t group = kIsFp8 ? PendingAffines<1>::group_of(w, layout.factors, k) : 0;
    pending_.request(w.scale, layout.factors.scale, rows, group);
  }

  ByteDecoder<kCodes> decoder_;
  uint32_t own_inputs_, own_codes_;
  PendingFloats<Tile::kQuadRows> pending_;
  float scales_[Tile::kQuadRows] = {};
  Sums<float, Tile> stage_sums_;
};

}  // namespace

Entry& find_entry(ByteCodes codes, int shape) {
  constexpr size_t kShapes = kTileShapes.size();
  return *select_entry<kByteCodeCount * kShapes>(
      static_cast<size_t>(codes) * kShapes + shape, []<class Index>(Index /*index*/) -> Entry* {
        constexpr auto kCodes = static_cast<ByteCodes>(Index::value / kShapes);
        constexpr int kShape = Index::value % kShapes;
        if constexpr (has_tile(kCodes, kShape)) {
          return &entry_of<kernel<ByteProduct<kCodes, kShape>>>();
        } else {
          return nullptr;
        }
      });
}

Entry& find_dense_entry(int32_t dtype, int shape) {
  return *select_entry<kTileShapes.size()>(shape, [&]<class Index>(Index /*index*/) -> Entry* {
    if constexpr (has_dense_tile(Index::value)) {
      return dtype == BITROOF_BF16
                 ? &entry_of<kernel<ByteProduct<ByteCodes::kInt8, Index::value, Bf16>>>()
                 : &entry_of<kernel<ByteProduct<ByteCodes::kInt8, Index::value, F16>>>();
    } else {
      return nullptr;
    }
  });
}

}  // namespace bitroof::cuda::many_rows
