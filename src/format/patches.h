// Copies codes from the other layouts into rows, a patch of 64 or 128 bytes at a time.
#pragma once

#include "format/layouts.h"

namespace bitroof {

// A patch of Marlin's is every eighth row of a tile. The others are 16 bytes of four rows.
struct PatchCounts {
  int64_t across;  // the rows
  int64_t along;   // K
};

BITROOF_HOST_DEVICE PatchCounts count_patches(const Weight& slab, int32_t layout) {
  if (layout == BITROOF_LAYOUT_MARLIN) return {slab.n / 8, slab.k / kMarlinTileColumns};
  return {ceil_div<int64_t>(slab.n, 4), ceil_div<int64_t>(slab.k * slab.bits, 128)};
}

namespace patches {

template <int kCount>
struct alignas(4 * kCount) Words {
  uint32_t at[kCount];
};

// A GPU cannot load from any address.
template <int kCount>
BITROOF_HOST_DEVICE Words<kCount> read(const uint8_t* from) {
#if defined(__CUDA_ARCH__)
  if (is_aligned(from, 4 * kCount)) return *reinterpret_cast<const Words<kCount>*>(from);
#endif
  Words<kCount> words;
  memcpy(&words, from, sizeof(words));
  return words;
}

// `to` is aligned.
template <int kCount>
BITROOF_HOST_DEVICE void write(uint8_t* to, const Words<kCount>& words) {
#if defined(__CUDA_ARCH__)
  *reinterpret_cast<Words<kCount>*>(to) = words;
#else
  memcpy(to, &words, sizeof(words));
#endif
}

// Exchanges the bits of `low` under `mask << shift` with those of `high` under `mask`.
BITROOF_HOST_DEVICE void exchange(uint32_t& low, uint32_t& high, uint32_t mask, int shift) {
  const uint32_t differing = (low >> shift ^ high) & mask;
  high ^= differing;
  low ^= differing << shift;
}

BITROOF_HOST_DEVICE Words<4> transpose_bytes(Words<4> words) {
  for (int i = 0; i < 2; ++i) exchange(words.at[i], words.at[i + 2], 0x0000FFFF, 16);
  for (int i = 0; i < 4; i += 2) exchange(words.at[i], words.at[i + 1], 0x00FF00FF, 8);
  return words;
}

// Tiles keep the two codes of a pair in the two halves of a word. This puts them side by side.
template <int kBits>
BITROOF_HOST_DEVICE Words<4> join_pairs(Words<4> words) {
  for (uint32_t& word : words.at) {
    exchange(word, word, 0x0000FF00, 8);
    if (kBits == 4) exchange(word, word, 0x00F000F0, 4);
  }
  return words;
}

BITROOF_HOST_DEVICE void copy_awq(const uint8_t* from, uint8_t* to, int64_t pitch) {
  Words<4> rows[4];
  for (int64_t row = 0; row < 4; ++row) rows[row] = read<4>(from + 32 * row);
  for (int row = 0; row < 4; ++row)
    write(to + row * pitch, transpose_bytes(join_pairs<4>(rows[row])));
}

// `from` holds the words of a quad's four lanes, and `pitch` steps over eight rows.
template <int kBits>
BITROOF_HOST_DEVICE void copy_marlin(const uint8_t* from, uint8_t* to, int64_t pitch) {
  constexpr int kPieces = kBits / 4;  // of each lane
  Words<4> pieces[4 * kPieces];
  for (int64_t i = 0; i < int64_t{4} * kPieces; ++i) pieces[i] = read<4>(from + 16 * i);
  for (int word = 0; word < 4 * kPieces; ++word) {
    Words<4> quad;
    for (int lane = 0; lane < 4; ++lane)
      quad.at[lane] = pieces[lane * kPieces + word / 4].at[word % 4];
    quad = join_pairs<kBits>(quad);
    if (kBits == 4) {
      quad = transpose_bytes(quad);
      write<2>(to + 2 * pitch * word, {quad.at[0], quad.at[1]});
      write<2>(to + 2 * pitch * word + pitch, {quad.at[2], quad.at[3]});
    } else {
      for (int i = 0; i < 4; i += 2) exchange(quad.at[i], quad.at[i + 1], 0x0000FFFF, 16);
      write<4>(to + word * pitch, {quad.at[0], quad.at[2], quad.at[1], quad.at[3]});
    }
  }
}

// `rows` and `bytes` are those that exist from this patch on.
BITROOF_HOST_DEVICE void copy_transposed(const uint8_t* from, int64_t from_pitch, uint8_t* to,
                                         int64_t pitch, int64_t rows, int64_t bytes) {
  if (rows < 4 || bytes < 16) {
    for (int row = 0; row < 4 && row < rows; ++row) {
      for (int i = 0; i < 16; ++i) to[row * pitch + i] = i < bytes ? from[i * from_pitch + row] : 0;
    }
    return;
  }
  Words<4> squares[4];
  for (int i = 0; i < 16; ++i) squares[i / 4].at[i % 4] = read<1>(from + i * from_pitch).at[0];
  for (Words<4>& square : squares) square = transpose_bytes(square);
  for (int row = 0; row < 4; ++row) {
    write<4>(to + row * pitch,
             {squares[0].at[row], squares[1].at[row], squares[2].at[row], squares[3].at[row]});
  }
}

}  // namespace patches

// w has the layout kLayout.
template <int32_t kLayout>
BITROOF_HOST_DEVICE void copy_patch(const SlabCopy& copy, int64_t across, int64_t along) {
  const auto& [w, first_row, slab] = copy;
  constexpr bool kMarlin = kLayout == BITROOF_LAYOUT_MARLIN;
  const int64_t row = kMarlin ? across / 8 * kMarlinTileRows + across % 8 : 4 * across;
  const int64_t pitch = slab.row_stride_bits / 8;
  const auto* from = static_cast<const uint8_t*>(w.codes);
  uint8_t* to = static_cast<uint8_t*>(const_cast<void*>(slab.codes)) + row * pitch;
  if constexpr (kMarlin) {
    from += (along * w.n / 8 + first_row / 8 + across) * 16 * w.bits;
    if (w.bits == 4) return patches::copy_marlin<4>(from, to + 8 * along, 8 * pitch);
    patches::copy_marlin<8>(from, to + 16 * along, 8 * pitch);
  } else if constexpr (kLayout == BITROOF_LAYOUT_AWQ) {
    patches::copy_awq(from + (first_row + row) * (w.k / 2) + along / 2 * 128 + along % 2 * 16,
                      to + 16 * along, pitch);
  } else {
    patches::copy_transposed(from + 16 * along * w.n + first_row + row, w.n, to + 16 * along, pitch,
                             slab.n - row, ceil_div<int64_t>(w.k * w.bits, 8) - 16 * along);
  }
}

// If w has_permuted_factors: one group's scale and shift.
BITROOF_HOST_DEVICE void copy_factors(const SlabCopy& copy, int row, int group) {
  const int stored = factor_row(copy.w, static_cast<int>(copy.first_row) + row);
  const auto copy_one = [&](const Matrix& from, const Matrix& to) {
    const uint32_t raw = load_raw(from.data, from.dtype, offset_of(from, stored, group));
    auto* address = reinterpret_cast<uint8_t*>(address_of(to, row, group));
    if (dtype_bytes(to.dtype) == 4) return patches::write<1>(address, {raw});
    if (dtype_bytes(to.dtype) == 2) {
      *reinterpret_cast<uint16_t*>(address) = static_cast<uint16_t>(raw);
    } else {
      *address = static_cast<uint8_t>(raw);
    }
  };
  copy_one(copy.w.scale.values, copy.slab.scale.values);
  if (has_shift(copy.w)) copy_one(copy.w.shift.values, copy.slab.shift.values);
}

// Calls body(layout) with the layout, which is not rows, as a constant.
template <class Body>
auto with_layout(const Weight& w, const Body& body) {
  if (w.layout == BITROOF_LAYOUT_AWQ)
    return body(std::integral_constant<int32_t, BITROOF_LAYOUT_AWQ>{});
  if (w.layout == BITROOF_LAYOUT_MARLIN)
    return body(std::integral_constant<int32_t, BITROOF_LAYOUT_MARLIN>{});
  return body(std::integral_constant<int32_t, BITROOF_LAYOUT_TRANSPOSED>{});
}

}  // namespace bitroof
