// The many-row kernel's stages of shared memory, and the copies that fill them.
#pragma once

#include "cuda/many_rows/work.cuh"

namespace bitroof::cuda::many_rows {

// This thread's part in copying kRows rows of one operand, a step at a time: the same piece of
// every few rows. Places past the operand's last row keep whatever they held, and their sums are
// dropped.
template <class Tile, int kRows, int kBits, bool kIsWeight>
class RowCopier {
  static constexpr int kMostBytes = Tile::kColumns * (kBits == 0 ? 8 : kBits) / 8;
  static constexpr int kPieceBytes = is_swizzled(kBits) || Tile::kColumns % 128 == 0 ? 16 : 8;
  static constexpr int kRowThreads = std::bit_ceil(unsigned{kMostBytes / kPieceBytes});
  static constexpr int kPassRows = Tile::kThreads / kRowThreads;
  static constexpr int kPasses = ceil_div(kRows, kPassRows);
  static constexpr int kPassBytes = kPassRows * row_pitch(Tile::kColumns, kBits);
  using Piece = std::conditional_t<kPieceBytes == 16, uint4, uint2>;

 public:
  static constexpr int kBytes = kRows * row_pitch(Tile::kColumns, kBits);

  BITROOF_DEVICE RowCopier(const void* data, int64_t pitch, int bits, int64_t rows, int first_row,
                           int first_k)
      : pitch_(static_cast<uint32_t>(pitch)),
        bits_(kBits == 0 ? bits : kBits),
        to_(kept(place_in_stage<Tile::kColumns, kBits>(own_place(), own_offset()))) {
    const int own_row = first_row + row_at(own_place());
    from_ = static_cast<const char*>(data) + uint64_t{pitch_} * own_row + first_k / 8 * bits_ +
            own_offset();
    rows_left_ = kept(
        own_offset() < step_bytes() ? min(static_cast<int>(rows), first_row + kRows) - own_row : 0);
  }

  // Starts on the next step, if it is whole. Without asynchronous copies it waits in registers.
  BITROOF_DEVICE void request(uint32_t stage, bool whole) {
    const int rows = whole ? rows_left_ : 0;
    const char* from = from_;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const bool wanted = row_of(pass) < rows;
      if (ptx::has_async_copies()) {
        ptx::copy_async_if<kPieceBytes>(wanted, target(pass, stage), from);
      } else {
        held_[pass] = wanted ? *reinterpret_cast<const Piece*>(from) : Piece{};
      }
      from += int64_t{pitch_} * (row_of(pass + 1) - row_of(pass));
      // Hidden, so that each pass's offset does not take two registers for good.
      if (ptx::has_async_copies()) ptx::pin(from);
    }
    from_ += step_bytes();
  }

  BITROOF_DEVICE void store_held(uint32_t stage) const {
    if (ptx::has_async_copies()) return;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (row_of(pass) < rows_left_) ptx::shared_at<Piece>(target(pass, stage)) = held_[pass];
    }
  }

  // The step that was passed over `ago` requests ago. Zeros follow its columns.
  BITROOF_DEVICE void copy_short_step(uint32_t stage, int ago, int columns) const {
    const int bytes = max(0, min(kPieceBytes, (columns * bits_ + 7) / 8 - own_offset()));
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass) {
      if (row_of(pass) < rows_left_)
        ptx::copy_async<kPieceBytes>(target(pass, stage),
                                     from_ + int64_t{pitch_} * row_of(pass) - ago * step_bytes(),
                                     bytes);
    }
  }

 private:
  static BITROOF_DEVICE int row_at(int place) { return kIsWeight ? row_in_place(place) : place; }
  static BITROOF_DEVICE int row_of(int pass) { return row_at(pass * kPassRows); }
  static BITROOF_DEVICE int own_place() { return static_cast<int>(threadIdx.x) / kRowThreads; }
  static BITROOF_DEVICE int own_offset() {
    return static_cast<int>(threadIdx.x) % kRowThreads * kPieceBytes;
  }

  [[nodiscard]] BITROOF_DEVICE int step_bytes() const { return Tile::kColumns / 8 * bits_; }
  [[nodiscard]] BITROOF_DEVICE uint32_t target(int pass, uint32_t stage) const {
    return stage + (to_ ^ swizzle_of<Tile::kColumns, kBits>(pass * kPassRows)) + pass * kPassBytes;
  }

  uint32_t pitch_;
  int bits_;
  uint32_t to_;
  const char* from_;
  int rows_left_;
  Piece held_[kPasses] = {};
};

// One stage is read while the others are filled. Long steps gain more than further stages do.
//
// In each step the whole block calls advance, request_codes, request_inputs and finish_copies.
// None of them branches, so that copies mingle with products.
template <class Tile, int kInputBits, int kCodeBits>
class Stages {
  using InputCopier = RowCopier<Tile, Tile::kM, kInputBits, false>;
  using CodeCopier = RowCopier<Tile, Tile::kN, kCodeBits, true>;
  static constexpr int kCodeOffset = InputCopier::kBytes;
  static constexpr int kLast = Tile::kStages - 1;

 public:
  BITROOF_DEVICE Stages(const Problem& p, const Work& work, uint32_t address)
      : inputs_(p.x.data, p.x.row_stride * (kInputBits / 8), kInputBits, p.x.rows, work.first_m,
                work.first_k),
        codes_(p.w.codes, p.w.row_stride_bits >> 3, p.w.bits, p.w.n, work.first_n, work.first_k) {
#pragma unroll
    for (int i = 0; i < Tile::kStages; ++i)
      order_[i] = kept(address + i * (kCodeOffset + CodeCopier::kBytes));
  }

  // Requests every stage but one. Then comes finish_copies.
  BITROOF_DEVICE void start(const Work& work) {
#pragma unroll
    for (int step = 0; step < kLast; ++step) {
      if (step > 0) rotate();
      const bool whole = work.first_k + (step + 1) * Tile::kColumns <= work.end_k;
      request_codes(whole);
      request_inputs(whole);
    }
  }

  BITROOF_DEVICE void advance() {
    rotate();
    ptx::wait_for_copies<kLast - 1>();
    __syncthreads();
  }

  BITROOF_DEVICE void request_codes(bool whole) {
    codes_.request(order_[kLast] + kCodeOffset, whole);
  }

  BITROOF_DEVICE void request_inputs(bool whole) {
    codes_.store_held(order_[kLast] + kCodeOffset);
    inputs_.request(order_[kLast], whole);
  }

  BITROOF_DEVICE void finish_copies() const { inputs_.store_held(order_[kLast]); }

  // Fills the stage that is read next.
  BITROOF_DEVICE void copy_short_step(int columns) const {
    codes_.copy_short_step(order_[1] + kCodeOffset, kLast, columns);
    inputs_.copy_short_step(order_[1], kLast, columns);
    ptx::commit_copies();
    // An empty group makes that one old enough for the next wait.
    static_assert(Tile::kStages <= 4);
    if constexpr (Tile::kStages == 4) ptx::commit_copies();
  }

  [[nodiscard]] BITROOF_DEVICE uint32_t inputs() const { return order_[0]; }
  [[nodiscard]] BITROOF_DEVICE uint32_t codes() const { return order_[0] + kCodeOffset; }

 private:
  BITROOF_DEVICE void rotate() {
    ptx::commit_copies();
    const uint32_t free = order_[0];
#pragma unroll
    for (int i = 0; i < kLast; ++i) order_[i] = order_[i + 1];
    order_[kLast] = free;
  }

  InputCopier inputs_;
  CodeCopier codes_;
  uint32_t order_[Tile::kStages];  // in which they are read
};

}  // namespace bitroof::cuda::many_rows
