// Byte dot products in plain vector code. dot.h says what each primitive does.
#pragma once

#include "common/vector.h"

namespace mylib::isa {

inline constexpr int kWeightOffset = 0, kLargestPair = 256, kDotRows = 2;

// The lower and the upper byte of each 16 bits, with their signs.
struct Codes {
  Vec<int16_t> lower, upper;
};

MYLIB_INLINE Codes as_codes(Vec<int32_t> words) {
  return {(Vec<int16_t>)((Vec<uint16_t>)words << 8) >> 8, (Vec<int16_t>)words >> 8};
}

MYLIB_INLINE Codes spread(int32_t word) { return as_codes(Vec<int32_t>{} + word); }

MYLIB_INLINE Vec<int32_t> dot(Vec<int32_t> sums, Codes codes, Vec<int32_t> weights) {
  const Codes bytes = as_codes(weights);
  // Less one, since two products of -128 and -128 are just beyond 16 bits.
  const auto lower = (Vec<uint16_t>)(bytes.lower * codes.lower - 1);
  const auto pairs = (Vec<uint32_t>)(lower + (Vec<uint16_t>)(bytes.upper * codes.upper));
  return sums + ((Vec<int32_t>)(pairs << 16) >> 16) + ((Vec<int32_t>)pairs >> 16) + 2;
}

inline constexpr int kNibbleRows = 2;

MYLIB_INLINE Vec<int32_t> dot_nibbles(Vec<int32_t> sums, Codes codes, Vec<int32_t> weights) {
  return dot(sums, codes, weights);
}
MYLIB_INLINE Vec<int32_t> finish_nibbles(Vec<int32_t> sums) { return sums; }

MYLIB_INLINE void store_bytes(void* to, Vec<uint32_t> lanes) {
  const auto bytes = __builtin_convertvector(lanes, VectorOf<uint8_t, kLanes<uint32_t>>::Type);
  memcpy(to, &bytes, sizeof(bytes));
}

}  // namespace mylib::isa
