// Box sums on CUDA. A thread gathers one result; neighbours share their taps through the cache.
// Unlike the products, this has no channel loop, so it is a small part of a call.
#include "common/launch.cuh"
#include "correlation/sampler/sampler.h"

namespace mylib::correlation {
namespace {

constexpr int kThreads = 256;

// Calls `visit(n)` for each point n of sum `at`, or going backward each sum n of point `at`.
template <bool kBackward, class Visit>
__device__ __forceinline__ void for_each_tap(const BoxAxis& axis, int at, Visit visit) {
  const int taps = static_cast<int>(axis.taps), stride = static_cast<int>(axis.stride);
  if constexpr (kBackward) {
    int64_t reach = at - axis.first;
    for (int tap = 0; tap < taps && reach >= 0; ++tap, reach -= axis.dilation) {
      const unsigned sum = stride == 1 ? reach : static_cast<unsigned>(reach) / stride;
      if (sum * stride == reach && sum < axis.sums) visit(sum);
    }
  } else {
    int64_t point = axis.first + at * axis.stride;
    for (int tap = 0; tap < taps && point < axis.points; ++tap, point += axis.dilation) {
      if (point >= 0) visit(point);
    }
  }
}

template <class A, bool kBackward>
__global__ void __launch_bounds__(kThreads)
    box_sum_kernel(const Box box, int64_t count, const A* __restrict__ from, A* __restrict__ to) {
  const int64_t from_width = kBackward ? box.x.sums : box.x.points;
  const int64_t from_height = kBackward ? box.y.sums : box.y.points;
  MYLIB_FOR_EACH_INDEX(index, count) {
    TaskNumber number{index};
    const int x = static_cast<int>(number.take(kBackward ? box.x.points : box.x.sums));
    const int y = static_cast<int>(number.take(kBackward ? box.y.points : box.y.sums));
    const A* plane = from + number.rest * from_height * from_width;
    A sum = 0;
    for_each_tap<kBackward>(box.y, y, [&](int64_t row) {
      const A* line = plane + row * from_width;
      for_each_tap<kBackward>(box.x, x, [&](int64_t column) { sum += line[column]; });
    });
    to[index] = sum;
  }
}

template <class A, bool kBackward>
void run(const Box& box, const void* from, void* to) {
  const int64_t count =
      box.planes * (kBackward ? box.y.points * box.x.points : box.y.sums * box.x.sums);
  launch(box_sum_kernel<A, kBackward>, ceil_div(count, kThreads), kThreads, 0, box, count,
         static_cast<const A*>(from), static_cast<A*>(to));
}

}  // namespace

void box_sum(const Box& box, const void* points, void* sums) {
  (box.is_double ? run<double, false> : run<float, false>)(box, points, sums);
}

void box_sum_backward(const Box& box, const void* grad_sums, void* grad_points) {
  (box.is_double ? run<double, true> : run<float, true>)(box, grad_sums, grad_points);
}

}  // namespace mylib::correlation
