// The many-row kernel's ring of stages, and the copies that fill it.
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

  // `first` is where the first step begins in the first row, of which `rows` exist.
  BITROOF_DEVICE void aim(const char* first, uint32_t pitch, int rows, int bits) {
    const int place = static_cast<int>(threadIdx.x) / kRowThreads;
    from_ = first + uint64_t{pitch} * row_at(place) + own_offset();
    to_ = kept(place_in_stage<Tile::kColumns, kBits>(place, own_offset()));
    rows_left_ = own_offset() < step_bytes(bits) ? min(rows, kRows) - row_at(place) : 0;
  }

  // Starts on the next step, if `wanted`. Without asynchronous copies it waits in registers.
  BITROOF_DEVICE void request(uint32_t to, uint32_t pitch, int bits, bool wanted) {
    const int rows = wanted ? rows_left_ : 0;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (row_at(pass * kPassRows) >= rows) continue;
      if (ptx::has_async_copies()) {
        ptx::copy_async<kPieceBytes>(target(pass, to), source(pass, pitch), kPieceBytes);
      } else {
        held_[pass] = *reinterpret_cast<const Piece*>(source(pass, pitch));
      }
    }
    from_ += step_bytes(bits);
  }

  BITROOF_DEVICE void store_held(uint32_t to) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (row_at(pass * kPassRows) < rows_left_)
        ptx::shared_at<Piece>(target(pass, to)) = held_[pass];
    }
  }

  // For a last step of fewer columns. Zeros follow them, so the tail of K needs no other care.
  BITROOF_DEVICE void copy_short_step(uint32_t to, uint32_t pitch, int bits, int columns) const {
    const int bytes = max(0, min(kPieceBytes, (columns * bits + 7) / 8 - own_offset()));
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass) {
      if (row_at(pass * kPassRows) < rows_left_)
        ptx::copy_async<kPieceBytes>(target(pass, to), source(pass, pitch), bytes);
    }
  }

 private:
  static BITROOF_DEVICE int row_at(int place) { return kIsWeight ? row_in_place(place) : place; }
  static BITROOF_DEVICE int own_offset() {
    return static_cast<int>(threadIdx.x) % kRowThreads * kPieceBytes;
  }
  static BITROOF_DEVICE int step_bytes(int bits) { return Tile::kColumns / 8 * bits; }

  [[nodiscard]] BITROOF_DEVICE const char* source(int pass, uint32_t pitch) const {
    return from_ + uint64_t{pitch} * static_cast<uint32_t>(row_at(pass * kPassRows));
  }

  [[nodiscard]] BITROOF_DEVICE uint32_t target(int pass, uint32_t to) const {
    return to + (to_ ^ swizzle_of<Tile::kColumns, kBits>(pass * kPassRows)) + pass * kPassBytes;
  }

  const char* from_ = nullptr;
  uint32_t to_ = 0;
  int rows_left_ = 0;
  Piece held_[kPasses] = {};
};

// After start(), each step is advance() and then refill(). The whole block calls them.
template <class Tile, int kInputBits, int kCodeBits>
class Ring {
  using InputCopier = RowCopier<Tile, Tile::kM, kInputBits, false>;
  using CodeCopier = RowCopier<Tile, Tile::kN, kCodeBits, true>;
  static constexpr int kStageBytes = InputCopier::kBytes + CodeCopier::kBytes;

 public:
  static constexpr int kCodeOffset = InputCopier::kBytes;

  BITROOF_DEVICE Ring(const Problem& p, const Layout& layout, uint32_t address)
      : first_(address),
        stages_(layout.stages),
        bits_(kCodeBits == 0 ? p.w.bits : kCodeBits),
        input_pitch_(static_cast<uint32_t>(p.x.row_stride * (kInputBits / 8))),
        code_pitch_(static_cast<uint32_t>(p.w.row_stride_bits >> 3)) {}

  // Fills every stage but one. Nothing may still be reading the ring.
  BITROOF_DEVICE void start(const Problem& p, const Work& work) {
    inputs_.aim(static_cast<const char*>(p.x.data) + uint64_t{input_pitch_} * work.first_m +
                    work.first_k * (kInputBits / 8),
                input_pitch_, static_cast<int>(p.x.rows) - work.first_m, kInputBits);
    codes_.aim(static_cast<const char*>(p.w.codes) + uint64_t{code_pitch_} * work.first_n +
                   work.first_k / 8 * bits_,
               code_pitch_, static_cast<int>(p.w.n) - work.first_n, bits_);
    columns_left_ = work.end_k - work.first_k;
    stage_ = first_;
#pragma unroll 1
    do {
      free_stage();
      refill();
    } while (ptx::has_async_copies() && stage_ != last());
  }

  // Waits for the next stage, and frees the one before.
  BITROOF_DEVICE void advance() {
    if (ptx::has_async_copies()) {
      static_assert(kMaxStages == 4);
      ptx::wait_for_copies<2>();
      if (stages_ < 4) {
        ptx::wait_for_copies<1>();
        if (stages_ < 3) ptx::wait_for_copies<0>();
      }
    } else if (columns_left_ >= 0) {
      inputs_.store_held(free_);
      codes_.store_held(free_ + kCodeOffset);
    }
    __syncthreads();
    free_stage();
  }

  // Has no branch, so that the copies mingle with the products.
  BITROOF_DEVICE void refill() {
    columns_left_ -= Tile::kColumns;
    inputs_.request(free_, input_pitch_, kInputBits, columns_left_ >= 0);
    codes_.request(free_ + kCodeOffset, code_pitch_, bits_, columns_left_ >= 0);
    ptx::commit_copies();
  }

  [[nodiscard]] BITROOF_DEVICE uint32_t stage() const { return stage_; }

 private:
  [[nodiscard]] BITROOF_DEVICE uint32_t last() const {
    return first_ + (stages_ - 1) * kStageBytes;
  }

  BITROOF_DEVICE void free_stage() {
    free_ = stage_;
    stage_ = stage_ == last() ? first_ : stage_ + kStageBytes;
    if (__builtin_expect(columns_left_ > 0 && columns_left_ < Tile::kColumns, 0)) {
      inputs_.copy_short_step(free_, input_pitch_, kInputBits, columns_left_);
      codes_.copy_short_step(free_ + kCodeOffset, code_pitch_, bits_, columns_left_);
    }
  }

  uint32_t first_;
  int stages_, bits_;
  uint32_t input_pitch_, code_pitch_;
  InputCopier inputs_;
  CodeCopier codes_;
  uint32_t stage_ = 0, free_ = 0;
  int columns_left_ = 0;  // to request
};

}  // namespace bitroof::cuda::many_rows
