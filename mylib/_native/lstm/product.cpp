// The products' inner loops. A tile of a few rows by one panel keeps its sums in registers, loads
// each vector of weights once, and broadcasts one word of each row to it.
#include "lstm/product.h"

#include "lstm/codes.h"

namespace mylib::lstm {
namespace {

using Ints = Vec<int32_t>;
using Unsigned = Vec<uint32_t>;

constexpr int kFloatRows = kRegisters == 32 ? 6 : 3;
// Deeper float panels are taken in blocks, which stay in cache while all rows pass.
constexpr int64_t kBlockWords = 512;
// Words in one turn of an int8 tile. Codes are stored in whole vectors, so all of them exist.
constexpr int kWordsTogether = kVectorBytes > 16 ? 2 : 1;
// An int8 panel starts with the sums of its weights and with their scales.
constexpr int kHeader = 2 * kGates;

// Lanes within 128 bits are interleaved, and larger blocks swapped: each is one instruction.
template <int kCount, int kDistance, bool kUpper>
constexpr int transposing_lane(int lane) {
  if (kDistance == 1 && kCount * 4 == kVectorBytes) {
    return lane / 4 * 4 + lane % 4 / 2 + 2 * kUpper + lane % 2 * kCount;
  }
  return (lane & ~kDistance) + kDistance * kUpper + (lane & kDistance ? kCount : 0);
}

template <class A, int kDistance = 1>
MYLIB_INLINE void transpose(Vec<A>* block) {
  constexpr int kCount = kLanes<A>;
  if constexpr (kDistance < kCount) {
    MYLIB_UNROLL
    for (int n = 0; n < kCount; ++n) {
      if (n & kDistance) continue;
      const Vec<A> a = block[n], b = block[n + kDistance];
      block[n] = shuffle<transposing_lane<kCount, kDistance, false>>(a, b);
      block[n + kDistance] = shuffle<transposing_lane<kCount, kDistance, true>>(a, b);
    }
    transpose<A, 2 * kDistance>(block);
  }
}

// Interleaving leaves the middle two of every four vectors exchanged.
template <class A>
constexpr int transposed_position(int n) {
  return sizeof(A) == 4 ? (n & ~3) | (n & 1) << 1 | (n & 2) >> 1 : n;
}

// Word k of each of `count` rows goes to a lane of to[k * kGates]. What is missing becomes zero.
template <class A>
void pack_rows(const char* rows, int64_t count, int64_t row_bytes, Vec<A>* to) {
  constexpr int kCount = kLanes<A>;
  for (int64_t done = 0; done < row_bytes; done += kVectorBytes, to += kCount * kGates) {
    Vec<A> edge[kCount], block[kCount];
    const char* from = rows + done;
    int64_t stride = row_bytes;
    if (count < kCount || row_bytes - done < kVectorBytes) {
      memset(edge, 0, sizeof(edge));
      for (int64_t n = 0; n < least(count, kCount); ++n) {
        memcpy(edge + n, from + n * stride, least(row_bytes - done, kVectorBytes));
      }
      from = reinterpret_cast<const char*>(edge), stride = kVectorBytes;
    }
    MYLIB_UNROLL
    for (int n = 0; n < kCount; ++n, from += stride) {
      Vec<A> row;
      memcpy(&row, from, kVectorBytes);
      block[n] = in_register(row);
      __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + 256));
    }
    transpose<A>(block);
    MYLIB_UNROLL
    for (int n = 0; n < kCount; ++n) to[transposed_position<A>(n) * kGates] = block[n];
  }
}

// Lane n is the dot product of `values` with row n of `count` rows, each `depth` long.
template <class A>
Vec<A> dot_rows(const A* rows, int64_t count, int64_t depth, const A* values) {
  constexpr int kCount = kLanes<A>, kTogether = kCount < 4 ? kCount : 4;
  Vec<A> partial[kCount] = {};
  for (int first = 0; first < count; first += kTogether) {
    Vec<A> sums[kTogether] = {};
    const auto add = [&](int64_t k, int64_t left) {
      const Vec<A> x = load(values + k, left);
      MYLIB_UNROLL
      for (int n = 0; n < kTogether; ++n) {
        sums[n] = mul_add(load(rows + least(first + n, count - 1) * depth + k, left), x, sums[n]);
      }
    };
    int64_t k = 0;
    for (; k + kCount <= depth; k += kCount) add(k, kCount);
    if (k < depth) add(k, depth - k);
    MYLIB_UNROLL
    for (int n = 0; n < kTogether; ++n) partial[first + n] = sums[n];
  }
  transpose<A>(partial);
  MYLIB_UNROLL
  for (int n = kCount - 1; n > 0; --n) partial[(n - 1) / 2] += partial[n];
  return partial[0];
}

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
void float_tile(const Tile<A>& tile) {
  Vec<A> sums[kRows][kGates];
  MYLIB_UNROLL
  for (int n = 0; n < kRows * kGates; ++n) {
    sums[n / kGates][n % kGates] = tile.from.at(0, n / kGates)[n % kGates];
  }
  const Vec<A>* weights = tile.weights;
  MYLIB_PRAGMA(GCC unroll 2)
  for (int64_t k = 0; k < tile.words; ++k, weights += kGates) {
    if (kRows > 1) tile.fetch_ahead(k);
    Vec<A> values[kRows];
    MYLIB_UNROLL
    for (int row = 0; row < kRows; ++row) {
      values[row] = splat<Vec<A>>(tile.rows[row * tile.row_stride + k]);
    }
    MYLIB_UNROLL
    for (int v = 0; v < kGates; ++v) {
      const Vec<A> weight = in_register(weights[v]);
      MYLIB_UNROLL
      for (int row = 0; row < kRows; ++row)
        sums[row][v] = mul_add(values[row], weight, sums[row][v]);
    }
  }
  MYLIB_UNROLL
  for (int n = 0; n < kRows * kGates; ++n) {
    tile.to.at(0, n / kGates)[n % kGates] = sums[n / kGates][n % kGates];
  }
}

template <int kRows>
MYLIB_INLINE void add_word(Ints (*sums)[kGates], const int32_t* words, const Vec<float>* weights) {
  isa::Codes codes[kRows];
  MYLIB_UNROLL
  for (int row = 0; row < kRows; ++row) codes[row] = isa::spread(words[row]);
  MYLIB_UNROLL
  for (int v = 0; v < kGates; ++v) {
    const Ints weight = in_register((Ints)weights[v]);
    MYLIB_UNROLL
    for (int row = 0; row < kRows; ++row) {
      sums[row][v] = isa::dot(sums[row][v], codes[row], weight);
    }
  }
}

template <int kRows>
void int8_tile(const Tile<float>& tile) {
  Ints sums[kRows][kGates] = {};
  const Vec<float>* const header = tile.weights;
  const Vec<float>* weights = header + kHeader;
  for (int64_t k = 0; k < tile.words; k += kWordsTogether) {
    if (kRows > 1) tile.fetch_ahead(k);
    MYLIB_UNROLL
    for (int n = 0; n < kWordsTogether; ++n, weights += kGates) {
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
    for (int v = 0; v < kGates; ++v) {
      const auto exact =
          (Ints)((Unsigned)sums[row][v] - coded.excess - (Unsigned)header[v] * coded.zero);
      to.at(0, row)[v] = mul_add(__builtin_convertvector(exact, Vec<float>),
                                 header[kGates + v] * coded.step, from.at(0, row)[v]);
    }
  }
}

// Runs the tile of `rows` rows, which is at most kMost.
template <class A, bool kInt8, int kMost>
MYLIB_INLINE void run_tile(int64_t rows, const Tile<A>& tile) {
  if constexpr (kMost > 1) {
    if (rows < kMost) return run_tile<A, kInt8, kMost - 1>(rows, tile);
  }
  if constexpr (kInt8) {
    int8_tile<kMost>(tile);
  } else {
    float_tile<A, kMost>(tile);
  }
}

// Takes `rows` rows through a panel in tiles of nearly equal height.
template <class A, bool kInt8>
void run_tiles(int64_t rows, Tile<A> tile) {
  constexpr int kMost = kInt8 ? isa::kDotRows : kFloatRows;
  const uint32_t tiles = ceil_div(rows, kMost);
  if (tiles == 1) {
    tile.upcoming_step = 64;
    return run_tile<A, kInt8, kMost>(rows, tile);
  }
  tile.upcoming_step = least(64, kGates * kVectorBytes / tiles + 1);
  const int64_t low = rows / tiles, taller = rows % tiles;
  for (int64_t n = 0; n < tiles; ++n) {
    const int64_t height = low + (n < taller);
    run_tile<A, kInt8, kMost>(height, tile);
    tile.rows += height * tile.row_stride, tile.coded_rows += height;
    tile.from = tile.from.from(0, height), tile.to = tile.to.from(0, height);
    tile.upcoming += tile.words * tile.upcoming_step;
  }
}

}  // namespace

template <class A>
Product<A>::Product(const Source& source, const Seat& seat, int64_t rows, bool reused, Arena& arena)
    : source_(source),
      panels_(seat.columns(source.panels<A>())),
      words_(ceil_div(source.depth, source.matrix.scale ? 4 : 1)),
      // An odd number of cache lines, so that a tile's rows fall in different sets.
      row_stride_((ceil_div(words_ * sizeof(A), 64) | 1) * 64 / sizeof(A)) {
  const int64_t size = round_up(words_, kLanes<A>) * kGates + (source.matrix.scale ? kHeader : 0);
  panel_stride_ = reused ? size : 0;
  rows_ = arena.take<A>(rows * row_stride_);
  extras_stride_ = source.matrix.scale ? words_ * kExtrasPerWord + 1 : 0;
  coded_rows_ = arena.take<CodedRow>(rows);
  extras_ = arena.take<Extra>(rows * extras_stride_);
  packed_ = arena.take<Vec<A>>(size * (reused ? panels_.size() : 1));
}

template <class A>
void Product<A>::set_row(int64_t row, const A* values) {
  A* const to = rows_ + row * row_stride_;
  if constexpr (std::is_same_v<A, float>) {
    if (source_.matrix.scale) {
      coded_rows_[row] = encode(values, source_.depth, reinterpret_cast<char*>(to),
                                extras_ + row * extras_stride_);
      return;
    }
  }
  memcpy(to, values, source_.depth * sizeof(A));
}

template <class A>
Range Product<A>::weight_rows(int64_t panel, int vector) const {
  const bool gated = source_.layout == Layout::kGated;
  const int64_t column = (gated ? panel : panel * kGates + vector) * kLanes<A>;
  if (column >= source_.columns) return {0, 0};
  const int64_t first = column + (gated ? vector * source_.columns : 0);
  return {first, first + least(source_.columns - column, kLanes<A>)};
}

template <class A>
void Product<A>::multiply_unpacked(int64_t rows, Sums<A> from, Sums<A> to) const {
  const A* const weight = static_cast<const A*>(source_.matrix.weight);
  for (int64_t n = 0; n < panels_.size() * kGates; ++n) {
    const Range own = weight_rows(panels_.begin + n / kGates, n % kGates);
    for (int64_t row = 0; row < rows; ++row) {
      to.at(n / kGates, row)[n % kGates] =
          from.at(n / kGates, row)[n % kGates] +
          dot_rows(weight + own.begin * words_, own.size(), words_, rows_ + row * row_stride_);
    }
  }
}

template <class A>
void Product<A>::pack(int64_t panel, Vec<A>* to) const {
  const Matrix matrix = source_.matrix;
  const int64_t columns = source_.columns, depth = source_.depth;
  if (source_.layout == Layout::kTransposed) {
    const int64_t first = panel * kGates * kLanes<A>;
    const A* row = static_cast<const A*>(matrix.weight) + first;
    for (int64_t k = 0; k < depth; ++k, row += columns) {
      for (int64_t n = 0; n < kGates * kLanes<A>; n += kLanes<A>) {
        *to++ = first + n < columns ? load(row + n, columns - first - n) : Vec<A>{};
      }
    }
    return;
  }
  const int64_t row_bytes = depth * (matrix.scale ? 1 : sizeof(A));
  for (int v = 0; v < kGates; ++v) {
    const Range own = weight_rows(panel, v);
    const int64_t first = own.begin, count = own.size();
    pack_rows<A>(static_cast<const char*>(matrix.weight) + first * row_bytes, count, row_bytes,
                 to + (matrix.scale ? kHeader : 0) + v);
    if constexpr (std::is_same_v<A, float>) {
      if (matrix.scale) to[kGates + v] = load(matrix.scale + first, count);
    }
  }
  if (matrix.scale) {
    const auto offsets = static_cast<int32_t>(words_ * 4 * isa::kWeightOffset);
    const isa::Codes ones = isa::spread(0x01010101);
    Ints totals[kGates] = {};
    for (Vec<A>* word = to + kHeader; word < to + kHeader + words_ * kGates; word += kGates) {
      MYLIB_UNROLL
      for (int v = 0; v < kGates; ++v) {
        word[v] = (Vec<A>)((Unsigned)word[v] ^ 0x01010101u * isa::kWeightOffset);
        totals[v] = isa::dot(totals[v], ones, (Ints)word[v]);
      }
    }
    for (int v = 0; v < kGates; ++v) to[v] = (Vec<A>)(totals[v] - offsets);
  }
}

template <class A>
void Product<A>::multiply(int64_t rows, Sums<A> from, Sums<A> to) {
  if (rows == 0) return;
  if (source_.unpacked) return multiply_unpacked(rows, from, to);
  // Back and forth, so that weights too large for a cache are still partly found there.
  const bool descending = uses_ % 2, packing = uses_ == 0 || panel_stride_ == 0;
  ++uses_;
  for (int64_t n = 0; n < panels_.size(); ++n) {
    const int64_t panel = descending ? panels_.size() - 1 - n : n;
    Vec<A>* const weights = packed_ + panel * panel_stride_;
    if (packing) pack(panels_.begin + panel, weights);
    const uintptr_t next = reinterpret_cast<uintptr_t>(weights) +
                           (descending ? -panel_stride_ : panel_stride_) * kVectorBytes;
    Tile<A> tile{weights,           words_, rows_, row_stride_, coded_rows_, from.from(panel, 0),
                 to.from(panel, 0), next,   0};
    if constexpr (std::is_same_v<A, float>) {
      if (source_.matrix.scale) {
        run_tiles<A, true>(rows, tile);
        continue;
      }
    }
    for (int64_t done = 0; done < words_; done += kBlockWords) {
      tile.weights = weights + done * kGates, tile.rows = rows_ + done;
      tile.words = least(kBlockWords, words_ - done);
      const Vec<A>* const after = tile.weights + tile.words * kGates;
      tile.upcoming = done + kBlockWords < words_ ? reinterpret_cast<uintptr_t>(after) : next;
      run_tiles<A, false>(rows, tile);
      tile.from = tile.to;
    }
  }
}

template class Product<float>;
template class Product<double>;

}  // namespace mylib::lstm
