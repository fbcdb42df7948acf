// Conversions between stored elements and the type they are computed in. Narrowing rounds to
// nearest even. The bit-level forms take a float or a float vector, with one element a lane.
#pragma once

#include "common/math.h"

namespace mylib {

template <class V>
MYLIB_INLINE Bits<V> bfloat16_bits(V x) {
  const Bits<V> bits = bit_cast<Bits<V>>(x);
  const Bits<V> rounded = bits + 0x7fffu + ((bits >> 16) & 1u);
  return (x == x ? rounded : bits) >> 16;  // A computed NaN is quiet, so its top half is NaN.
}

template <class V>
MYLIB_INLINE V from_half_bits(Bits<V> half) {
  const Bits<V> shifted = (half & 0x7fffu) << 13;
  const V normal = bit_cast<V>(shifted + (112u << 23));
  const V subnormal = bit_cast<V>(shifted + (113u << 23)) - 0x1p-14f;
  const V special = bit_cast<V>(shifted | 0x7f800000u);
  const V size = shifted < (1u << 23) ? subnormal : shifted < (31u << 23) ? normal : special;
  return bit_cast<V>(bit_cast<Bits<V>>(size) | ((half & 0x8000u) << 16));
}

template <class V>
MYLIB_INLINE Bits<V> half_bits(V x) {
  const V size = at_most(magnitude(x), 65536);
  const Bits<V> bits = bit_cast<Bits<V>>(size);
  const Bits<V> normal = (bits - (112u << 23) + 0xfffu + ((bits >> 13) & 1u)) >> 13;
  // Floats near one half are spaced as subnormal halves are, so this sum does the rounding.
  const Bits<V> subnormal = bit_cast<Bits<V>>(size + 0.5f) - (126u << 23);
  const Bits<V> finite = size < 0x1p-14f ? subnormal : normal;
  return (x == x ? finite : Bits<V>{} + 0x7e00u) | ((bit_cast<Bits<V>>(x) >> 16) & 0x8000u);
}

MYLIB_INLINE double widen(double x) { return x; }
MYLIB_INLINE float widen(float x) { return x; }
MYLIB_INLINE float widen(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }

MYLIB_INLINE float widen(Half x) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
#else
  return from_half_bits<float>(x.bits);
#endif
}

template <class T>
MYLIB_INLINE T narrow(Acc<T> x) {
  if constexpr (sizeof(T) > 2) {
    return x;
  } else {
    T small;
    if constexpr (std::is_same_v<T, Half>) {
#ifdef __CUDA_ARCH__
      asm("cvt.rn.f16.f32 %0, %1;" : "=h"(small.bits) : "f"(x));
#else
      small.bits = static_cast<uint16_t>(half_bits(x));
#endif
    } else {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
      asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(small.bits) : "f"(x));
#else
      small.bits = static_cast<uint16_t>(bfloat16_bits(x));
#endif
    }
    return small;
  }
}

}  // namespace mylib
