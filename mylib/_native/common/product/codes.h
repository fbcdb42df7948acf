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

// The lowest byte of each lane.
struct Words {
  static constexpr int kCount = kLanes<float> / 4;
  int32_t at[kCount];

  MYLIB_INLINE explicit Words(Vec<int32_t> lanes) { isa::store_bytes(at, (Vec<uint32_t>)lanes); }
  MYLIB_INLINE bool any() const {
    int32_t bits = 0;
    for (int32_t word : at) bits |= word;
    return bits != 0;
  }
};

// Stores a vector of codes from -255 to 255, and appends what does not fit to `extras`.
MYLIB_INLINE Extra* store_in_pieces(Vec<int32_t> codes, uint32_t word, char* to, Extra* extras) {
  const auto partner = [](Ints x) {
    return (Ints)shuffle<partner_lane<1>>((Vec<float>)x, (Vec<float>)x);
  };
  const auto size = [](Ints x) { return x < 0 ? -x : x; };
  const auto next_piece = [](Ints x) {
    return isa::max(isa::min(x, Ints{} + kLargestPiece), Ints{} - kLargestPiece);
  };
  const Ints cut = isa::max(size(codes), size(codes + partner(codes))) >= isa::kLargestPair;
  if (!Words(cut).any()) {
    isa::store_bytes(to, (Vec<uint32_t>)codes);
    return extras;
  }
  Ints piece = (cut | partner(cut)) ? next_piece(codes) : codes;
  isa::store_bytes(to, (Vec<uint32_t>)piece);
  for (codes -= piece; Words(codes).any(); codes -= piece) {
    const Words words(piece = next_piece(codes));
    MYLIB_UNROLL
    for (int k = 0; k < Words::kCount; ++k) {
      *extras = {(word + k) * kPanel, words.at[k]};
      extras += words.at[k] != 0;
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

// `codes` needs room for whole vectors, and `extras` for one more than kExtrasPerWord a word.
// Codes count from the integer `centre`, which must be 128 unless kCutsPairs.
inline CodedRow encode(const float* values, int64_t count, const ByteQParams& qparams,
                       uint32_t centre, char* codes, Extra* extras) {
  using Floats = Vec<float>;
  Vec<uint32_t> total{};
  Extra* end = extras;
  for (int64_t n = 0; n < count; n += kLanes<float>) {
    auto vector = (Vec<int32_t>)((qparams.quantize(load(values + n, count - n)) & 0xff) - centre);
    if (count - n < kLanes<float>) vector &= lanes_between<Floats>(0, count - n);
    total += (Vec<uint32_t>)vector;
    if constexpr (kCutsPairs) {
      end = store_in_pieces(vector, static_cast<uint32_t>(n / 4), codes + n, end);
    } else {
      isa::store_bytes(codes + n, (Vec<uint32_t>)vector);
    }
  }
  return {qparams.step, qparams.zero_point() - centre, isa::kWeightOffset * total_of(total), extras,
          end};
}

// Over the row's own range, zero included.
inline CodedRow encode(const float* values, int64_t count, char* codes, Extra* extras) {
  Vec<float> sum{};
  const ByteQParams qparams = qparams_of(values, count, sum);
  const uint32_t centre = kCutsPairs ? qparams.quantize(total_of(sum) / count) & 0xff : 128;
  return encode(values, count, qparams, centre, codes, extras);
}

}  // namespace mylib
