// The pyramid lookup's kernels and the geometry that they share. All tensors are contiguous, and
// float or double.
//
// A pixel's outputs at one level interpolate between the dot products at a window of whole points,
// one wider and one taller than the outputs, so the all-pairs volume is never needed.
#pragma once

#include "common/math.h"
#include "correlation/sampler/sampler.h"

namespace mylib::correlation {

// The pyramid keeps this many channels of a point together.
inline constexpr int kBlock = 16;
inline constexpr int kMostLevels = 16, kLargestRadius = 32;

struct Level {
  int64_t height, width;
  int64_t offset;  // Of its first point among all levels' points.
};

// What CUDA's forward pass may round float features to, for tensor cores. As native.py numbers
// them.
enum class Operands { kExact, kTf32, kHalf };

struct Lookup {
  DType dtype;
  int64_t batch, channels, height, width, levels, radius;
  // Otherwise levels pool, and windows span, the width alone.
  bool planar;
  Operands operands = Operands::kExact;
  // Whether the maps were widened from a half type, and results must keep float's precision.
  bool widened = false;

  MYLIB_INLINE int64_t pixels() const { return height * width; }
  MYLIB_INLINE int64_t blocks() const { return ceil_div(channels, kBlock); }
  MYLIB_INLINE int side() const { return static_cast<int>(2 * radius + 1); }
  MYLIB_INLINE int outputs() const { return planar ? side() * side() : side(); }
  MYLIB_INLINE int window_columns() const { return side() + 1; }
  MYLIB_INLINE int window_rows() const { return planar ? side() + 1 : 1; }
  MYLIB_INLINE int taps() const { return window_rows() * window_columns(); }

  MYLIB_INLINE Level level(int64_t index) const {
    Level at{height, width, 0};
    for (; index > 0; --index) {
      at = {planar ? at.height / 2 : height, at.width / 2, at.offset + at.height * at.width};
    }
    return at;
  }

  MYLIB_INLINE int64_t points() const { return level(levels).offset; }

  template <class A>
  MYLIB_INLINE A scale() const {
    return static_cast<A>(1 / std::sqrt(static_cast<double>(channels)));
  }
};

// Where one pixel's window lies along one axis of one level.
template <class A>
struct Span {
  int first;
  A fraction;  // NaN for a NaN coordinate, whose window lies outside the level.

  Span() = default;
  MYLIB_INLINE Span(int first, A fraction) : first(first), fraction(fraction) {}

  MYLIB_INLINE Span(A coordinate, int64_t level, int64_t size, int64_t radius) {
    // Beyond these bounds every tap is outside, so clamping changes nothing.
    const A low = -radius - 2, high = 2 * (size + radius) + 2;
    const A centre = clamp(coordinate * (A(1) / (1 << level)), low, high);
    const A whole = centre == centre ? std::floor(centre) : low;
    first = static_cast<int>(least(static_cast<int64_t>(whole) - radius, size));
    fraction = centre - whole;
  }

  // Which of `count` taps lie inside a level of `size`.
  MYLIB_INLINE Range inside(int count, int64_t size) const {
    const int64_t begin = bounded(-first, 0, count);
    return {begin, bounded(size - first, begin, count)};
  }
};

template <class A>
struct Window {
  Span<A> y, x;

  Window() = default;

  // `coords` are those of one image.
  MYLIB_INLINE Window(const Lookup& p, const A* coords, int64_t row, int64_t column, int64_t index,
                      const Level& level) {
    const A* own = coords + row * p.width + column;
    x = Span<A>(own[0], index, level.width, p.radius);
    y = p.planar ? Span<A>(own[p.pixels()], index, level.height, p.radius)
                 : Span<A>(static_cast<int>(row), 0);
  }
};

template <class V>
MYLIB_INLINE V between(V low, V high, V fraction) {
  return mul_add(high, fraction, low * (1 - fraction));
}

// The formulas below take `dot(row, column)` over a window, or `grad(ix, iy)` over its outputs.

template <class V, class Dot>
MYLIB_INLINE V interpolate(const Lookup& p, int ix, int iy, V fx, V fy, Dot dot) {
  const V top = between(dot(iy, ix), dot(iy, ix + 1), fx);
  return p.planar ? between(top, between(dot(iy + 1, ix), dot(iy + 1, ix + 1), fx), fy) : top;
}

// Adds `grad` times one output's slopes along x and y.
template <class V, class Dot>
MYLIB_INLINE void add_slopes(const Lookup& p, int ix, int iy, V fx, V fy, Dot dot, V grad, V& by_x,
                             V& by_y) {
  const V top = dot(iy, ix + 1) - dot(iy, ix);
  if (p.planar) {
    const V left = dot(iy + 1, ix) - dot(iy, ix), right = dot(iy + 1, ix + 1) - dot(iy, ix + 1);
    by_x = mul_add(grad, between(top, dot(iy + 1, ix + 1) - dot(iy + 1, ix), fy), by_x);
    by_y = mul_add(grad, between(left, right, fx), by_y);
  } else {
    by_x = mul_add(grad, top, by_x);
  }
}

// The gradient of one dot product: the adjoint of `interpolate`.
template <class V, class Grad>
MYLIB_INLINE V tap_gradient(const Lookup& p, int row, int column, V fx, V fy, Grad grad) {
  const int rows = p.planar ? p.side() : 1;
  auto along = [&](int iy) {
    if (iy < 0 || iy >= rows) return V{};
    return between(column < p.side() ? grad(column, iy) : V{},
                   column > 0 ? grad(column - 1, iy) : V{}, fx);
  };
  return p.planar ? between(along(row), along(row - 1), fy) : along(0);
}

// first: (batch, channels, height, width)
// pyramid: (batch, blocks, points, kBlock), with zeros for channels that do not exist
// coords: (batch, 2, height, width), x then y
// volume: (batch, levels, side for x, side for y if planar, height, width)

// Writes the volume to `result`. Given the volume's gradient, it writes that of coords instead.
void lookup(const Lookup& p, const void* first, const void* pyramid, const void* coords,
            const void* grad, void* result);

// CUDA's `lookup` tries this, which says whether tensor cores could do the work.
bool lookup_on_tensor_cores(const Lookup& p, const float* first, const float* pyramid,
                            const float* coords, float* volume);

// The CPU has these two.
// stored: for the 1-D form, each level's (batch, pixels, width) dot products before scaling.
// Windows overhang their rows, so this many numbers of no meaning come first and last.
inline constexpr int kStoredMargin = 128;
void stored_lookup(const Lookup& p, const void* stored, const void* coords, void* volume);
void lookup_backward(const Lookup& p, const void* grad, const void* first, const void* pyramid,
                     const void* coords, void* grad_first, void* grad_pyramid);

// CUDA has these two, with a stable sort of each level's `cells` between them, and no atomics.
// weights: (batch, levels, pixels, taps), the gradients of the dot products
// cells: (batch, levels, pixels), where each window starts; `pixels` is the sort's permutation
// first and grad_first: (batch, pixels, blocks * kBlock)
void lookup_first_backward(const Lookup& p, const void* grad, const void* pyramid,
                           const void* coords, void* weights, int64_t* cells, void* grad_first);
void lookup_pyramid_backward(const Lookup& p, const void* weights, const int64_t* cells,
                             const int64_t* pixels, const void* first, void* grad_pyramid);

}  // namespace mylib::correlation
