// Turns rows of weights into a panel, in which a vector holds the same word of several rows.
#pragma once

#include "common/product/sums.h"
#include "common/simd.h"

namespace mylib {

// Lanes within 128 bits are interleaved, and larger blocks swapped: each is one instruction.
template <int kCount, int kDistance, bool kUpper>
constexpr int transposing_lane(int lane) {
  if (kDistance == 1 && kCount * 4 == kVectorBytes) {
    return lane / 4 * 4 + lane % 4 / 2 + 2 * kUpper + lane % 2 * kCount;
  }
  return (lane & ~kDistance) + kDistance * kUpper + (lane & kDistance ? kCount : 0);
}

template <class A, int kDistance = 1>
MYLIB_INLINE void transpose_block(Vec<A>* block) {
  constexpr int kCount = kLanes<A>;
  if constexpr (kDistance < kCount) {
    MYLIB_UNROLL
    for (int n = 0; n < kCount; ++n) {
      if (n & kDistance) continue;
      const Vec<A> a = block[n], b = block[n + kDistance];
      block[n] = shuffle<transposing_lane<kCount, kDistance, false>>(a, b);
      block[n + kDistance] = shuffle<transposing_lane<kCount, kDistance, true>>(a, b);
    }
    transpose_block<A, 2 * kDistance>(block);
  }
}

// Interleaving leaves the middle two of every four vectors exchanged.
template <class A>
constexpr int transposed_position(int n) {
  return sizeof(A) == 4 ? (n & ~3) | (n & 1) << 1 | (n & 2) >> 1 : n;
}

// The turn in which `ordered_tile` sums a lane's terms, and the reverse: the number's bits
// mirrored.
inline constexpr struct Mirrored {
  int at[kLanes<float>] = {};

  constexpr Mirrored() {
    for (int n = 1; n < kLanes<float>; ++n) at[n] = at[n / 2] / 2 + n % 2 * kLanes<float> / 2;
  }
} kMirrored;

// Word k of each of `count` rows of T goes to a lane of to[k * kPanel], or with `ordered` to where
// `ordered_tile` reads it. What is missing becomes zero, or with `may_overread` whatever follows a
// row.
template <class T>
void pack_rows(const char* rows, int64_t count, int64_t row_stride, int64_t row_bytes, bool ordered,
               Wide<T>* to, bool may_overread) {
  constexpr int kCount = kWidth<T>, kBytes = sizeof(Stored<T>);
  const int64_t blocks = ceil_div(row_bytes, kBytes);
  for (int64_t done = 0; done < row_bytes; done += kBytes, to += (ordered ? 1 : kCount) * kPanel) {
    Stored<T> edge[kCount];
    Wide<T> block[kCount];
    const char* from = rows + done;
    int64_t stride = row_stride;
    if (count < kCount || (!may_overread && row_bytes - done < kBytes)) {
      memset(edge, 0, sizeof(edge));
      for (int64_t n = 0; n < least(count, kCount); ++n) {
        memcpy(edge + n, from + n * stride, least(row_bytes - done, kBytes));
      }
      from = reinterpret_cast<const char*>(edge), stride = kBytes;
    }
    MYLIB_UNROLL
    for (int n = 0; n < kCount; ++n, from += stride) {
      Stored<T> row;
      memcpy(&row, from, kBytes);
      block[n] = in_register(widen_lanes<T>(row));
      __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + 256));
    }
    transpose_block<Acc<T>>(block);
    MYLIB_UNROLL
    for (int n = 0; n < kCount; ++n) {
      const int word = transposed_position<Acc<T>>(n);
      to[(ordered ? kMirrored.at[word] * blocks : word) * kPanel] = block[n];
    }
  }
}

}  // namespace mylib
