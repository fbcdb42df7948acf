// One thread's shard of a matrix product on the CPU, in float, double or int8.
//
// Results come in vectors of columns, which are called units. The gates of a unit follow each
// other, and four vectors make a panel. A panel's weights are packed on first use, so that the
// inner loop reads them in order, and no packed copy outlives the call. Few rows read the weights
// in place.
#pragma once

#include "common/product/sums.h"
#include "lstm/layer.h"
#include "lstm/team.h"

namespace mylib {
// codes.h and in_place.h define these.
struct CodedRow;
struct Extra;
struct SignedRow;
struct Term;
}  // namespace mylib

namespace mylib::lstm {

static_assert(kGates == kPanel);

struct Source {
  Matrix matrix;  // (gates * columns, depth)
  int gates;
  int64_t columns, depth;
  bool transposed;  // (depth, columns) instead.
  bool in_place = false;
  bool ordered = false;  // Whether packed floats are summed in the order of those read in place.

  // How many threads can share the columns. Without gates, each takes whole panels.
  template <class A>
  int64_t parts() const {
    return ceil_div(columns, (gates == 1 ? kGates : 1) * kLanes<A>);
  }

  template <class A>
  Range units(const Seat& seat) const {
    const Range own = seat.columns(parts<A>());
    if (gates > 1) return own;
    return Range{own.begin * kGates, own.end * kGates}.below(ceil_div(columns, kLanes<A>));
  }

  template <class A>
  int64_t bytes() const {
    return gates * ceil_div(columns, kLanes<A>) * ceil_div(depth, matrix.scale ? 4 : 1) *
           kVectorBytes;
  }

  // About how long `rows` rows take, when a cycle does two vectors or loads half of one.
  template <class A>
  double cycles(int64_t rows) const {
    return 0.5 * bytes<A>() / kVectorBytes * most(rows, 4);
  }
};

template <class A>
Sums<A> sums_in(Arena& arena, int64_t panels, int64_t rows) {
  // Odd, or the panels of one row would compete for a few cache sets.
  const int64_t stride = (rows | 1) * kGates;
  return {arena.take<Vec<A>>(panels * stride), stride, kGates};
}

template <class A>
class Product {
 public:
  // For up to `rows` rows at a time. Unless `reused`, one panel's room serves all of them in turn.
  Product(const Source& source, const Seat& seat, int64_t rows, bool reused, Arena& arena);

  Range units() const { return units_; }
  int64_t panels() const { return ceil_div(units_.size() * source_.gates, kGates); }

  // Copies, or for int8 weights quantizes, `depth` values.
  void set_row(int64_t row, const A* values);

  // to = from + rows * weights. Both count panels from this shard's first.
  void multiply(int64_t rows, Sums<A> from, Sums<A> to);

  // For an in-place source: does the part of the next `multiply` that reads the weights.
  void read_in_place(int64_t rows, bool descending);

 private:
  // The rows of the weight that one gate of one of this shard's units stands for.
  Range weight_rows(int64_t unit, int gate) const;
  void pack(int64_t panel, Vec<A>* to) const;
  template <class T>
  void take_dots(int64_t rows, bool descending);
  void add_dots(int64_t rows, Sums<A> from, Sums<A> to) const;

  Source source_;
  Range units_;
  int64_t words_;  // A word is one A, or four int8.
  int64_t row_stride_, extras_stride_, panel_stride_;
  A* rows_ = nullptr;
  CodedRow* coded_rows_ = nullptr;
  Extra* extras_ = nullptr;
  SignedRow* signed_rows_ = nullptr;
  Term* terms_ = nullptr;
  Vec<A>* packed_;
  Sums<A> dots_{};
  bool has_dots_ = false;
  int64_t uses_ = 0;
};

}  // namespace mylib::lstm
