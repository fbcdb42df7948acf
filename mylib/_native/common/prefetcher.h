// Fetches the next step's memory into the level 2 cache a few lines at a time, from inside the
// present step's arithmetic. The hardware cannot, when a step touches a short run in each of
// hundreds of planes, and a kernel would then alternate between waiting and computing.
#pragma once

#include "common/base.h"

namespace mylib {

class Prefetcher {
 public:
  void clear() { count_ = next_ = 0, lines_ = rows_ = rate_ = 0, at_ = end_ = 0; }

  // `rows` runs of `length` elements, `stride` apart. They need not be valid memory.
  template <class T>
  MYLIB_NOINLINE void add(const T* base, int64_t offset, int64_t stride, int64_t rows,
                          int64_t length) {
    if (count_ == kMostBlocks || rows <= 0 || length <= 0) return;
    const uintptr_t start = reinterpret_cast<uintptr_t>(base) + offset * sizeof(T);
    const int64_t bytes = length * sizeof(T);
    blocks_[count_++] = {start, stride * int64_t{sizeof(T)}, rows, bytes};
    lines_ += rows * ((start % kLine + bytes + kLine - 1) / kLine);
  }

  // Spreads what was added over so many calls of `issue`.
  void pace(int64_t calls) { rate_ = least(kLongestBurst, ceil_div(lines_, most(calls, 1))); }

  MYLIB_INLINE void issue() {
    uintptr_t at = at_;
    for (int64_t n = rate_; n > 0; --n, at += kLine) {
      if (__builtin_expect(at >= end_, 0)) {
        if (rows_ == 0) {
          if (next_ == count_) return void(rate_ = 0);
          row_ = blocks_[next_].start, rows_ = blocks_[next_].rows, ++next_;
        }
        at = row_ / kLine * kLine, end_ = row_ + blocks_[next_ - 1].bytes;
        row_ += blocks_[next_ - 1].stride, --rows_;
      }
      __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
    }
    at_ = at;
  }

 private:
  static constexpr int kLine = 64, kMostBlocks = 96;
  // More misses than this at once stall the core, which has only so many fill buffers.
  static constexpr int kLongestBurst = 12;

  struct Block {
    uintptr_t start;
    int64_t stride, rows, bytes;
  };

  Block blocks_[kMostBlocks];
  int count_ = 0, next_ = 0;
  int64_t lines_ = 0, rows_ = 0, rate_ = 0;
  uintptr_t row_ = 0, at_ = 0, end_ = 0;
};

}  // namespace mylib
