// Byte dot products on AVX2, with and without AVX-VNNI. dot.h says what each primitive does.
#pragma once

#include "common/simd.h"

namespace mylib::isa {

inline constexpr int kWeightOffset = 128;

using Codes = __m256i;

MYLIB_INLINE Codes spread(int32_t word) { return _mm256_set1_epi32(word); }
MYLIB_INLINE Codes as_codes(Vec<int32_t> words) { return (Codes)words; }

// An older compiler's assembler may not know the instruction.
#if defined(MYLIB_VNNI) && (__GNUC__ >= 11 || __clang_major__ >= 13)

inline constexpr int kLargestPair = 256, kDotRows = 3;

MYLIB_INLINE Vec<int32_t> dot(Vec<int32_t> sums, Codes codes, Vec<int32_t> weights) {
#ifdef __AVX2__
  // Without the prefix, this would be AVX-512's encoding.
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(codes));
  return sums;
#else
  return (Vec<int32_t>)_mm256_dpbusd_epi32((__m256i)sums, (__m256i)weights, codes);
#endif
}

inline constexpr int kNibbleRows = 3;

MYLIB_INLINE Vec<int32_t> dot_nibbles(Vec<int32_t> sums, Codes codes, Vec<int32_t> weights) {
  return dot(sums, codes, weights);
}
MYLIB_INLINE Vec<int32_t> finish_nibbles(Vec<int32_t> sums) { return sums; }

#else

// maddubs adds two products in 16 bits, which hold 255 * 128 and saturate soon after.
inline constexpr int kLargestPair = 128, kDotRows = 2;

MYLIB_INLINE Vec<int32_t> dot(Vec<int32_t> sums, Codes codes, Vec<int32_t> weights) {
  const __m256i pairs = _mm256_maddubs_epi16((__m256i)weights, codes);
  const auto fours = (Vec<int32_t>)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
#if defined(__AVX2__) && !defined(__clang__)
  // Given an addition, GCC 12 moves the sums from register to register.
  asm("vpaddd %1, %0, %0" : "+x"(sums) : "x"(fours));
  return sums;
#else
  return sums + fours;
#endif
}

inline constexpr int kNibbleRows = 2;

// These products are so small that eight of them add up in 16 bits.
MYLIB_INLINE Vec<int32_t> dot_nibbles(Vec<int32_t> sums, Codes codes, Vec<int32_t> weights) {
  const __m256i pairs = _mm256_maddubs_epi16((__m256i)weights, codes);
  return (Vec<int32_t>)in_register(_mm256_add_epi16((__m256i)sums, pairs));
}
MYLIB_INLINE Vec<int32_t> finish_nibbles(Vec<int32_t> sums) {
  return (Vec<int32_t>)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
}

#endif

MYLIB_INLINE void store_bytes(void* to, Vec<uint32_t> lanes) {
  const __m256i halves = _mm256_shuffle_epi8((__m256i)lanes, _mm256_set1_epi32(0x0c080400));
  _mm_storel_epi64(
      static_cast<__m128i*>(to),
      _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
}

MYLIB_INLINE Vec<uint8_t> pack_bytes(const Vec<uint32_t>* parts) {
  const __m256i first = _mm256_packus_epi32((__m256i)parts[0], (__m256i)parts[1]);
  const __m256i second = _mm256_packus_epi32((__m256i)parts[2], (__m256i)parts[3]);
  return (Vec<uint8_t>)_mm256_permutevar8x32_epi32(_mm256_packus_epi16(first, second),
                                                   _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

}  // namespace mylib::isa
