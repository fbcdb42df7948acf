// The pyramid lookup on the CPU.
//
// It takes 16 neighbouring pixels at a time, one a lane. Where flow is smooth their windows nearly
// coincide, and the dot products over the box around them are a small matrix product: each value of
// the pyramid is broadcast once for all 16. Where the box is large, each pixel takes its own
// window, with lanes along the channels.
#include "common/parallel.h"
#include "common/prefetcher.h"
#include "correlation/pyramid/pixel_tile.h"

namespace mylib::correlation {
namespace {

// The points that one register tile spans.
template <class A>
constexpr int kTilePoints = most(1, least(16, (kRegisters - 4) / Sixteen<A>::kParts));

// Up to this many windows' worth of points, the box is cheaper than 16 separate windows.
constexpr int kLargestBox = 5;

template <class A, int kPoints>
void multiply_row(const Sixteen<A>* features, const Sixteen<A>* points, int64_t block_stride,
                  int64_t blocks, Sixteen<A>* dots, Prefetcher& prefetcher) {
  constexpr int kParts = Sixteen<A>::kParts;
  Vec<A> sums[kPoints * kParts];
  MYLIB_UNROLL
  for (int n = 0; n < kPoints * kParts; ++n) sums[n] = Vec<A>{};
  for (; blocks > 0; --blocks, points += block_stride) {
    prefetcher.issue();
    // Each block's points lie far from the last one's.
    MYLIB_UNROLL
    for (int j = 0; j < kPoints; ++j) __builtin_prefetch(points + block_stride + j);
    for (const A *value = points->at, *end = value + kBlock; value < end; ++value, ++features) {
      MYLIB_UNROLL
      for (int n = 0; n < kPoints * kParts; ++n) {
        sums[n] =
            mul_add(features->part(n % kParts), splat<Vec<A>>(value[n / kParts * kBlock]), sums[n]);
      }
    }
  }
  MYLIB_UNROLL
  for (int n = 0; n < kPoints * kParts; ++n) dots[n / kParts].set(n % kParts, sums[n]);
}

template <class A, int... kIndex>
auto row_multiplier(int64_t points, std::integer_sequence<int, kIndex...>) {
  static constexpr decltype(&multiply_row<A, 1>) kBySize[] = {multiply_row<A, kIndex + 1>...};
  return kBySize[points - 1];
}

// One thread's forward pass over tiles.
template <class A>
struct Forward {
  using V = Vec<A>;
  using Taps = typename PixelTile<A>::Taps;
  static constexpr int kParts = Sixteen<A>::kParts;

  static int64_t scratch_size(const Lookup& p) {
    return 2 * p.blocks() * kBlock + (kLargestBox + 2) * p.taps();
  }

  Forward(const Lookup& p, const Sixteen<A>* pyramid, Sixteen<A>* scratch)
      : p(p),
        pyramid(pyramid),
        by_channel(scratch),
        by_pixel(by_channel + p.blocks() * kBlock),
        dots(by_pixel + p.blocks() * kBlock),
        outputs(dots + p.taps()),
        box(outputs + p.taps()) {}

  const Lookup& p;
  const Sixteen<A>* pyramid;
  Sixteen<A>*by_channel, *by_pixel, *dots, *outputs, *box;
  bool transposed = false;
  Prefetcher prefetcher;

  void run(PixelTile<A>& tile, const A* first, const A* coords, const A* grad, A* result) {
    memset(by_channel + p.channels, 0, (p.blocks() * kBlock - p.channels) * sizeof(*by_channel));
    tile.read(first, p.channels, by_channel);
    transposed = false;
    Sixteen<A> slopes[2] = {};
    const int columns = p.window_columns(), side_y = p.outputs() / p.side();
    for (int64_t index = 0; index < p.levels; ++index) {
      tile.place(coords, index);
      multiply(tile);
      const int64_t planes = index * p.outputs() * p.pixels();
      if (grad) tile.read(grad + planes, p.outputs(), outputs);
      for (int part = 0; part < kParts; ++part) {
        const V fx = tile.fx.part(part), fy = tile.fy.part(part), scale = splat<V>(p.scale<A>());
        auto dot = [&](int row, int column) { return dots[row * columns + column].part(part); };
        V by_x{}, by_y{};
        for (int ix = 0, n = 0; ix < p.side(); ++ix) {
          for (int iy = 0; iy < side_y; ++iy, ++n) {
            if (grad) {
              add_slopes(p, ix, iy, fx, fy, dot, outputs[n].part(part), by_x, by_y);
            } else {
              outputs[n].set(part, interpolate(p, ix, iy, fx, fy, dot) * scale);
            }
          }
        }
        const V per_pixel = scale / A(1 << index);
        slopes[0].set(part, mul_add(by_x, per_pixel, slopes[0].part(part)));
        slopes[1].set(part, mul_add(by_y, per_pixel, slopes[1].part(part)));
      }
      if (!grad) tile.write(outputs, p.outputs(), result + planes);
    }
    if (grad) tile.write(slopes, 2, result);
  }

  // Fills `dots` with each lane's window.
  MYLIB_NOINLINE void multiply(const PixelTile<A>& tile) {
    memset(dots, 0, p.taps() * sizeof(*dots));
    Range rows{tile.level.height, 0}, columns{tile.level.width, 0};
    for (const Taps& taps : tile.inside) {
      if (taps.rows.size() == 0) continue;
      rows = {least(rows.begin, taps.top + taps.rows.begin),
              most(rows.end, taps.top + taps.rows.end)};
      columns = {least(columns.begin, taps.left + taps.columns.begin),
                 most(columns.end, taps.left + taps.columns.end)};
    }
    if (rows.size() <= 0) return;
    if (rows.size() * columns.size() > kLargestBox * p.taps()) return multiply_apart(tile);

    const int64_t width = columns.size(), groups = ceil_div(width, kTilePoints<A>);
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t begin = width * group / groups, end = width * (group + 1) / groups;
      const auto kernel =
          row_multiplier<A>(end - begin, std::make_integer_sequence<int, kTilePoints<A>>{});
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        kernel(by_channel,
               pyramid + tile.level.offset + row * tile.level.width + columns.begin + begin,
               p.points(), p.blocks(), box + (row - rows.begin) * width + begin, prefetcher);
      }
    }
    const int window_columns = p.window_columns();
    for (int lane = 0; lane < kBlock; ++lane) {
      const Taps taps = tile.inside[lane];
      for (int64_t row = taps.rows.begin; row < taps.rows.end; ++row) {
        const int64_t from = (taps.top + row - rows.begin) * width + taps.left - columns.begin;
        for (int64_t column = taps.columns.begin; column < taps.columns.end; ++column) {
          dots[row * window_columns + column].at[lane] = box[from + column].at[lane];
        }
      }
    }
  }

  MYLIB_NOINLINE void multiply_apart(const PixelTile<A>& tile) {
    constexpr int kAtOnce = 5;
    if (!transposed) transpose_blocks(by_channel, p.blocks(), by_pixel);
    transposed = true;
    const int64_t blocks = p.blocks(), stride = p.points();
    for (int lane = 0; lane < kBlock; ++lane) {
      const Taps taps = tile.inside[lane];
      for (int64_t row = taps.rows.begin; row < taps.rows.end; ++row) {
        for (int64_t done = 0; done < taps.columns.size(); done += kAtOnce) {
          const int64_t count = least(kAtOnce, taps.columns.size() - done);
          const Sixteen<A>* points = pyramid + tile.point(taps, row) + done;
          V sums[kAtOnce] = {};
          for (int64_t block = 0; block < blocks; ++block, points += stride) {
            for (int part = 0; part < kParts; ++part) {
              const V own = by_pixel[block * kBlock + lane].part(part);
              MYLIB_UNROLL
              for (int j = 0; j < kAtOnce; ++j) {
                sums[j] = mul_add(own, points[j < count ? j : 0].part(part), sums[j]);
              }
            }
          }
          Sixteen<A>* to = dots + row * p.window_columns() + taps.columns.begin + done;
          MYLIB_UNROLL
          for (int j = 0; j < kAtOnce; ++j) {
            if (j < count) to[j].at[lane] = sum_of_lanes<A>(sums[j]);
          }
        }
      }
    }
  }
};

template <class A>
void run_forward(const Lookup& p, const A* first, const A* pyramid, const A* coords, const A* grad,
                 A* result) {
  // A task is one cache line wide.
  const int rows = PixelTile<A>::rows(p), columns = PixelTile<A>::columns(p);
  const int64_t across = ceil_div(p.width, kBlock), down = ceil_div(p.height, rows);
  const int64_t tasks = p.batch * down * across, planes = p.levels * p.outputs();
  const int workers = static_cast<int>(least(tasks, thread_count()));
  const Scratch<Sixteen<A>> scratch(Forward<A>::scratch_size(p), workers);
  // Runs of neighbouring tasks share the points that they read.
  const int64_t run_length = bounded(tasks / (4 * workers), 1, across);
  parallel_tasks(ceil_div(tasks, run_length), workers, [&](int64_t run, int worker) {
    for (int64_t task = run * run_length; task < least(tasks, (run + 1) * run_length); ++task) {
      TaskNumber number{task};
      const int64_t left = number.take(across) * kBlock, top = number.take(down) * rows;
      const int64_t image = number.rest * p.pixels();
      const auto* blocks = reinterpret_cast<const Sixteen<A>*>(pyramid);
      Forward<A> forward(p, blocks + number.rest * p.blocks() * p.points(), scratch.part(worker));
      for (int row = 0; row < rows; ++row) {
        const int64_t next = (top + row) * p.width + left + kBlock;
        forward.prefetcher.add(first, image * p.channels + next, p.pixels(), p.channels, kBlock);
        forward.prefetcher.add(grad ? grad : result, image * planes + next, p.pixels(), planes,
                               kBlock);
      }
      forward.prefetcher.pace(kBlock / columns * p.levels * p.window_rows() * p.blocks());
      for (int64_t column = left; column < least(left + kBlock, p.width); column += columns) {
        PixelTile<A> tile(p, top, column);
        forward.run(tile, first + image * p.channels, coords + image * 2,
                    grad ? grad + image * planes : nullptr, result + image * (grad ? 2 : planes));
      }
    }
  });
}

}  // namespace

void lookup(const Lookup& p, const void* first, const void* pyramid, const void* coords,
            const void* grad, void* result) {
  visit_wide(p.dtype, [&](auto type) {
    using A = decltype(type);
    run_forward(p, static_cast<const A*>(first), static_cast<const A*>(pyramid),
                static_cast<const A*>(coords), static_cast<const A*>(grad),
                static_cast<A*>(result));
  });
}

}  // namespace mylib::correlation
