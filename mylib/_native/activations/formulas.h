// The activations' maths, for CPU vectors and CUDA threads alike. Each gives
//   value(x) and slope(x), right at the infinities and keeping NaN;
//   kLowest, the x of its minimum, on whose side the saved bit says that x lay;
//   slope_at_output(y, rising), the slope from the output and that bit. `bisected_slope` serves
//   any activation that has nothing faster.
#pragma once

#include "common/math.h"

namespace mylib::activations {

// Beyond these, the smooth activations equal x or round to zero, and e^2x stays finite.
template <class V>
inline constexpr Scalar<V> kFarRight = kIsDouble<V> ? 45 : 22;
template <class V>
inline constexpr Scalar<V> kFarLeft = kIsDouble<V> ? -750 : -105;

template <class Activation, class V>
MYLIB_INLINE V bisected_slope(V y, Mask<V> rising) {
  V inner = splat<V>(Activation::kLowest);
  V outer = rising ? splat<V>(kFarRight<V>) : splat<V>(kFarLeft<V>);
  for (int step = 0; step < (kIsDouble<V> ? 60 : 30); ++step) {
    const V middle = (inner + outer) * Scalar<V>(0.5);
    const Mask<V> beyond = Activation::value(middle) <= y;
    inner = beyond ? middle : inner;
    outer = beyond ? outer : middle;
  }
  return y == y ? Activation::slope(outer) : y;
}

// The slope is smooth in t = sqrt(y - lowest) where the activation rises, and its ratio to y is
// smooth in t = sqrt(log(lowest / y)) where it falls. scripts/fit_polynomials.py fits both.
template <class Activation, class V>
MYLIB_INLINE V fitted_slope(V y, Mask<V> rising) {
  if constexpr (kIsDouble<V>) {
    return bisected_slope<Activation>(y, rising);
  } else {
    constexpr float kLowest = Activation::kLowestValue, kEnd = Activation::kFitEnd;
    const V falling = -logarithm(at_least(y * (1 / kLowest), 1e-37f));
    const V t = square_root(at_least(rising ? y - kLowest : falling, 0));
    const V above = rising ? Activation::rising_above(t) : y * Activation::falling_above(t);
    const V below = rising ? Activation::rising_below(t) : Activation::falling_below(t);
    return y > kEnd ? splat<V>(1) : t * above / below;
  }
}

struct Swish {
  static constexpr double kLowest = -1.278464542761074, kLowestValue = -0.2784645427610738;
  static constexpr double kFitEnd = 17;

  template <class V>
  static MYLIB_INLINE V value(V x) {
    x = at_least(x, kFarLeft<V>);
    const V e = exponential(at_most(x, kFarRight<V>));
    return x * (e / (e + 1));
  }

  template <class V>
  static MYLIB_INLINE V slope(V x) {
    x = clamp(x, kFarLeft<V>, kFarRight<V>);
    const V e = exponential(x), sum = e + 1;
    return e * (sum + x) / (sum * sum);
  }

  template <class V>
  static MYLIB_INLINE V slope_at_output(V y, Mask<V> rising) {
    return fitted_slope<Swish>(y, rising);
  }

  template <class V>
  static MYLIB_INLINE V rising_above(V t) {
    return polynomial(t, 0.659995317, 0.585276021, -0.992412506, 0.505690173, -0.0889575974,
                      -0.00453229121, 0.00495554309);
  }
  template <class V>
  static MYLIB_INLINE V rising_below(V t) {
    return polynomial(t, 1, -0.474208358, 0.170473335, 0.0532143114, -0.0654861821, 0.0580478987,
                      -0.023253491, 0.00590909375);
  }
  template <class V>
  static MYLIB_INLINE V falling_above(V t) {
    return polynomial(t, 1.2528727, 0.563886827, 0.0896259604, -0.0318369938, 0.286943899);
  }
  template <class V>
  static MYLIB_INLINE V falling_below(V t) {
    return polynomial(t, 1, 1.19557049, 0.317997257, 0.385492932, -0.0314241652, 0.286904132);
  }
};

// With e = exp(x) and n = e (e + 2), tanh(softplus(x)) is n / (n + 2).
struct Mish {
  static constexpr double kLowest = -1.1924312145154954, kLowestValue = -0.3088434130172504;
  static constexpr double kFitEnd = 9;

  template <class V>
  static MYLIB_INLINE V value(V x) {
    x = at_least(x, kFarLeft<V>);
    const V e = exponential(at_most(x, kFarRight<V>)), n = e * (e + 2);
    return x * (n / (n + 2));
  }

  template <class V>
  static MYLIB_INLINE V slope(V x) {
    x = clamp(x, kFarLeft<V>, kIsDouble<V> ? 45 : 20);  // The square below is e^4x.
    const V e = exponential(x), n = e * (e + 2), sum = n + 2;
    return mul_add(4 * x * e, e + 1, n * sum) / (sum * sum);
  }

  template <class V>
  static MYLIB_INLINE V slope_at_output(V y, Mask<V> rising) {
    return fitted_slope<Mish>(y, rising);
  }

  template <class V>
  static MYLIB_INLINE V rising_above(V t) {
    return polynomial(t, 0.730596983, 0.411116704, -1.41300165, 0.890274796, -0.0879153462,
                      -0.0997754533, 0.0365261875);
  }
  template <class V>
  static MYLIB_INLINE V rising_below(V t) {
    return polynomial(t, 1, -0.840020985, 0.103955097, 0.517817087, -0.620686911, 0.454215988,
                      -0.195453506, 0.04326759);
  }
  template <class V>
  static MYLIB_INLINE V falling_above(V t) {
    return polynomial(t, 1.31524507, 0.433232429, 0.171399494, 0.0657237798, 0.165302494);
  }
  template <class V>
  static MYLIB_INLINE V falling_below(V t) {
    return polynomial(t, 1, 1.11350475, 0.463434235, 0.324655423, 0.0677793545, 0.165204102);
  }
};

// x times the normal distribution function. That is formed from its tail, which keeps its relative
// accuracy where 1 + erf would cancel.
struct Gelu {
  static constexpr double kLowest = -0.7517915246935646, kLowestValue = -0.16997120747990366;
  static constexpr double kFitEnd = 6;

  // Beyond this, the bell rounds to zero.
  template <class V>
  static constexpr Scalar<V> kReach = kIsDouble<V> ? 38.7 : 14.5;

  template <class V>
  static MYLIB_INLINE V bell(V x) {
    return exponential(x * x * Scalar<V>(-0.5));
  }

  template <class V>
  static MYLIB_INLINE V distribution(V x, V bell) {
    const V a = magnitude(x);
    V tail = a * Scalar<V>(0.7071067811865476);
    if constexpr (std::is_same_v<V, double>) {
      tail = std::erfc(tail) / 2;
    } else if constexpr (kIsDouble<V>) {
      for (unsigned n = 0; n < sizeof(V) / sizeof(double); ++n) tail[n] = std::erfc(tail[n]) / 2;
    } else {
      tail = bell * (polynomial(a, 0.5, 0.438293861, 0.183234286, 0.0406329265, 0.00411626062) /
                     polynomial(a, 1, 1.6744727, 1.2024997, 0.46946837, 0.10185809, 0.0103178155));
    }
    return x < 0 ? tail : 1 - tail;
  }

  template <class V>
  static MYLIB_INLINE V value(V x) {
    x = at_least(x, -kReach<V>);
    const V inner = at_most(x, kIsDouble<V> ? 9 : 6);  // Further right, the tail would underflow.
    return x * distribution(inner, bell(inner));
  }

  template <class V>
  static MYLIB_INLINE V slope(V x) {
    x = clamp(x, -kReach<V>, kIsDouble<V> ? 10 : 7);
    const V e = bell(x);
    return mul_add(x * Scalar<V>(0.3989422804014327), e, distribution(x, e));
  }

  template <class V>
  static MYLIB_INLINE V slope_at_output(V y, Mask<V> rising) {
    return fitted_slope<Gelu>(y, rising);
  }

  template <class V>
  static MYLIB_INLINE V rising_above(V t) {
    return polynomial(t, 0.92881664, 0.45365473, -2.86545438, 2.69009717, -1.0443058, 0.150627562,
                      0.00349278582);
  }
  template <class V>
  static MYLIB_INLINE V rising_below(V t) {
    return polynomial(t, 1, -0.807320294, -0.400578404, 1.0108925, -0.83565575, 0.46417877,
                      -0.168812271, 0.0305450818);
  }
  template <class V>
  static MYLIB_INLINE V falling_above(V t) {
    return polynomial(t, 2.25327134, 2.81060567, 1.99635751, 0.780340275, 0.165854227);
  }
  template <class V>
  static MYLIB_INLINE V falling_below(V t) {
    return polynomial(t, 1, 1.77975952, 1.35707317, 0.552250344, 0.11724947, 6.79145562e-07);
  }
};

// (1 + tanh(u)) / 2 is the sigmoid of 2u, which is x (kLinear + kCubic x^2).
struct GeluTanh {
  static constexpr double kLowest = -0.7524614220710163, kLowestValue = -0.17004075057125406;
  static constexpr double kFitEnd = 6;
  static constexpr double kLinear = 1.5957691216057308, kCubic = 0.044715 * kLinear;

  // Between these, 2u stays in the range of `exponential`.
  template <class V>
  static constexpr Scalar<V> kLeft = kIsDouble<V> ? -21.55 : -10.75;
  template <class V>
  static constexpr Scalar<V> kRight = kIsDouble<V> ? 8 : 5.75;

  template <class V>
  static MYLIB_INLINE V value(V x) {
    x = at_least(x, kLeft<V>);
    const V inner = at_most(x, kRight<V>);
    const V e = exponential(inner * polynomial(inner * inner, kLinear, kCubic));
    return x * (e / (e + 1));
  }

  template <class V>
  static MYLIB_INLINE V slope(V x) {
    x = clamp(x, kLeft<V>, kRight<V>);
    const V e = exponential(x * polynomial(x * x, kLinear, kCubic)), sum = e + 1;
    return e * mul_add(x, polynomial(x * x, kLinear, 3 * kCubic), sum) / (sum * sum);
  }

  template <class V>
  static MYLIB_INLINE V slope_at_output(V y, Mask<V> rising) {
    return fitted_slope<GeluTanh>(y, rising);
  }

  template <class V>
  static MYLIB_INLINE V rising_above(V t) {
    return polynomial(t, 0.927561225, 0.424745203, -2.87528386, 2.75021654, -1.09896995,
                      0.174133759, -0.00152525562);
  }
  template <class V>
  static MYLIB_INLINE V rising_below(V t) {
    return polynomial(t, 1, -0.841966669, -0.369427589, 0.999790835, -0.829856823, 0.450404924,
                      -0.157256216, 0.0267954787);
  }
  template <class V>
  static MYLIB_INLINE V falling_above(V t) {
    return polynomial(t, 2.25196375, -0.10812133, 0.466121433, 0.0148036798, 0.0814597639);
  }
  template <class V>
  static MYLIB_INLINE V falling_below(V t) {
    return polynomial(t, 1, 0.494558294, -0.0401574285, 0.138068451, 0.0215259075, -0.000172232933);
  }
};

// 0 up to kLow, 1 from kHigh, and straight between. Both ends are exact.
template <int kLow, int kHigh, class V>
MYLIB_INLINE V ramp(V x) {
  return clamp(x - kLow, 0, kHigh - kLow) * static_cast<Scalar<V>>(1.0 / (kHigh - kLow));
}

// It has no minimum. Its bit says whether x lay on the ramp, which is all that the slope needs.
struct HardSigmoid {
  template <class V>
  static MYLIB_INLINE V value(V x) {
    return ramp<-3, 3>(x);
  }

  template <class V>
  static MYLIB_INLINE V slope(V x) {
    return magnitude(x) <= 3 ? splat<V>(1.0 / 6) : V{};
  }
};

// x times a ramp, which is a parabola between the ramp's ends.
template <int kLow, int kHigh>
struct HardGate {
  static constexpr double kLowest = kLow / 2.0, kRate = 1.0 / (kHigh - kLow);

  template <class V>
  static MYLIB_INLINE V value(V x) {
    return at_least(x, kLow) * ramp<kLow, kHigh>(x);
  }

  template <class V>
  static MYLIB_INLINE V slope(V x) {
    const V between = (x - static_cast<Scalar<V>>(kLowest)) * static_cast<Scalar<V>>(2 * kRate);
    return x > kHigh ? splat<V>(1) : x < kLow ? V{} : between;
  }

  template <class V>
  static MYLIB_INLINE V slope_at_output(V y, Mask<V> rising) {
    const V square = mul_add(y, splat<V>(4 * kRate), splat<V>(kLow * kLow * kRate * kRate));
    const V size = square_root(at_least(square, 0));
    return rising ? (y > kHigh ? splat<V>(1) : size) : (y == 0 ? V{} : -size);
  }
};

inline constexpr int kKinds = 7;

// In the order of KINDS in activations/reference.py.
#ifdef __CUDACC__
#pragma nv_exec_check_disable  // `body` is for the host or for the device, as its caller is.
#endif
template <class Body>
MYLIB_INLINE void visit_kind(int64_t kind, Body&& body) {
  switch (kind) {
    case 0:
      return body(Swish{});
    case 1:
      return body(Mish{});
    case 2:
      return body(HardSigmoid{});
    case 3:
      return body(HardGate<-3, 3>{});
    case 4:
      return body(HardGate<-2, 0>{});
    case 5:
      return body(Gelu{});
    case 6:
      return body(GeluTanh{});
  }
}

}  // namespace mylib::activations
