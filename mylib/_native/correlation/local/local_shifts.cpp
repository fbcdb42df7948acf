// Local correlation by whole shifts on the CPU, from planar maps, with lanes along x.
//
// This serves what the sampler's products do not: volumes, squared differences and border padding.
// Each row of the map is staged once with its padding, and then meets all the shifts along x.
#include "common/parallel.h"
#include "common/simd.h"
#include "correlation/local/local.h"

namespace mylib::correlation {
namespace {

constexpr int kShifts = 4;

// One vector of queries against kCount shifts of the staged row.
template <bool kSquared, int kCount, class A>
MYLIB_INLINE void compare_shifts(const A* queries, const A* row, int64_t stride, int64_t depth,
                                 int64_t dilation, Vec<A>* sums) {
  Vec<A> own[kCount] = {};
  for (; depth > 0; --depth, queries += stride, row += stride) {
    const Vec<A> query = load(queries);
    MYLIB_UNROLL
    for (int n = 0; n < kCount; ++n) {
      own[n] = add_term<kSquared>(query, load(row + n * dilation), own[n]);
    }
  }
  MYLIB_UNROLL
  for (int n = 0; n < kCount; ++n) sums[n] = own[n];
}

template <bool kSquared, class A>
MYLIB_NOINLINE void compare_row(const LocalAxis& x, const A* queries, const A* row, int64_t stride,
                                int64_t depth, A* sums) {
  for (int64_t at = 0; at < x.extent; at += kLanes<A>) {
    for (int shift = 0; shift < x.side();) {
      Vec<A> own[kShifts + 1];
      const int left = x.side() - shift, count = left == 5 ? 5 : left >= 4 ? 4 : left == 3 ? 3 : 1;
      const A* from = row + at + int64_t{shift} * x.dilation;
      if (count == 5)
        compare_shifts<kSquared, 5>(queries + at, from, stride, depth, x.dilation, own);
      if (count == 4)
        compare_shifts<kSquared, 4>(queries + at, from, stride, depth, x.dilation, own);
      if (count == 3)
        compare_shifts<kSquared, 3>(queries + at, from, stride, depth, x.dilation, own);
      if (count == 1)
        compare_shifts<kSquared, 1>(queries + at, from, stride, depth, x.dilation, own);
      for (int n = 0; n < count; ++n, ++shift) store(sums + shift * stride + at, own[n]);
    }
  }
}

// Fills `length` elements of each channel from the row's element `first` on, with padding.
template <class T>
MYLIB_NOINLINE void stage(const T* from, int64_t plane, int64_t size, int64_t first, int64_t length,
                          bool border, int64_t depth, Acc<T>* to, int64_t stride) {
  using V = Wide<T>;
  const int64_t begin = from ? bounded(-first, 0, length) : 0;
  const int64_t end = from ? bounded(size - first, begin, length) : 0;
  for (int64_t c = 0; c < depth; ++c, to += stride) {
    const T* row = from ? from + c * plane : nullptr;
    const bool repeats = border && row;
    const V before = splat<V>(repeats ? widen(row[0]) : 0);
    const V after = splat<V>(repeats ? widen(row[size - 1]) : 0);
    // Each store may run into the next part, which comes later and overwrites it.
    for (int64_t n = 0; n < begin; n += kWidth<T>) store(to + n, before);
    for (int64_t n = begin; n < end; n += kWidth<T>) store(to + n, load(row + first + n, end - n));
    for (int64_t n = end; n < length; n += kWidth<T>) store(to + n, after);
  }
}

template <class T>
void run_shifts(const Local& p, T* volume) {
  using A = Acc<T>;
  const LocalAxis x = p.axis[0], y = p.axis[1], z = p.axis[2];
  const int64_t reach = int64_t{x.radius} * x.dilation, depth = p.depth();
  const int64_t padded = round_up(x.extent, kLanes<A>), length = padded + 2 * reach;
  const int64_t stride = round_up(length, kLanes<A>) + kLanes<A>;
  const int64_t planes = p.batch * p.groups * z.extent;
  const int64_t bands = parts_to_balance(planes, thread_count(), y.extent);
  const int workers = static_cast<int>(least(planes * bands, thread_count()));
  // A ring of the map's staged rows, so that each is staged once for each shift along z.
  const int64_t ring = y.dilation == 1 ? y.side() : 1;
  const Scratch<A> scratch(((1 + ring) * depth + x.side()) * stride, workers);
  parallel_tasks(planes * bands, workers, [&](int64_t task, int worker) {
    TaskNumber number{task};
    const int64_t band = number.take(bands), at_z = number.take(z.extent);
    const int64_t group = number.take(p.groups), entry = number.rest;
    const int64_t top = y.extent * band / bands, bottom = y.extent * (band + 1) / bands;
    A *queries = scratch.part(worker), *rows = queries + depth * stride;
    A* sums = rows + ring * depth * stride;
    const T* own =
        static_cast<const T*>(p.queries) + (entry * p.channels + group * depth) * p.sites;
    const int64_t first_plane = most(0, p.map_of(entry)) * p.channels + group * depth;
    const T* map = static_cast<const T*>(p.features) + first_plane * p.points();
    const A scale = p.map_of(entry) < 0 ? A(NAN) : static_cast<A>(p.scale);
    for (int dz = 0; dz < z.side(); ++dz) {
      const int cz = p.tap_at(static_cast<A>(at_z + (dz - z.radius) * z.dilation), 2).low;
      for (int64_t at_y = top; at_y < bottom; ++at_y) {
        const int64_t site = (at_z * y.extent + at_y) * x.extent;
        stage(own + site, p.sites, x.extent, 0, padded, false, depth, queries, stride);
        for (int dy = 0; dy < y.side(); ++dy) {
          A* row = rows + (at_y + dy) % ring * depth * stride;
          if (ring == 1 || at_y == top || dy == y.side() - 1) {
            const int cy = p.tap_at(static_cast<A>(at_y + (dy - y.radius) * y.dilation), 1).low;
            const T* from = (cy | cz) < 0 ? nullptr : map + (int64_t{cz} * y.size + cy) * x.size;
            stage(from, p.points(), x.size, -reach, length, p.border, depth, row, stride);
          }
          (p.squared ? compare_row<true, A> : compare_row<false, A>)(x, queries, row, stride, depth,
                                                                     sums);
          const int64_t tap = (entry * p.groups + group) * p.taps + dz * z.step + dy * y.step;
          for (int dx = 0; dx < x.side(); ++dx) {
            T* to = volume + (tap + dx * x.step) * p.sites + site;
            for (int64_t n = 0; n < x.extent; n += kLanes<A>) {
              store(to + n, load(sums + dx * stride + n) * scale, x.extent - n);
            }
          }
        }
      }
    }
  });
}

}  // namespace

void local_shifts(const Local& p, void* volume) {
  visit_float(p.dtype, [&](auto type) { run_shifts(p, static_cast<decltype(type)*>(volume)); });
}

}  // namespace mylib::correlation
