// The 1-D pyramid lookup on the CPU, from stored dot products.
//
// A pixel's window lies together in memory. A vector's worth of windows is transposed in registers,
// so that lanes run along the pixels, as the outputs do.
#include "common/parallel.h"
#include "common/transpose.h"
#include "correlation/pyramid/pyramid.h"

namespace mylib::correlation {
namespace {

// The windows of so many pixels are fetched at once, since each misses the caches.
constexpr int kRun = 64;

// `rows` has `width` products for each of `count` pixels. Outputs lie `plane` apart.
template <class A>
MYLIB_NOINLINE void look_up_run(const A* rows, int64_t width, const A* coords, int count,
                                int64_t level, int radius, A scale, A* outputs, int64_t plane) {
  using V = Vec<A>;
  constexpr int kCount = kLanes<A>;
  const int taps = 2 * radius + 2;
  const A* windows[kRun];
  A firsts[kRun], fractions[kRun];
  for (int n = 0; n < round_up(count, kCount); ++n) {
    const int pixel = n < count ? n : 0;
    const Span<A> x(coords[pixel], level, width, radius);
    windows[n] = rows + pixel * width + x.first;
    firsts[n] = static_cast<A>(x.first), fractions[n] = x.fraction;
    __builtin_prefetch(windows[n]), __builtin_prefetch(windows[n] + taps - 1);
  }
  for (int n = 0; n < count; n += kCount) {
    const V fraction = load(fractions + n);
    V place = load(firsts + n), before{};
    for (int done = 0; done < taps; done += kCount) {
      V block[kCount];
      MYLIB_UNROLL
      for (int lane = 0; lane < kCount; ++lane) block[lane] = load(windows[n + lane] + done);
      transpose_vectors<A>(block);
      MYLIB_UNROLL
      for (int k = 0; k < kCount; ++k, place += 1) {
        if (done + k == taps) break;
        const V tap = ((place >= 0) & (place < static_cast<A>(width))) ? block[k] : V{};
        if (done + k > 0) {
          store(outputs + (done + k - 1) * plane + n, between(before, tap, fraction) * scale,
                count - n);
        }
        before = tap;
      }
    }
  }
}

template <class A>
void run_stored(const Lookup& p, const A* stored, const A* coords, A* volume) {
  const int64_t pixels = p.pixels(), runs = ceil_div(pixels, kRun);
  parallel_for(p.batch * runs, 16, [&](int64_t begin, int64_t end) {
    const A* level = stored + kStoredMargin;
    for (int64_t index = 0, width = p.width; index < p.levels; ++index, width /= 2) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t image = task / runs, first = task % runs * kRun;
        look_up_run(level + (image * pixels + first) * width, width,
                    coords + image * 2 * pixels + first,
                    static_cast<int>(least(kRun, pixels - first)), index,
                    static_cast<int>(p.radius), p.scale<A>(),
                    volume + (image * p.levels + index) * p.outputs() * pixels + first, pixels);
      }
      level += p.batch * pixels * width;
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
