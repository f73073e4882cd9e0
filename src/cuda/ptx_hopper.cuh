// The inline PTX that only sm_90a has: the copy engine and wgmma.
#pragma once

#include <cuda.h>

#include "cuda/ptx.cuh"

namespace bitroof::cuda::ptx {

BITROOF_DEVICE void barrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// The barrier may be another block's, as in_block names it.
BITROOF_DEVICE void barrier_arrive_in_cluster(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// threadIdx.x, for use between tiles. The compiler would work out all that follows from it once,
// and then lack the registers to keep that.
BITROOF_DEVICE int thread_index_anew() {
  int index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// True in one lane of a converged warp. The compiler then issues copies without a loop over lanes.
BITROOF_DEVICE bool elect_one_lane() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

BITROOF_DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

BITROOF_DEVICE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Copies the map's box at (col, row), with zeros outside the tensor, and reports its bytes. Lines
// that are read once are the first to leave L2. Others go without a hint, as any slows shared
// reads.
BITROOF_DEVICE void copy_box(uint32_t to, const CUtensorMap& map, int col, int row,
                             uint32_t barrier, bool read_once) {
#define BITROOF_COPY(setup, hint, policy)                                                         \
  asm volatile("{ " setup                                                                         \
               "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes" hint \
               " [%0], [%1, {%2, %3}], [%4]" policy "; }" ::"r"(to),                              \
               "l"(&map), "r"(col), "r"(row), "r"(barrier)                                        \
               : "memory")
  if (read_once) {
    BITROOF_COPY(".reg .b64 once; createpolicy.fractional.L2::evict_first.b64 once; ",
                 ".L2::cache_hint", ", once");
  } else {
    BITROOF_COPY("", "", "");
  }
#undef BITROOF_COPY
}

// The same, to the same places in both blocks of a cluster of two.
BITROOF_DEVICE void copy_box_to_pair(uint32_t to, const CUtensorMap& map, int col, int row,
                                     uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(&map), "r"(col), "r"(row), "r"(barrier), "h"(uint16_t{3})
      : "memory");
}

// Lets the copy engine see this thread's writes to shared memory.
BITROOF_DEVICE void publish_to_copy_engine() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// If `issues`, stores as much of the box as lies inside the tensor. A branch round it would cost
// the kernel its uniform registers.
BITROOF_DEVICE void store_box(bool issues, uint32_t from, const CUtensorMap& map, int col,
                              int row) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %4, 0;\n"
      "@p cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%1, {%2, %3}], [%0]; }" ::"r"(
          from),
      "l"(&map), "r"(col), "r"(row), "r"(static_cast<uint32_t>(issues))
      : "memory");
}

BITROOF_DEVICE void commit_stored_boxes() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Returns once all the boxes that this thread committed have left shared memory.
BITROOF_DEVICE void wait_for_stored_boxes() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

BITROOF_DEVICE void sync_warpgroup(int group) {
  asm volatile("bar.sync %0, 128;" ::"r"(2 + group) : "memory");
}

// Like __syncthreads, for the block's first `threads` threads.
BITROOF_DEVICE void sync_first(int threads) {
  asm volatile("bar.sync 1, %0;" ::"r"(threads) : "memory");
}

// Whole warpgroups give registers to the block's pool, and take them from it.
template <int kRegisters>
BITROOF_DEVICE void lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
BITROOF_DEVICE void raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

BITROOF_DEVICE void send(uint32_t address, int rank, uint32_t barrier, float4 values) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, "
      "[%1];" ::"r"(in_block(address, rank)),
      "r"(in_block(barrier, rank)), "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w)
      : "memory");
}

// Needed between writing a wgmma's registers and issuing it.
BITROOF_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

BITROOF_DEVICE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
BITROOF_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Describes rows of 128 bytes under the copy engine's 128-byte swizzle. Adding 1 moves 16 bytes on.
BITROOF_DEVICE uint64_t swizzled_operand(uint32_t address) {
  constexpr uint64_t kEightRows = 1024 / 16;
  return uint64_t{1} << 62 | kEightRows << 32 | uint64_t{1} << 16 | (address & 0x3FFFF) >> 4;
}

// asm wants every register spelled out, so each list extends the one before.
// clang-format off
#define BITROOF_FOUR(c, i) c(sums[i]), c(sums[(i) + 1]), c(sums[(i) + 2]), c(sums[(i) + 3])
#define BITROOF_EIGHT(c, i) BITROOF_FOUR(c, i), BITROOF_FOUR(c, (i) + 4)
#define BITROOF_SUMS_8(c) BITROOF_EIGHT(c, 0)
#define BITROOF_SUMS_16(c) BITROOF_SUMS_8(c), BITROOF_EIGHT(c, 8)
#define BITROOF_SUMS_32(c) BITROOF_SUMS_16(c), BITROOF_EIGHT(c, 16), BITROOF_EIGHT(c, 24)
#define BITROOF_SUMS_40(c) BITROOF_SUMS_32(c), BITROOF_EIGHT(c, 32)
#define BITROOF_SUMS_48(c) BITROOF_SUMS_40(c), BITROOF_EIGHT(c, 40)
#define BITROOF_SUMS_56(c) BITROOF_SUMS_48(c), BITROOF_EIGHT(c, 48)
#define BITROOF_SUMS_64(c) BITROOF_SUMS_56(c), BITROOF_EIGHT(c, 56)
#define BITROOF_SUMS_80(c) BITROOF_SUMS_64(c), BITROOF_EIGHT(c, 64), BITROOF_EIGHT(c, 72)
#define BITROOF_SUMS_96(c) BITROOF_SUMS_80(c), BITROOF_EIGHT(c, 80), BITROOF_EIGHT(c, 88)
#define BITROOF_SUMS_112(c) BITROOF_SUMS_96(c), BITROOF_EIGHT(c, 96), BITROOF_EIGHT(c, 104)
#define BITROOF_SUMS_128(c) BITROOF_SUMS_112(c), BITROOF_EIGHT(c, 112), BITROOF_EIGHT(c, 120)
#define BITROOF_NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define BITROOF_NAMES_16 BITROOF_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define BITROOF_NAMES_32 BITROOF_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23" \
  ", %24, %25, %26, %27, %28, %29, %30, %31"
#define BITROOF_NAMES_40 BITROOF_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define BITROOF_NAMES_48 BITROOF_NAMES_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define BITROOF_NAMES_56 BITROOF_NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define BITROOF_NAMES_64 BITROOF_NAMES_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define BITROOF_NAMES_80 BITROOF_NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71" \
  ", %72, %73, %74, %75, %76, %77, %78, %79"
#define BITROOF_NAMES_96 BITROOF_NAMES_80 ", %80, %81, %82, %83, %84, %85, %86, %87" \
  ", %88, %89, %90, %91, %92, %93, %94, %95"
#define BITROOF_NAMES_112 BITROOF_NAMES_96 ", %96, %97, %98, %99, %100, %101, %102, %103" \
  ", %104, %105, %106, %107, %108, %109, %110, %111"
#define BITROOF_NAMES_128 BITROOF_NAMES_112 ", %112, %113, %114, %115, %116, %117, %118, %119" \
  ", %120, %121, %122, %123, %124, %125, %126, %127"
// clang-format on

#define BITROOF_SIZED_WGMMA(count, n, operands, constraint, types, options)           \
  if constexpr (kCount == (count))                                                    \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" n types " {" BITROOF_NAMES_##count \
               "}, " operands options ";"                                             \
               : BITROOF_SUMS_##count(constraint)                                     \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define BITROOF_WGMMA(...)                                                        \
  static_assert((kCount % 8 == 0 && kCount <= 64 && kCount != 24) ||              \
                (kCount % 16 == 0 && kCount <= 128));                             \
  BITROOF_SIZED_WGMMA(8, "16", "{%8, %9, %10, %11}, %12", __VA_ARGS__);           \
  BITROOF_SIZED_WGMMA(16, "32", "{%16, %17, %18, %19}, %20", __VA_ARGS__);        \
  BITROOF_SIZED_WGMMA(32, "64", "{%32, %33, %34, %35}, %36", __VA_ARGS__);        \
  BITROOF_SIZED_WGMMA(40, "80", "{%40, %41, %42, %43}, %44", __VA_ARGS__);        \
  BITROOF_SIZED_WGMMA(48, "96", "{%48, %49, %50, %51}, %52", __VA_ARGS__);        \
  BITROOF_SIZED_WGMMA(56, "112", "{%56, %57, %58, %59}, %60", __VA_ARGS__);       \
  BITROOF_SIZED_WGMMA(64, "128", "{%64, %65, %66, %67}, %68", __VA_ARGS__);       \
  BITROOF_SIZED_WGMMA(80, "160", "{%80, %81, %82, %83}, %84", __VA_ARGS__);       \
  BITROOF_SIZED_WGMMA(96, "192", "{%96, %97, %98, %99}, %100", __VA_ARGS__);      \
  BITROOF_SIZED_WGMMA(112, "224", "{%112, %113, %114, %115}, %116", __VA_ARGS__); \
  BITROOF_SIZED_WGMMA(128, "256", "{%128, %129, %130, %131}, %132", __VA_ARGS__)

// sums[64 × 2·kCount] += a[64 × 16] · b, with a in registers and b in shared memory.
template <class T, int kCount>
BITROOF_DEVICE void wgmma(float (&sums)[kCount], const uint32_t (&a)[4], uint64_t b) {
  if constexpr (kIsBf16<T>) {
    BITROOF_WGMMA("+f", "k16.f32.bf16.bf16", ", 1, 1, 1, 0");
  } else {
    BITROOF_WGMMA("+f", "k16.f32.f16.f16", ", 1, 1, 1, 0");
  }
}

// The same for a[64 × 32] and b of int8.
template <int kCount>
BITROOF_DEVICE void wgmma_int8(int (&sums)[kCount], const uint32_t (&a)[4], uint64_t b) {
  BITROOF_WGMMA("+r", "k32.s32.s8.s8", ", 1");
}

// The same for a of either FP8 type and b of e4m3. Unless kAdds, the product replaces the sums.
template <bool kE5m2, bool kAdds, int kCount>
BITROOF_DEVICE void wgmma_fp8(float (&sums)[kCount], const uint32_t (&a)[4], uint64_t b) {
  if constexpr (kE5m2 && kAdds) {
    BITROOF_WGMMA("+f", "k32.f32.e5m2.e4m3", ", 1, 1, 1");
  } else if constexpr (kE5m2) {
    BITROOF_WGMMA("=f", "k32.f32.e5m2.e4m3", ", 0, 1, 1");
  } else if constexpr (kAdds) {
    BITROOF_WGMMA("+f", "k32.f32.e4m3.e4m3", ", 1, 1, 1");
  } else {
    BITROOF_WGMMA("=f", "k32.f32.e4m3.e4m3", ", 0, 1, 1");
  }
}

}  // namespace bitroof::cuda::ptx
