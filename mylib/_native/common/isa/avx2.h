// AVX2 with FMA and F16C. isa/portable.h says what each primitive does.
#pragma once

#include <immintrin.h>

#include "common/vector.h"

namespace mylib::isa {

MYLIB_INLINE Vec<float> fma(Vec<float> a, Vec<float> b, Vec<float> c) {
  return _mm256_fmadd_ps(a, b, c);
}
MYLIB_INLINE Vec<double> fma(Vec<double> a, Vec<double> b, Vec<double> c) {
  return _mm256_fmadd_pd(a, b, c);
}
MYLIB_INLINE Vec<float> min(Vec<float> a, Vec<float> b) { return _mm256_min_ps(a, b); }
MYLIB_INLINE Vec<float> max(Vec<float> a, Vec<float> b) { return _mm256_max_ps(a, b); }
MYLIB_INLINE Vec<float> sqrt(Vec<float> a) { return _mm256_sqrt_ps(a); }
MYLIB_INLINE Vec<float> nearest(Vec<float> a) { return _mm256_round_ps(a, _MM_FROUND_NO_EXC); }
MYLIB_INLINE uint32_t bits_of(Vec<int32_t> mask) { return _mm256_movemask_ps((__m256)mask); }

MYLIB_INLINE Vec<uint32_t> extend(Shorts shorts) {
  return (Vec<uint32_t>)_mm256_cvtepu16_epi32((__m128i)shorts);
}
MYLIB_INLINE Vec<int32_t> extend_signed(Bytes bytes) {
  return (Vec<int32_t>)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(bit_cast<int64_t>(bytes)));
}
MYLIB_INLINE Shorts truncate(Vec<uint32_t> lanes) {
  const __m256i both = (__m256i)lanes;
  return (Shorts)_mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1));
}
MYLIB_INLINE Vec<float> from_half(Shorts halves) { return _mm256_cvtph_ps((__m128i)halves); }
MYLIB_INLINE Shorts to_half(Vec<float> x) {
  return (Shorts)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}

MYLIB_INLINE __m256i first_bytes(int bytes) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(bytes),
                            _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
}
MYLIB_INLINE void read_first(Vec<float>& into, const void* from, int bytes) {
  into = _mm256_maskload_ps(static_cast<const float*>(from), first_bytes(bytes));
}
// In pieces, because a masked store takes AMD's cores over 20 cycles.
MYLIB_INLINE void write_first(void* to, Vec<float> from, int bytes) {
  char* const start = static_cast<char*>(to);
  __m128 rest = _mm256_castps256_ps128(from);
  if (bytes & 16) memcpy(start, &rest, 16), rest = _mm256_extractf128_ps(from, 1);
  if (bytes & 8) memcpy(start + (bytes & 16), &rest, 8), rest = _mm_movehl_ps(rest, rest);
  if (bytes & 4) memcpy(start + (bytes & 24), &rest, 4);
}

MYLIB_INLINE void stream(void* to, Vec<float> from) {
  _mm256_stream_ps(static_cast<float*>(to), from);
}
MYLIB_INLINE void stream(void* to, Shorts from) {
  _mm_stream_si128(static_cast<__m128i*>(to), (__m128i)from);
}
MYLIB_INLINE void finish_streams() { _mm_sfence(); }

}  // namespace mylib::isa
