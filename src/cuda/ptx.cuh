// All inline PTX. Shared memory is named by 32-bit addresses, which keeps its arithmetic cheap.
#pragma once

#include "cuda/basics.cuh"

#define BITROOF_DEVICE __device__ __forceinline__

namespace bitroof::cuda::ptx {

#if __CUDA_ARCH__ == 900
inline constexpr bool kIsHopper = true;
#else
inline constexpr bool kIsHopper = false;
#endif

// ---- Registers

// Keeps the compiler from moving a register's reads or writes across this point.
BITROOF_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)); }
BITROOF_DEVICE void pin(uint32_t& value) { asm volatile("" : "+r"(value)); }
BITROOF_DEVICE void pin(const char*& value) { asm volatile("" : "+l"(value)); }
BITROOF_DEVICE void pin(int& value) { asm volatile("" : "+r"(value)); }

// Unlike __byte_perm, bit 3 of a selector nibble replicates the byte's sign.
BITROOF_DEVICE uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// (value & mask) ^ flip in one instruction; the compiler would spend two on two constants.
BITROOF_DEVICE uint32_t mask_and_flip(uint32_t value, uint32_t mask, uint32_t flip) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(result) : "r"(value), "r"(mask), "r"(flip));
  return result;
}

// The planner asks for bf16 only from sm_80 on.
template <class T>
BITROOF_DEVICE uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result = 0;
  if constexpr (kIsBf16<T>) {
#if __CUDA_ARCH__ >= 800
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
#else
    __trap();
#endif
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

// Within an ulp, and infinite for subnormals.
BITROOF_DEVICE float rough_reciprocal(float value) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

#if __CUDA_ARCH__ >= 890
inline constexpr bool kConvertsFp8 = true;
#else
inline constexpr bool kConvertsFp8 = false;
#endif

// Needs kConvertsFp8.
BITROOF_DEVICE uint32_t e4m3_pair_to_f16(uint16_t codes) {
  uint32_t result;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(result) : "h"(codes));
  return result;
}

// Needs kConvertsFp8. The result is in the low half.
BITROOF_DEVICE uint32_t floats_to_e4m3_pair(float low, float high) {
  uint16_t codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
  return codes;
}

// If `flags` has any bit of `mask`. Neighbouring tests then share one instruction.
BITROOF_DEVICE void negate_if(float& value, uint32_t flags, uint32_t mask) {
  asm("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p neg.f32 %0, %0; }"
      : "+f"(value)
      : "r"(flags & mask));
}

// The greater magnitude, or NaN if either is. `greatest` is not negative.
BITROOF_DEVICE float max_magnitude(float greatest, float value) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(greatest) : "f"(fabsf(value)));
  return greatest;
#else
  return __uint_as_float(max(__float_as_uint(greatest), __float_as_uint(value) & 0x7FFFFFFF));
#endif
}

// ---- Global memory

// Loads 1, 2 or 4 words if `exists`. Otherwise they are zeros if kZeros, and else left undefined.
template <int kWords, bool kReadOnce, bool kZeros>
BITROOF_DEVICE void load_global(uint32_t* words, const void* address, bool exists) {
  uint32_t loaded[4] = {};
#define BITROOF_LOAD(constraint, hint, shape)                                              \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global" hint shape ", [%4]; }" \
               : constraint(loaded[0]), constraint(loaded[1]), constraint(loaded[2]),      \
                 constraint(loaded[3])                                                     \
               : "l"(address), "r"(static_cast<uint32_t>(exists)))
#define BITROOF_LOAD_WORDS(constraint, hint)                    \
  if constexpr (kWords == 4) {                                  \
    BITROOF_LOAD(constraint, hint, ".v4.u32 {%0, %1, %2, %3}"); \
  } else if constexpr (kWords == 2) {                           \
    BITROOF_LOAD(constraint, hint, ".v2.u32 {%0, %1}");         \
  } else {                                                      \
    BITROOF_LOAD(constraint, hint, ".u32 %0");                  \
  }
  if constexpr (kReadOnce && kZeros) {
    BITROOF_LOAD_WORDS("+r", ".L1::no_allocate.L2::128B")
  } else if constexpr (kReadOnce) {
    BITROOF_LOAD_WORDS("=r", ".L1::no_allocate.L2::128B")
  } else {
    BITROOF_LOAD_WORDS("+r", "")
  }
#undef BITROOF_LOAD_WORDS
#undef BITROOF_LOAD
  for (int i = 0; i < kWords; ++i) words[i] = loaded[i];
}

// ---- Shared memory

BITROOF_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Where the bytes that the launch asked for begin.
BITROOF_DEVICE uint32_t dynamic_shared() {
  extern __shared__ __align__(1024) uint4 launch_bytes[];
  return shared_address(launch_bytes);
}

template <class Value>
BITROOF_DEVICE Value& shared_at(uint32_t address) {
  return *static_cast<Value*>(__cvta_shared_to_generic(address));
}

// Four 8 × 8 tiles of 16-bit values; lane i gives the address of row i % 8 of tile i / 8.
BITROOF_DEVICE void load_tiles(uint32_t (&tiles)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(tiles[0]), "=r"(tiles[1]), "=r"(tiles[2]), "=r"(tiles[3])
               : "r"(address)
               : "memory");
}

BITROOF_DEVICE constexpr bool has_async_copies() {
#if __CUDA_ARCH__ >= 800
  return true;
#else
  return false;
#endif
}

// Copies `bytes` bytes, from 0 to kSize, and fills the rest of kSize with zeros. Both addresses are
// multiples of kSize. Before sm_80 the copy is synchronous.
template <int kSize>
BITROOF_DEVICE void copy_async(uint32_t to, const void* from, int bytes) {
#if __CUDA_ARCH__ >= 800
  if constexpr (kSize == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;" ::"r"(to), "l"(from),
                 "n"(kSize), "r"(bytes)
                 : "memory");
  }
#else
  using Piece = std::conditional_t<kSize == 16, uint4, uint2>;
  static_assert(sizeof(Piece) == kSize);
  shared_at<Piece>(to) = bytes == kSize ? *static_cast<const Piece*>(from) : Piece{};
  for (int i = 0; i < bytes % kSize; ++i)
    shared_at<char>(to + i) = static_cast<const char*>(from)[i];
#endif
}

// All kSize bytes, or nothing. Under an `if`, the compiler would compute the addresses afresh for
// each copy. Needs has_async_copies.
template <int kSize>
BITROOF_DEVICE void copy_async_if(bool wanted, uint32_t to, const void* from) {
#define BITROOF_COPY(cache)                                               \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async." cache \
               ".shared.global.L2::128B [%0], [%1], %2; }" ::"r"(to),     \
               "l"(from), "n"(kSize), "r"(static_cast<uint32_t>(wanted))  \
               : "memory")
#if __CUDA_ARCH__ >= 800
  if constexpr (kSize == 16) {
    BITROOF_COPY("cg");
  } else {
    BITROOF_COPY("ca");
  }
#endif
#undef BITROOF_COPY
}

BITROOF_DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int kPending>
BITROOF_DEVICE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// ---- Tensor cores

// sums[16 × 8] += a[16 × 16] · b[16 × 8]. The planner asks for bf16 only from sm_80 on.
template <class T>
BITROOF_DEVICE void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define BITROOF_SUMS "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
#define BITROOF_MMA(type)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : BITROOF_SUMS                                                         \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
#if __CUDA_ARCH__ >= 800
  if constexpr (kIsBf16<T>) {
    BITROOF_MMA("bf16");
  } else {
    BITROOF_MMA("f16");
  }
#else
  if constexpr (kIsBf16<T>) __trap();
  for (int half = 0; half < 2; ++half) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
        "{%0, %1, %2, %3};"
        : BITROOF_SUMS
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half == 0 ? b0 : b1));
  }
#endif
#undef BITROOF_MMA
#undef BITROOF_SUMS
}

// sums[16 × 8] += a[16 × 32] · b[32 × 8] in int8. The sums wrap.
BITROOF_DEVICE void mma_int8(int (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+r"(sums[i % 2 * 2]), "+r"(sums[i % 2 * 2 + 1])
        : "r"(a[i]), "r"(i < 2 ? b0 : b1));
  }
#endif
}

// The same with b in e4m3, and a in e4m3 or e5m2. The sums keep about 13 bits. The planner asks for
// it only where Device::has_fp8_mma.
template <bool kE5m2>
BITROOF_DEVICE void mma_fp8(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define BITROOF_MMA(type)                                                         \
  asm("mma.sync.aligned.m16n8k32.row.col.f32." type                               \
      ".e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
#if __CUDA_ARCH__ == 890 || __CUDA_ARCH__ >= 1000
  if constexpr (kE5m2) {
    BITROOF_MMA("e5m2");
  } else {
    BITROOF_MMA("e4m3");
  }
#else
  __trap();
#endif
#undef BITROOF_MMA
}

// ---- Overlap with the neighbouring kernels in the stream

// Until this returns, the previous kernel may still be writing anything, the weights included.
BITROOF_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The same, once three even addresses have been computed. The assembler would otherwise wait first,
// and leave their arithmetic on the critical path.
BITROOF_DEVICE void wait_for_previous_kernel_after([[maybe_unused]] const void* a,
                                                   [[maybe_unused]] const void* b,
                                                   [[maybe_unused]] const void* c) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{ .reg .pred always; .reg .b64 all; and.b64 all, %0, %1; and.b64 all, all, %2;\n"
      "setp.ne.u64 always, all, 1; @always griddepcontrol.wait; }" ::"l"(a),
      "l"(b), "l"(c)
      : "memory");
#endif
}

BITROOF_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// ---- Clusters and transaction barriers

#if __CUDA_ARCH__ >= 900
inline constexpr bool kHasClusters = true;
#else
inline constexpr bool kHasClusters = false;  // and nothing below may be used
#endif

inline constexpr int kBarrierBytes = 8;

// Other blocks may use the barrier after the next cluster_arrive and cluster_wait.
BITROOF_DEVICE void barrier_init(uint32_t barrier, int arrivals) {
  asm volatile(
      "mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;" ::"r"(barrier),
      "r"(arrivals)
      : "memory");
}

BITROOF_DEVICE void barrier_arrive_expecting(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Returns once the phase with this parity is complete. kFromCluster: other blocks complete it.
template <bool kFromCluster = false>
BITROOF_DEVICE void barrier_wait(uint32_t barrier, uint32_t parity) {
#define BITROOF_WAIT(scope)                                                           \
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.acquire." scope    \
               ".shared::cta.b64 done, [%0], %1; @!done bra again; }" ::"r"(barrier), \
               "r"(parity)                                                            \
               : "memory")
  if constexpr (kFromCluster) {
    BITROOF_WAIT("cluster");
  } else {
    BITROOF_WAIT("cta");
  }
#undef BITROOF_WAIT
}

// Orders no memory, which spares a fence across the whole device.
BITROOF_DEVICE void cluster_arrive() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

BITROOF_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

BITROOF_DEVICE uint32_t in_block(uint32_t address, int rank) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// Stores in the shared memory of block `rank`, and reports the bytes to that block's barrier.
BITROOF_DEVICE void send(uint32_t address, int rank, uint32_t barrier, float value) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %2, [%1];" ::"r"(
          in_block(address, rank)),
      "r"(in_block(barrier, rank)), "f"(value)
      : "memory");
}

}  // namespace bitroof::cuda::ptx
