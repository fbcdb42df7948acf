// Local correlation on the CPU, from features whose channels lie together.
//
// - A window's taps share their points, so it takes one product for each point, with lanes along
//   the channels, and interpolates between those products.
// - Free offsets, and squared differences between points, interpolate each tap's key first.
// - Many queries on one window are a small matrix product with those keys, with lanes along the
//   queries.
#include "common/parallel.h"
#include "common/prefetcher.h"
#include "common/transpose.h"
#include "correlation/local/local_keys.h"

namespace mylib::correlation {
namespace {

constexpr int kTileRows = 16, kManyQueries = 8;
// Keys are made in runs that stay in the cache, and multiplied kTileKeys at a time.
constexpr int kTileKeys = 5, kRunKeys = 10 * kTileKeys, kTileVectors = kRegisters / 8;
constexpr int kChannelsPerPrefetch = 32;
// Lists of points are padded by this much, for whole vectors of sums and for fetching ahead.
constexpr int kAhead = 8, kSparePoints = 16 + kAhead;

// sums[n] is `query` compared with the `depth` channels from points[n] + first.
template <bool kSquared, class T>
MYLIB_NOINLINE void compare_with(const Acc<T>* query, const T* const* points, int64_t count,
                                 int64_t first, int64_t depth, Acc<T>* sums) {
  using A = Acc<T>;
  constexpr int kLane = kLanes<A>, kTogether = least(4, kLane);
  const int64_t whole = depth - depth % kLane;
  for (int64_t start = 0; start < count; start += kLane) {
    Vec<A> rows[kLane];
    for (int done = 0; done < kLane; done += kTogether) {
      const T* const* own = points + start + done;
      Vec<A> sum[kTogether] = {};
      for (int64_t c = 0; c < whole && start + done < count; c += kLane) {
        const Vec<A> q = load(query + c);
        MYLIB_UNROLL
        for (int n = 0; n < kTogether; ++n) {
          __builtin_prefetch(own[n + kAhead] + first + c);
          sum[n] = add_term<kSquared>(q, load(own[n] + first + c), sum[n]);
        }
      }
      if (whole < depth && start + done < count) {
        const Vec<A> q = load(query + whole, depth - whole);
        MYLIB_UNROLL
        for (int n = 0; n < kTogether; ++n) {
          sum[n] = add_term<kSquared>(q, load(own[n] + first + whole, depth - whole), sum[n]);
        }
      }
      MYLIB_UNROLL
      for (int n = 0; n < kTogether; ++n) rows[done + n] = sum[n];
    }
    store(sums + start, sums_of_lanes<A>(rows));
  }
}

template <class T>
void compare(const Local& p, const Acc<T>* query, const T* const* points, int64_t count,
             int64_t group, Acc<T>* sums) {
  const int64_t first = group * p.depth();
  (p.squared ? compare_with<true, T> : compare_with<false, T>)(query + first, points, count, first,
                                                               p.depth(), sums);
}

// kTileKeys rows of `keys` against kVectors vectors of each row of `queries`.
template <bool kSquared, int kVectors, class A>
MYLIB_NOINLINE void multiply_tile(const A* keys, int64_t key_stride, const Vec<A>* queries,
                                  int64_t depth, Vec<A>* products, Prefetcher& prefetcher) {
  Vec<A> sums[kTileKeys * kVectors] = {};
  for (int64_t c = 0; c < depth;) {
    prefetcher.issue();
    for (const int64_t end = least(depth, c + kChannelsPerPrefetch); c < end;
         ++c, queries += kTileVectors) {
      MYLIB_UNROLL
      for (int n = 0; n < kTileKeys * kVectors; ++n) {
        const Vec<A> key = splat<Vec<A>>(keys[n / kVectors * key_stride + c]);
        sums[n] = add_term<kSquared>(queries[n % kVectors], key, sums[n]);
      }
    }
  }
  MYLIB_UNROLL
  for (int n = 0; n < kTileKeys * kVectors; ++n) {
    products[n / kVectors * kTileVectors + n % kVectors] = sums[n];
  }
}

template <bool kSquared, class A>
auto tile_multiplier(int64_t vectors) {
  return vectors == 1   ? multiply_tile<kSquared, 1, A>
         : vectors == 2 ? multiply_tile<kSquared, 2, A>
                        : multiply_tile<kSquared, kTileVectors, A>;
}

template <class V>
MYLIB_INLINE V blend(V low, V high, V fraction, bool nearest) {
  return nearest ? low + fraction : mul_add(high, fraction, low * (1 - fraction));
}

// Interpolates a window's products, along x and then along y and z, into the outputs' order.
template <class A>
MYLIB_NOINLINE void interpolate(const Local& p, const Line<A>* lines, A* sums, A* spare,
                                A* outputs) {
  const int width = p.axis[0].side();
  const bool nearest = p.nearest;
  for (int row = 0; row < lines[1].count * lines[2].count; ++row) {
    const A* from = sums + row * lines[0].count;
    for (int n = 0; n < width; ++n) {
      const Tap<A> tap = lines[0].taps[n];
      spare[row * width + n] = blend(from[tap.low], from[tap.high], tap.fraction, nearest);
    }
  }
  int64_t inner = width, outer = lines[2].count;
  for (int a = 1; a < p.axes; inner *= p.axis[a++].side(), outer = 1) {
    A* to = sums;
    for (const A* from = spare; outer > 0; --outer, from += lines[a].count * inner) {
      for (int n = 0; n < p.axis[a].side(); ++n, to += inner) {
        const Tap<A> tap = lines[a].taps[n];
        for (int64_t at = 0; at < inner; at += kLanes<A>) {
          store(to + at,
                blend(load(from + tap.low * inner + at), load(from + tap.high * inner + at),
                      splat<Vec<A>>(tap.fraction), nearest));
        }
      }
    }
    std::swap(sums, spare);
  }
  const A scale = static_cast<A>(p.scale);
  for (int z = 0; z < p.axis[2].side(); ++z) {
    for (int y = 0; y < p.axis[1].side(); ++y, spare += width) {
      A* to = outputs + z * p.axis[2].step + y * p.axis[1].step;
      for (int x = 0, step = p.axis[0].step; x < width; ++x) to[x * step] = spare[x] * scale;
    }
  }
}

template <class T>
class Forward {
  using A = Acc<T>;
  static constexpr int kLane = kLanes<A>;

 public:
  Forward(const Local& p, T* volume, int workers)
      : p_(p),
        volume_(volume),
        many_(p.sharing >= kManyQueries),
        by_points_(!many_ && !p.offsets && (p.nearest || !p.squared)),
        room_(kSparePoints + (by_points_ ? p.taps << (p.nearest ? 0 : p.axes) : kRunKeys)),
        key_stride_(round_up(p.channels, kLane)),
        zeros_(p.channels),
        points_(room_, workers),
        sums_(2 * room_, workers),
        keys_(by_points_ ? 0 : kRunKeys * key_stride_, workers),
        queries_(many_ ? p.depth() * kTileVectors * kLane : kTileRows * p.channels, workers),
        outputs_(many_ ? 0 : kTileRows * p.groups * p.taps, workers) {
    memset(zeros_.part(), 0, p.channels * sizeof(T));
    // Whole vectors pass over the ends of rows, and their lanes must hold ordinary numbers.
    for (int worker = 0; worker < workers; ++worker) {
      memset(sums_.part(worker), 0, 2 * room_ * sizeof(A));
      if (!many_) continue;
      memset(keys_.part(worker), 0, kRunKeys * key_stride_ * sizeof(A));
      memset(queries_.part(worker), 0, p.depth() * kTileVectors * sizeof(Vec<A>));
    }
  }

  int64_t parts() const { return many_ ? p_.sites : ceil_div(p_.rows(), kTileRows); }

  void run(int64_t entry, int64_t part, int worker) const {
    many_ ? run_site(entry, part, worker) : run_rows(entry, part * kTileRows, worker);
  }

 private:
  // Copies `count` queries' channels [first, first + depth) to rows or columns of `to`.
  MYLIB_NOINLINE void read_queries(int64_t entry, int64_t row, int64_t count, int64_t first,
                                   int64_t depth, bool as_planes, A* to, int64_t stride) const {
    const bool planar = p_.planar_queries;
    const int64_t step = planar ? p_.rows() : p_.channels;
    const T* from = static_cast<const T*>(p_.queries) + entry * p_.rows() * p_.channels +
                    (planar ? first * step + row : row * step + first);
    const int64_t lines = planar ? depth : count, length = planar ? count : depth;
    if (planar != as_planes) return transpose(from, step, lines, length, to, stride);
    const int64_t whole = length - length % kLane;
    for (int64_t line = 0; line < lines; ++line, from += step, to += stride) {
      for (int64_t n = 0; n < whole; n += kLane) store(to + n, load(from + n));
      if (whole < length)
        store(to + whole, load(from + whole, length - whole), as_planes ? kLane : length - whole);
    }
  }

  MYLIB_NOINLINE void make_keys(int64_t entry, int64_t site, int64_t first, int64_t count,
                                A* keys) const {
    const T* features = static_cast<const T*>(p_.features);
    for (int64_t n = 0; n < count; ++n, keys += key_stride_) {
      const Corners<A> corners(p_, entry, site, first + n);
      const Vec<A> poison = splat<Vec<A>>(corners.poison);
      int64_t c = corners.count == 4 ? corners.bilinear_keys(features, p_.channels, keys) : 0;
      for (; c < p_.channels; c += kLane) {
        store(keys + c, corners.key(features + c, p_.channels - c, poison));
      }
    }
  }

  void compare_points(int64_t entry, int64_t site, const A* query, A* outputs, int worker) const {
    Line<A> lines[kAxes];
    for (int a = 0; a < kAxes; ++a) lines[a].place(p_, entry, site, a);
    const T* map =
        static_cast<const T*>(p_.features) + most(0, p_.map_of(entry)) * p_.points() * p_.channels;
    const T **points = reinterpret_cast<const T**>(points_.part(worker)), **next = points;
    for (int z = 0; z < lines[2].count; ++z) {
      for (int y = 0; y < lines[1].count; ++y) {
        const int cz = lines[2].cells[z], cy = lines[1].cells[y];
        const int64_t row = (int64_t{cz} * p_.axis[1].size + cy) * p_.axis[0].size;
        for (int x = 0; x < lines[0].count; ++x) {
          const int cx = lines[0].cells[x];
          *next++ = (cx | cy | cz) < 0 ? zeros_.part() : map + (row + cx) * p_.channels;
        }
      }
    }
    for (int n = 0; n < kSparePoints; ++n) next[n] = zeros_.part();
    A* sums = sums_.part(worker);
    for (int64_t group = 0; group < p_.groups; ++group) {
      compare<T>(p_, query, points, next - points, group, sums);
      interpolate(p_, lines, sums, sums + room_, outputs + group * p_.taps);
    }
  }

  void compare_keys(int64_t entry, int64_t site, const A* query, A* outputs, int worker) const {
    A *keys = keys_.part(worker), *sums = sums_.part(worker);
    const A** rows = reinterpret_cast<const A**>(points_.part(worker));
    for (int64_t first = 0; first < p_.taps; first += kRunKeys) {
      const int64_t count = least(kRunKeys, p_.taps - first);
      make_keys(entry, site, first, count, keys);
      for (int64_t n = 0; n < count + kSparePoints; ++n) {
        rows[n] = keys + (n < count ? n : 0) * key_stride_;
      }
      for (int64_t group = 0; group < p_.groups; ++group) {
        compare<A>(p_, query, rows, count, group, sums);
        A* to = outputs + group * p_.taps + first;
        for (int64_t n = 0; n < count; ++n) to[n] = sums[n] * static_cast<A>(p_.scale);
      }
    }
  }

  void run_rows(int64_t entry, int64_t first, int worker) const {
    const int64_t count = least(kTileRows, p_.rows() - first), planes = p_.groups * p_.taps;
    A *queries = queries_.part(worker), *outputs = outputs_.part(worker);
    read_queries(entry, first, count, 0, p_.channels, false, queries, p_.channels);
    for (int64_t n = 0; n < count; ++n) {
      (this->*(by_points_ ? &Forward::compare_points : &Forward::compare_keys))(
          entry, (first + n) / p_.sharing, queries + n * p_.channels, outputs + n * planes, worker);
    }
    transpose(outputs, planes, count, planes, volume_ + entry * planes * p_.rows() + first,
              p_.rows());
  }

  // A site's queries, window and outputs are short runs in hundreds of places.
  void plan_prefetch(Prefetcher& prefetcher, int64_t entry, int64_t site) const {
    if (site == p_.sites) return;
    const int64_t rows = p_.rows(), row = site * p_.sharing, channels = p_.channels;
    const T* queries = static_cast<const T*>(p_.queries) + entry * rows * channels;
    p_.planar_queries ? prefetcher.add(queries, row, rows, channels, p_.sharing)
                      : prefetcher.add(queries, row * channels, 0, 1, p_.sharing * channels);
    const Place<A> corner(p_, entry, site, 0);
    if (!p_.offsets && p_.axes == 2 && (corner.x.low | corner.y.low) >= 0) {
      const int64_t width = p_.axis[0].size;
      const int64_t point = p_.map_of(entry) * p_.points() + corner.y.low * width + corner.x.low;
      prefetcher.add(static_cast<const T*>(p_.features), point * channels,
                     p_.axis[1].dilation * width * channels, p_.axis[1].side() + 1,
                     (p_.axis[0].side() + 1) * channels);
    }
    const int64_t planes = p_.groups * p_.taps;
    prefetcher.add(volume_, entry * planes * rows + row, rows, planes, p_.sharing);
  }

  void run_site(int64_t entry, int64_t site, int worker) const {
    constexpr int kSpan = kTileVectors * kLane;
    A *keys = keys_.part(worker), *queries = queries_.part(worker);
    const int64_t depth = p_.depth(), chunks = ceil_div(p_.sharing, kSpan);
    Prefetcher prefetcher;
    plan_prefetch(prefetcher, entry, site + 1);
    prefetcher.pace(p_.groups * chunks * ceil_div(p_.taps, kTileKeys) *
                    ceil_div(depth, kChannelsPerPrefetch));
    for (int64_t first = 0; first < p_.taps; first += kRunKeys) {
      const int64_t count = least(kRunKeys, p_.taps - first);
      make_keys(entry, site, first, count, keys);
      for (int64_t step = 0; step < p_.groups * chunks; ++step) {
        const int64_t group = step / chunks, done = step % chunks * kSpan;
        const int64_t row = site * p_.sharing + done, width = least(kSpan, p_.sharing - done);
        read_queries(entry, row, width, group * depth, depth, true, queries, kSpan);
        const int64_t vectors = ceil_div(width, kLane);
        const auto multiply =
            p_.squared ? tile_multiplier<true, A>(vectors) : tile_multiplier<false, A>(vectors);
        T* to = volume_ + ((entry * p_.groups + group) * p_.taps + first) * p_.rows() + row;
        for (int64_t key = 0; key < count; key += kTileKeys) {
          Vec<A> products[kTileKeys * kTileVectors];
          multiply(keys + key * key_stride_ + group * depth, key_stride_,
                   reinterpret_cast<const Vec<A>*>(queries), depth, products, prefetcher);
          for (int64_t n = 0; n < least(kTileKeys, count - key); ++n, to += p_.rows()) {
            for (int64_t v = 0; v < vectors; ++v) {
              store(to + v * kLane, products[n * kTileVectors + v] * static_cast<A>(p_.scale),
                    width - v * kLane);
            }
          }
        }
      }
    }
  }

  const Local& p_;
  T* const volume_;
  const bool many_, by_points_;
  const int64_t room_, key_stride_;
  const Scratch<T> zeros_;
  const Scratch<const void*> points_;
  const Scratch<A> sums_, keys_, queries_, outputs_;
};

}  // namespace

void local(const Local& p, void* volume) {
  visit_float(p.dtype, [&](auto type) {
    using T = decltype(type);
    const int workers = thread_count();
    const Forward<T> forward(p, static_cast<T*>(volume), workers);
    // Runs of neighbouring tasks share points, and lines of the volume.
    const int64_t parts = forward.parts(), tasks = p.batch * parts;
    const int64_t run = bounded(tasks / (4 * workers), 1, 64);
    parallel_tasks(ceil_div(tasks, run), workers, [&](int64_t number, int worker) {
      for (int64_t task = number * run; task < least(tasks, (number + 1) * run); ++task) {
        forward.run(task / parts, task % parts, worker);
      }
    });
  });
}

void swap_axes(DType dtype, int64_t batch, int64_t rows, int64_t columns, const void* from,
               void* to) {
  visit_float(dtype, [&](auto type) {
    using T = decltype(type);
    // Tiles whose lines, on both sides, are still in the cache when their other parts are wanted.
    const int64_t height = rows > columns ? 64 : 16, width = rows > columns ? 64 : 256;
    const int64_t down = ceil_div(rows, height), across = ceil_div(columns, width);
    parallel_for(batch * down * across, 16, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        TaskNumber number{task};
        int64_t row, column;
        if (rows > columns) {
          column = number.take(across) * width, row = number.take(down) * height;
        } else {
          row = number.take(down) * height, column = number.take(across) * width;
        }
        const int64_t image = number.rest * rows * columns;
        transpose(static_cast<const T*>(from) + image + row * columns + column, columns,
                  least(height, rows - row), least(width, columns - column),
                  static_cast<T*>(to) + image + column * rows + row, rows);
      }
    });
  });
}

}  // namespace mylib::correlation
