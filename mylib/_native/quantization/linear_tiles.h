// The inner loops that a linear layer needs beyond common/product: 4-bit weights times bytes, and
// any weights times floats. In all of them a lane is one output, and its terms are added in the
// order of the inputs. So a row's result is the same whichever loop takes it.
#pragma once

#include "common/product/in_place.h"
#include "common/product/tiles.h"
#include "quantization/linear.h"
#include "quantization/linear_inputs.h"

namespace mylib::quantization {

using Floats = Vec<float>;

inline constexpr int kBlockSteps = kBlock / 4;

MYLIB_INLINE Ints low_nibbles(Floats word) { return (Ints)word & 0x0f0f0f0f; }
MYLIB_INLINE Ints high_nibbles(Floats word) { return (Ints)((Unsigned)word >> 4) & 0x0f0f0f0f; }

MYLIB_INLINE Floats add_block(Floats sums, Ints partial, const Block& block, Floats scale) {
  const Ints exact = isa::finish_nibbles(partial) - block.excess;
  return mul_add(__builtin_convertvector(exact, Floats), scale * block.step, sums);
}

// One row times a vector's worth of 4-bit weight rows, which are transposed in registers. It reads
// whole vectors. `scales` has a vector for each block, kPanel apart.
inline Floats nibble_dots(const uint8_t* weights, int64_t row_bytes, const Block* blocks,
                          const Floats* scales, uintptr_t upcoming) {
  constexpr int kCount = kLanes<float>, kWords = most(kCount, kBlockSteps);
  const int64_t half = row_bytes / kBlock;
  Floats sums[2] = {};
  for (int64_t b = 0; b < half;) {
    Floats words[kWords];
    MYLIB_UNROLL
    for (int first = 0; first < kWords; first += kCount) {
      const uint8_t* from = weights + b * kBlock + 4 * first;
      MYLIB_UNROLL
      for (int n = 0; n < kCount; ++n, from += row_bytes) {
        memcpy(words + first + n, from, kVectorBytes);
        words[first + n] = in_register(words[first + n]);
      }
      transpose_block<float>(words + first);
    }
    fetch_next<kWords * kVectorBytes, true>(upcoming);
    MYLIB_UNROLL
    for (int first = 0; first < kWords; first += kBlockSteps, ++b) {
      if (b == half) break;
      Ints low{}, high{};
      MYLIB_UNROLL
      for (int k = 0; k < kBlockSteps; ++k) {
        const Floats word = words[transposed_position<float>(first + k)];
        low = isa::dot_nibbles(low, isa::spread(blocks[b].codes[k]), low_nibbles(word));
        high = isa::dot_nibbles(high, isa::spread(blocks[half + b].codes[k]), high_nibbles(word));
      }
      sums[0] = add_block(sums[0], low, blocks[b], scales[b * kPanel]);
      sums[1] = add_block(sums[1], high, blocks[half + b], scales[(half + b) * kPanel]);
    }
  }
  return sums[0] + sums[1];
}

// `count` blocks of kRows rows, which lie `stride` blocks apart, times a panel of unpacked nibbles.
template <int kRows>
MYLIB_NOINLINE void nibble_tile(const Floats* weights, const Floats* scales, const Block* blocks,
                                int64_t count, int64_t stride, Floats* sums) {
  memset(sums, 0, kRows * kPanel * sizeof(Floats));
  for (int64_t b = 0; b < count; ++b, scales += kPanel) {
    Ints partial[kRows][kPanel] = {};
    MYLIB_UNROLL
    for (int k = 0; k < kBlockSteps; ++k, weights += kPanel) {
      isa::Codes codes[kRows];
      MYLIB_UNROLL
      for (int row = 0; row < kRows; ++row) {
        codes[row] = isa::spread(blocks[row * stride + b].codes[k]);
      }
      MYLIB_UNROLL
      for (int v = 0; v < kPanel; ++v) {
        const Ints weight = in_register((Ints)weights[v]);
        MYLIB_UNROLL
        for (int row = 0; row < kRows; ++row) {
          partial[row][v] = isa::dot_nibbles(partial[row][v], codes[row], weight);
        }
      }
    }
    MYLIB_UNROLL
    for (int n = 0; n < kRows * kPanel; ++n) {
      const int row = n / kPanel, v = n % kPanel;
      sums[n] = add_block(sums[n], partial[row][v], blocks[row * stride + b], scales[v]);
    }
  }
}

// A panel's words as they were stored, and the scales of its groups.
struct RawPanel {
  const Floats *words, *scales;
  int64_t group_size;
};

// Calls `visit(column, v, weights)` in order, for the columns [begin, end). Column `origin` is the
// first byte of the words, and its value the kBits bits from kLowest of that byte.
template <int kBits, int kLowest, class Visit>
MYLIB_INLINE void for_each_column(const RawPanel& panel, int64_t origin, int64_t begin, int64_t end,
                                  uintptr_t upcoming, Visit visit) {
  // A value is masked at the top of its lane, since shifts have fewer ports than masks.
  constexpr int32_t kTop = -(1 << (32 - kBits));
  constexpr float kDown = 1.f / (1 << (32 - kBits));
  for (int64_t k = begin; k < end;) {
    const int64_t group = k / panel.group_size, last = least(end, (group + 1) * panel.group_size);
    Floats scales[kPanel];
    MYLIB_UNROLL
    for (int v = 0; v < kPanel; ++v) scales[v] = panel.scales[group * kPanel + v] * kDown;
    const auto take = [&](int64_t column, const Floats* words,
                          int byte) __attribute__((always_inline)) {
      MYLIB_UNROLL
      for (int v = 0; v < kPanel; ++v) {
        const auto top = (Ints)((Unsigned)words[v] << (32 - kBits - kLowest - 8 * byte));
        visit(column, v, __builtin_convertvector(top & kTop, Floats) * scales[v]);
      }
    };
    while (k < last) {
      const uint64_t place = k - origin;
      const Floats* words = panel.words + place / 4 * kPanel;
      if (place % 4 || last - k < 4) {
        take(k++, words, place % 4);
        continue;
      }
      for (; k + 4 <= last; k += 4, words += kPanel) {
        MYLIB_UNROLL
        for (int byte = 0; byte < 4; ++byte) take(k + byte, words, byte);
        uintptr_t next = upcoming + k * kLanes<float> * kPanel * kBits / 8;
        fetch_next<most(kPanel * kVectorBytes * kBits / 8, 64), true>(next);
      }
    }
  }
}

template <class Visit>
MYLIB_INLINE void for_each_column(const Weights& w, const RawPanel& panel, int64_t begin,
                                  int64_t end, uintptr_t upcoming, Visit visit) {
  if (!w.is_packed) return for_each_column<8, 0>(panel, 0, begin, end, upcoming, visit);
  const int64_t half = w.row_bytes();
  for_each_column<4, 0>(panel, 0, begin, least(end, half), upcoming, visit);
  for_each_column<4, 4>(panel, half, most(begin, half), end, upcoming, visit);
}

// One row of floats, with the weights widened in registers. `sums` is added to.
MYLIB_NOINLINE inline void widening_tile(const Weights& w, const RawPanel& panel, const float* x,
                                         Floats* sums, uintptr_t upcoming) {
  Floats own[kPanel];
  MYLIB_UNROLL
  for (int v = 0; v < kPanel; ++v) own[v] = sums[v];
  for_each_column(w, panel, 0, w.inputs, upcoming,
                  [&](int64_t k, int v, Floats weights) __attribute__((always_inline)) {
                    own[v] = mul_add(splat<Floats>(x[k]), weights, own[v]);
                  });
  MYLIB_UNROLL
  for (int v = 0; v < kPanel; ++v) sums[v] = own[v];
}

// The columns [begin, end) as a panel of floats.
inline void widen_panel(const Weights& w, const RawPanel& panel, int64_t begin, int64_t end,
                        Floats* to, uintptr_t upcoming) {
  for_each_column(w, panel, begin, end, upcoming,
                  [&](int64_t k, int v, Floats weights)
                      __attribute__((always_inline)) { to[(k - begin) * kPanel + v] = weights; });
}

}  // namespace mylib::quantization
