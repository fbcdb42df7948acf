// Rounding a row of activations to bytes, on either device.
#pragma once

#include "common/math.h"

namespace mylib {

// Adding this rounds a small float to a whole number, ties to even, and leaves that number in the
// lowest bits. Unlike a cast, it is defined for NaN.
inline constexpr float kWhole = 0x1.8p23f;

// The 256 values that one row of activations is rounded to. `zero` stands for exactly 0.
struct ByteQParams {
  float step, inverse, zero;

  // low <= 0 <= high span the row. `poison` is 0, or NaN if the row is not finite.
  static MYLIB_INLINE ByteQParams spanning(float low, float high, float poison) {
    const float step = at_least(high * (1.f / 255) - low * (1.f / 255), 0x1p-60f) + poison;
    const float inverse = 1 / step;
    return {step, inverse, (kWhole - low * inverse) - kWhole};
  }

  // The integer nearest to x, in the lowest byte.
  template <class V>
  MYLIB_INLINE Bits<V> quantize(V x) const {
    return bit_cast<Bits<V>>(clamp(x * inverse + kWhole + zero, kWhole, kWhole + 255));
  }

  MYLIB_INLINE int32_t zero_point() const { return bit_cast<uint32_t>(zero + kWhole) & 0xff; }
};

}  // namespace mylib
