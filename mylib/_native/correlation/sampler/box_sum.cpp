// Box sums on the CPU, a row at a time: down into a line that stays in cache, then along it. A
// k x k box so costs 2k additions a point. Taps are added and never subtracted, which keeps one
// infinity from spreading along a running sum.
#include "common/parallel.h"
#include "common/simd.h"
#include "correlation/sampler/sampler.h"

namespace mylib::correlation {
namespace {

// One direction of a box along one axis.
struct Pass {
  BoxAxis axis;
  bool backward;

  int64_t sources() const { return backward ? axis.sums : axis.points; }
  int64_t results() const { return backward ? axis.points : axis.sums; }

  // Lists the sources of one result, and returns how many there are.
  int64_t list(int64_t result, int64_t* sources) const {
    const int64_t start = backward ? axis.first - result : axis.first + result * axis.stride;
    const Range taps =
        backward ? steps_within(start, axis.dilation, axis.taps, -(axis.sums - 1) * axis.stride, 1)
                 : steps_within(start, axis.dilation, axis.taps, 0, axis.points);
    int64_t count = 0;
    for (int64_t tap = taps.begin; tap < taps.end; ++tap) {
      const int64_t at = start + tap * axis.dilation;
      if (!backward) {
        sources[count++] = at;
      } else if (at % axis.stride == 0) {
        sources[count++] = -at / axis.stride;
      }
    }
    return count;
  }
};

// With stride 1, both directions are sums of shifted lines. `line` has a vector of zeros each side.
template <class A>
void add_shifted(const Pass& pass, const Range* taps, int64_t first, const A* line, A* to) {
  const int64_t count = pass.results(), dilation = pass.axis.dilation;
  for (int64_t n = 0; n < count; n += kLanes<A>, ++taps) {
    Vec<A> sum{};
    for (int64_t tap = taps->begin; tap < taps->end; ++tap) {
      sum += load(line + (n + first + tap * dilation));
    }
    store(to + n, sum, count - n);
  }
}

// Strided windows are few: a stride of s leaves a line 1 / s as many sums, in 1 / s as many lines.
template <class A>
void add_strided(const Pass& pass, const Range* taps, const A* line, A* to) {
  const BoxAxis axis = pass.axis;
  if (pass.backward) memset(to, 0, axis.points * sizeof(A));
  for (int64_t n = 0; n < axis.sums; ++n, ++taps) {
    const int64_t start = axis.first + n * axis.stride;
    A sum = 0;
    for (int64_t tap = taps->begin; tap < taps->end; ++tap) {
      const int64_t point = start + tap * axis.dilation;
      pass.backward ? to[point] += line[n] : sum += line[point];
    }
    if (!pass.backward) to[n] = sum;
  }
}

template <class A>
void run(const Box& box, bool backward, const void* source, void* result) {
  constexpr int V = kLanes<A>;
  const Pass y{box.y, backward}, x{box.x, backward};
  const int64_t width = x.sources(), lines = box.planes * y.results();

  // The taps that reach into the line, for each vector of results or, with a stride, each sum.
  const bool shifted = box.x.stride == 1;
  const int64_t first =
      shifted && backward ? -box.x.first - (box.x.taps - 1) * box.x.dilation : box.x.first;
  const int64_t groups = shifted ? ceil_div(x.results(), V) : box.x.sums;
  const Scratch<Range> taps(groups);
  for (int64_t n = 0; n < groups; ++n) {
    taps.part()[n] = steps_within(first + n * (shifted ? V : box.x.stride), box.x.dilation,
                                  box.x.taps, shifted ? 1 - V : 0, shifted ? width : box.x.points);
  }

  const int workers =
      static_cast<int>(bounded(lines * width >> 14, 1, least(lines, thread_count())));
  const Scratch<A> scratch(round_up(width, V) + 2 * V, workers);
  const Scratch<int64_t> listed(y.sources(), workers);
  parallel_tasks(workers, workers, [&](int64_t share, int worker) {
    A* const line = scratch.part(worker) + V;
    int64_t* const rows = listed.part(worker);
    store(line - V, Vec<A>{});
    store(line + round_up(width, V), Vec<A>{});
    for (int64_t n = lines * share / workers; n < lines * (share + 1) / workers; ++n) {
      const A* plane = static_cast<const A*>(source) + n / y.results() * y.sources() * width;
      const int64_t count = y.list(n % y.results(), rows);
      for (int64_t column = 0; column < width; column += V) {
        Vec<A> sum{};
        for (int64_t r = 0; r < count; ++r)
          sum += load(plane + rows[r] * width + column, width - column);
        store(line + column, sum);
      }
      A* to = static_cast<A*>(result) + n * x.results();
      shifted ? add_shifted(x, taps.part(), first, line, to)
              : add_strided(x, taps.part(), line, to);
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
