// The compiler-specific spellings that the CPU backend needs.
#pragma once

#include <cstdint>

#if defined(__x86_64__) || (defined(_M_X64) && !defined(_M_ARM64EC))
#define BITROOF_X86
#if defined(__GNUC__) && !defined(__clang__)
// GCC 12 warns about the undefined vectors inside its own AVX-512 intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#else
#include <immintrin.h>
#endif
#if defined(_MSC_VER)
#include <intrin.h>
#else
#include <cpuid.h>
#endif
#elif (defined(__aarch64__) && !defined(__AARCH64EB__)) || defined(_M_ARM64)
#define BITROOF_ARM
#include <arm_neon.h>
// The target of the dot product extension, where the compiler can build for it.
#if defined(__clang__) && (__clang_major__ >= 16 || defined(__ARM_FEATURE_DOTPROD))
#define BITROOF_ARM_DOT "dotprod"
#elif !defined(__clang__) && defined(__ARM_FEATURE_DOTPROD)
#define BITROOF_ARM_DOT "+dotprod"
#elif !defined(__clang__)
#define BITROOF_ARM_DOT "arch=armv8.2-a+dotprod"
#endif
#endif

// Only functions defined between BITROOF_BEGIN_TARGET and BITROOF_END_TARGET may use the named
// extensions. A flag for the whole file would also apply to its copies of shared inline functions,
// and the linker could hand those to baseline code. MSVC takes any intrinsic without being asked.
#define BITROOF_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define BITROOF_BEGIN_TARGET(extensions) \
  BITROOF_PRAGMA(clang attribute push(__attribute__((target(extensions))), apply_to = function))
#define BITROOF_END_TARGET BITROOF_PRAGMA(clang attribute pop)
#define BITROOF_UNROLL BITROOF_PRAGMA(unroll)
#elif defined(__GNUC__)
#define BITROOF_BEGIN_TARGET(extensions) \
  BITROOF_PRAGMA(GCC push_options) BITROOF_PRAGMA(GCC target(extensions))
#define BITROOF_END_TARGET BITROOF_PRAGMA(GCC pop_options)
#define BITROOF_UNROLL BITROOF_PRAGMA(GCC unroll 32)
#else
#define BITROOF_BEGIN_TARGET(extensions)
#define BITROOF_END_TARGET
#define BITROOF_UNROLL
#endif

#if defined(__GNUC__) || defined(__clang__)
#define BITROOF_INLINE inline __attribute__((always_inline))
#define BITROOF_INLINE_LAMBDA __attribute__((always_inline))
#define BITROOF_NOINLINE __attribute__((noinline))
#else
#define BITROOF_INLINE __forceinline
#define BITROOF_INLINE_LAMBDA
#define BITROOF_NOINLINE __declspec(noinline)
#endif

// Has a vector stand in a register here. Otherwise GCC regroups the sums of an unrolled loop, and
// spills them.
#if defined(__GNUC__) && !defined(__clang__) && defined(BITROOF_X86)
#define BITROOF_PIN(vector) __asm__ volatile("" : "+v"(vector))
#elif defined(__GNUC__) && !defined(__clang__) && defined(BITROOF_ARM)
#define BITROOF_PIN(vector) __asm__ volatile("" : "+w"(vector))
#else
#define BITROOF_PIN(vector) static_cast<void>(vector)
#endif

// Has an object stand in memory here, so that what reads it next is a load and not a shuffle.
#if defined(__GNUC__) || defined(__clang__)
#define BITROOF_SPILL(object) __asm__("" : "+m"(object))
#else
#define BITROOF_SPILL(object) static_cast<void>(object)
#endif

namespace bitroof::cpu {

// Four floats with arithmetic, which GCC and Clang map to whatever vectors the processor has.
#if defined(__GNUC__) || defined(__clang__)
using Quad = float __attribute__((vector_size(16)));
#else
struct Quad {
  float lanes[4];

  float operator[](int i) const { return lanes[i]; }
  friend Quad operator+(Quad a, Quad b) {
    return {a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]};
  }
  friend Quad operator-(Quad a, Quad b) {
    return {a[0] - b[0], a[1] - b[1], a[2] - b[2], a[3] - b[3]};
  }
  friend Quad operator*(Quad a, Quad b) {
    return {a[0] * b[0], a[1] * b[1], a[2] * b[2], a[3] * b[3]};
  }
};
#endif

// For addresses that may lie outside the buffer, where pointer arithmetic may not go.
BITROOF_INLINE const void* offset_address(const void* base, int64_t offset) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) +
                                       static_cast<uintptr_t>(offset));
}

// L2 has room for more outstanding misses than L1.
enum class Cache : uint8_t { kL1, kL2 };

// It never faults.
template <Cache kInto = Cache::kL2>
BITROOF_INLINE void prefetch(const void* base, int64_t offset) {
  [[maybe_unused]] const auto* address = static_cast<const char*>(offset_address(base, offset));
#if defined(__GNUC__) || defined(__clang__)
  __builtin_prefetch(address, 0, kInto == Cache::kL1 ? 3 : 2);
  // Otherwise GCC finds that a function which only prefetches has no effect, and drops its calls.
  __asm__ volatile("");
#elif defined(BITROOF_X86)
  _mm_prefetch(address, kInto == Cache::kL1 ? _MM_HINT_T0 : _MM_HINT_T1);
#endif
}

#if defined(BITROOF_X86)
struct CpuidLeaf {
  uint32_t eax, ebx, ecx, edx;
};

inline CpuidLeaf read_cpuid(int leaf, int subleaf) {
#if defined(_MSC_VER)
  int words[4];
  __cpuidex(words, leaf, subleaf);
  return {static_cast<uint32_t>(words[0]), static_cast<uint32_t>(words[1]),
          static_cast<uint32_t>(words[2]), static_cast<uint32_t>(words[3])};
#else
  CpuidLeaf words{};
  __cpuid_count(leaf, subleaf, words.eax, words.ebx, words.ecx, words.edx);
  return words;
#endif
}

// Which registers the operating system saves. Faults unless cpuid reports OSXSAVE.
inline uint32_t read_xcr0() {
#if defined(_MSC_VER) && !defined(__clang__)
  return static_cast<uint32_t>(_xgetbv(0));
#else
  uint32_t low = 0;
  __asm__ volatile("xgetbv" : "=a"(low) : "c"(0) : "edx");
  return low;
#endif
}
#endif

}  // namespace bitroof::cpu
