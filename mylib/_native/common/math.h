// Arithmetic for formulas. A value type V is float, double or a CPU vector of either, so that one
// formula serves CPU and CUDA. Each step rounds the same on every target that has a fused
// multiply-add. Choose between values with `condition ? a : b`, which works lane by lane.
#pragma once

#include <cmath>

#include "common/base.h"

namespace mylib {

// Specialised for vectors in simd.h.
template <class V>
struct Traits {
  using Scalar = V;
  using Bits = std::conditional_t<sizeof(V) == 8, uint64_t, uint32_t>;
  using Int = std::make_signed_t<Bits>;

  static MYLIB_INLINE V fma(V a, V b, V c) {
#if defined(__CUDA_ARCH__) || defined(__FMA__) || defined(__aarch64__) || defined(MYLIB_CUDA)
    return std::fma(a, b, c);
#else
    return a * b + c;
#endif
  }
  static MYLIB_INLINE V min(V a, V b) { return a < b ? a : b; }
  static MYLIB_INLINE V max(V a, V b) { return a > b ? a : b; }
};

template <class V>
using Scalar = typename Traits<V>::Scalar;

// Unsigned and signed integers with V's lanes.
template <class V>
using Bits = typename Traits<V>::Bits;
template <class V>
using Int = typename Traits<V>::Int;

template <class V>
inline constexpr bool kIsDouble = sizeof(Scalar<V>) == 8;

// `value` in every lane. Subtracting zero keeps a negative zero, where adding it would not.
template <class V>
MYLIB_INLINE V splat(Scalar<V> value) {
  return value - V{};
}

// a * b + c, in one rounding where the hardware can.
template <class V>
MYLIB_INLINE V mul_add(V a, V b, V c) {
  return Traits<V>::fma(a, b, c);
}

// These three keep a NaN in `x`.
template <class V>
MYLIB_INLINE V at_most(V x, Scalar<V> high) {
  return Traits<V>::min(splat<V>(high), x);
}

template <class V>
MYLIB_INLINE V at_least(V x, Scalar<V> low) {
  return Traits<V>::max(splat<V>(low), x);
}

template <class V>
MYLIB_INLINE V clamp(V x, Scalar<V> low, Scalar<V> high) {
  return at_most(at_least(x, low), high);
}

template <class V>
MYLIB_INLINE V magnitude(V x) {
  return bit_cast<V>(bit_cast<Bits<V>>(x) & ~bit_cast<Bits<V>>(splat<V>(-0.0)));
}

template <class V>
MYLIB_INLINE V with_sign_of(V x, V sign) {
  const Bits<V> sign_bit = bit_cast<Bits<V>>(sign) & bit_cast<Bits<V>>(splat<V>(-0.0));
  return bit_cast<V>(bit_cast<Bits<V>>(magnitude(x)) | sign_bit);
}

// c0 + x * (c1 + x * (...)).
template <class V, class... Rest>
MYLIB_INLINE V polynomial(V x, double c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat<V>(c0);
  } else {
    return mul_add(polynomial(x, rest...), x, splat<V>(c0));
  }
}

// e^x within about one unit in the last place. It underflows gradually, overflows to infinity and
// keeps NaN.
template <class V>
MYLIB_INLINE V exponential(V x) {
  constexpr bool kDouble = kIsDouble<V>;
  constexpr int kMantissa = kDouble ? 52 : 23;
  constexpr Scalar<V> kRounder = kDouble ? 0x1.8p52 : 0x1.8p23;
  x = clamp(x, kDouble ? -746 : -104, kDouble ? 710 : 89);
  const V shifted = mul_add(x, splat<V>(1.4426950408889634), splat<V>(kRounder));
  const V n = shifted - kRounder;
  // ln 2 in two parts, the first short enough for its product with n to be exact.
  V r = mul_add(n, splat<V>(kDouble ? -0x1.62e42feep-1 : -0x1.63p-1), x);
  r = mul_add(n, splat<V>(kDouble ? -0x1.a39ef35793c76p-33 : 2.12194440e-4), r);
  V power;
  if constexpr (kDouble) {
    power = polynomial(r, 1, 1, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320,
                       1. / 362880, 1. / 3628800, 1. / 39916800, 1. / 479001600, 1. / 6227020800);
  } else {
    // A minimax fit on |r| <= ln(2) / 2.
    power =
        polynomial(r, 1, 1, 0.499999934, 0.166665201, 0.0416683942, 0.00836878051, 0.00138144669);
  }
  // 2^n as two factors, since it may not be a normal number itself.
  const Bits<V> whole = bit_cast<Bits<V>>(shifted) - bit_cast<Bits<V>>(splat<V>(kRounder));
  const Bits<V> half = bit_cast<Bits<V>>(bit_cast<Int<V>>(whole) >> 1);
  const Bits<V> one = bit_cast<Bits<V>>(splat<V>(1));
  return power * bit_cast<V>(one + (half << kMantissa)) *
         bit_cast<V>(one + ((whole - half) << kMantissa));
}

}  // namespace mylib
