// A batch or group norm with its activation: the kernels' arguments, and the arithmetic that
// norm.cpp and norm.cu share.
//
// With d = x - mean, the result is f(d * scale + shift). Subtracting first keeps the digits that a
// large mean would take. Each pass sums small parts in the type that x is computed in, and joins
// them as doubles. The parts depend on the shape alone, so the bits do not depend on the threads.
#pragma once

#include "activations/formulas.h"
#include "common/convert.h"

namespace mylib::activations {

// x's memory as (samples, outer, channels, inner). A cell is one channel of one sample, and a set
// is the cells of one group, which share their statistics. To a batch norm the whole batch is one
// sample and each channel is a group. In channels_last, `inner` is 1.
struct NormShape {
  int64_t samples, outer, channels, inner, groups;

  MYLIB_INLINE int64_t cells() const { return samples * channels; }
  MYLIB_INLINE int64_t sets() const { return samples * groups; }
  MYLIB_INLINE int64_t cells_per_set() const { return channels / groups; }
  MYLIB_INLINE int64_t set_size() const { return outer * cells_per_set() * inner; }
  MYLIB_INLINE int64_t stride() const { return channels * inner; }
  MYLIB_INLINE int64_t start_of(int64_t sample, int64_t channel) const {
    return (sample * outer * channels + channel) * inner;
  }
};

struct Norm {
  NormShape shape;
  DType dtype;
  int64_t kind;
  bool fixed;  // The statistics are given, and do not depend on x.
  double eps;
  const void* x;
  // In the type that x is computed in: (channels) or null, and (sets).
  const void *weight, *bias;
  void *mean, *variance;
  void* result;  // The output, or in backward x's gradient.
  double* workspace;
};

struct NormGradients {
  const void* output;
  void *weight, *bias;
};

// How many doubles either pass needs in `workspace`.
int64_t norm_workspace(const NormShape& shape);
void norm_forward(const Norm& norm);
void norm_backward(const Norm& norm, const NormGradients& gradients);

struct Identity {
  template <class V>
  static MYLIB_INLINE V value(V x) {
    return x;
  }
  template <class V>
  static MYLIB_INLINE V slope(V) {
    return splat<V>(1);
  }
};

// ReLU, or ReLU6. As in torch, the slope is 0 at a kink.
template <bool kCapped>
struct Rectifier {
  template <class V>
  static MYLIB_INLINE V value(V x) {
    return kCapped ? clamp(x, 0, 6) : at_least(x, 0);
  }
  template <class V>
  static MYLIB_INLINE V slope(V x) {
    const V rising = x <= 0 ? V{} : splat<V>(1);
    if constexpr (kCapped) return x >= 6 ? V{} : rising;
    return rising;
  }
};

// In the order of ACTIVATIONS in activations/norms/reference.py. The rest are visit_kind's.
enum NormKind { kIdentity, kRelu, kRelu6, kOtherKinds, kNormKinds = kOtherKinds + kKinds };

#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Body>
MYLIB_INLINE void visit_norm_kind(int64_t kind, Body&& body) {
  if (kind == kIdentity) return body(Identity{});
  if (kind == kRelu) return body(Rectifier<false>{});
  if (kind == kRelu6) return body(Rectifier<true>{});
  visit_kind(kind - kOtherKinds, body);
}

// Forward, the sums of (x - origin) and of its square, where the origin is the set's first element.
// Backward, the sums of dz and of dz * d, where dz is the gradient ahead of the activation.
struct Sums {
  double first, second;

  MYLIB_INLINE void operator+=(const Sums& other) { first += other.first, second += other.second; }

  // Forward's sums of `count` elements, about an origin that lies `distance` lower.
  MYLIB_INLINE Sums moved(double distance, double count) const {
    return {first + count * distance, second + distance * (2 * first + count * distance)};
  }
};

template <class T>
MYLIB_INLINE double origin_of(const Norm& n, int64_t sample, int64_t group) {
  return widen(
      static_cast<const T*>(n.x)[n.shape.start_of(sample, group * n.shape.cells_per_set())]);
}

template <class A>
MYLIB_INLINE void store_statistics(const Norm& n, int64_t set, double origin, Sums sums) {
  const double offset = sums.first / n.shape.set_size();
  static_cast<A*>(n.mean)[set] = static_cast<A>(origin + offset);
  static_cast<A*>(n.variance)[set] =
      static_cast<A>(at_least(sums.second / n.shape.set_size() - offset * offset, 0));
}

// From the stored variance, so that a call that is given it repeats every bit.
template <class A>
MYLIB_INLINE A inverse_deviation(const Norm& n, int64_t set) {
  return 1 / square_root(static_cast<const A*>(n.variance)[set] + static_cast<A>(n.eps));
}

template <class A>
MYLIB_INLINE A weight_of(const Norm& n, int64_t channel) {
  return n.weight ? static_cast<const A*>(n.weight)[channel] : 1;
}

template <class A>
MYLIB_INLINE A bias_of(const Norm& n, int64_t channel) {
  return n.bias ? static_cast<const A*>(n.bias)[channel] : 0;
}

// x's gradient is dz * scale + d * linear + constant. The last two come through the statistics.
template <class A>
struct Correction {
  A linear, constant;

  // `weighted` is the set's sums, with each cell's times its weight.
  static MYLIB_INLINE Correction of(const Norm& n, double inverse, Sums weighted) {
    const double factor = -inverse / n.shape.set_size();
    return {static_cast<A>(weighted.second * inverse * inverse * factor),
            static_cast<A>(weighted.first * factor)};
  }
};

// Adds up a channel's gradients of bias and weight, which `cells` holds for each sample.
template <class A>
MYLIB_INLINE void store_channel_gradients(const NormShape& s, const NormGradients& gradients,
                                          const Sums* cells, int64_t channel) {
  Sums total{};
  for (int64_t sample = 0; sample < s.samples; ++sample)
    total += cells[sample * s.channels + channel];
  static_cast<A*>(gradients.bias)[channel] = static_cast<A>(total.first);
  static_cast<A*>(gradients.weight)[channel] = static_cast<A>(total.second);
}

}  // namespace mylib::activations
