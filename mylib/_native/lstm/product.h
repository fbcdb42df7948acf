// One thread's share of a matrix product on the CPU, in float, double or int8.
//
// Results come in panels of four vectors. A panel's weights are packed on first use, so that the
// inner loop reads them in order, and no packed copy outlives the call. Every result is then summed
// from the first term to the last, whatever rows and panels are computed with it.
#pragma once

#include "common/simd.h"
#include "lstm/layer.h"
#include "lstm/team.h"

namespace mylib::lstm {

enum class Layout {
  kGated,       // (4 * columns, depth). A panel holds the four gates of one vector of columns.
  kPlain,       // (columns, depth). A panel holds four vectors of columns.
  kTransposed,  // (depth, columns), with panels as kPlain's.
};

struct Source {
  Matrix matrix;
  Layout layout;
  int64_t columns, depth;
  // For float rows too few to repay packing: sum across lanes instead, in another order.
  bool unpacked = false;

  template <class A>
  int64_t panels() const {
    return ceil_div(columns, (layout == Layout::kGated ? 1 : kGates) * kLanes<A>);
  }

  template <class A>
  int64_t bytes() const {
    return panels<A>() * kGates * ceil_div(depth, matrix.scale ? 4 : 1) * kVectorBytes;
  }

  // About how long `rows` rows take, when a cycle does two vectors or loads half of one.
  template <class A>
  double cycles(int64_t rows) const {
    return 0.5 * bytes<A>() / kVectorBytes * most(rows, 4);
  }
};

// Four vectors for each panel and row. A stride of zero repeats them.
template <class A>
struct Sums {
  Vec<A>* data;
  int64_t panel_stride, row_stride;

  static Sums in(Arena& arena, int64_t panels, int64_t rows) {
    // Odd, or the panels of one row would compete for a few cache sets.
    const int64_t stride = (rows | 1) * kGates;
    return {arena.take<Vec<A>>(panels * stride), stride, kGates};
  }
  static Sums zeros() {
    static Vec<A> none[kGates] = {};
    return {none, 0, 0};
  }

  Vec<A>* at(int64_t panel, int64_t row) const {
    return data + panel * panel_stride + row * row_stride;
  }
  Sums from(int64_t panel, int64_t row) const { return {at(panel, row), panel_stride, row_stride}; }

  // Calls `visit(column, sums)` for each vector of one row of a kPlain or kTransposed product.
  template <class Visit>
  MYLIB_INLINE void for_each_vector(Range panels, int64_t row, int64_t columns, Visit visit) const {
    const int64_t end = least(panels.end * kGates, ceil_div(columns, kLanes<A>));
    for (int64_t n = panels.begin * kGates; n < end; ++n) {
      visit(n * kLanes<A>, at(n / kGates - panels.begin, row)[n % kGates]);
    }
  }
};

// codes.h defines these.
struct CodedRow;
struct Extra;

template <class A>
class Product {
 public:
  // For up to `rows` rows at a time. Unless `reused`, one panel's room serves all of them in turn.
  Product(const Source& source, const Seat& seat, int64_t rows, bool reused, Arena& arena);

  Range panels() const { return panels_; }

  // Copies, or for int8 weights quantizes, `depth` values.
  void set_row(int64_t row, const A* values);

  // to = from + rows * weights. Both count panels from this share's first.
  void multiply(int64_t rows, Sums<A> from, Sums<A> to);

 private:
  // The rows of the weight that one vector of a panel stands for.
  Range weight_rows(int64_t panel, int vector) const;
  void pack(int64_t panel, Vec<A>* to) const;
  void multiply_unpacked(int64_t rows, Sums<A> from, Sums<A> to) const;

  Source source_;
  Range panels_;
  int64_t words_;  // A word is one A, or four int8.
  int64_t row_stride_, extras_stride_, panel_stride_;
  A* rows_;
  CodedRow* coded_rows_;
  Extra* extras_;
  Vec<A>* packed_;
  int64_t uses_ = 0;
};

}  // namespace mylib::lstm
