// Products that read the weights where they lie, for rows too few to repay packing. Each weight row
// gets a vector of partial sums, and one butterfly turns a vector's worth of those into results.
#pragma once

#include "common/product/codes.h"
#include "common/transpose.h"

namespace mylib {

// The rows are read side by side, which no hardware prefetcher follows. So each step also fetches
// as many bytes, in order, of the `upcoming` rows.
// With kOnce they will be gone before the next call, so they take no room in L2.
template <int kBytes, bool kOnce>
MYLIB_INLINE void fetch_next(uintptr_t& upcoming) {
  MYLIB_UNROLL
  for (int n = 0; n < kBytes; n += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(upcoming + n), 0, kOnce ? 0 : 3);
  }
  upcoming += kBytes;
}

// Lane n is the dot product of `values` with row n of the weights, each `depth` long and `stride`
// apart.
template <bool kOnce = false, class T>
Wide<T> float_dots(const T* weights, int64_t stride, int64_t depth, const Acc<T>* values,
                   uintptr_t upcoming) {
  // Few rows together, or those being fetched would not fit in the first cache.
  constexpr int kCount = kWidth<T>, kTogether = least(kCount, 16 / sizeof(T));
  Wide<T> partial[kCount];
  for (int first = 0; first < kCount; first += kTogether, weights += kTogether * stride) {
    Wide<T> sums[kTogether] = {};
    uintptr_t next = first + kTogether == kCount
                         ? upcoming
                         : reinterpret_cast<uintptr_t>(weights + kTogether * stride);
    const auto add = [&](int64_t k, int64_t left) __attribute__((always_inline)) {
      const Wide<T> x = load(values + k, left);
      MYLIB_UNROLL
      for (int n = 0; n < kTogether; ++n) {
        sums[n] = mul_add(load(weights + n * stride + k, left), x, sums[n]);
      }
      fetch_next<kTogether * sizeof(Stored<T>), kOnce>(next);
    };
    int64_t k = 0;
    for (; k + kCount <= depth; k += kCount) add(k, kCount);
    if (k < depth) add(k, depth - k);
    MYLIB_UNROLL
    for (int n = 0; n < kTogether; ++n) partial[first + n] = sums[n];
  }
  return sums_of_lanes<Acc<T>>(partial);
}

// The packed product counts codes from the middle of their range, and corrects that with each
// row's sum of weights. To do without those sums, codes count from zero here, as sizes and signs.
// Flipping a weight's bits gives -w - 1, so the product lacks only the sizes of the negative codes.
struct Term {
  Vec<int32_t> sizes, flips;  // A byte for each code.
  int64_t offset;
};

struct SignedRow {
  float step;
  int32_t negative_sizes;
  const Term *terms, *terms_end;
};

// A vector with larger sizes than the instruction set multiplies exactly becomes several terms.
inline constexpr int kLargestSize = !isa::kWeightOffset ? 127 : kCutsPairs ? 128 : 255;
inline constexpr int kTermsPerVector = ceil_div(255, kLargestSize);

inline SignedRow encode_signed(const float* values, int64_t count, const ByteQParams& qparams,
                               Term* terms) {
  const ByteQParams own = qparams;  // A copy that stores cannot alias.
  const auto zero = Vec<uint8_t>{} + static_cast<uint8_t>(own.zero_point());
  Ints negative{};
  Term* end = terms;
  for (int64_t first = 0; first < count; first += kVectorBytes) {
    const auto integers = quantize_bytes(values + first, count - first, own, own.zero_point());
    const auto flips = (Ints)(integers < zero);
    Pairs sizes(isa::max(integers, zero) - isa::min(integers, zero), 0);
    do {
      // Without VNNI, two sizes may add up to twice the largest.
      const Pairs::Part fits =
          kCutsPairs ? sizes.lower + sizes.upper <= int16_t{2 * kLargestSize} : Pairs::Part{};
      const Ints piece = sizes.take(fits, kLargestSize);
      negative = isa::dot(negative, isa::as_codes(flips), piece);
      *end++ = {piece, flips, first};
    } while (kTermsPerVector > 1 && sizes.any());
  }
  return {own.step, -total_of(negative), terms, end};
}

// As float_dots, exactly. It reads whole vectors, and so past the end of each row.
template <bool kOnce = false>
MYLIB_INLINE Vec<int32_t> int8_dots(const int8_t* weights, int64_t depth, const SignedRow& codes,
                                    uintptr_t upcoming) {
  constexpr int kCount = kLanes<int32_t>;
  Ints sums[kCount] = {};
  for (const Term* term = codes.terms; term != codes.terms_end; ++term) {
    const Ints sizes = in_register(term->sizes), flips = in_register(term->flips);
    const int8_t* row = weights + term->offset;
    MYLIB_UNROLL
    for (int n = 0; n < kCount; ++n, row += depth) {
      Ints weight;
      memcpy(&weight, row, sizeof(weight));
      sums[n] = isa::dot(sums[n], isa::as_codes(weight ^ flips), sizes);
    }
    fetch_next<kCount * kVectorBytes, kOnce>(upcoming);
  }
  return sums_of_lanes<int32_t>(sums) + codes.negative_sizes;
}

}  // namespace mylib
