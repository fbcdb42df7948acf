// Byte dot products on AVX2. dot.h says what each primitive does.
#pragma once

#include "common/isa_avx2.h"

namespace mylib::isa {

inline constexpr int kCodeOffset = 0, kDotRows = 2;

struct Codes {
  __m256i signs, sizes;
};

MYLIB_INLINE Codes spread(int32_t word) {
  const __m256i codes = _mm256_set1_epi32(word);
  return {codes, _mm256_abs_epi8(codes)};
}

// maddubs saturates for codes up to 255. With their signs moved to the weights they end at 128.
MYLIB_INLINE Vec<int32_t> dot(Vec<int32_t> sums, Codes codes, Vec<int32_t> weights) {
  const __m256i pairs =
      _mm256_maddubs_epi16(codes.sizes, _mm256_sign_epi8((__m256i)weights, codes.signs));
  return sums + (Vec<int32_t>)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}

MYLIB_INLINE void store_bytes(void* to, Vec<uint32_t> lanes) {
  const __m256i halves = _mm256_shuffle_epi8((__m256i)lanes, _mm256_set1_epi32(0x0c080400));
  _mm_storel_epi64(
      static_cast<__m128i*>(to),
      _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
}

}  // namespace mylib::isa
