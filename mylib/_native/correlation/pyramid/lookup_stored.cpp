// The pyramid lookup on the CPU, from stored dot products.
//
// A row of a pixel's window lies together in memory, so it is blended with lanes along x. A tile of
// pixels then goes out through one transposition.
#include "common/parallel.h"
#include "common/transpose.h"
#include "correlation/pyramid/pyramid.h"

namespace mylib::correlation {
namespace {

constexpr int kTile = 16, kLongestRow = 2 * kLargestRadius + 2 + kTile;

// Blends one row of a window along x, with zeros outside the level.
template <class A>
MYLIB_INLINE void blend_row(const A* row, const Span<A>& x, Range inside, int side, A* to) {
  const A* from = row + (inside.size() > side ? x.first : 0);
  A edge[kLongestRow];
  if (inside.size() <= side) {
    for (int n = 0; n <= side; ++n)
      edge[n] = inside.begin <= n && n < inside.end ? row[x.first + n] : 0;
    from = edge;
  }
  for (int n = 0; n < side; n += kLanes<A>) {
    store(to + n, between(load(from + n, side - n), load(from + n + 1, side - n),
                          splat<Vec<A>>(x.fraction)));
  }
}

template <class A>
void run_stored(const Lookup& given, const A* stored, const A* coords, A* volume) {
  const int64_t tiles = ceil_div(given.pixels(), kTile), tasks = given.batch * tiles;
  const int64_t reach = given.reachable(given.points());
  const int padded = static_cast<int>(round_up(given.side(), kLanes<A>));
  const int64_t each_pixel = given.window_rows() * padded;
  const int workers = static_cast<int>(least(tasks, thread_count()));
  const Scratch<A> scratch(kTile * each_pixel, workers);
  const int64_t run = bounded(tasks / (4 * workers), 1, 32);
  parallel_tasks(ceil_div(tasks, run), workers, [&](int64_t number, int worker) {
    const Lookup p = given;  // A copy that stores cannot alias.
    const int side = p.side(), rows = p.window_rows();
    const Vec<A> scale = splat<Vec<A>>(p.scale<A>());
    for (int64_t task = number * run; task < least(tasks, (number + 1) * run); ++task) {
      const int64_t image = task / tiles, first = task % tiles * kTile;
      const int count = static_cast<int>(least(kTile, p.pixels() - first));
      const A* own = coords + image * 2 * p.pixels() + first;
      for (int64_t index = 0; index < p.levels; ++index) {
        const Level level = p.level(index);
        const int64_t height = p.planar ? level.height : 1;
        const A* maps = stored + (image * p.pixels() + first) * reach + p.reachable(level.offset);
        const auto spans = [&](int64_t lane) {
          struct {
            Span<A> x, y;
          } both{
              Span<A>(own[lane], index, level.width, p.radius),
              p.planar ? Span<A>(own[p.pixels() + lane], index, height, p.radius) : Span<A>(0, 0)};
          return both;
        };
        for (int lane = 0; lane < count; ++lane) {
          if (first + kTile + lane < p.pixels()) {  // Fetches for the next tile.
            const auto [x, y] = spans(kTile + lane);
            const Range inside = y.inside(rows, height);
            for (int64_t row = inside.begin; row < inside.end; ++row) {
              const A* start = maps + (kTile + lane) * reach + (y.first + row) * level.width;
              __builtin_prefetch(start + most(0, x.first), 0, 2);
              // A masked load waits for all of its vector's lines.
              __builtin_prefetch(start + most(0, x.first + padded), 0, 2);
            }
          }
          const auto [x, y] = spans(lane);
          const Range columns = x.inside(side + 1, level.width), inside = y.inside(rows, height);
          A* to = scratch.part(worker) + lane * each_pixel;
          for (int row = 0; row < rows; ++row) {
            const bool reads = inside.begin <= row && row < inside.end;
            const A* from = maps + lane * reach + (reads ? y.first + row : 0) * level.width;
            blend_row(from, x, reads ? columns : Range{0, 0}, side, to + row * padded);
          }
          for (int n = 0; n < (p.planar ? side : 1) * padded; n += kLanes<A>) {
            const Vec<A> top = load(to + n);
            store(to + n,
                  scale * (p.planar ? between(top, load(to + n + padded), splat<Vec<A>>(y.fraction))
                                    : top));
          }
        }
        A* to = volume + (image * p.levels + index) * p.outputs() * p.pixels() + first;
        const int64_t across = p.outputs() / side;
        for (int64_t row = 0; row < across; ++row) {
          transpose(scratch.part(worker) + row * padded, each_pixel, count, side,
                    to + row * p.pixels(), across * p.pixels());
        }
      }
    }
  });
}

}  // namespace

void stored_lookup(const Lookup& p, const void* stored, const void* coords, void* volume) {
  visit_wide(p.dtype, [&](auto type) {
    using A = decltype(type);
    run_stored(p, static_cast<const A*>(stored), static_cast<const A*>(coords),
               static_cast<A*>(volume));
  });
}

}  // namespace mylib::correlation
