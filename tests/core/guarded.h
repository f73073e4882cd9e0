// Test buffers that notice stray accesses.
#pragma once

#include <algorithm>
#include <cstdint>
#include <new>

#if __has_include(<sys/mman.h>)
#include <sys/mman.h>
#define BITROOF_GUARD_PAGES
#endif

namespace bitroof::test {

// Bytes between two bands of 0xFF, which is NaN in every float type. Outside the bands lie pages
// that fault, where the system has mmap; with a band of 0, even a read past that end is caught.
class Guarded {
 public:
  static constexpr uint8_t kFill = 0xFF;

  // `band` bytes separate the buffer from the page after it, or with `at_start` the page before.
  explicit Guarded(int64_t bytes, int64_t band = 0, bool at_start = false)
      : bytes_(bytes), usable_((bytes + band + kPage) / kPage * kPage) {
#if defined(BITROOF_GUARD_PAGES)
    void* pages = mmap(nullptr, usable_ + 2 * kPage, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (pages == MAP_FAILED) throw std::bad_alloc();
    first_ = static_cast<uint8_t*>(pages) + kPage;
    if (mprotect(first_, usable_, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
#else
    first_ = new uint8_t[usable_];
#endif
    data_ = at_start ? first_ + band : first_ + usable_ - band - bytes;
    std::fill_n(first_, usable_, kFill);
  }

  ~Guarded() {
#if defined(BITROOF_GUARD_PAGES)
    munmap(first_ - kPage, usable_ + 2 * kPage);
#else
    delete[] first_;
#endif
  }

  Guarded(const Guarded&) = delete;
  Guarded& operator=(const Guarded&) = delete;

  uint8_t* data() const { return data_; }
  int64_t size() const { return bytes_; }

  bool bands_are_intact() const {
    const auto is_fill = [](uint8_t byte) { return byte == kFill; };
    return std::all_of(first_, data_, is_fill) &&
           std::all_of(data_ + bytes_, first_ + usable_, is_fill);
  }

 private:
  static constexpr int64_t kPage = 16384;  // the largest in common use

  int64_t bytes_;
  int64_t usable_;
  uint8_t* first_;
  uint8_t* data_;
};

// A huge range of addresses, of which only the pages touched take memory. Null if unavailable.
class Sparse {
 public:
  explicit Sparse(int64_t bytes) : bytes_(bytes) {
#if defined(BITROOF_GUARD_PAGES)
    constexpr int kFlags = MAP_PRIVATE | MAP_ANON | MAP_NORESERVE;
    void* pages = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, kFlags, -1, 0);
    if (pages != MAP_FAILED) data_ = static_cast<uint8_t*>(pages);
#endif
  }

  ~Sparse() {
#if defined(BITROOF_GUARD_PAGES)
    if (data_ != nullptr) munmap(data_, bytes_);
#endif
  }

  Sparse(const Sparse&) = delete;
  Sparse& operator=(const Sparse&) = delete;

  uint8_t* data() const { return data_; }

 private:
  int64_t bytes_;
  uint8_t* data_ = nullptr;
};

}  // namespace bitroof::test
