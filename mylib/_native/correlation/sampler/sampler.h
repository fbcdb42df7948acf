// The sampler's kernels, which the CPU and the CUDA sources both implement. Tensors are contiguous.
//
// Correlation is two steps: products of single pixels on a lattice of input1, then, for a kernel
// above 1 or with padding, a box sum over that lattice.
#pragma once

#include "common/base.h"

namespace mylib::correlation {

// Point n of input1 lies at origin + n * step, always inside the image. Shift j pairs it with
// that position plus first_shift + j * shift_step in input2. The volume holds shifts in that order,
// or if `reversed` in the opposite one.
struct Axis {
  int64_t size, origin, step, count, first_shift, shift_step, shifts;
  bool reversed;
};

struct Products {
  DType dtype;
  int64_t batch, channels;
  Axis y, x;
  double scale;                // Of every result.
  bool tf32 = false;           // Whether CUDA's forward pass may round float inputs to TF32.
  bool channels_last = false;  // Only the CPU's forward pass takes such inputs.

  MYLIB_INLINE int64_t image_plane() const { return y.size * x.size; }
  MYLIB_INLINE int64_t volume_plane() const { return y.count * x.count; }
  MYLIB_INLINE int64_t shifts() const { return y.shifts * x.shifts; }
  bool covers_image() const {
    return y.step == 1 && x.step == 1 && volume_plane() == image_plane();
  }
};

// input1, input2: (batch, channels, y.size, x.size), unless `channels_last`
// volume: (batch, y.shifts, x.shifts, y.count, x.count)
void products(const Products& problem, const void* input1, const void* input2, void* volume);

// The gradient of input1, given input2 as `other`; or with `second`, the reverse. Where step does
// not divide shift_step, partial sums pass through `result`, so half types should be widened first.
void products_backward(const Products& problem, const void* grad_volume, const void* other,
                       bool second, void* result);

// Sum o adds those of the points first + o * stride + u * dilation, u < taps, that are in range.
struct BoxAxis {
  int64_t points, sums, first, stride, dilation, taps;
};

struct Box {
  bool is_double;  // Otherwise float.
  int64_t planes;
  BoxAxis y, x;
};

// points: (planes, y.points, x.points)
// sums: (planes, y.sums, x.sums)
void box_sum(const Box& box, const void* points, void* sums);
void box_sum_backward(const Box& box, const void* grad_sums, void* grad_points);

struct Range {
  int64_t begin, end;

  MYLIB_INLINE int64_t size() const { return end - begin; }
  MYLIB_INLINE bool contains(int64_t n) const { return begin <= n && n < end; }
};

// The n in [0, count) for which start + n * step lies in [low, high).
MYLIB_INLINE Range steps_within(int64_t start, int64_t step, int64_t count, int64_t low,
                                int64_t high) {
  const int64_t begin = bounded(ceil_div(low - start, step), 0, count);
  return {begin, bounded(ceil_div(high - start, step), begin, count)};
}

// The sampler's parameters along one axis, as `Axis` in geometry.py, after the two sizes.
struct WindowAxis {
  int64_t size, outputs, kernel, shifts, stride, padding, dilation, shift_step;

  int64_t shift(int64_t number) const { return (number - (shifts - 1) / 2) * shift_step; }
};

struct Windows {
  DType dtype;
  int64_t batch, channels;
  WindowAxis y, x;
  bool planar;  // Otherwise the inputs have channels last.
};

// The CPU's other form of the sampler, in one step.
void windows(const Windows& p, const void* input1, const void* input2, void* volume);

}  // namespace mylib::correlation
