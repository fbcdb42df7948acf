// Fake quantization on CUDA. Reductions take two launches and no atomics: the first leaves one
// partial result for each warp or column, and the second joins each channel's in a fixed order.
#include "common/elementwise.cuh"
#include "quantization/passes.h"

namespace mylib::quantization {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarp;

template <class A>
struct FakeQuantize {
  static constexpr int kOperands = kX | kWritesBit;

  QParams qparams;
  int64_t channel, left;  // Of the channel's run.
  Step<A> step;

  __device__ void seek(int64_t index) {
    TaskNumber number{index};
    const bool single = qparams.channels.count == 1;
    left = qparams.channels.inner - (single ? index : number.take(qparams.channels.inner));
    channel = single ? 0 : number.take(qparams.channels.count);
    step = step_of<A>(qparams, channel);
  }

  __device__ A operator()(A x, A, bool& passes) {
    if (left-- == 0) {
      channel = channel + 1 == qparams.channels.count ? 0 : channel + 1;
      step = step_of<A>(qparams, channel), left = qparams.channels.inner - 1;
    }
    const Quantized<A> quantized(x, step, A(qparams.low), A(qparams.high));
    passes = quantized.in_range;
    return quantized.steps * step.scale;
  }
};

template <class Reducer, class A>
__device__ __forceinline__ Two<A> join_lanes(Two<A> two) {
  MYLIB_UNROLL
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    two = Reducer::join(two, {__shfl_xor_sync(kWholeWarp, two.first, distance),
                              __shfl_xor_sync(kWholeWarp, two.second, distance)});
  }
  return two;
}

// Joins the elements begin, begin + stride, ... below `end` into `two`, loading four at a time.
template <class T, class Reducer>
__device__ __forceinline__ Two<Acc<T>> visit(const Reducer& reducer, const Elements& e,
                                             const Step<Acc<T>>& step, Two<Acc<T>> two,
                                             int64_t begin, int64_t end, int64_t stride) {
  constexpr int kAtOnce = 4;
  for (; begin < end; begin += kAtOnce * stride) {
    T x[kAtOnce] = {}, grad[kAtOnce] = {};
    MYLIB_UNROLL
    for (int n = 0; n < kAtOnce; ++n) {
      if (begin + n * stride >= end) continue;
      x[n] = static_cast<const T*>(e.x)[begin + n * stride];
      if constexpr (Reducer::kUsesQParams)
        grad[n] = static_cast<const T*>(e.grad)[begin + n * stride];
    }
    MYLIB_UNROLL
    for (int n = 0; n < kAtOnce; ++n) {
      if (begin + n * stride >= end) continue;
      Acc<T> result;
      two = Reducer::join(two, reducer.visit(widen(x[n]), widen(grad[n]), step, result));
      if constexpr (Reducer::kUsesQParams)
        static_cast<T*>(e.result)[begin + n * stride] = narrow<T>(result);
    }
  }
  return two;
}

template <class T, class Reducer>
__global__ void __launch_bounds__(kThreads)
    partials_kernel(const Reducer reducer, const Reduction plan, const QParams qparams,
                    const Elements e, Acc<T>* __restrict__ partials) {
  using A = Acc<T>;
  const Channels channels = plan.channels;
  const int threads_per_slot = plan.by_runs ? kWarp : 1;
  MYLIB_FOR_EACH_INDEX(index, plan.partials() * threads_per_slot) {
    const int64_t slot = plan.by_runs ? index / kWarp : index;
    TaskNumber number{slot};
    const int64_t column = number.take(plan.columns());
    const int64_t channel = plan.by_runs ? column : column / channels.inner % channels.count;
    const Step<A> step = Reducer::kUsesQParams ? step_of<A>(qparams, channel) : Step<A>{};
    Two<A> two = Reducer::template start<A>();
    if (plan.by_runs) {
      const int64_t first = number.take(plan.pieces) * plan.width;
      const int64_t count = least(plan.width, channels.inner - first);
      const int64_t last_row = least((number.rest + 1) * plan.rows, channels.outer);
      for (int64_t row = number.rest * plan.rows; row < last_row; ++row) {
        const int64_t at = row * channels.period() + channel * channels.inner + first;
        two = visit<T>(reducer, e, step, two, at + index % kWarp, at + count, kWarp);
      }
      two = join_lanes<Reducer>(two);
      if (index % kWarp != 0) continue;
    } else {
      const int64_t at = number.rest * plan.rows * plan.width;
      two = visit<T>(reducer, e, step, two, at + column,
                     least(at + plan.rows * plan.width, e.count), plan.width);
    }
    partials[slot] = two.first, partials[plan.partials() + slot] = two.second;
  }
}

// One warp for each channel. Asking for few blocks at once keeps ptxas from spilling to fit more.
template <class A, class Reducer>
__global__ void __launch_bounds__(kThreads, 2)
    totals_kernel(const Reduction plan, const A* __restrict__ partials, A* __restrict__ totals) {
  const int64_t per_channel = plan.per_channel();
  MYLIB_FOR_EACH_INDEX(index, plan.channels.count * kWarp) {
    const int64_t channel = index / kWarp;
    Two<A> total = Reducer::template start<A>();
    for (int64_t n = index % kWarp; n < per_channel; n += kWarp) {
      const A* partial = partials + plan.partial_of(channel, n);
      total = Reducer::join(total, {partial[0], partial[plan.partials()]});
    }
    total = join_lanes<Reducer>(total);
    if (index % kWarp == 0) {
      totals[channel] = total.first, totals[plan.channels.count + channel] = total.second;
    }
  }
}

// One block, since all channels must have read `observed` before it changes.
template <class A>
__global__ void __launch_bounds__(kThreads, 1)
    qparams_kernel(const Observer observer, int64_t count, A low, A high, A* room) {
  int* const any_real = shared_memory<int>();
  const Observation<A> observation(observer);
  bool real = false;
  for (int64_t n = threadIdx.x; n < count; n += kThreads) {
    const Two<A> seen{room[2 * count + n], room[3 * count + n]};
    const Two<A> range = observation.update(n, seen);
    const Two<A> step = qparams_for(is_real(range) ? range : seen, low, high);
    room[n] = step.first, room[count + n] = step.second;
    real |= is_real(range);
  }
  const unsigned votes = __ballot_sync(kWholeWarp, real);
  if (threadIdx.x % kWarp == 0) any_real[threadIdx.x / kWarp] = votes != 0;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int n = 0; n < kWarps; ++n) real |= any_real[n] != 0;
  observation.finish(observer, real);
}

// Rows that each take their own range, in one launch: a warp reads a row, and again from its cache.
// Their length is a multiple of a warp's, so that no two warps share a byte of bits.
template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    rows_kernel(const Elements e, int64_t length, Acc<T> low, Acc<T> high) {
  using A = Acc<T>;
  MYLIB_FOR_EACH_INDEX(index, e.count / length * kWarp) {
    const int64_t lane = index % kWarp, first = index / kWarp * length, end = first + length;
    const Two<A> range =
        visit<T>(FiniteRange{}, e, Step<A>{}, Two<A>{0, 0}, first + lane, end, kWarp);
    const Two<A> qparams = qparams_for(join_lanes<FiniteRange>(range), low, high);
    const Step<A> step{qparams.first, 1 / qparams.first, qparams.second};
    for (int64_t at = first + lane; at < end; at += kWarp) {
      const Quantized<A> quantized(widen(static_cast<const T*>(e.x)[at]), step, low, high);
      static_cast<T*>(e.result)[at] = narrow<T>(quantized.steps * step.scale);
      const unsigned bits = __ballot_sync(kWholeWarp, quantized.in_range);
      if (e.bits && lane % 8 == 0) e.bits[at / 8] = static_cast<uint8_t>(bits >> lane);
    }
  }
}

}  // namespace

template <class T, class Reducer>
void reduce(const Reducer& reducer, const QParams& qparams, const Elements& e, Acc<T>* partials,
            Acc<T>* totals) {
  const Reduction plan(qparams.channels);
  launch(partials_kernel<T, Reducer>, ceil_div(plan.partials(), plan.by_runs ? kWarps : kThreads),
         kThreads, 0, reducer, plan, qparams, e, partials);
  launch(totals_kernel<Acc<T>, Reducer>, ceil_div(qparams.channels.count, kWarps), kThreads, 0,
         plan, static_cast<const Acc<T>*>(partials), totals);
}

void fake_quantize(const QParams& qparams, const Elements& e) {
  visit_float(e.dtype, [&](auto type) {
    map_typed<decltype(type)>(e, FakeQuantize<Acc<decltype(type)>>{qparams, 0, 0, {}});
  });
}

int64_t fit_and_quantize(const Channels& channels, double low, double high,
                         const Observer& observer, const Elements& e, void* memory) {
  visit_float(e.dtype, [&](auto type) {
    using A = Acc<decltype(type)>;
    const int64_t count = channels.count, length = channels.inner;
    if (!observer.low && channels.outer == 1 && length % kWarp == 0 &&
        length <= most(Reduction::kRunElements, 8 * count)) {
      return launch(rows_kernel<decltype(type)>, ceil_div(count, kWarps), kThreads, 0, e, length,
                    A(low), A(high));
    }
    A* const room = static_cast<A*>(memory);
    finite_range(channels, e, room + 4 * count, room + 2 * count);
    launch(qparams_kernel<A>, 1, kThreads, kWarps * sizeof(int), observer, count, A(low), A(high),
           room);
    fake_quantize({channels, room, room + count, low, high}, e);
  });
  return -1;
}

}  // namespace mylib::quantization
