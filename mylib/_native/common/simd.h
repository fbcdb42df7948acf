// Vectors for CPU kernels, the same on every instruction set. Intrinsics live in isa/*.h alone.
#pragma once

#include <utility>

#include "common/isa/portable.h"
#if defined(MYLIB_AVX512)
#include "common/isa/avx512.h"
#elif defined(MYLIB_AVX2)
#include "common/isa/avx2.h"
#elif defined(MYLIB_NEON)
#include "common/isa/neon.h"
#endif

namespace mylib {

template <class S>
struct VectorTraits {
  using Scalar = S;
  using Bits = Vec<typename Traits<S>::Bits>;
  using Int = Vec<typename Traits<S>::Int>;

  static MYLIB_INLINE Vec<S> fma(Vec<S> a, Vec<S> b, Vec<S> c) { return isa::fma(a, b, c); }
  static MYLIB_INLINE Vec<S> min(Vec<S> a, Vec<S> b) { return isa::min(a, b); }
  static MYLIB_INLINE Vec<S> max(Vec<S> a, Vec<S> b) { return isa::max(a, b); }
  static MYLIB_INLINE Vec<S> sqrt(Vec<S> a) { return isa::sqrt(a); }
  static MYLIB_INLINE Vec<S> nearest(Vec<S> a) { return isa::nearest(a); }
};

template <>
struct Traits<Vec<float>> : VectorTraits<float> {};
template <>
struct Traits<Vec<double>> : VectorTraits<double> {};
template <>
struct Traits<Vec<int32_t>> : VectorTraits<int32_t> {};

// The vector that elements of T are computed in, and how many of them it holds.
template <class T>
using Wide = Vec<Acc<T>>;
template <class T>
inline constexpr int kWidth = kLanes<Acc<T>>;

// The same elements as they lie in memory.
template <class T>
using Stored =
    std::conditional_t<sizeof(T) == 1, Bytes, std::conditional_t<sizeof(T) == 2, Shorts, Wide<T>>>;

template <class T>
MYLIB_INLINE Wide<T> widen_lanes(Stored<T> stored) {
  if constexpr (std::is_same_v<T, Half>) {
    return isa::from_half(stored);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return (Vec<float>)(isa::extend(stored) << 16);
  } else if constexpr (std::is_same_v<T, int8_t>) {
    return __builtin_convertvector(isa::extend_signed(stored), Vec<float>);
  } else {
    return stored;
  }
}

template <class T>
MYLIB_INLINE Stored<T> narrow_lanes(Wide<T> wide) {
  if constexpr (std::is_same_v<T, Half>) {
    return isa::to_half(wide);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return isa::truncate(bfloat16_bits(wide));
  } else {
    return wide;
  }
}

// Loads and stores convert, and need no alignment.
template <class T>
MYLIB_INLINE Wide<T> load(const T* from) {
  Stored<T> stored;
  memcpy(&stored, from, sizeof(stored));
  return widen_lanes<T>(stored);
}

template <class T>
MYLIB_INLINE void store(T* to, Wide<T> wide) {
  const Stored<T> stored = narrow_lanes<T>(wide);
  memcpy(to, &stored, sizeof(stored));
}

// These touch only the first `count` elements, which may be more than a vector holds. Lanes that
// are not loaded are zero.
template <class T>
MYLIB_INLINE Wide<T> load(const T* from, int64_t count) {
  if (count >= kWidth<T>) return load(from);
  Stored<T> stored;
  isa::read_first(stored, from, static_cast<int>(count * sizeof(T)));
  return widen_lanes<T>(stored);
}

template <class T>
MYLIB_INLINE void store(T* to, Wide<T> wide, int64_t count) {
  if (count >= kWidth<T>) return store(to, wide);
  isa::write_first(to, narrow_lanes<T>(wide), static_cast<int>(count * sizeof(T)));
}

// Whether a result is aligned, and so large that it would leave the caches before its next use.
// Streaming it then saves reading each of its lines before writing it.
inline bool worth_streaming(const void* result, int64_t bytes) {
  return kVectorBytes >= 32 && bytes >= (8 << 20) && reinterpret_cast<uintptr_t>(result) % 64 == 0;
}

// Stops GCC from loading a vector again for each of its uses instead of holding it.
template <class V>
MYLIB_INLINE V in_register(V x) {
#if defined(__AVX2__) && !defined(__clang__)
  asm("" : "+v"(x));
#endif
  return x;
}

template <class V, int... kLane>
MYLIB_INLINE Int<V> lane_numbers(std::integer_sequence<int, kLane...>) {
  return Int<V>{kLane...};
}

template <class V>
using LaneSequence = std::make_integer_sequence<int, kLanes<Scalar<V>>>;

// All ones in lanes [begin, end), for use in `mask ? a : b`. The range may overhang.
template <class V>
MYLIB_INLINE Int<V> lanes_between(int64_t begin, int64_t end) {
  constexpr int kCount = kLanes<Scalar<V>>;
  const Int<V> lane = lane_numbers<V>(LaneSequence<V>{});
  return (lane >= static_cast<int>(bounded(begin, 0, kCount))) &
         (lane < static_cast<int>(bounded(end, 0, kCount)));
}

// Bit i of the result is lane i of `mask`, and the reverse.
template <class M>
MYLIB_INLINE uint32_t bits_of(M mask) {
  return isa::bits_of(mask);
}

template <class V>
MYLIB_INLINE Mask<V> mask_of(uint32_t bits) {
  const Int<V> lane_bit = 1 << lane_numbers<V>(LaneSequence<V>{});
  return (static_cast<int32_t>(bits & 0xffff) & lane_bit) != 0;
}

template <int (*kSource)(int), class V, int... kLane>
MYLIB_INLINE V shuffle(V a, V b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kSource(kLane)...);
#else
  return __builtin_shuffle(a, b, Int<V>{kSource(kLane)...});
#endif
}

// Lane i of the result is lane kSource(i) of a and b laid end to end.
template <int (*kSource)(int), class V>
MYLIB_INLINE V shuffle(V a, V b) {
  return shuffle<kSource>(a, b, LaneSequence<V>{});
}

}  // namespace mylib
