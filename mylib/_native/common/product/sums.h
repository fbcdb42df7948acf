// The results of a matrix product on the CPU, which come in panels of a few vectors of columns.
#pragma once

#include "common/simd.h"

namespace mylib {

using Ints = Vec<int32_t>;
using Unsigned = Vec<uint32_t>;

inline constexpr int kPanel = 4;

// Four vectors for each panel and row. A stride of zero repeats them.
template <class A>
struct Sums {
  Vec<A>* data;
  int64_t panel_stride, row_stride;

  static Sums zeros() {
    static Vec<A> none[kPanel] = {};
    return {none, 0, 0};
  }

  Vec<A>* at(int64_t panel, int64_t row) const {
    return data + panel * panel_stride + row * row_stride;
  }
  Vec<A>& vector(uint64_t n, int64_t row) const { return at(n / kPanel, row)[n % kPanel]; }
  Sums from(int64_t panel, int64_t row) const { return {at(panel, row), panel_stride, row_stride}; }

  // Calls `visit(column, sums)` for each vector of one row.
  template <class Units, class Visit>
  MYLIB_INLINE void for_each_vector(Units units, int64_t row, Visit visit) const {
    for (int64_t n = 0; n < units.size(); ++n) visit((units.begin + n) * kLanes<A>, vector(n, row));
  }
};

}  // namespace mylib
