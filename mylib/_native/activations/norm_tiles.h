// The norms' four loops over a tile of x, on the CPU.
//
// The activation is a function that is called for four vectors at a time. Its arithmetic then still
// overlaps the loads, and each loop is compiled once rather than once for each activation.
#pragma once

#include "activations/norm.h"
#include "common/simd.h"

namespace mylib::activations::tiles {

inline constexpr int kVectors = 4;
template <class T>
inline constexpr int kStep = kVectors * kWidth<T>;

// Replaces each of kVectors vectors by the activation's value, or by its slope.
template <class A>
using Curve = void (*)(Vec<A>*);

template <class A, class Activation, bool kSlope>
MYLIB_INTERLEAVED void follow_curve(Vec<A>* z) {
  if constexpr (sizeof(A) == 8) {
    MYLIB_PRAGMA(GCC unroll 1)
    for (int n = 0; n < kVectors; ++n)
      z[n] = kSlope ? Activation::slope(z[n]) : Activation::value(z[n]);
  } else {
    Vec<A> results[kVectors];
    MYLIB_UNROLL
    for (int n = 0; n < kVectors; ++n) {
      results[n] = kSlope ? Activation::slope(z[n]) : Activation::value(z[n]);
    }
    MYLIB_UNROLL
    for (int n = 0; n < kVectors; ++n) z[n] = results[n];
  }
}

// Null for no activation.
template <class A, bool kSlope>
Curve<A> curve_of(int64_t kind) {
  Curve<A> curve = nullptr;
  visit_norm_kind(kind, [&](auto which) { curve = follow_curve<A, decltype(which), kSlope>; });
  return kind == kIdentity ? nullptr : curve;
}

// Rows of `width` elements, of which the last may be shorter.
struct Tile {
  int64_t start, rows, stride, width, last_width;
};

// A number for each column of a tile, padded to a whole step, or else one for all of it.
template <class A, bool kColumns>
struct Coefficient {
  explicit Coefficient(const A* values) : values_(values), all_(splat<Vec<A>>(*values)) {}
  MYLIB_INLINE Vec<A> operator[](int64_t column) const {
    return kColumns ? load(values_ + column) : all_;
  }

 private:
  const A* values_;
  Vec<A> all_;
};

template <class A>
struct Coefficients {
  A *mean, *scale, *shift, *linear, *constant;
};

// Two sums for each column of a tile, or else for each lane of a step. They start at zero.
template <class A>
struct Totals {
  A *first, *second;
};

// One step along a row. Only a row's last step is partial, and it reads zeros beyond its end.
template <class T, bool kWhole>
struct Step {
  int64_t at, column, count;

  MYLIB_INLINE int64_t column_of(int n) const { return column + n * kWidth<T>; }
  MYLIB_INLINE int64_t left(int n) const { return count - n * kWidth<T>; }

  MYLIB_INLINE Wide<T> read(const T* array, int n) const {
    const T* from = array + at + n * kWidth<T>;
    return kWhole ? load(from) : left(n) > 0 ? load(from, left(n)) : Wide<T>{};
  }

  MYLIB_INLINE void write(T* array, int n, Wide<T> value) const {
    T* to = array + at + n * kWidth<T>;
    if (kWhole) return store(to, value);
    if (left(n) > 0) store(to, value, left(n));
  }

  MYLIB_INLINE Wide<T> within(int n, Wide<T> value) const {
    return kWhole ? value : lanes_between<Wide<T>>(0, left(n)) ? value : Wide<T>{};
  }

  // The hardware stops fetching ahead at each 4 KB page.
  template <int kForWriting = 0>
  MYLIB_INLINE void fetch_ahead(const T* array) const {
    MYLIB_UNROLL
    for (unsigned line = 0; line < kStep<T> * sizeof(T); line += 64) {
      __builtin_prefetch(reinterpret_cast<const char*>(array + at) + 2048 + line, kForWriting);
    }
  }
};

#define MYLIB_STEP(step) [&](auto step) __attribute__((always_inline))

template <class T, class Body>
MYLIB_INLINE void walk(const Tile tile, Body body) {
  for (int64_t row = 0; row < tile.rows; ++row) {
    const int64_t start = tile.start + row * tile.stride;
    const int64_t width = row + 1 < tile.rows ? tile.width : tile.last_width;
    int64_t column = 0;
    for (; column + kStep<T> <= width; column += kStep<T>) {
      body(Step<T, true>{start + column, column, kStep<T>});
    }
    if (column < width) body(Step<T, false>{start + column, column, width - column});
  }
}

template <class A>
MYLIB_INLINE void add(Totals<A> totals, int64_t column, Vec<A> value, Vec<A> factor) {
  store(totals.first + column, load(totals.first + column) + value);
  store(totals.second + column, mul_add(value, factor, load(totals.second + column)));
}

// Sums x - pivot, and its square.
template <class T, bool kColumns, class A = Acc<T>>
MYLIB_NOINLINE void add_moments(Tile tile, const T* x, const A* pivots, Totals<A> totals) {
  const Coefficient<A, kColumns> pivot(pivots);
  Vec<A> first[kVectors] = {}, second[kVectors] = {};
  walk<T>(
      tile, MYLIB_STEP(step) {
        step.fetch_ahead(x);
        MYLIB_UNROLL
        for (int n = 0; n < kVectors; ++n) {
          const Vec<A> d = step.within(n, step.read(x, n) - pivot[step.column_of(n)]);
          if (kColumns) add(totals, step.column_of(n), d, d);
          first[n] += d, second[n] = mul_add(d, d, second[n]);
        }
      });
  if (kColumns) return;
  store(totals.first, (first[0] + first[1]) + (first[2] + first[3]));
  store(totals.second, (second[0] + second[1]) + (second[2] + second[3]));
}

template <class T, bool kColumns, class A = Acc<T>>
MYLIB_NOINLINE void write_output(Tile tile, const T* x, T* y, Coefficients<A> c, Curve<A> curve) {
  const Coefficient<A, kColumns> mean(c.mean), scale(c.scale), shift(c.shift);
  walk<T>(
      tile, MYLIB_STEP(step) {
        step.fetch_ahead(x), step.template fetch_ahead<1>(y);
        Vec<A> z[kVectors];
        MYLIB_UNROLL
        for (int n = 0; n < kVectors; ++n) {
          const int64_t column = step.column_of(n);
          z[n] =
              mul_add(step.within(n, step.read(x, n) - mean[column]), scale[column], shift[column]);
        }
        if (curve) curve(z);
        MYLIB_UNROLL
        for (int n = 0; n < kVectors; ++n) step.write(y, n, z[n]);
      });
}

// Sums dz and dz * d. Given `kept`, it writes dz there, or for fixed statistics x's gradient.
template <class T, bool kColumns, class A = Acc<T>>
MYLIB_NOINLINE void add_gradients(Tile tile, const T* x, const T* grad, T* kept, bool fixed,
                                  Coefficients<A> c, Curve<A> slope, Totals<A> totals) {
  const Coefficient<A, kColumns> mean(c.mean), scale(c.scale), shift(c.shift);
  Vec<A> first{}, second{};
  walk<T>(
      tile, MYLIB_STEP(step) {
        step.fetch_ahead(x), step.fetch_ahead(grad);
        if (kept) step.template fetch_ahead<1>(kept);
        Vec<A> d[kVectors], z[kVectors];
        MYLIB_UNROLL
        for (int n = 0; n < kVectors; ++n) {
          const int64_t column = step.column_of(n);
          d[n] = step.within(n, step.read(x, n) - mean[column]);
          z[n] = slope ? mul_add(d[n], scale[column], shift[column]) : splat<Vec<A>>(1);
        }
        if (slope) slope(z);
        Vec<A> sum{}, product{};
        MYLIB_UNROLL
        for (int n = 0; n < kVectors; ++n) {
          const Vec<A> dz = step.read(grad, n) * z[n];
          if (kept) step.write(kept, n, fixed ? dz * scale[step.column_of(n)] : dz);
          if (kColumns) add(totals, step.column_of(n), dz, d[n]);
          sum += dz, product = mul_add(dz, d[n], product);
        }
        first += sum, second += product;
      });
  if (!kColumns) store(totals.first, first), store(totals.second, second);
}

template <class T, bool kColumns, class A = Acc<T>>
MYLIB_NOINLINE void write_gradient(Tile tile, const T* x, const T* dz, T* dx, Coefficients<A> c) {
  const Coefficient<A, kColumns> mean(c.mean), scale(c.scale), linear(c.linear),
      constant(c.constant);
  walk<T>(
      tile, MYLIB_STEP(step) {
        step.fetch_ahead(x), step.template fetch_ahead<1>(dx);
        if (dz != dx) step.fetch_ahead(dz);
        MYLIB_UNROLL
        for (int n = 0; n < kVectors; ++n) {
          const int64_t column = step.column_of(n);
          const Vec<A> rest =
              mul_add(step.read(x, n) - mean[column], linear[column], constant[column]);
          step.write(dx, n, mul_add(step.read(dz, n), scale[column], rest));
        }
      });
}

}  // namespace mylib::activations::tiles
