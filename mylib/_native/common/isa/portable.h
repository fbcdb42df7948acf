// The primitives of every instruction set, in plain vector code. A per-ISA header overloads those
// that it can do better, and a plain overload is preferred to these templates.
#pragma once

#include "common/convert.h"
#include "common/vector.h"

namespace mylib::isa {

template <class V>
MYLIB_INLINE V fma(V a, V b, V c) {
  return a * b + c;
}

// Both give `b` when either is NaN.
template <class V>
MYLIB_INLINE V min(V a, V b) {
  return a < b ? a : b;
}

template <class V>
MYLIB_INLINE V max(V a, V b) {
  return a > b ? a : b;
}

template <class V>
MYLIB_INLINE V sqrt(V a) {
  for (unsigned lane = 0; lane < sizeof(a) / sizeof(a[0]); ++lane) a[lane] = std::sqrt(a[lane]);
  return a;
}

// The nearest whole number, ties to even. Adding 2^23 (2^52 for doubles) leaves no fraction.
template <class V>
MYLIB_INLINE V nearest(V x) {
  constexpr Scalar<V> kWhole = kIsDouble<V> ? 0x1p52 : 0x1p23;
  const V size = magnitude(x);
  return size < kWhole ? with_sign_of(size + kWhole - kWhole, x) : x;
}

template <class M>
MYLIB_INLINE uint32_t bits_of(M mask) {
  uint32_t bits = 0;
  MYLIB_UNROLL
  for (unsigned lane = 0; lane < sizeof(M) / sizeof(mask[0]); ++lane)
    bits |= mask[lane] & 1 << lane;
  return bits;
}

template <class S>
MYLIB_INLINE Vec<uint32_t> extend(S shorts) {
  return __builtin_convertvector(shorts, Vec<uint32_t>);
}

template <class B>
MYLIB_INLINE Vec<int32_t> extend_signed(B bytes) {
  return __builtin_convertvector(bytes, Vec<int32_t>);
}

// Every lane must fit in 16 bits.
template <class U>
MYLIB_INLINE Shorts truncate(U lanes) {
  return __builtin_convertvector(lanes, Shorts);
}

template <class S, class V = Vec<float>>
MYLIB_INLINE V from_half(S halves) {
  return from_half_bits<V>(extend(halves));
}

template <class V>
MYLIB_INLINE Shorts to_half(V x) {
  return truncate(half_bits(x));
}

// Copies the first `bytes` of a vector. It touches no memory beyond them.
template <class V>
MYLIB_INLINE void read_first(V& into, const void* from, int bytes) {
  into = V{};
  memcpy(&into, from, bytes);
}

template <class V>
MYLIB_INLINE void write_first(void* to, V from, int bytes) {
  memcpy(to, &from, bytes);
}

// Stores a vector, aligned to its size, past the caches if the instruction set has wide ones.
// `finish_streams` must come before another thread reads it.
template <class V>
MYLIB_INLINE void stream(void* to, V from) {
  memcpy(to, &from, sizeof(from));
}

template <class = void>
MYLIB_INLINE void finish_streams() {}

}  // namespace mylib::isa
