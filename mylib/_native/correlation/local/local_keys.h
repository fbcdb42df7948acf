// What taps read on the CPU: one tap's key, with lanes along the channels, or a window's cells.
#pragma once

#include "common/simd.h"
#include "correlation/local/local.h"

namespace mylib::correlation {

template <class A>
struct Corners {
  int count = 0;
  int64_t start[8];  // Of each point's channels, among all the features.
  A weight[8], slope[8][kAxes], poison;

  MYLIB_NOINLINE Corners(const Local& p, int64_t entry, int64_t site, int64_t number) {
    const Place<A> place(p, entry, site, number);
    const int64_t first = p.map_of(entry) * p.points();
    poison = place.poison();
    place.corners(p, [&](int64_t point, A own, A by_x, A by_y, A by_z) {
      start[count] = (first + point) * p.channels, weight[count] = own;
      slope[count][0] = by_x, slope[count][1] = by_y, slope[count++][2] = by_z;
    });
  }

  // Of up to a vector of channels, from `features`, which points at the first of them.
  template <class T>
  MYLIB_INLINE Vec<A> key(const T* features, int64_t channels, Vec<A> sum = Vec<A>{}) const {
    for (int n = 0; n < count; ++n) {
      sum = mul_add(splat<Vec<A>>(weight[n]), load(features + start[n], channels), sum);
    }
    return sum;
  }

  // The same for four corners, with their weights in registers. Returns how many channels it did.
  template <class T>
  MYLIB_INLINE int64_t bilinear_keys(const T* features, int64_t channels, A* keys) const {
    const T* points[4];
    Vec<A> weights[4];
    MYLIB_UNROLL
    for (int n = 0; n < 4; ++n)
      points[n] = features + start[n], weights[n] = splat<Vec<A>>(weight[n]);
    int64_t c = 0;
    for (; c + kLanes<A> <= channels; c += kLanes<A>) {
      Vec<A> sum{};
      MYLIB_UNROLL
      for (int n = 0; n < 4; ++n) sum = mul_add(weights[n], load(points[n] + c), sum);
      store(keys + c, sum);
    }
    return c;
  }
};

// A window's taps along one axis, and the distinct cells that they read.
template <class A>
struct Line {
  static constexpr int kMostTaps = 2 * kLargestWindowRadius + 1;
  int count, cells[2 * kMostTaps];
  Tap<A> taps[kMostTaps];  // With places in `cells`, rather than cells.

  void place(const Local& p, int64_t entry, int64_t site, int a) {
    count = 0;
    const LocalAxis axis = p.axis[a];
    const A centre = a < p.axes ? p.centre<A>(entry, site, a) : 0;
    for (int n = 0; n < axis.side(); ++n) {
      const Tap<A> tap = p.tap_at(centre + static_cast<A>((n - axis.radius) * axis.dilation), a);
      const int low = place_of(tap.low);
      taps[n] = {low, p.nearest || a >= p.axes ? low : place_of(tap.high), tap.fraction};
    }
  }

  int place_of(int cell) {
    for (int n = count - 1; n >= 0 && n >= count - 2; --n) {
      if (cells[n] == cell) return n;
    }
    cells[count] = cell;
    return count++;
  }
};

}  // namespace mylib::correlation
