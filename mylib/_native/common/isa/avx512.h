// AVX-512 F, BW, DQ and VL. isa/portable.h says what each primitive does.
#pragma once

// GCC 12 warns about the deliberately undefined vectors inside its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "common/vector.h"

namespace mylib::isa {

MYLIB_INLINE Vec<float> fma(Vec<float> a, Vec<float> b, Vec<float> c) {
  return _mm512_fmadd_ps(a, b, c);
}
MYLIB_INLINE Vec<double> fma(Vec<double> a, Vec<double> b, Vec<double> c) {
  return _mm512_fmadd_pd(a, b, c);
}
MYLIB_INLINE Vec<float> min(Vec<float> a, Vec<float> b) { return _mm512_min_ps(a, b); }
MYLIB_INLINE Vec<float> max(Vec<float> a, Vec<float> b) { return _mm512_max_ps(a, b); }
MYLIB_INLINE Vec<float> sqrt(Vec<float> a) { return _mm512_sqrt_ps(a); }
MYLIB_INLINE Vec<float> nearest(Vec<float> a) { return _mm512_roundscale_ps(a, _MM_FROUND_NO_EXC); }
MYLIB_INLINE uint32_t bits_of(Vec<int32_t> mask) { return _mm512_movepi32_mask((__m512i)mask); }

MYLIB_INLINE Vec<uint32_t> extend(Shorts shorts) {
  return (Vec<uint32_t>)_mm512_cvtepu16_epi32((__m256i)shorts);
}
MYLIB_INLINE Vec<int32_t> extend_signed(Bytes bytes) {
  return (Vec<int32_t>)_mm512_cvtepi8_epi32((__m128i)bytes);
}
MYLIB_INLINE Shorts truncate(Vec<uint32_t> lanes) {
  return (Shorts)_mm512_cvtepi32_epi16((__m512i)lanes);
}
MYLIB_INLINE Vec<float> from_half(Shorts halves) { return _mm512_cvtph_ps((__m256i)halves); }
MYLIB_INLINE Shorts to_half(Vec<float> x) {
  return (Shorts)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}

MYLIB_INLINE uint32_t first_lanes(int lanes) { return (1u << lanes) - 1; }
MYLIB_INLINE void read_first(Vec<float>& into, const void* from, int bytes) {
  into = _mm512_maskz_loadu_ps(first_lanes(bytes / 4), from);
}
MYLIB_INLINE void read_first(Shorts& into, const void* from, int bytes) {
  into = (Shorts)_mm256_maskz_loadu_epi16(first_lanes(bytes / 2), from);
}
MYLIB_INLINE void write_first(void* to, Vec<float> from, int bytes) {
  _mm512_mask_storeu_ps(to, first_lanes(bytes / 4), from);
}
MYLIB_INLINE void write_first(void* to, Shorts from, int bytes) {
  _mm256_mask_storeu_epi16(to, first_lanes(bytes / 2), (__m256i)from);
}

MYLIB_INLINE void stream(void* to, Vec<float> from) {
  _mm512_stream_ps(static_cast<float*>(to), from);
}
MYLIB_INLINE void stream(void* to, Shorts from) {
  _mm256_stream_si256(static_cast<__m256i*>(to), (__m256i)from);
}
MYLIB_INLINE void finish_streams() { _mm_sfence(); }

}  // namespace mylib::isa
