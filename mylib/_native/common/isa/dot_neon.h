// Byte dot products on NEON, with and without sdot. dot.h says what each primitive does.
#pragma once

#include "common/isa/neon.h"

namespace mylib::isa {

inline constexpr int kWeightOffset = 0, kLargestPair = 256, kDotRows = 4;

using Codes = int8x16_t;

MYLIB_INLINE Codes spread(int32_t word) { return vreinterpretq_s8_s32(vdupq_n_s32(word)); }
MYLIB_INLINE Codes as_codes(Vec<int32_t> words) { return (Codes)words; }

MYLIB_INLINE Vec<int32_t> dot(Vec<int32_t> sums, Codes codes, Vec<int32_t> weights) {
  const int8x16_t bytes = (int8x16_t)weights;
#ifdef MYLIB_NEON_DOT
  return (Vec<int32_t>)vdotq_s32((int32x4_t)sums, bytes, codes);
#else
  const int16x8_t pairs =
      vpaddq_s16(vmull_s8(vget_low_s8(bytes), vget_low_s8(codes)), vmull_high_s8(bytes, codes));
  return (Vec<int32_t>)vpadalq_s16((int32x4_t)sums, pairs);
#endif
}

inline constexpr int kNibbleRows = 4;

MYLIB_INLINE Vec<int32_t> dot_nibbles(Vec<int32_t> sums, Codes codes, Vec<int32_t> weights) {
  return dot(sums, codes, weights);
}
MYLIB_INLINE Vec<int32_t> finish_nibbles(Vec<int32_t> sums) { return sums; }

MYLIB_INLINE void store_bytes(void* to, Vec<uint32_t> lanes) {
  const uint16x4_t shorts = vmovn_u32((uint32x4_t)lanes);
  const uint8x8_t bytes = vmovn_u16(vcombine_u16(shorts, shorts));
  memcpy(to, &bytes, 4);
}

}  // namespace mylib::isa
