#include "cpu/codes.h"

#include <algorithm>

namespace bitroof::cpu {
namespace {

CodecKind codec_kind(const Weight& w, const Matrix& x) {
  if (w.code_type == BITROOF_CODE_E4M3) return CodecKind::kE4m3;
  if (w.code_type == BITROOF_CODE_E5M2) return CodecKind::kE5m2;
  if (w.bits == 1) return CodecKind::kTable1;
  if (w.bits == 2) return CodecKind::kTable2;
  if (w.bits == 3) return CodecKind::kTable3;
  if (w.bits == 4) {
    const bool exact = is_integer(w) || w.table.dtype == BITROOF_BF16 ||
                       w.table.dtype == BITROOF_I8 || has_rounded_table(w, x);
    return exact ? CodecKind::kTable4Bf16 : CodecKind::kTable4;
  }
  if (!is_integer(w)) return CodecKind::kWideTable;
  if (w.bits < 8) return CodecKind::kWideInteger;
  return w.code_type == BITROOF_CODE_SIGNED ? CodecKind::kInt8 : CodecKind::kUint8;
}

}  // namespace

CodeTable::CodeTable(const Weight& w, const Matrix& x, float center)
    : kind(codec_kind(w, x)),
      step(level_step(w, x)),
      bits(w.bits),
      sign_bit(w.code_type == BITROOF_CODE_SIGNED ? 1 << (w.bits - 1) : 0) {
  if (bits > 4 && kind != CodecKind::kWideTable) return;
  const uint32_t codes = 1U << bits;
  for (uint32_t code = 0; code < std::max(codes, 16U); ++code) {
    values[code] = code_level(w, x, code & (codes - 1), step) - center;
  }
  for (size_t byte = 0; byte < planes.size(); ++byte) {
    for (size_t code = 0; code < planes[byte].size(); ++code) {
      planes[byte][code] = static_cast<uint8_t>(bit_cast<uint32_t>(values[code]) >> (8 * byte));
    }
  }
}

void copy_codes(const Weight& w, int64_t n, int64_t k, int64_t count, uint8_t* out,
                int64_t out_bytes) {
  const int64_t bit = n * w.row_stride_bits + k * w.bits;
  const uint8_t* source = static_cast<const uint8_t*>(w.codes) + bit / 8;
  const auto skip = static_cast<int>(bit % 8);
  const int64_t last = (skip + count * w.bits - 1) / 8;
  for (int64_t i = 0; i < last; ++i) {
    out[i] = static_cast<uint8_t>((source[i] | source[i + 1] << 8) >> skip);
  }
  const auto bytes = ceil_div<int64_t>(count * w.bits, 8);
  if (last < bytes) out[last] = static_cast<uint8_t>(source[last] >> skip);
  std::fill(out + bytes, out + out_bytes, uint8_t{0});
}

}  // namespace bitroof::cpu
