// Splits a strided correlation into phases, each a correlation of stride 1 between two lattices.
#pragma once

#include "correlation/sampler/sampler.h"

namespace mylib::correlation {

// The pixels origin + n * step, n < count, of one axis.
struct Lattice {
  int64_t origin, step, count;

  MYLIB_INLINE int64_t at(int64_t n) const { return origin + n * step; }
};

// Shift j pairs point n of `near` with point n + lead + j * spread of `far`, if that exists. It is
// shift number shift0 + j * shift_stride of the volume.
struct Phase {
  Lattice near, far;
  int64_t lead, spread, shifts, shift0, shift_stride;

  // The same pairs as seen from `far`.
  MYLIB_INLINE Phase reversed() const {
    const int64_t last = shifts - 1;
    return {far,          near,   -(lead + last * spread),
            spread,       shifts, shift0 + last * shift_stride,
            -shift_stride};
  }

  // The shifts that pair at least one of the points [begin, end).
  MYLIB_INLINE Range live_shifts(int64_t begin, int64_t end) const {
    if (far.count == 0) return {0, 0};
    return steps_within(lead, spread, shifts, 1 - end, far.count - begin);
  }
};

class Phases {
 public:
  explicit Phases(const Axis& axis) : axis_(axis), common_(axis.step) {
    for (int64_t rest = axis.shift_step; rest != 0;) {
      const int64_t remainder = common_ % rest;
      common_ = rest;
      rest = remainder;
    }
  }

  MYLIB_INLINE int64_t count() const { return least(period(), axis_.shifts); }

  // `near` is input1's lattice. Different phases meet disjoint lattices of input2.
  MYLIB_INLINE Phase operator[](int64_t index) const {
    const int64_t start = axis_.origin + axis_.first_shift + index * axis_.shift_step;
    const int64_t lead = floor_div(start, axis_.step);
    const int64_t origin = start - lead * axis_.step;
    return {{axis_.origin, axis_.step, axis_.count},
            {origin, axis_.step, most(0, ceil_div(axis_.size - origin, axis_.step))},
            lead,
            axis_.shift_step / common_,
            ceil_div(axis_.shifts - index, period()),
            axis_.reversed ? axis_.shifts - 1 - index : index,
            axis_.reversed ? -period() : period()};
  }

 private:
  MYLIB_INLINE int64_t period() const { return axis_.step / common_; }

  Axis axis_;
  int64_t common_;  // The greatest common divisor of step and shift_step.
};

// Calls `run(y, x, accumulate)` for each phase of a gradient, with `near` as the result's lattice.
// input1's gradient is the sum over phases, while each phase fills its own part of input2's.
template <class Run>
void for_each_gradient_phase(const Products& p, bool second, Run run) {
  const Phases ys(p.y), xs(p.x);
  for (int64_t index = 0; index < ys.count() * xs.count(); ++index) {
    const Phase y = ys[index / xs.count()], x = xs[index % xs.count()];
    if (y.far.count == 0 || x.far.count == 0) continue;
    second ? run(y.reversed(), x.reversed(), false) : run(y, x, index > 0);
  }
}

}  // namespace mylib::correlation
