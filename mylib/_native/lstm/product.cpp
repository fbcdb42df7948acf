#include "lstm/product.h"

#include "common/product/in_place.h"
#include "common/product/tiles.h"

namespace mylib::lstm {

template <class A>
Product<A>::Product(const Source& source, const Seat& seat, int64_t rows, bool reused, Arena& arena)
    : source_(source),
      units_(source.units<A>(seat)),
      words_(ceil_div(source.depth, source.matrix.scale ? 4 : 1)),
      // An odd number of cache lines, so that a tile's rows fall in different sets.
      row_stride_((ceil_div(words_ * sizeof(A), 64) | 1) * 64 / sizeof(A)) {
  const bool int8 = source.matrix.scale, in_place = source.in_place;
  const int64_t size = round_up(words_, kLanes<A>) * kGates + (int8 ? kHeader : 0);
  panel_stride_ = reused && !in_place ? size : 0;
  packed_ = arena.take<Vec<A>>(panel_stride_ ? size * panels() : size);
  if (in_place) dots_ = sums_in<A>(arena, panels(), rows);
  if (int8 && in_place) {
    extras_stride_ = ceil_div(source.depth, kVectorBytes) * kTermsPerVector;
    signed_rows_ = arena.take<SignedRow>(rows);
    terms_ = arena.take<Term>(rows * extras_stride_);
    return;
  }
  rows_ = arena.take<A>(rows * row_stride_);
  extras_stride_ = int8 ? words_ * kExtrasPerWord + 1 : 0;
  coded_rows_ = arena.take<CodedRow>(rows);
  extras_ = arena.take<Extra>(rows * extras_stride_);
}

template <class A>
void Product<A>::set_row(int64_t row, const A* values) {
  if constexpr (std::is_same_v<A, float>) {
    if (source_.matrix.scale && source_.in_place) {
      Vec<float> unused{};
      const ByteQParams qparams = qparams_of(values, source_.depth, unused);
      signed_rows_[row] =
          encode_signed(values, source_.depth, qparams, terms_ + row * extras_stride_);
      return;
    }
    if (source_.matrix.scale) {
      coded_rows_[row] =
          encode(values, source_.depth, reinterpret_cast<char*>(rows_ + row * row_stride_),
                 extras_ + row * extras_stride_);
      return;
    }
  }
  memcpy(rows_ + row * row_stride_, values, source_.depth * sizeof(A));
}

template <class A>
Range Product<A>::weight_rows(int64_t unit, int gate) const {
  const int64_t column = (units_.begin + unit) * kLanes<A>;
  if (unit >= units_.size()) return {0, 0};
  const int64_t first = gate * source_.columns + column;
  return {first, first + least(source_.columns - column, kLanes<A>)};
}

template <class A>
template <class T>
void Product<A>::take_dots(int64_t rows, bool descending) {
  constexpr bool kInt8 = std::is_same_v<T, int8_t>;
  const int64_t depth = source_.depth, gates = source_.gates, units = units_.size();
  const int64_t read = (kLanes<A> - 1) * depth + (kInt8 ? round_up(depth, kVectorBytes) : depth);
  const int64_t onward = (descending ? -1 : 1) * kLanes<A> * depth * int64_t{sizeof(T)};
  const T* const all = static_cast<const T*>(source_.matrix.weight);
  const int64_t columns = source_.columns, first = units_.begin * kLanes<A>;
  const int64_t last_safe = gates * columns * depth - read;
  const Sums<A> dots = dots_;
  // Gate by gate, which is the order of memory.
  for (int64_t g = 0; g < gates; ++g) {
    for (int64_t u = 0; u < units; ++u) {
      const int64_t gate = descending ? gates - 1 - g : g, unit = descending ? units - 1 - u : u;
      const int64_t start = (gate * columns + first + unit * kLanes<A>)*depth;
      const T* weights = all + start;
      const uintptr_t upcoming = reinterpret_cast<uintptr_t>(weights) + onward;
      if (start > last_safe) {
        memset(packed_, 0, read * sizeof(T));  // The last rows are read from a longer copy.
        const int64_t bytes = weight_rows(unit, gate).size() * depth * sizeof(T);
        weights = static_cast<T*>(memcpy(packed_, weights, bytes));
      }
      for (int64_t row = 0; row < rows; ++row) {
        Vec<A>& to = dots.vector(unit * gates + gate, row);
        if constexpr (kInt8) {
          to = __builtin_convertvector(int8_dots(weights, depth, signed_rows_[row], upcoming),
                                       Vec<float>);
        } else {
          to = float_dots(weights, depth, depth, rows_ + row * row_stride_, upcoming);
        }
      }
    }
  }
}

template <class A>
void Product<A>::read_in_place(int64_t rows, bool descending) {
  has_dots_ = true;
  if constexpr (std::is_same_v<A, float>) {
    if (source_.matrix.scale) return take_dots<int8_t>(rows, descending);
    if (source_.matrix.is_half) return take_dots<Half>(rows, descending);
  }
  take_dots<A>(rows, descending);
}

template <class A>
void Product<A>::add_dots(int64_t rows, Sums<A> from, Sums<A> to) const {
  const int64_t gates = source_.gates, columns = source_.columns;
  const float* const scale = source_.matrix.scale;
  const Sums<A> all = dots_;  // Copies that stores cannot alias.
  const Range units = units_;
  for (int64_t row = 0; row < rows; ++row) {
    const float step = scale ? signed_rows_[row].step : 0;
    for (int64_t unit = units.begin, n = 0; unit < units.end; ++unit) {
      for (int64_t gate = 0, column = unit * kLanes<A>; gate < gates; ++gate, ++n) {
        const Vec<A> dots = all.vector(n, row), start = from.vector(n, row);
        if constexpr (std::is_same_v<A, float>) {
          if (scale) {
            const Vec<A> scales = load(scale + gate * columns + column, columns - column);
            to.vector(n, row) = mul_add(dots, scales * step, start);
            continue;
          }
        }
        to.vector(n, row) = start + dots;
      }
    }
  }
}

template <class A>
void Product<A>::pack(int64_t panel, Vec<A>* to) const {
  const Matrix matrix = source_.matrix;
  const int64_t columns = source_.columns, depth = source_.depth;
  if (source_.transposed) {
    const int64_t first = (units_.begin + panel * kGates) * kLanes<A>;
    const A* row = static_cast<const A*>(matrix.weight) + first;
    for (int64_t k = 0; k < depth; ++k, row += columns) {
      for (int64_t n = 0; n < kGates * kLanes<A>; n += kLanes<A>) {
        *to++ = first + n < columns ? load(row + n, columns - first - n) : Vec<A>{};
      }
    }
    return;
  }
  const int64_t row_bytes = depth * (matrix.scale ? 1 : matrix.is_half ? 2 : sizeof(A));
  auto* pack_vector = pack_rows<A>;
  if constexpr (std::is_same_v<A, float>) {
    if (matrix.is_half) pack_vector = pack_rows<Half>;
  }
  for (int v = 0; v < kGates; ++v) {
    const int64_t n = panel * kGates + v;
    const Range own = weight_rows(n / source_.gates, n % source_.gates);
    pack_vector(static_cast<const char*>(matrix.weight) + own.begin * row_bytes, own.size(),
                row_bytes, row_bytes, source_.ordered, to + (matrix.scale ? kHeader : 0) + v,
                matrix.scale && (source_.gates * columns - own.end) * row_bytes >= kVectorBytes);
    if constexpr (std::is_same_v<A, float>) {
      if (matrix.scale) to[kGates + v] = load(matrix.scale + own.begin, own.size());
    }
  }
  if (matrix.scale) {
    const auto offsets = static_cast<int32_t>(depth * isa::kWeightOffset);
    Ints totals[kGates] = {};
    Vec<A>* word = to + kHeader;
    for (int64_t left = depth; left > 0; left -= 4, word += kGates) {
      // What follows a row meets codes of zero, here as in the product.
      const isa::Codes ones = isa::spread(0x01010101 >> 8 * most(0, 4 - left));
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
  // Back and forth, so that weights too large for a cache are still partly found there.
  const bool descending = uses_ % 2, packing = uses_ == 0 || panel_stride_ == 0;
  ++uses_;
  if (source_.in_place) {
    if (!has_dots_) read_in_place(rows, descending);
    has_dots_ = false;
    return add_dots(rows, from, to);
  }
  for (int64_t n = 0; n < panels(); ++n) {
    const int64_t panel = descending ? panels() - 1 - n : n;
    Vec<A>* const weights = packed_ + panel * panel_stride_;
    if (packing) pack(panel, weights);
    const uintptr_t next = reinterpret_cast<uintptr_t>(weights) +
                           (descending ? -panel_stride_ : panel_stride_) * kVectorBytes;
    const auto tile = [&](int64_t done, int64_t words, Sums<A> start, uintptr_t upcoming) {
      return Tile<A>{weights + done * kGates,
                     words,
                     rows_ + done,
                     row_stride_,
                     coded_rows_,
                     start.from(panel, 0),
                     to.from(panel, 0),
                     upcoming,
                     0};
    };
    if constexpr (std::is_same_v<A, float>) {
      if (source_.matrix.scale) {
        run_tiles<A, Kind::kInt8>(rows, tile(0, words_, from, next));
        continue;
      }
      if (source_.ordered) {
        run_tiles<A, Kind::kOrdered>(rows, tile(0, words_, from, next));
        continue;
      }
    }
    for (int64_t done = 0; done < words_; done += kBlockWords) {
      const int64_t end = least(done + kBlockWords, words_);
      const uintptr_t after = reinterpret_cast<uintptr_t>(weights + end * kGates);
      run_tiles<A, Kind::kFloat>(
          rows, tile(done, end - done, done ? to : from, end < words_ ? after : next));
    }
  }
}

template class Product<float>;
template class Product<double>;

}  // namespace mylib::lstm
