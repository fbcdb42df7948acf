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
  static MYLIB_INLINE V sqrt(V a) { return std::sqrt(a); }
  static MYLIB_INLINE V nearest(V a) { return std::rint(a); }
};

template <class V>
using Scalar = typename Traits<V>::Scalar;

// Unsigned and signed integers with V's lanes.
template <class V>
using Bits = typename Traits<V>::Bits;
template <class V>
using Int = typename Traits<V>::Int;

// What a comparison gives: a bool, or a vector with all ones in each true lane.
template <class V>
using Mask = decltype(V{} < V{});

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

template <class V>
MYLIB_INLINE V square_root(V x) {
  return Traits<V>::sqrt(x);
}

// Ties go to even.
template <class V>
MYLIB_INLINE V nearest_integer(V x) {
  return Traits<V>::nearest(x);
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

// e^x within about one unit in the last place, for x from -750 to 660 (doubles) or from -108 to
// 65 (floats). It underflows gradually and keeps NaN.
template <class V>
MYLIB_INLINE V exponential(V x) {
  constexpr bool kDouble = kIsDouble<V>;
  // e^x is e^r * 2^n. To keep that power a normal number, it is raised and e^r lowered by 1 / k.
  constexpr double k = kDouble ? 0x1p-64 : 0x1p-32;
  // Adding this rounds to n, and leaves the raised power's exponent in the lowest bits.
  constexpr Scalar<V> kRounder = kDouble ? 0x1.8p52 + 1023 + 64 : 0x1.8p23 + 127 + 32;
  const V shifted = mul_add(x, splat<V>(1.4426950408889634), splat<V>(kRounder));
  const V n = shifted - kRounder;
  const V power = bit_cast<V>(bit_cast<Bits<V>>(shifted) << (kDouble ? 52 : 23));
  // ln 2 in two parts, the first short enough for its product with n to be exact.
  V r = mul_add(n, splat<V>(kDouble ? -0x1.62e42feep-1 : -0x1.63p-1), x);
  r = mul_add(n, splat<V>(kDouble ? -0x1.a39ef35793c76p-33 : 2.12194440e-4), r);
  if constexpr (kDouble) {
    return power * polynomial(r, k, k, k / 2, k / 6, k / 24, k / 120, k / 720, k / 5040, k / 40320,
                              k / 362880, k / 3628800, k / 39916800, k / 479001600, k / 6227020800);
  } else {
    // From scripts/fit_polynomials.py, as are the other fitted constants.
    return power * polynomial(r, k, k, k * 0.499999934, k * 0.166665199, k * 0.041668396,
                              k * 0.00836880023, k * 0.00138144359);
  }
}

// The natural logarithm of a positive, normal float, to a relative 3e-7.
template <class V>
MYLIB_INLINE V logarithm(V x) {
  static_assert(!kIsDouble<V>);
  // Split x into 2^n times a number between sqrt(1/2) and sqrt(2).
  constexpr uint32_t kRootHalf = 0x3f3504f3;
  const Bits<V> above = bit_cast<Bits<V>>(x) + (0x3f800000u - kRootHalf);
  const V n = bit_cast<V>((above >> 23) | 0x4b000000u) - (0x1p23f + 127);
  const V m = bit_cast<V>((above & 0x7fffffu) + kRootHalf) - 1;
  const V ratio = polynomial(m, 0.999999918, -0.500003444, 0.333356086, -0.249715551, 0.198842118,
                             -0.172124746, 0.163383656, -0.103788213);
  return mul_add(n, splat<V>(0.6931471805599453), m * ratio);
}

}  // namespace mylib
