// What one x86 core can do at best: reading memory, and the multiplications that the kernels use,
// in loops that do nothing else. Build with GCC or Clang:
//   c++ -std=c++20 -O2 -march=native benchmarks/cpu_ceilings.cpp -o ceilings
#include <immintrin.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <vector>

namespace {

// The best of many runs, in billions of `units` a second.
template <class Work>
double rate(double units, int runs, const Work& work) {
  double least = 1e30;
  for (int run = 0; run < runs; ++run) {
    const auto start = std::chrono::steady_clock::now();
    work();
    const std::chrono::duration<double, std::nano> taken = std::chrono::steady_clock::now() - start;
    least = std::min(least, taken.count());
  }
  return units / least;
}

// step(sum, a) makes `products` multiply-adds.
template <class Vector, class Step>
void report(const char* name, int products, const Step& step) {
  constexpr int kSums = 12;
  constexpr int kRounds = 200000;
  const double reached = rate(2.0 * products * kSums * kRounds, 100, [&] {
    Vector sums[kSums] = {};
    Vector a{};
    for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
      for (Vector& sum : sums) {
        __asm__ volatile("" : "+v"(a));
        Vector next = step(sum, a);
        __asm__ volatile("" : "+v"(next));
        sum = next;
      }
    }
  });
  std::printf("%-20s %6.1f GOP/s\n", name, reached);
}

// Several streams at once keep the most misses in flight. Each run reads the next slice.
double read_rate(const std::vector<char>& memory, size_t streams, size_t ahead) {
  constexpr int kSlices = 15;
  const size_t part = memory.size() / (kSlices + 1) / streams / 64 * 64;
  const char* slice = memory.data();
  return rate(static_cast<double>(part * streams), kSlices, [&] {
    for (size_t line = 0; line < part; line += 64) {
      for (size_t at = line; at < streams * part; at += part) {
        if (ahead != 0) _mm_prefetch(slice + at + ahead, _MM_HINT_T0);
        __asm__ volatile("" : : "r"(slice[at]));
      }
    }
    slice += streams * part;
  });
}

}  // namespace

int main() {
  const std::vector<char> memory(size_t{1} << 29, 1);
  double fastest = 0;
  for (const size_t streams : {1, 4, 7}) {
    for (const size_t ahead : {0, 1024})
      fastest = std::max(fastest, read_rate(memory, streams, ahead));
  }
  std::printf("%-20s %6.1f GB/s\n", "memory", fastest);
  report<__m256>("avx2 f32", 8, [](auto sum, auto a) { return _mm256_fmadd_ps(a, a, sum); });
  report<__m256i>("avx2 int8", 16,
                  [](auto sum, auto a) { return _mm256_add_epi32(sum, _mm256_madd_epi16(a, a)); });
#if defined(__AVXVNNI__)
  report<__m256i>("avx_vnni int8", 32,
                  [](auto sum, auto a) { return _mm256_dpbusd_avx_epi32(sum, a, a); });
#endif
#if defined(__AVX512F__)
  report<__m512>("avx512 f32", 16, [](auto sum, auto a) { return _mm512_fmadd_ps(a, a, sum); });
#endif
#if defined(__AVX512BF16__)
  report<__m512>("avx512_bf16", 32, [](auto sum, auto a) {
    return _mm512_dpbf16_ps(sum, reinterpret_cast<__m512bh>(a), reinterpret_cast<__m512bh>(a));
  });
#endif
#if defined(__AVX512VNNI__)
  report<__m512i>("avx512_vnni int8", 64,
                  [](auto sum, auto a) { return _mm512_dpbusd_epi32(sum, a, a); });
#endif
}
