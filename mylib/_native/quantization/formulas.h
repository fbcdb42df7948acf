// The maths of estimators and fake quantization, for CPU vectors and CUDA threads alike.
#pragma once

#include "quantization/kernels.h"

namespace mylib::quantization {

struct Round : Formula {
  static constexpr int kOperands = kX;
  int64_t rounding;

  template <class V>
  MYLIB_INLINE V operator()(V x, V, Mask<V>&) const {
    if (rounding == kSign) return x > 0 ? splat<V>(1) : x < 0 ? splat<V>(-1) : x;
    const V nearest = nearest_integer(x);
    if (rounding == kFloor) return nearest > x ? nearest - 1 : nearest;
    if (rounding == kCeil) return nearest < x ? with_sign_of(nearest + 1, x) : nearest;
    return nearest;
  }
};

struct Clamp : Formula {
  static constexpr int kOperands = kX;
  double low, high;

  template <class V>
  MYLIB_INLINE V operator()(V x, V, Mask<V>&) const {
    return clamp(x, static_cast<Scalar<V>>(low), static_cast<Scalar<V>>(high));
  }
};

struct Binarize : Formula {
  static constexpr int kOperands = kX | kWritesBit;

  template <class V>
  MYLIB_INLINE V operator()(V x, V, Mask<V>& passes) const {
    passes = magnitude(x) <= 1;
    return x >= 0 ? splat<V>(1) : x < 0 ? splat<V>(-1) : x;
  }
};

// One channel's step, or each lane's.
template <class V>
struct Step {
  V scale, inverse, zero_point;
};

// A scale that is not positive gives NaN, since a GPU cannot report it.
template <class A>
MYLIB_INLINE Step<A> step_of(const QParams& qparams, int64_t channel) {
  const A scale =
      qparams.scale ? static_cast<const A*>(qparams.scale)[channel] : A(qparams.only_scale);
  const A zero_point = qparams.scale ? static_cast<const A*>(qparams.zero_point)[channel]
                                     : A(qparams.only_zero_point);
  return {scale, scale > 0 ? 1 / scale : A(NAN), zero_point};
}

template <class V>
struct Quantized {
  V steps;  // From the zero point, after clamping.
  V error;  // Of rounding, in steps.
  Mask<V> in_range;

  MYLIB_INLINE Quantized(V x, const Step<V>& step, Scalar<V> low, Scalar<V> high) {
    const V scaled = x * step.inverse, rounded = nearest_integer(scaled);
    const V value = rounded + step.zero_point, clamped = clamp(value, low, high);
    steps = clamped - step.zero_point, error = rounded - scaled, in_range = clamped == value;
  }
};

// A reduction's two running values.
template <class V>
struct Two {
  V first, second;
};

// The scale and the zero point for a range, as ranges.py computes them.
template <class V>
MYLIB_INLINE Two<V> qparams_for(Two<V> range, Scalar<V> low, Scalar<V> high) {
  const V below = -at_most(range.first, 0), above = at_least(range.second, 0);
  V scale = low < 0 ? Traits<V>::max(below / -low, above / high) : below / high + above / high;
  scale = scale > 0 ? scale : splat<V>(1);
  const V zero_point = low < 0 ? V{} : clamp(nearest_integer(below / scale), low, high);
  return {clamp(scale, 0x1p-126, 0x1.fffffep127), zero_point};
}

template <class A>
MYLIB_INLINE bool is_real(Two<A> range) {
  return at_most(range.first, 0) < at_least(range.second, 0);
}

// One call's view of an observer.
template <class A>
struct Observation {
  A *low, *high;
  A from_data = 1, kept, taken;
  bool moves = false, hull;

  MYLIB_INLINE explicit Observation(const Observer& o)
      : low(static_cast<A*>(o.low)),
        high(static_cast<A*>(o.high)),
        kept(1 - o.momentum),
        taken(o.momentum),
        hull(o.momentum < 0) {
    if (!low) return;
    const A* const observed = static_cast<const A*>(o.observed);
    if (observed[0] > 0 && observed[0] < 1 && observed[1] == -observed[0]) from_data = observed[0];
    moves = o.observes && !*o.frozen;
  }

  MYLIB_INLINE Two<A> stored(int64_t channel) const {
    return low ? Two<A>{low[channel] / from_data, high[channel] / from_data} : Two<A>{0, 0};
  }

  // The range that the channel holds after a batch whose own is `own`.
  MYLIB_INLINE Two<A> update(int64_t channel, Two<A> own) const {
    Two<A> range = stored(channel);
    if (!moves) return range;
    if (own.first <= own.second) {
      if (!is_real(range)) {
        range = own;
      } else if (hull) {
        range = {at_most(range.first, own.first), at_least(range.second, own.second)};
      } else {
        range = {range.first * kept + own.first * taken, range.second * kept + own.second * taken};
      }
    }
    low[channel] = range.first, high[channel] = range.second;
    return range;
  }

  MYLIB_INLINE void finish(const Observer& o, bool any_real) const {
    if (moves)
      static_cast<A*>(o.observed)[0] = any_real, static_cast<A*>(o.observed)[1] = -A(any_real);
  }
};

// A reducer has `start`, `join`, and `visit`, which gives one element's two values and its result.
template <class A>
struct LearnedGradients {
  static constexpr bool kUsesQParams = true;
  A low, high;

  template <class V>
  static MYLIB_INLINE Two<V> start() {
    return {V{}, V{}};
  }

  template <class V>
  static MYLIB_INLINE Two<V> join(Two<V> a, Two<V> b) {
    return {a.first + b.first, a.second + b.second};
  }

  template <class V>
  MYLIB_INLINE Two<V> visit(V x, V grad, const Step<V>& step, V& grad_x) const {
    const Quantized<V> q(x, step, low, high);
    grad_x = q.in_range ? grad : V{};
    return {grad * (q.in_range ? q.error : q.steps), q.in_range ? V{} : -grad * step.scale};
  }
};

struct FiniteRange {
  static constexpr bool kUsesQParams = false;

  template <class V>
  static MYLIB_INLINE Two<V> start() {
    return {splat<V>(INFINITY), splat<V>(-INFINITY)};
  }

  template <class V>
  static MYLIB_INLINE Two<V> join(Two<V> a, Two<V> b) {
    return {Traits<V>::min(a.first, b.first), Traits<V>::max(a.second, b.second)};
  }

  template <class V>
  MYLIB_INLINE Two<V> visit(V x, V, const Step<V>&, V&) const {
    const Mask<V> finite = magnitude(x) < splat<V>(INFINITY);
    return {finite ? x : start<V>().first, finite ? x : start<V>().second};
  }
};

}  // namespace mylib::quantization
