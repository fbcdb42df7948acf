// AVX2 and AVX-512 through SIMDe, for machines without them, and the few intrinsics that Debian
// 12's SIMDe lacks.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

#include <cstring>

#include "common/convert.h"

namespace missing {

template <class To, class FromLane, class ToLane, class From, class Convert>
To convert_16_lanes(From from, Convert convert) {
  FromLane in[16];
  ToLane out[16];
  memcpy(in, &from, sizeof(in));
  for (int n = 0; n < 16; ++n) out[n] = convert(in[n]);
  return mylib::bit_cast<To>(out);
}

template <class To, class FromLane, class ToLane, class From>
To cast_16_lanes(From from) {
  return convert_16_lanes<To, FromLane, ToLane>(from, [](FromLane lane) { return ToLane(lane); });
}

inline void copy_lanes(void* to, const void* from, unsigned mask, int size) {
  for (int n = 0; n < 16; ++n) {
    if (mask >> n & 1) memcpy((char*)to + n * size, (const char*)from + n * size, size);
  }
}

template <class V>
V masked_load(unsigned mask, const void* from) {
  V lanes = {};
  copy_lanes(&lanes, from, mask, sizeof(V) / 16);
  return lanes;
}

template <class V>
void masked_store(void* to, unsigned mask, V lanes) {
  copy_lanes(to, &lanes, mask, sizeof(V) / 16);
}

inline simde__m512 from_half(simde__m256i x) {
  return convert_16_lanes<simde__m512, mylib::Half, float>(x,
                                                           [](auto h) { return mylib::widen(h); });
}

inline simde__m256i to_half(simde__m512 x, int) {
  return convert_16_lanes<simde__m256i, float, mylib::Half>(x, mylib::narrow<mylib::Half>);
}

}  // namespace missing

#ifndef _MM_FROUND_NO_EXC
#define _MM_FROUND_NO_EXC SIMDE_MM_FROUND_NO_EXC
#endif
#ifndef _mm512_cvtph_ps
#define _mm512_cvtph_ps missing::from_half
#endif
#ifndef _mm512_cvtps_ph
#define _mm512_cvtps_ph missing::to_half
#endif
#ifndef _mm512_cvtepu16_epi32
#define _mm512_cvtepu16_epi32 missing::cast_16_lanes<simde__m512i, uint16_t, uint32_t>
#endif
#ifndef _mm512_cvtepi8_epi32
#define _mm512_cvtepi8_epi32 missing::cast_16_lanes<simde__m512i, int8_t, int32_t>
#endif
#ifndef _mm512_cvtepi32_epi16
#define _mm512_cvtepi32_epi16 missing::cast_16_lanes<simde__m256i, uint32_t, uint16_t>
#endif
#ifndef _mm512_cvtepi32_epi8
#define _mm512_cvtepi32_epi8 missing::cast_16_lanes<simde__m128i, uint32_t, uint8_t>
#endif
#ifndef _mm512_maskz_loadu_ps
#define _mm512_maskz_loadu_ps missing::masked_load<simde__m512>
#endif
#ifndef _mm256_maskz_loadu_epi16
#define _mm256_maskz_loadu_epi16 missing::masked_load<simde__m256i>
#endif
#ifndef _mm512_mask_storeu_ps
#define _mm512_mask_storeu_ps missing::masked_store
#endif
#ifndef _mm256_mask_storeu_epi16
#define _mm256_mask_storeu_epi16 missing::masked_store
#endif
#ifndef _mm512_stream_ps
#define _mm512_stream_ps _mm512_store_ps
#endif
// SIMDe's own alias takes the arguments of the masked form.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
