// Local correlation's kernels, and the geometry that they share.
//
// A site is one centre, with the `sharing` queries that look around it. Each of its `taps` reads
// the map at one position, which lies between up to eight of the map's points.
#pragma once

#include "common/math.h"

namespace mylib::correlation {

inline constexpr int kAxes = 3;  // x, y and z. Those that a map lacks have one cell.
inline constexpr int kLargestWindowRadius = 128;

// Where a position lies along one axis. A cell of -1 is outside, and reads as zero.
template <class A>
struct Tap {
  int low, high;
  A fraction;  // NaN for a NaN position, whose cells are both outside.
};

struct LocalAxis {
  int size;    // Of the map.
  int extent;  // Of the queries, where there are no coords.
  int radius, dilation;
  int step;  // Between neighbouring taps, among the outputs.

  MYLIB_INLINE int side() const { return 2 * radius + 1; }
};

// queries: (batch, sites * sharing, channels), or if `planar_queries` the other way round
// features: (maps, points, channels), or for `local_shifts` the other way round
// coords: (batch, axes, sites). Without them, each site looks around its own place
// offsets: (batch or 1, taps, axes, sites or 1). Without them, the taps form a window
// index: (batch), the map of each batch entry
// volume: (batch, groups, taps, sites * sharing)
// coords, offsets and all gradients are of the type that `dtype` is summed in.
struct Local {
  DType dtype;
  int64_t batch, maps, channels, groups, sites, sharing, taps, offset_batch, offset_sites;
  int axes;
  LocalAxis axis[kAxes];
  bool border, nearest, squared, planar_queries;
  double scale;
  const void *queries, *features, *coords, *offsets;
  const int64_t* index;

  MYLIB_INLINE int64_t rows() const { return sites * sharing; }
  MYLIB_INLINE int64_t depth() const { return channels / groups; }
  MYLIB_INLINE int64_t points() const {
    return int64_t{axis[0].size} * axis[1].size * axis[2].size;
  }
  // The positions of a site that have a gradient of their own.
  MYLIB_INLINE int64_t positions() const { return offsets ? taps : 1; }

  // -1 for an index out of range, which only a GPU lets through. Its taps are then NaN.
  MYLIB_INLINE int64_t map_of(int64_t entry) const {
    const int64_t map = index ? index[entry] : entry;
    return 0 <= map && map < maps ? map : -1;
  }

  template <class A>
  MYLIB_INLINE A centre(int64_t entry, int64_t site, int a) const {
    if (map_of(entry) < 0) return A(NAN);
    if (coords) return static_cast<const A*>(coords)[(entry * axes + a) * sites + site];
    const int64_t below = a == 0 ? 1 : int64_t{axis[0].extent} * (a == 1 ? 1 : axis[1].extent);
    return static_cast<A>(site / below % axis[a].extent);
  }

  template <class A>
  MYLIB_INLINE Tap<A> tap_at(A position, int a) const {
    const int size = axis[a].size;
    // Beyond these bounds nothing changes any more.
    const A at = clamp(nearest ? nearest_integer(position) : position, A(-2), A(size + 1));
    if (at != at) return {-1, -1, at};
    const A whole = std::floor(at);
    const int low = static_cast<int>(whole), high = low + 1;
    if (border) {
      const int first = static_cast<int>(bounded(low, 0, size - 1));
      return {first, nearest ? -1 : static_cast<int>(bounded(high, 0, size - 1)), at - whole};
    }
    return {0 <= low && low < size ? low : -1, !nearest && 0 <= high && high < size ? high : -1,
            at - whole};
  }

  template <class A>
  MYLIB_INLINE Tap<A> tap(int64_t entry, int64_t site, int64_t number, int a) const {
    if (a >= axes) return {0, -1, 0};
    A offset;
    if (offsets) {
      const int64_t row = ((offset_batch > 1 ? entry : 0) * taps + number) * axes + a;
      offset = static_cast<const A*>(offsets)[row * offset_sites + (offset_sites > 1 ? site : 0)];
    } else {
      const int place = static_cast<int>(number) / axis[a].step % axis[a].side();
      offset = static_cast<A>((place - axis[a].radius) * axis[a].dilation);
    }
    return tap_at(centre<A>(entry, site, a) + offset, a);
  }
};

// One tap of one site.
template <class A>
struct Place {
  Tap<A> x, y, z;

  MYLIB_INLINE Place(const Local& p, int64_t entry, int64_t site, int64_t number)
      : x(p.tap<A>(entry, site, number, 0)),
        y(p.tap<A>(entry, site, number, 1)),
        z(p.tap<A>(entry, site, number, 2)) {}

  // NaN for a NaN position, and otherwise zero.
  MYLIB_INLINE A poison() const { return (x.fraction + y.fraction + z.fraction) * 0; }

  // Calls `visit(point, weight, by_x, by_y, by_z)` for each point that it reads, with the weight's
  // derivatives.
  template <class Visit>
  MYLIB_INLINE void corners(const Local& p, Visit visit) const {
    MYLIB_UNROLL
    for (int corner = 0; corner < 8; ++corner) {
      const int cx = corner & 1 ? x.high : x.low, cy = corner & 2 ? y.high : y.low;
      const int cz = corner & 4 ? z.high : z.low;
      if ((cx | cy | cz) < 0) continue;
      const A wx = corner & 1 ? x.fraction : 1 - x.fraction;
      const A wy = corner & 2 ? y.fraction : 1 - y.fraction;
      const A wz = corner & 4 ? z.fraction : 1 - z.fraction;
      visit((int64_t{cz} * p.axis[1].size + cy) * p.axis[0].size + cx, wx * wy * wz,
            (corner & 1 ? wy : -wy) * wz, (corner & 2 ? wx : -wx) * wz,
            (corner & 4 ? wx : -wx) * wy);
    }
  }
};

// `sum` plus one channel's term, and that term's derivatives.
template <bool kSquared, class V>
MYLIB_INLINE V add_term(V query, V key, V sum) {
  return kSquared ? mul_add(query - key, query - key, sum) : mul_add(query, key, sum);
}

template <class V>
MYLIB_INLINE V slope_by(V own, V other, bool squared) {
  return squared ? (own - other) * 2 : other;
}

void local(const Local& p, void* volume);

// The rest take queries that are not planar.
// grad_positions: (batch, positions, axes, sites)
void local_positions_backward(const Local& p, const void* grad, void* grad_positions);

// The CPU has these two. The first is for planar features and queries, without coords or offsets.
void local_shifts(const Local& p, void* volume);
void local_backward(const Local& p, const void* grad, void* grad_queries, void* grad_features);

// CUDA has these two, with a stable sort of `cells` between them, and no atomics.
// cells: (batch, sites, taps), the last point that each tap reads; `taps` is the sort's permutation
void local_queries_backward(const Local& p, const void* grad, void* grad_queries, int64_t* cells);
void local_features_backward(const Local& p, const void* grad, const int64_t* cells,
                             const int64_t* taps, void* grad_features);

// The CPU's change of layout, from (batch, rows, columns) to (batch, columns, rows).
void swap_axes(DType dtype, int64_t batch, int64_t rows, int64_t columns, const void* from,
               void* to);

}  // namespace mylib::correlation
