// What the sampler's CPU kernels share: packing rows of a lattice, and sharing out the work.
#pragma once

#include "common/parallel.h"
#include "common/prefetcher.h"
#include "common/transpose.h"
#include "correlation/sampler/phase.h"

namespace mylib::correlation {

// Rows that one register tile spans. Each shifted load then feeds this many multiply-adds.
inline constexpr int kTileRows = 3;

// What one thread's packed rows may take, so that they stay in its level 2 cache.
inline constexpr int64_t kCacheBytes = kVectorBytes == 64 ? 768 << 10 : 448 << 10;

template <int kCount>
constexpr int even_lane(int lane) {
  return 2 * lane + (2 * lane >= kCount);
}

// Loads from[0], from[step], ... for at most `count` lanes. The other lanes are zero.
template <class T>
MYLIB_INLINE Wide<T> load_every(const T* from, int64_t step, int64_t count) {
  constexpr int V = kWidth<T>;
  if (step == 1) return load(from, count);
  if (step == 2 && count >= V) {
    // The second load starts one early, so that it ends on the last element wanted.
    return shuffle<even_lane<V>>(load(from), load(from + V - 1));
  }
  T gathered[V] = {};
  for (int64_t lane = 0; lane < least(count, V); ++lane) gathered[lane] = from[lane * step];
  return load(gathered);
}

// A block of rows to copy, widened, into scratch memory. A row's vectors go `vector_stride` apart.
template <class T>
struct Packing {
  const T* from;
  int64_t from_stride, step, count;
  Acc<T>* to;
  int64_t to_stride, vector_stride;
};

template <class T>
MYLIB_NOINLINE void pack(const Packing<T> p, int64_t rows) {
  constexpr int V = kWidth<T>;
  if (p.from_stride == 1 && p.step > 1) {  // The rows are a pixel's channels.
    for (int64_t n = 0; n < p.count; n += V) {
      transpose(p.from + n * p.step, p.step, least(V, p.count - n), rows,
                p.to + n / V * p.vector_stride, p.to_stride);
    }
    return;
  }
  const int64_t whole = p.step == 1 ? p.count / V * V : 0;
  // Several rows together, where those share the lines that are written.
  constexpr int kTogether = 4;
  int64_t done = 0;
  for (; p.to_stride == V && done + kTogether <= rows; done += kTogether) {
    const T* from = p.from + done * p.from_stride;
    Acc<T>* to = p.to + done * V;
    for (int64_t n = 0; n < whole; n += V, to += p.vector_stride) {
      MYLIB_UNROLL
      for (int r = 0; r < kTogether; ++r) store(to + r * V, load(from + r * p.from_stride + n));
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    const T* from = p.from + row * p.from_stride;
    int64_t n = row < done ? whole : 0;
    Acc<T>* to = p.to + row * p.to_stride + n / V * p.vector_stride;
    for (; n < whole; n += V, to += p.vector_stride) store(to, load(from + n));
    for (; n < p.count; n += V, to += p.vector_stride) {
      store(to, load_every(from + n * p.step, p.step, p.count - n));
    }
  }
}

// Plans to fetch all the channels of `count` neighbouring pixels.
template <class T>
void prefetch_pixels(Prefetcher& prefetcher, const T* image, int64_t first, int64_t count,
                     int64_t plane, int64_t channels, int64_t unit) {
  unit == 1 ? prefetcher.add(image, first, plane, channels, count)
            : prefetcher.add(image, first * unit, 0, 1, count * unit);
}

// The points of `far` that the columns [begin, end) of `near` reach. Points
// beyond either end of the lattice are zero, and only shifts with a live lane may read them.
template <class T>
struct FarWindow {
  static constexpr int V = kWidth<T>;
  int64_t begin, end;

  FarWindow(const Phase& x, Range columns) {
    const int64_t reach = round_up(columns.end, V) + x.lead + (x.shifts - 1) * x.spread;
    begin = most(columns.begin + x.lead, -V);
    end = most(begin, least(reach, x.far.count + V - 1));
  }

  // Enough for any strip of `width` columns. An odd count of vectors spreads over the cache's sets.
  static int64_t pitch(const Phase& x, int64_t width) {
    const int64_t points = least(width + (x.shifts - 1) * x.spread, x.far.count + 1);
    return ((ceil_div(points, V) + 3) | 1) * V;
  }

  // Zeroes what `fill` leaves alone.
  void clear_margins(const Phase& x, Acc<T>* rows, int64_t count, int64_t pitch) const {
    const int64_t filled = most(begin, x.far.count);
    for (Acc<T>* row = rows; row < rows + count * pitch; row += pitch) {
      if (begin < 0) store(row, Wide<T>{});
      for (int64_t n = filled; n < end; n += V) store(row + (n - begin), Wide<T>{});
    }
  }

  void prefetch(Prefetcher& prefetcher, const Phase& x, const T* image, int64_t row, int64_t plane,
                int64_t channels, int64_t unit = 1) const {
    const int64_t first = most(begin, 0), count = least(end, x.far.count) - first;
    prefetch_pixels(prefetcher, image, row + x.far.at(first), count * x.far.step, plane, channels,
                    unit);
  }

  // Packs one image row of `channels` planes, whose pixels lie `unit` apart.
  void fill(const Phase& x, const T* image_row, int64_t plane, int64_t channels, Acc<T>* rows,
            int64_t pitch, int64_t unit = 1) const {
    const int64_t first = most(begin, 0), count = least(end, x.far.count) - first;
    if (count <= 0) return;
    pack<T>({image_row + x.far.at(first) * unit, plane, x.far.step * unit, count,
             rows + (first - begin), pitch, V},
            channels);
  }
};

// Consecutive shifts of a vector of `lanes` points. The first meets the points from `start` on.
struct Sweep {
  int64_t start, shifts, lanes;
  bool inside;  // Whether every lane has a partner at every shift.
  Range live;   // The shifts at which some lane has.

  MYLIB_INLINE Sweep(const Phase& x, int64_t column, Range all, int64_t lanes)
      : start(column + x.lead + all.begin * x.spread),
        shifts(all.size()),
        lanes(lanes),
        inside(start >= 0 && start + (shifts - 1) * x.spread + lanes <= x.far.count),
        live(inside            ? Range{0, shifts}
             : x.far.count > 0 ? steps_within(start, x.spread, shifts, 1 - lanes, x.far.count)
                               : Range{0, 0}) {}
};

// With one row of shifts, as in stereo, rows share no pixels. A tile then spans neighbouring
// vectors of one row, which meet the same pixels `lag` shifts apart. They join it and leave it one
// by one, which cuts the first one's shifts, and those that would follow them, into stretches.
struct SideBySide {
  static constexpr int kStretches = 2 * kTileRows - 1;
  int64_t shifts, lag, tile_width;
  int64_t end;  // Of the columns that are tiled this way.

  SideBySide(const Phase& y, const Phase& x, Range columns, int lanes)
      : shifts(x.shifts), lag(lanes / x.spread), tile_width(kTileRows * lanes), end(columns.end) {
    const bool applies = y.shifts == 1 && lanes % x.spread == 0 && shifts >= kTileRows * lag;
    end -= applies ? columns.size() % tile_width : columns.size();
  }

  static Range rows_of(int stretch) {
    return {most(0, stretch - kTileRows + 1), least(kTileRows, stretch + 1)};
  }
  Range shifts_of(int stretch) const { return {first_shift(stretch), first_shift(stretch + 1)}; }
  int64_t first_shift(int stretch) const {
    return stretch < kTileRows ? stretch * lag : shifts + (stretch - kTileRows) * lag;
  }
};

// Part `index` of `parts` nearly equal parts of [0, count).
inline Range share(int64_t count, int64_t parts, int64_t index) {
  return {count * index / parts, count * (index + 1) / parts};
}

// Whether to write a result past the caches, which saves fetching each line first. It pays once
// the result outgrows the level 2 cache, and where every vector is one whole line.
template <class T>
bool streams_rows(const T* result, int64_t row_length, int64_t elements) {
  return std::is_same_v<T, float> && kVectorBytes == 64 && row_length % kWidth<T> == 0 &&
         reinterpret_cast<uintptr_t>(result) % 64 == 0 && elements * sizeof(T) >= (2 << 20);
}

// Waking a thread costs about as much as this many multiply-adds.
inline int useful_workers(const Products& p) {
  constexpr double kWorkPerThread = 200e3;
  const double work = 1.0 * p.batch * p.shifts() * p.volume_plane() * (p.channels + 8);
  return static_cast<int>(std::fmin(thread_count(), 1 + work / kWorkPerThread));
}

// The width of the equal strips, in whole vectors, that are no wider than `widest`.
inline int64_t strip_width(int64_t columns, int64_t widest, int lanes) {
  const int64_t vectors = ceil_div(columns, lanes);
  return ceil_div(vectors, ceil_div(vectors, most(1, widest / lanes))) * lanes;
}

}  // namespace mylib::correlation
