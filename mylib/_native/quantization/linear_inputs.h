// Rounds a linear layer's inputs to bytes on the CPU, as a dynamic symmetric FakeQuantize does.
#pragma once

#include "common/product/codes.h"

namespace mylib::quantization {

// The inputs that share a step in the product of 4-bit weights.
inline constexpr int kBlock = 32;

// What is not finite gives no range. NaN makes the step NaN, and infinity is clamped.
MYLIB_INLINE ByteQParams symmetric_qparams(const float* values, int64_t count) {
  using Floats = Vec<float>;
  Floats low{}, high{};
  Ints is_nan{};
  for (int64_t n = 0; n < count; n += kLanes<float>) {
    const Floats x = load(values + n, count - n), finite = x - x == 0 ? x : Floats{};
    low = isa::min(low, finite), high = isa::max(high, finite), is_nan |= x != x;
  }
  const float below = across_lanes(-low, [](Floats a, Floats b) { return isa::max(a, b); });
  const float above = across_lanes(high, [](Floats a, Floats b) { return isa::max(a, b); });
  const float widest = at_least(below / 128, above / 127);
  const float step = widest > 0 ? at_least(widest, 0x1p-126f) : 1;
  return {bits_of(is_nan) ? NAN : step, 1 / step, 128};
}

MYLIB_INLINE Ints signed_codes(const ByteQParams& qparams, Vec<float> x) {
  return (Ints)(qparams.quantize(x) & 0xff) - 128;
}

// In place, for a product in float.
inline void round_groups(float* values, int64_t count, int64_t group_size) {
  for (int64_t first = 0; first < count; first += group_size) {
    const int64_t end = least(first + group_size, count);
    const ByteQParams qparams = symmetric_qparams(values + first, end - first);
    for (int64_t n = first; n < end; n += kLanes<float>) {
      const Ints codes = signed_codes(qparams, load(values + n, end - n));
      store(values + n, __builtin_convertvector(codes, Vec<float>) * qparams.step, end - n);
    }
  }
}

struct Block {
  int32_t codes[kBlock / 4];
  float step;
  int32_t excess;  // What the weights' offset of 8 adds to the product.
};

// `count` and `group_size` are multiples of kBlock.
inline void encode_blocks(const float* values, int64_t count, int64_t group_size, Block* to) {
  for (int64_t first = 0; first < count; first += group_size) {
    const int64_t end = least(first + group_size, count);
    const ByteQParams qparams = symmetric_qparams(values + first, end - first);
    for (int64_t start = first; start < end; start += kBlock, ++to) {
      Ints total{};
      MYLIB_UNROLL
      for (int n = 0; n < kBlock; n += kLanes<float>) {
        const Ints codes = signed_codes(qparams, load(values + start + n));
        isa::store_bytes(to->codes + n / 4, (Unsigned)codes);
        total += codes;
      }
      to->step = qparams.step, to->excess = 8 * total_of(total);
    }
  }
}

}  // namespace mylib::quantization
