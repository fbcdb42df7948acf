// The norms on CUDA. A team of threads takes a part of one cell, so it holds that cell's
// coefficients in registers. Where a channel lies in long runs the team is a warp, which reads
// along them. Otherwise it is one thread, and its neighbours take the next channels. Either way a
// warp reads adjacent memory, with several loads in flight, and no sum needs an atomic.
#include "activations/norm.h"
#include "common/launch.cuh"

namespace mylib::activations {
namespace {

constexpr int kThreads = 256, kPerThread = 32, kInFlight = 4;

struct Cut {
  int team;
  int64_t parts;  // Of a cell.

  explicit Cut(const NormShape& s)
      : team(s.inner >= kWarp ? kWarp : 1), parts(ceil_div(s.outer * s.inner, team * kPerThread)) {}

  MYLIB_INLINE int64_t threads(const NormShape& s) const { return s.cells() * parts * team; }
};

// The workspace: each part's sums as (cells, parts), each cell's, and each set's Correction.
__device__ Sums* partials_of(const Norm& n) { return reinterpret_cast<Sums*>(n.workspace); }
__device__ Sums* cells_of(const Norm& n, const Cut& cut) {
  return partials_of(n) + n.shape.cells() * cut.parts;
}
__device__ Sums* sets_of(const Norm& n, const Cut& cut) {
  return cells_of(n, cut) + n.shape.cells();
}

// The elements that one thread takes.
struct Walk {
  int64_t sample, channel, set, partial, at, position;
  int count;

  __device__ Walk(const NormShape& s, const Cut& cut, int64_t thread) {
    TaskNumber task{thread};
    const int64_t lane = task.take(cut.team);
    channel = task.take(s.channels);
    const int64_t part = task.take(cut.parts), first = part * cut.team * kPerThread + lane;
    sample = task.rest;
    set = sample * s.groups + channel / s.cells_per_set();
    partial = (sample * s.channels + channel) * cut.parts + part;
    position = first % s.inner;
    at = s.start_of(sample, channel) + first / s.inner * s.stride() + position;
    count = bounded(ceil_div(s.outer * s.inner - first, cut.team), 0, kPerThread);
  }

  // Calls `body(offset, x, other)` for each element. `other` may be null.
  template <class T, class Body>
  __device__ __forceinline__ void run(const NormShape& s, const Cut& cut, const T* x,
                                      const T* other, Body body) {
    constexpr int kAhead = sizeof(T) == 8 ? 1 : kInFlight;
    MYLIB_NO_UNROLL
    for (int done = 0; done < count; done += kAhead) {
      int64_t offsets[kAhead];
      T xs[kAhead] = {}, others[kAhead] = {};
      MYLIB_UNROLL
      for (int k = 0; k < kAhead; ++k) {
        offsets[k] = at;
        if (done + k < count) xs[k] = x[at];
        if (done + k < count && other) others[k] = other[at];
        at += cut.team, position += cut.team;
        if (position >= s.inner) position -= s.inner, at += s.stride() - s.inner;
      }
      MYLIB_UNROLL
      for (int k = 0; k < kAhead; ++k) {
        if (done + k < count) body(offsets[k], widen(xs[k]), widen(others[k]));
      }
    }
  }
};

template <class A>
struct Affine {
  A mean, scale, shift;

  __device__ Affine(const Norm& n, const Walk& walk)
      : mean(static_cast<const A*>(n.mean)[walk.set]),
        scale(weight_of<A>(n, walk.channel) * inverse_deviation<A>(n, walk.set)),
        shift(bias_of<A>(n, walk.channel)) {}
};

// Every thread takes the same branch, which costs less than a kernel for each activation would.
template <bool kSlope, class A>
__device__ __forceinline__ A curve(int64_t kind, A z) {
  visit_norm_kind(kind, [&](auto which) {
    z = kSlope ? decltype(which)::slope(z) : decltype(which)::value(z);
  });
  return z;
}

__device__ __forceinline__ Sums across_warp(Sums sums) {
  return {warp_sum(sums.first), warp_sum(sums.second)};
}

__device__ __forceinline__ void store_partial(const Norm& n, const Cut& cut, const Walk& walk,
                                              Sums sums) {
  if (cut.team == kWarp) sums = across_warp(sums);
  if (threadIdx.x % cut.team == 0) partials_of(n)[walk.partial] = sums;
}

// The whole warp must call it.
__device__ __forceinline__ Sums total_of(const Sums* partials, int64_t count) {
  Sums sums{};
  for (int64_t part = threadIdx.x % kWarp; part < count; part += kWarp) sums += partials[part];
  return across_warp(sums);
}

// A thread sums about its own first element, which bounds how much can cancel.
template <class T>
__global__ void __launch_bounds__(kThreads) norm_moments_kernel(const Norm n, const Cut cut) {
  using A = Acc<T>;
  const T* x = static_cast<const T*>(n.x);
  MYLIB_FOR_EACH_INDEX(thread, cut.threads(n.shape)) {
    Walk walk(n.shape, cut, thread);
    const double origin = origin_of<T>(n, walk.sample, walk.set - walk.sample * n.shape.groups);
    const A pivot = walk.count ? widen(x[walk.at]) : 0;
    A first = 0, second = 0;
    walk.run<T>(n.shape, cut, x, nullptr, [&](int64_t, A value, A) {
      first += value - pivot, second = mul_add(value - pivot, value - pivot, second);
    });
    store_partial(n, cut, walk, Sums{first, second}.moved(pivot - origin, walk.count));
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) norm_statistics_kernel(const Norm n, const Cut cut) {
  MYLIB_FOR_EACH_INDEX(thread, n.shape.sets() * kWarp) {
    const int64_t set = thread / kWarp, count = n.shape.cells_per_set() * cut.parts;
    const Sums sums = total_of(partials_of(n) + set * count, count);
    const double origin = origin_of<T>(n, set / n.shape.groups, set % n.shape.groups);
    if (thread % kWarp == 0) store_statistics<Acc<T>>(n, set, origin, sums);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) norm_output_kernel(const Norm n, const Cut cut) {
  using A = Acc<T>;
  MYLIB_FOR_EACH_INDEX(thread, cut.threads(n.shape)) {
    Walk walk(n.shape, cut, thread);
    const Affine<A> c(n, walk);
    walk.run<T>(n.shape, cut, static_cast<const T*>(n.x), nullptr, [&](int64_t at, A x, A) {
      const A z = mul_add(x - c.mean, c.scale, c.shift);
      static_cast<T*>(n.result)[at] = narrow<T>(curve<false>(n.kind, z));
    });
  }
}

// Backward's two passes. Computing the slope in both is cheaper here than storing dz between them.
// With fixed statistics, the first does everything.
template <class T>
__global__ void __launch_bounds__(kThreads)
    norm_gradient_kernel(const Norm n, const Cut cut, const T* grad, bool reduces) {
  using A = Acc<T>;
  const bool writes = n.fixed || !reduces;
  MYLIB_FOR_EACH_INDEX(thread, cut.threads(n.shape)) {
    Walk walk(n.shape, cut, thread);
    const Affine<A> c(n, walk);
    const Sums both = reduces ? Sums{} : sets_of(n, cut)[walk.set];
    const A linear = static_cast<A>(both.first), constant = static_cast<A>(both.second);
    A first = 0, second = 0;
    walk.run<T>(n.shape, cut, static_cast<const T*>(n.x), grad, [&](int64_t at, A x, A dy) {
      const A d = x - c.mean, dz = dy * curve<true>(n.kind, mul_add(d, c.scale, c.shift));
      first += dz, second = mul_add(dz, d, second);
      const A rest = n.fixed ? 0 : mul_add(d, linear, constant);
      if (writes) static_cast<T*>(n.result)[at] = narrow<T>(mul_add(dz, c.scale, rest));
    });
    if (reduces) store_partial(n, cut, walk, {first, second});
  }
}

template <class A>
__global__ void __launch_bounds__(kThreads) norm_corrections_kernel(const Norm n, const Cut cut) {
  MYLIB_FOR_EACH_INDEX(thread, n.shape.sets() * kWarp) {
    const int64_t set = thread / kWarp, count = n.shape.cells_per_set();
    const double inverse = inverse_deviation<A>(n, set);
    Sums weighted{};
    for (int64_t k = 0, cell = set * count; k < count; ++k, ++cell) {
      const Sums sums = total_of(partials_of(n) + cell * cut.parts, cut.parts);
      const double weight = weight_of<A>(n, set % n.shape.groups * count + k);
      if (thread % kWarp == 0) cells_of(n, cut)[cell] = {sums.first, sums.second * inverse};
      weighted += {sums.first * weight, sums.second * weight};
    }
    const auto correction = Correction<A>::of(n, inverse, weighted);
    if (thread % kWarp == 0) sets_of(n, cut)[set] = {correction.linear, correction.constant};
  }
}

template <class A>
__global__ void __launch_bounds__(kThreads)
    norm_channel_gradients_kernel(const Norm n, const Cut cut, const NormGradients gradients) {
  MYLIB_FOR_EACH_INDEX(channel, n.shape.channels) {
    store_channel_gradients<A>(n.shape, gradients, cells_of(n, cut), channel);
  }
}

template <class... Parameters, class... Arguments>
void launch_threads(void (*kernel)(Parameters...), int64_t threads, Arguments... arguments) {
  launch(kernel, ceil_div(threads, kThreads), kThreads, 0, arguments...);
}

}  // namespace

int64_t norm_workspace(const NormShape& s) {
  return 2 * (s.cells() * (Cut(s).parts + 1) + s.sets());
}

void norm_forward(const Norm& n) {
  const Cut cut(n.shape);
  visit_float(n.dtype, [&](auto type) {
    using T = decltype(type);
    if (!n.fixed) {
      launch_threads(norm_moments_kernel<T>, cut.threads(n.shape), n, cut);
      launch_threads(norm_statistics_kernel<T>, n.shape.sets() * kWarp, n, cut);
    }
    launch_threads(norm_output_kernel<T>, cut.threads(n.shape), n, cut);
  });
}

void norm_backward(const Norm& n, const NormGradients& gradients) {
  const Cut cut(n.shape);
  visit_float(n.dtype, [&](auto type) {
    using T = decltype(type);
    const T* grad = static_cast<const T*>(gradients.output);
    launch_threads(norm_gradient_kernel<T>, cut.threads(n.shape), n, cut, grad, true);
    launch_threads(norm_corrections_kernel<Acc<T>>, n.shape.sets() * kWarp, n, cut);
    launch_threads(norm_channel_gradients_kernel<Acc<T>>, n.shape.channels, n, cut, gradients);
    if (!n.fixed)
      launch_threads(norm_gradient_kernel<T>, cut.threads(n.shape), n, cut, grad, false);
  });
}

}  // namespace mylib::activations
