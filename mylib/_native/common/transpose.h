// Turning rows into lanes on the CPU, by butterfly steps that every instruction set does well.
#pragma once

#include "common/simd.h"

namespace mylib {
namespace butterfly {

template <int kCount, int kDistance>
constexpr int low(int lane) {
  return lane & kDistance ? kCount + lane - kDistance : lane;
}

template <int kCount, int kDistance>
constexpr int high(int lane) {
  return lane & kDistance ? kCount + lane : lane + kDistance;
}

}  // namespace butterfly

// Transposes as many vectors as one has lanes.
template <class A, int kDistance = kLanes<A> / 2>
MYLIB_INLINE void transpose_vectors(Vec<A>* rows) {
  MYLIB_UNROLL
  for (int n = 0; n < kLanes<A>; ++n) {
    if (n & kDistance) continue;
    const Vec<A> a = rows[n], b = rows[n | kDistance];
    rows[n] = shuffle<butterfly::low<kLanes<A>, kDistance>>(a, b);
    rows[n | kDistance] = shuffle<butterfly::high<kLanes<A>, kDistance>>(a, b);
  }
  if constexpr (kDistance > 1) transpose_vectors<A, kDistance / 2>(rows);
}

// Lane n of the result is the sum of rows[n]'s lanes. It overwrites `rows`.
template <class A, int kDistance = kLanes<A> / 2>
MYLIB_INLINE Vec<A> sums_of_lanes(Vec<A>* rows) {
  MYLIB_UNROLL
  for (int n = 0; n < kDistance; ++n) {
    const Vec<A> a = rows[n], b = rows[n + kDistance];
    rows[n] = shuffle<butterfly::low<kLanes<A>, kDistance>>(a, b) +
              shuffle<butterfly::high<kLanes<A>, kDistance>>(a, b);
  }
  if constexpr (kDistance > 1) return sums_of_lanes<A, kDistance / 2>(rows);
  return rows[0];
}

template <class A>
MYLIB_INLINE A sum_of_lanes(Vec<A> vector) {
  A sum = 0;
  MYLIB_UNROLL
  for (int lane = 0; lane < kLanes<A>; ++lane) sum += vector[lane];
  return sum;
}

// to[column * to_stride + row] = from[row * from_stride + column], converted.
template <class From, class To>
MYLIB_NOINLINE void transpose(const From* from, int64_t from_stride, int64_t rows, int64_t columns,
                              To* to, int64_t to_stride) {
  using A = Acc<From>;
  constexpr int kSide = kLanes<A>;
  for (int64_t row = 0; row < rows; row += kSide) {
    for (int64_t column = 0; column < columns; column += kSide) {
      const From* source = from + row * from_stride + column;
      To* target = to + column * to_stride + row;
      const int64_t height = least(kSide, rows - row), width = least(kSide, columns - column);
      Vec<A> block[kSide];
      if (height == kSide && width == kSide) {
        MYLIB_UNROLL
        for (int n = 0; n < kSide; ++n) block[n] = load(source + n * from_stride);
        transpose_vectors<A>(block);
        MYLIB_UNROLL
        for (int n = 0; n < kSide; ++n) store(target + n * to_stride, block[n]);
        continue;
      }
      Vec<A> edge[kSide] = {};
      for (int n = 0; n < height; ++n) edge[n] = load(source + n * from_stride, width);
      transpose_vectors<A>(edge);
      for (int n = 0; n < width; ++n) store(target + n * to_stride, edge[n], height);
    }
  }
}

}  // namespace mylib
