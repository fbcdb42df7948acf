// Byte dot products on AVX-512, with and without VNNI. dot.h says what each primitive does.
#pragma once

#include "common/isa_avx512.h"

namespace mylib::isa {

#ifdef MYLIB_VNNI

inline constexpr int kCodeOffset = 128, kDotRows = 6;

using Codes = __m512i;

MYLIB_INLINE Codes spread(int32_t word) { return _mm512_set1_epi32(word); }

MYLIB_INLINE Vec<int32_t> dot(Vec<int32_t> sums, Codes codes, Vec<int32_t> weights) {
  // Given the intrinsic, GCC 12 copies each sum to another register and back.
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(weights));
  return sums;
}

#else

inline constexpr int kCodeOffset = 0, kDotRows = 4;

struct Codes {
  __m512i sizes;
  __mmask64 negative;
};

MYLIB_INLINE Codes spread(int32_t word) {
  const __m512i codes = _mm512_set1_epi32(word);
  return {_mm512_abs_epi8(codes), _mm512_movepi8_mask(codes)};
}

// maddubs saturates for codes up to 255. With their signs moved to the weights they end at 128.
MYLIB_INLINE Vec<int32_t> dot(Vec<int32_t> sums, Codes codes, Vec<int32_t> weights) {
  const __m512i negated = _mm512_sub_epi8(_mm512_setzero_si512(), (__m512i)weights);
  const __m512i pairs = _mm512_maddubs_epi16(
      codes.sizes, _mm512_mask_blend_epi8(codes.negative, (__m512i)weights, negated));
  return sums + (Vec<int32_t>)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
}

#endif

MYLIB_INLINE void store_bytes(void* to, Vec<uint32_t> lanes) {
  _mm_storeu_si128(static_cast<__m128i*>(to), _mm512_cvtepi32_epi8((__m512i)lanes));
}

}  // namespace mylib::isa
