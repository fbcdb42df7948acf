// The vector types of the instruction set being built for. Include simd.h rather than this.
#pragma once

#include "common/base.h"

namespace mylib {

#if defined(MYLIB_AVX512)
inline constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(MYLIB_AVX2)
inline constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
inline constexpr int kVectorBytes = 16, kRegisters = 32;
#else
inline constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T, int kBytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kBytes)));
};

// One register of T.
template <class T>
using Vec = typename VectorOf<T, kVectorBytes>::Type;

template <class T>
inline constexpr int kLanes = kVectorBytes / sizeof(T);

// As many 16-bit elements as a register has floats.
using Shorts = VectorOf<uint16_t, kVectorBytes / 2>::Type;
// And as many signed bytes.
using Bytes = VectorOf<int8_t, kVectorBytes / 4>::Type;

}  // namespace mylib
