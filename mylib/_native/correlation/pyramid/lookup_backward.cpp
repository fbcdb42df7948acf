// Both feature gradients of the pyramid lookup on the CPU, in one pass with lanes along the
// channels. Threads share out the channels, so that no two add to one point and the order of
// additions is fixed. Neighbouring pixels find each other's points in the level 1 cache.
#include "common/parallel.h"
#include "correlation/pyramid/pixel_tile.h"

namespace mylib::correlation {
namespace {

// Adds one block of one pixel's window to both gradients.
template <class A>
MYLIB_INLINE void add_window(const PixelTile<A>& tile, int lane, const Sixteen<A>* weights,
                             int columns, const Sixteen<A>& own, const Sixteen<A>* points,
                             Sixteen<A>& grad_own, Sixteen<A>* grad_points) {
  using V = Vec<A>;
  constexpr int kParts = Sixteen<A>::kParts;
  const auto taps = tile.inside[lane];
  const int64_t count = taps.columns.size(), width = tile.level.width;
  if (count == 0) return;
  V feature[kParts], total[kParts];
  MYLIB_UNROLL
  for (int n = 0; n < kParts; ++n) feature[n] = own.part(n), total[n] = grad_own.part(n);
  int64_t point = tile.point(taps, taps.rows.begin);
  weights += taps.rows.begin * columns + taps.columns.begin;
  for (int64_t rows = taps.rows.size(); rows > 0; --rows, point += width, weights += columns) {
    const Sixteen<A>* from = points + point;
    Sixteen<A>* to = grad_points + point;
    V sum[kParts] = {};  // Apart for each row, so that rows overlap in the pipeline.
    for (int64_t j = 0; j < count; ++j) {
      const V factor = splat<V>(weights[j].at[lane]);
      MYLIB_UNROLL
      for (int n = 0; n < kParts; ++n) {
        sum[n] = mul_add(factor, from[j].part(n), sum[n]);
        to[j].set(n, mul_add(factor, feature[n], to[j].part(n)));
      }
    }
    MYLIB_UNROLL
    for (int n = 0; n < kParts; ++n) total[n] += sum[n];
  }
  MYLIB_UNROLL
  for (int n = 0; n < kParts; ++n) grad_own.set(n, total[n]);
}

template <class A>
void run_backward(const Lookup& p, const A* grad, const A* first, const Sixteen<A>* pyramid,
                  const A* coords, A* grad_first, Sixteen<A>* grad_pyramid) {
  using V = Vec<A>;
  const int64_t shares = parts_to_balance(p.batch, thread_count(), p.blocks());
  const int workers = static_cast<int>(least(p.batch * shares, thread_count()));
  const int64_t room = ceil_div(p.blocks(), shares) * kBlock, points = p.points();
  const Scratch<Sixteen<A>> scratch(3 * room + 2 * p.taps(), workers);
  parallel_tasks(p.batch * shares, workers, [&](int64_t task, int worker) {
    const int64_t image = task / shares, block0 = p.blocks() * (task % shares) / shares;
    const int64_t blocks = p.blocks() * (task % shares + 1) / shares - block0;
    const int64_t channels = least(blocks * kBlock, p.channels - block0 * kBlock);
    const int64_t planes = (image * p.channels + block0 * kBlock) * p.pixels();
    const int64_t first_point = (image * p.blocks() + block0) * points;
    Sixteen<A>*by_channel = scratch.part(worker), *by_pixel = by_channel + room;
    Sixteen<A>*sums = by_pixel + room, *grads = sums + room, *weights = grads + p.taps();
    const int columns = p.window_columns(), side_y = p.outputs() / p.side();
    memset(grad_pyramid + first_point, 0, blocks * points * sizeof(*grad_pyramid));
    for (int64_t top = 0; top < p.height; top += PixelTile<A>::rows(p)) {
      for (int64_t left = 0; left < p.width; left += PixelTile<A>::columns(p)) {
        PixelTile<A> tile(p, top, left);
        memset(by_channel + channels, 0, (blocks * kBlock - channels) * sizeof(*sums));
        memset(sums, 0, blocks * kBlock * sizeof(*sums));
        tile.read(first + planes, channels, by_channel);
        transpose_blocks(by_channel, blocks, by_pixel);
        for (int64_t index = 0; index < p.levels; ++index) {
          tile.place(coords + image * 2 * p.pixels(), index);
          tile.read(grad + (image * p.levels + index) * p.outputs() * p.pixels(), p.outputs(),
                    grads);
          for (int part = 0; part < Sixteen<A>::kParts; ++part) {
            const V fx = tile.fx.part(part), fy = tile.fy.part(part),
                    scale = splat<V>(p.scale<A>());
            auto output = [&](int ix, int iy) { return grads[ix * side_y + iy].part(part); };
            for (int row = 0, n = 0; row < p.window_rows(); ++row) {
              for (int column = 0; column < columns; ++column, ++n) {
                weights[n].set(part, tap_gradient(p, row, column, fx, fy, output) * scale);
              }
            }
          }
          for (int64_t n = 0; n < blocks * kBlock; ++n) {
            const int64_t at = first_point + n / kBlock * points;
            add_window(tile, n % kBlock, weights, columns, by_pixel[n], pyramid + at, sums[n],
                       grad_pyramid + at);
          }
        }
        transpose_blocks(sums, blocks, by_channel);
        tile.write(by_channel, channels, grad_first + planes);
      }
    }
  });
}

}  // namespace

void lookup_backward(const Lookup& p, const void* grad, const void* first, const void* pyramid,
                     const void* coords, void* grad_first, void* grad_pyramid) {
  visit_wide(p.dtype, [&](auto type) {
    using A = decltype(type);
    run_backward(p, static_cast<const A*>(grad), static_cast<const A*>(first),
                 static_cast<const Sixteen<A>*>(pyramid), static_cast<const A*>(coords),
                 static_cast<A*>(grad_first), static_cast<Sixteen<A>*>(grad_pyramid));
  });
}

}  // namespace mylib::correlation
