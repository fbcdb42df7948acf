// The packed products' inner loops. A tile of a few rows by one panel keeps its sums in registers,
// loads each vector of weights once, and broadcasts one word of each row to it.
#pragma once

#include "common/product/codes.h"
#include "common/product/packing.h"
#include "common/product/sums.h"

namespace mylib {

inline constexpr int kFloatRows = kRegisters == 32 ? 6 : 3;
// Deeper float panels are taken in blocks, which stay in cache while all rows pass.
inline constexpr int64_t kBlockWords = 512;
// Words in one turn of an int8 tile. Codes are stored in whole vectors, so all of them exist.
inline constexpr int kWordsTogether = kVectorBytes > 16 ? 2 : 1;
// An int8 panel starts with the sums of its weights and with their scales.
inline constexpr int kHeader = 2 * kPanel;

template <class A>
struct Tile {
  const Vec<A>* weights;
  int64_t words;
  const A* rows;
  int64_t row_stride;
  const CodedRow* coded_rows;
  Sums<A> from, to;
  // Memory that a later tile needs, fetched `upcoming_step` bytes a word.
  uintptr_t upcoming;
  int64_t upcoming_step;

  MYLIB_INLINE void fetch_ahead(int64_t word) const {
    __builtin_prefetch(reinterpret_cast<const void*>(upcoming + word * upcoming_step), 0, 2);
  }
};

template <class A, int kRows>
MYLIB_INLINE void add_floats(Vec<A> (*sums)[kPanel], const Tile<A>& tile, int64_t k,
                             const Vec<A>* weights) {
  Vec<A> values[kRows];
  MYLIB_UNROLL
  for (int row = 0; row < kRows; ++row) {
    values[row] = splat<Vec<A>>(tile.rows[row * tile.row_stride + k]);
  }
  MYLIB_UNROLL
  for (int v = 0; v < kPanel; ++v) {
    const Vec<A> weight = in_register(weights[v]);
    MYLIB_UNROLL
    for (int row = 0; row < kRows; ++row) sums[row][v] = mul_add(values[row], weight, sums[row][v]);
  }
}

template <class A, int kRows>
MYLIB_NOINLINE void float_tile(const Tile<A>& tile) {
  Vec<A> sums[kRows][kPanel];
  MYLIB_UNROLL
  for (int n = 0; n < kRows * kPanel; ++n) {
    sums[n / kPanel][n % kPanel] = tile.from.vector(n % kPanel, n / kPanel);
  }
  const Vec<A>* weights = tile.weights;
  MYLIB_PRAGMA(GCC unroll 2)
  for (int64_t k = 0; k < tile.words; ++k, weights += kPanel) {
    if (kRows > 1) tile.fetch_ahead(k);
    add_floats<A, kRows>(sums, tile, k, weights);
  }
  MYLIB_UNROLL
  for (int n = 0; n < kRows * kPanel; ++n) {
    tile.to.vector(n % kPanel, n / kPanel) = sums[n / kPanel][n % kPanel];
  }
}

// Sums in the order of `float_dots`, so that a whole sequence has the bits of its frames. Each turn
// makes the partial sums of one of that function's lanes, and adds them as its butterfly does.
template <int kRows>
MYLIB_NOINLINE void ordered_tile(const Tile<float>& tile) {
  constexpr int kCount = kLanes<float>, kLevels = __builtin_ctz(kCount), kSums = kRows * kPanel;
  const int64_t blocks = ceil_div(tile.words, kCount);
  Vec<float> waiting[kLevels + 1][kSums];
  for (int turn = 0; turn < kCount; ++turn) {
    Vec<float> sums[kRows][kPanel] = {};
    const Vec<float>* weights = tile.weights + turn * blocks * kPanel;
    for (int64_t k = kMirrored.at[turn]; k < tile.words; k += kCount, weights += kPanel) {
      add_floats<float, kRows>(sums, tile, k, weights);
    }
    int level = 0;
    for (; turn >> level & 1; ++level) {
      MYLIB_UNROLL
      for (int n = 0; n < kSums; ++n) sums[n / kPanel][n % kPanel] += waiting[level][n];
    }
    MYLIB_UNROLL
    for (int n = 0; n < kSums; ++n) waiting[level][n] = sums[n / kPanel][n % kPanel];
  }
  for (int n = 0; n < kSums; ++n) {
    tile.to.vector(n % kPanel, n / kPanel) =
        tile.from.vector(n % kPanel, n / kPanel) + waiting[kLevels][n];
  }
}

template <int kRows>
MYLIB_INLINE void add_word(Ints (*sums)[kPanel], const int32_t* words, const Vec<float>* weights) {
  isa::Codes codes[kRows];
  MYLIB_UNROLL
  for (int row = 0; row < kRows; ++row) codes[row] = isa::spread(words[row]);
  MYLIB_UNROLL
  for (int v = 0; v < kPanel; ++v) {
    const Ints weight = in_register((Ints)weights[v]);
    MYLIB_UNROLL
    for (int row = 0; row < kRows; ++row) {
      sums[row][v] = isa::dot(sums[row][v], codes[row], weight);
    }
  }
}

template <int kRows>
MYLIB_NOINLINE void int8_tile(const Tile<float>& tile) {
  Ints sums[kRows][kPanel] = {};
  const Vec<float>* const header = tile.weights;
  const Vec<float>* weights = header + kHeader;
  for (int64_t k = 0; k < tile.words; k += kWordsTogether) {
    if (kRows > 1) tile.fetch_ahead(k);
    MYLIB_UNROLL
    for (int n = 0; n < kWordsTogether; ++n, weights += kPanel) {
      int32_t words[kRows];
      MYLIB_UNROLL
      for (int row = 0; row < kRows; ++row) {
        memcpy(words + row, tile.rows + row * tile.row_stride + k + n, sizeof(int32_t));
      }
      add_word<kRows>(sums, words, weights);
    }
  }
  const Sums<float> from = tile.from, to = tile.to;
  MYLIB_UNROLL
  for (int row = 0; row < kRows; ++row) {
    const CodedRow coded = tile.coded_rows[row];
    for (const Extra* extra = coded.extras; kCutsPairs && extra != coded.extras_end; ++extra) {
      add_word<1>(sums + row, &extra->codes, header + kHeader + extra->offset);
    }
    MYLIB_UNROLL
    for (int v = 0; v < kPanel; ++v) {
      const auto exact =
          (Ints)((Unsigned)sums[row][v] - coded.excess - (Unsigned)header[v] * coded.zero);
      to.at(0, row)[v] = mul_add(__builtin_convertvector(exact, Vec<float>),
                                 header[kPanel + v] * coded.step, from.at(0, row)[v]);
    }
  }
}

enum class Kind { kFloat, kOrdered, kInt8 };

// Runs the tile of `rows` rows, which is at most kMost.
template <class A, Kind kKind, int kMost>
MYLIB_INLINE void run_tile(int64_t rows, const Tile<A>& tile) {
  if constexpr (kMost > 1) {
    if (rows < kMost) return run_tile<A, kKind, kMost - 1>(rows, tile);
  }
  if constexpr (kKind == Kind::kInt8) {
    int8_tile<kMost>(tile);
  } else if constexpr (kKind == Kind::kOrdered) {
    ordered_tile<kMost>(tile);
  } else {
    float_tile<A, kMost>(tile);
  }
}

// Takes `rows` rows through a panel in tiles of nearly equal height. It is inlined, because a copy
// of a tile that was just filled in waits for those stores.
template <class A, Kind kKind>
MYLIB_INLINE void run_tiles(int64_t rows, Tile<A> tile) {
  constexpr int kMost = kKind == Kind::kInt8 ? isa::kDotRows : kFloatRows;
  const uint32_t tiles = ceil_div(rows, kMost);
  if (tiles == 1) {
    tile.upcoming_step = 64;
    return run_tile<A, kKind, kMost>(rows, tile);
  }
  tile.upcoming_step = least(64, kPanel * kVectorBytes / tiles + 1);
  const int64_t low = rows / tiles, taller = rows % tiles;
  for (int64_t n = 0; n < tiles; ++n) {
    const int64_t height = low + (n < taller);
    run_tile<A, kKind, kMost>(height, tile);
    tile.rows += height * tile.row_stride, tile.coded_rows += height;
    tile.from = tile.from.from(0, height), tile.to = tile.to.from(0, height);
    tile.upcoming += tile.words * tile.upcoming_step;
  }
}

}  // namespace mylib
