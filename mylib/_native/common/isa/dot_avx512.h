// Byte dot products on AVX-512, with and without VNNI. dot.h says what each primitive does.
#pragma once

#include "common/simd.h"

namespace mylib::isa {

inline constexpr int kWeightOffset = 128;

using Codes = __m512i;

MYLIB_INLINE Codes spread(int32_t word) { return _mm512_set1_epi32(word); }
MYLIB_INLINE Codes as_codes(Vec<int32_t> words) { return (Codes)words; }

#ifdef MYLIB_VNNI

inline constexpr int kLargestPair = 256, kDotRows = 6;

MYLIB_INLINE Vec<int32_t> dot(Vec<int32_t> sums, Codes codes, Vec<int32_t> weights) {
#if defined(__AVX512VNNI__) && !defined(__clang__)
  // Given the intrinsic, GCC 12 copies each sum to another register and back.
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(codes));
  return sums;
#else
  return (Vec<int32_t>)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, codes);
#endif
}

inline constexpr int kNibbleRows = 4;

MYLIB_INLINE Vec<int32_t> dot_nibbles(Vec<int32_t> sums, Codes codes, Vec<int32_t> weights) {
  return dot(sums, codes, weights);
}
MYLIB_INLINE Vec<int32_t> finish_nibbles(Vec<int32_t> sums) { return sums; }

#else

// maddubs adds two products in 16 bits, which hold 255 * 128 and saturate soon after.
inline constexpr int kLargestPair = 128, kDotRows = 4;

MYLIB_INLINE Vec<int32_t> dot(Vec<int32_t> sums, Codes codes, Vec<int32_t> weights) {
  const __m512i pairs = _mm512_maddubs_epi16((__m512i)weights, codes);
  const auto fours = (Vec<int32_t>)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
#if defined(__AVX512BW__) && !defined(__clang__)
  // Given an addition, GCC 12 moves the sums from register to register.
  asm("vpaddd %1, %0, %0" : "+v"(sums) : "v"(fours));
  return sums;
#else
  return sums + fours;
#endif
}

inline constexpr int kNibbleRows = 4;

// These products are so small that eight of them add up in 16 bits.
MYLIB_INLINE Vec<int32_t> dot_nibbles(Vec<int32_t> sums, Codes codes, Vec<int32_t> weights) {
  const __m512i pairs = _mm512_maddubs_epi16((__m512i)weights, codes);
  return (Vec<int32_t>)in_register(_mm512_add_epi16((__m512i)sums, pairs));
}
MYLIB_INLINE Vec<int32_t> finish_nibbles(Vec<int32_t> sums) {
  return (Vec<int32_t>)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(1));
}

#endif

MYLIB_INLINE void store_bytes(void* to, Vec<uint32_t> lanes) {
  _mm_storeu_si128(static_cast<__m128i*>(to), _mm512_cvtepi32_epi8((__m512i)lanes));
}

}  // namespace mylib::isa
