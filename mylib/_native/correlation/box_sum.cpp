// Box sums on the CPU, one axis at a time, so that a k x k box costs 2k additions a point. Taps are
// added and never subtracted, which keeps one infinity from spreading along a running sum.
#include "common/parallel.h"
#include "common/simd.h"
#include "correlation/sampler.h"

namespace mylib::correlation {
namespace {

template <class A>
MYLIB_INLINE void add_every(A* to, int64_t to_step, const A* from, int64_t from_step,
                            int64_t count) {
  if (to_step == 1 && from_step == 1) {
    for (int64_t n = 0; n < count; n += kLanes<A>) {
      store(to + n, load(to + n, count - n) + load(from + n, count - n), count - n);
    }
  } else {
    for (int64_t n = 0; n < count; ++n) to[n * to_step] += from[n * from_step];
  }
}

// Adds, between `lines` lines of sums and of points, every pair that `axis` joins. Neighbours along
// the axis lie `run` elements apart, and those runs are added whole.
template <class A>
MYLIB_NOINLINE void add_taps(const BoxAxis& axis, int64_t lines, int64_t run, bool backward,
                             const A* from, A* to) {
  memset(to, 0, lines * run * (backward ? axis.points : axis.sums) * sizeof(A));
  const Range taps = steps_within(axis.first, axis.dilation, axis.taps,
                                  -(axis.sums - 1) * axis.stride, axis.points);
  for (int64_t tap = taps.begin; tap < taps.end; ++tap) {
    const int64_t start = axis.first + tap * axis.dilation;
    const Range sums = steps_within(start, axis.stride, axis.sums, 0, axis.points);
    if (sums.size() == 0) continue;
    const int64_t to_step = backward ? axis.stride : 1, from_step = backward ? 1 : axis.stride;
    for (int64_t line = 0; line < lines; ++line) {
      const int64_t sum = (line * axis.sums + sums.begin) * run;
      const int64_t point = (line * axis.points + start + sums.begin * axis.stride) * run;
      A* target = to + (backward ? point : sum);
      const A* source = from + (backward ? sum : point);
      if (run == 1 || axis.stride == 1) {
        add_every(target, to_step, source, from_step, sums.size() * run);
      } else {
        for (int64_t n = 0; n < sums.size(); ++n) {
          add_every(target + n * to_step * run, 1, source + n * from_step * run, 1, run);
        }
      }
    }
  }
}

template <class A>
void run(const Box& box, bool backward, const void* source, void* result) {
  const int64_t points = box.y.points * box.x.points, sums = box.y.sums * box.x.sums;
  const int workers = static_cast<int>(bounded(box.planes * points >> 14, 1, thread_count()));
  const int64_t shares = least(workers, box.planes);
  const Scratch<A> scratch(box.y.sums * box.x.points, shares);
  parallel_tasks(shares, workers, [&](int64_t share, int worker) {
    A* middle = scratch.part(worker);
    for (int64_t n = box.planes * share / shares; n < box.planes * (share + 1) / shares; ++n) {
      const A* from = static_cast<const A*>(source) + n * (backward ? sums : points);
      A* to = static_cast<A*>(result) + n * (backward ? points : sums);
      if (backward) {
        add_taps(box.x, box.y.sums, 1, true, from, middle);
        add_taps<A>(box.y, 1, box.x.points, true, middle, to);
      } else {
        add_taps(box.y, 1, box.x.points, false, from, middle);
        add_taps<A>(box.x, box.y.sums, 1, false, middle, to);
      }
    }
  });
}

}  // namespace

void box_sum(const Box& box, const void* points, void* sums) {
  (box.is_double ? run<double> : run<float>)(box, false, points, sums);
}

void box_sum_backward(const Box& box, const void* grad_sums, void* grad_points) {
  (box.is_double ? run<double> : run<float>)(box, true, grad_sums, grad_points);
}

}  // namespace mylib::correlation
