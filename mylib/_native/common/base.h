// Element types and small helpers for host and device code alike.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#define MYLIB_NOINLINE __attribute__((noinline))
#define MYLIB_PRAGMA(text) _Pragma(#text)

// For a function with several long, independent chains of arithmetic. GCC would emit them one after
// another, which is too far apart for a core to overlap. Before GCC 12 the attribute also resets
// the command line's options, so it repeats those.
#if defined(__x86_64__) && !defined(__clang__)
#define MYLIB_INTERLEAVED \
  __attribute__((         \
      noinline, optimize("schedule-insns", "sched-pressure", "fp-contract=off", "no-math-errno")))
#else
#define MYLIB_INTERLEAVED MYLIB_NOINLINE
#endif

#ifdef __CUDACC__
#define MYLIB_INLINE __host__ __device__ __forceinline__
#define MYLIB_UNROLL MYLIB_PRAGMA(unroll)
#else
#define MYLIB_INLINE inline __attribute__((always_inline))
#ifdef __clang__
#define MYLIB_UNROLL MYLIB_PRAGMA(unroll)
#else
#define MYLIB_UNROLL MYLIB_PRAGMA(GCC unroll 32)
#endif
#endif

namespace mylib {

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

enum class DType { kFloat64, kFloat32, kFloat16, kBFloat16, kInt64, kInt32, kInt8, kUInt8, kBool };

// The type that T is computed and summed in.
template <class T>
using Acc = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Calls `body(T{})` for the element type T of a floating-point `dtype`.
template <class Body>
void visit_float(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::kFloat64:
      return body(double{});
    case DType::kFloat16:
      return body(Half{});
    case DType::kBFloat16:
      return body(BFloat16{});
    default:
      return body(float{});
  }
}

// Likewise where only double and float can occur.
template <class Body>
void visit_wide(DType dtype, Body&& body) {
  dtype == DType::kFloat64 ? body(double{}) : body(float{});
}

template <class To, class From>
MYLIB_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// The divisor must be positive. The dividend may be negative.
MYLIB_INLINE constexpr int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0); }
MYLIB_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return a / b + (a % b > 0); }
MYLIB_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

MYLIB_INLINE constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
MYLIB_INLINE constexpr int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
MYLIB_INLINE constexpr int64_t bounded(int64_t a, int64_t low, int64_t high) {
  return least(most(a, low), high);
}

// Splits a task number into coordinates, the fastest-varying first.
struct TaskNumber {
  int64_t rest;

  MYLIB_INLINE int64_t take(int64_t count) {
    const int64_t coordinate = static_cast<uint64_t>(rest) % count;
    rest = static_cast<uint64_t>(rest) / count;
    return coordinate;
  }
};

}  // namespace mylib
