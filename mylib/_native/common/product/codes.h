// One row of activations as int8 codes, for the CPU's dot products.
//
// Without VNNI, x86 multiplies bytes quickly only while two neighbouring codes add up to 128 or
// less. So codes count from the row's mean, where most pairs are that small, and a pair that is not
// is cut into pieces. Those extra terms make the sum exact, for a few percent more work.
#pragma once

#include "common/dot.h"
#include "common/product/qparams.h"
#include "common/product/sums.h"

namespace mylib {

inline constexpr bool kCutsPairs = isa::kLargestPair < 256;
inline constexpr int kLargestPiece = isa::kLargestPair / 2;
// Pieces that a code of up to 255 needs after its first.
inline constexpr int kExtrasPerWord = kCutsPairs ? 255 / kLargestPiece : 0;

// Four more codes for the weights of one word, which lie `offset` vectors into a panel.
struct Extra {
  uint32_t offset;
  int32_t codes;
};

// The row's product with weights w is step * (sum of codes * stored w - excess - zero * sum of w).
struct CodedRow {
  float step;
  uint32_t zero, excess;
  const Extra *extras, *extras_end;
};

template <int kDistance>
constexpr int partner_lane(int lane) {
  return lane ^ kDistance;
}

template <int kDistance = kLanes<float> / 2, class V, class Combine>
MYLIB_INLINE auto across_lanes(V x, Combine combine) {
  if constexpr (kDistance == 0) {
    return x[0];
  } else {
    const auto lanes = (Vec<float>)x;
    return across_lanes<kDistance / 2>(
        combine(x, (V)shuffle<partner_lane<kDistance>>(lanes, lanes)), combine);
  }
}

// A vector of a row's integers. Those beyond `count` are `fill`.
MYLIB_INLINE Vec<uint8_t> quantize_bytes(const float* values, int64_t count,
                                         const ByteQParams& qparams, uint32_t fill) {
  constexpr int kCount = kLanes<float>;
  Unsigned parts[4];
  MYLIB_UNROLL
  for (int n = 0; n < 4; ++n) {
    const int64_t left = count - n * kCount;
    if (__builtin_expect(count >= kVectorBytes, 1) || left >= kCount) {
      parts[n] = qparams.quantize(load(values + n * kCount)) & 0xff;
    } else {
      const Vec<float> x = left > 0 ? load(values + n * kCount, left) : Vec<float>{};
      parts[n] =
          lanes_between<Vec<float>>(0, left) ? qparams.quantize(x) & 0xff : Unsigned{} + fill;
    }
  }
  return isa::pack_bytes(parts);
}

// A vector of codes from -255 to 255, as the pairs that x86 multiplies together.
struct Pairs {
  using Part = Vec<int16_t>;
  Part lower, upper;

  Pairs() = default;
  MYLIB_INLINE Pairs(Vec<uint8_t> integers, int16_t centre)
      : lower(((Part)integers & 0xff) - centre),
        upper((Part)((Vec<uint16_t>)integers >> 8) - centre) {}

  MYLIB_INLINE bool any() const { return bits_of((Ints)(lower | upper) != 0); }

  // Takes away each pair where `fits`, and elsewhere up to `limit` of each code. Returns its bytes.
  MYLIB_INLINE Ints take(Part fits, int16_t limit) {
    const Part high = (Part{} + limit) | (fits & 0xff), low = -high;
    const Part first = isa::max(isa::min(lower, high), low);
    const Part second = isa::max(isa::min(upper, high), low);
    lower -= first, upper -= second;
    return (Ints)((Vec<uint16_t>)(first & 0xff) | (Vec<uint16_t>)second << 8);
  }

  MYLIB_INLINE Ints take_piece() {
    const auto size = [](Part x) { return isa::max(x, -x); };
    const Part largest = isa::max(isa::max(size(lower), size(upper)), size(lower + upper));
    return take(largest < int16_t{isa::kLargestPair}, kLargestPiece);
  }
};

// So many vectors have 64 words. Extras come at random, so they are found for all of those at once.
inline constexpr int kRunVectors = 64 / kLanes<int32_t>;

// Appends all that is left in `count` vectors, whose first word is number `word`.
MYLIB_INLINE Extra* append_extras(Pairs* rest, int count, uint32_t word, Extra* extras) {
  for (Pairs::Part left{1}; bits_of((Ints)left != 0);) {
    Ints pieces[kRunVectors];
    uint64_t waiting = 0;
    left = Pairs::Part{};
    for (int n = 0; n < count; ++n) {
      pieces[n] = rest[n].take_piece();
      waiting |= uint64_t{bits_of(pieces[n] != 0)} << (n * kLanes<int32_t>);
      left |= rest[n].lower | rest[n].upper;
    }
    for (; waiting; waiting &= waiting - 1, ++extras) {
      const uint32_t k = __builtin_ctzll(waiting);
      extras->offset = (word + k) * kPanel;
      memcpy(&extras->codes, reinterpret_cast<char*>(pieces) + 4 * k, 4);
    }
  }
  return extras;
}

template <class V>
MYLIB_INLINE auto total_of(V lanes) {
  return across_lanes(lanes, [](V a, V b) { return a + b; });
}

// Also adds the row's vectors to `sum`.
MYLIB_INLINE ByteQParams qparams_of(const float* values, int64_t count, Vec<float>& sum) {
  using Floats = Vec<float>;
  Floats low{}, high{};
  Vec<uint32_t> poison{};
  for (int64_t n = 0; n < count; n += kLanes<float>) {
    const Floats x = load(values + n, count - n);
    low = isa::min(low, x), high = isa::max(high, x), sum += x, poison |= (Vec<uint32_t>)(x - x);
  }
  return ByteQParams::spanning(
      across_lanes(low, [](Floats a, Floats b) { return isa::min(a, b); }),
      across_lanes(high, [](Floats a, Floats b) { return isa::max(a, b); }),
      total_of((Floats)poison));
}

// `codes` needs room for whole vectors, and `extras` for kExtrasPerWord a word.
// Codes count from the integer `centre`, which must be 128 unless kCutsPairs.
inline CodedRow encode(const float* values, int64_t count, const ByteQParams& qparams,
                       uint32_t centre, char* codes, Extra* extras) {
  const ByteQParams own = qparams;  // A copy that stores cannot alias.
  Ints total{};
  Extra* end = extras;
  for (int64_t n = 0; n < count;) {
    const auto word = static_cast<uint32_t>(n / 4);
    Pairs rest[kRunVectors];
    int vectors = 0;
    for (; n < count && vectors < kRunVectors; n += kVectorBytes, ++vectors) {
      const Vec<uint8_t> integers = quantize_bytes(values + n, count - n, own, centre);
      total = isa::dot(total, isa::spread(0x01010101), (Ints)integers);
      rest[vectors] = Pairs(integers, static_cast<int16_t>(centre));
      const Ints first = kCutsPairs ? rest[vectors].take_piece() : (Ints)(integers ^ 0x80);
      memcpy(codes + n, &first, sizeof(first));
    }
    if (kCutsPairs) end = append_extras(rest, vectors, word, end);
  }
  // Only x86 has an offset, and there `dot` reads the integers without a sign.
  const uint32_t sum = total_of((Unsigned)total) - centre * round_up(count, kVectorBytes);
  return {own.step, own.zero_point() - centre, isa::kWeightOffset * sum, extras, end};
}

// Over the row's own range, zero included.
inline CodedRow encode(const float* values, int64_t count, char* codes, Extra* extras) {
  Vec<float> sum{};
  const ByteQParams qparams = qparams_of(values, count, sum);
  const uint32_t centre = kCutsPairs ? qparams.quantize(total_of(sum) / count) & 0xff : 128;
  return encode(values, count, qparams, centre, codes, extras);
}

}  // namespace mylib
