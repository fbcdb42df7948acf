// Widening on CUDA. A one-block scan turns the mask into places, so the host never reads it.
// Forward then writes 16 bytes a thread where the shape allows. Backward reads the gradient once,
// copying the kept channels and summing each channel in fixed parts, with no atomics.
#include "common/launch.cuh"
#include "pruning/widen.h"

namespace mylib::pruning {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarp;

__global__ void __launch_bounds__(kThreads) find_sources_kernel(const Widening w) {
  int* counts = shared_memory<int>();
  const int64_t share = ceil_div(w.channels, kThreads);
  const int64_t begin = threadIdx.x * share, end = least(begin + share, w.channels);
  int count = 0;
  for (int64_t c = begin; c < end; ++c) count += w.mask[c] != 0;
  counts[threadIdx.x] = count;
  __syncthreads();
  int64_t rank = 0;
  for (unsigned earlier = 0; earlier < threadIdx.x; ++earlier) rank += counts[earlier];
  for (int64_t c = begin; c < end; ++c) {
    w.source[c] = w.place(c, rank);
    rank += w.mask[c] != 0;
  }
}

template <class T>
__device__ __forceinline__ Acc<T> bias_of(const Widening& w, const T* bias, int64_t c) {
  return bias != nullptr && w.has_bias(c) ? widen(bias[c]) : Acc<T>{0};
}

// Each thread writes one packet, which lies within a plane.
template <class T>
__global__ void __launch_bounds__(kThreads)
    widen_planes_kernel(const Widening w, int64_t count, const T* __restrict__ input,
                        const T* __restrict__ bias, T* __restrict__ output) {
  constexpr int kSize = Packet<T>::kSize;
  MYLIB_FOR_EACH_INDEX(index, count) {
    TaskNumber number{index};
    const int64_t i = number.take(w.inner / kSize) * kSize, c = number.take(w.channels);
    const int64_t place = w.source[c];
    const Acc<T> added = bias_of(w, bias, c);
    T x[kSize] = {};
    if (place >= 0) load_packets<kSize>(x, input + (number.rest * w.kept + place) * w.inner + i);
    MYLIB_UNROLL
    for (int k = 0; k < kSize; ++k) x[k] = narrow<T>(widen(x[k]) + added);
    store_packets<kSize>(output + index * kSize, x);
  }
}

// Each thread gathers `kSize` consecutive outputs of any shape, and writes them at once.
template <class T, int kSize>
__global__ void __launch_bounds__(kThreads)
    widen_gather_kernel(const Widening w, int64_t count, const T* __restrict__ input,
                        const T* __restrict__ bias, T* __restrict__ output) {
  MYLIB_FOR_EACH_INDEX(index, count) {
    TaskNumber number{index * kSize};
    int64_t i = number.take(w.inner), c = number.take(w.channels), outer = number.rest;
    T x[kSize];
    MYLIB_UNROLL
    for (int k = 0; k < kSize; ++k) {
      const int64_t place = w.source[c];
      const Acc<T> value = place < 0 ? 0 : widen(input[(outer * w.kept + place) * w.inner + i]);
      x[k] = narrow<T>(value + bias_of(w, bias, c));
      if (++i == w.inner) i = 0, ++c;
      if (c == w.channels) c = 0, ++outer;
    }
    if constexpr (kSize == 1) {
      output[index] = x[0];
    } else {
      store_packets<kSize>(output + index * kSize, x);
    }
  }
}

// Where channel c of the gradient goes, or -1. In an unpacked result, pruned channels get zeros.
__device__ __forceinline__ int64_t target_of(const Widening& w, int64_t c) {
  return w.kept == w.channels ? c : w.source[c];
}

// A thread follows one channel down the rows of one part; neighbours take the next channels.
template <class T>
__global__ void __launch_bounds__(kThreads)
    narrow_rows_kernel(const Widening w, const Parts parts, int64_t count,
                       const T* __restrict__ grad, T* __restrict__ result) {
  MYLIB_FOR_EACH_INDEX(index, count) {
    TaskNumber number{index};
    const int64_t c = number.take(w.channels), target = target_of(w, c);
    const int64_t begin = number.rest * parts.span, end = least(begin + parts.span, w.outer);
    const bool kept = w.mask[c], needed = w.has_bias(c);
    Acc<T> sum = 0;
    for (int64_t row = begin; row < end; ++row) {
      const T x = needed ? grad[row * w.channels + c] : T{};
      sum += widen(x);
      if (target >= 0) result[row * w.kept + target] = kept ? x : T{};
    }
    static_cast<Acc<T>*>(parts.sums)[index] = sum;
  }
}

// A warp takes one piece of one plane.
template <class T>
__global__ void __launch_bounds__(kThreads)
    narrow_planes_kernel(const Widening w, const Parts parts, int64_t count,
                         const T* __restrict__ grad, T* __restrict__ result) {
  const int lane = threadIdx.x % kWarp;
  MYLIB_FOR_EACH_INDEX(index, count * kWarp) {
    TaskNumber number{index / kWarp};
    const int64_t c = number.take(w.channels), target = target_of(w, c);
    const int64_t begin = number.take(parts.pieces(w)) * parts.span, outer = number.rest;
    const int64_t end = least(begin + parts.span, w.inner);
    const bool kept = w.mask[c], needed = w.has_bias(c);
    Acc<T> sum = 0;
    for (int64_t i = begin + lane; i < end && (needed || target >= 0); i += kWarp) {
      const T x = needed ? grad[(outer * w.channels + c) * w.inner + i] : T{};
      sum += widen(x);
      if (target >= 0) result[(outer * w.kept + target) * w.inner + i] = kept ? x : T{};
    }
    sum = warp_sum(sum);
    if (lane == 0) static_cast<Acc<T>*>(parts.sums)[index / kWarp] = sum;
  }
}

// A warp adds up the parts of one channel.
template <class T>
__global__ void __launch_bounds__(kThreads)
    add_parts_kernel(const Widening w, const Parts parts, T* __restrict__ grad_bias) {
  const int64_t count = parts.count(w);
  const int lane = threadIdx.x % kWarp;
  MYLIB_FOR_EACH_INDEX(index, w.channels * kWarp) {
    const int64_t c = index / kWarp;
    Acc<T> sum = 0;
    for (int64_t part = lane; part < count; part += kWarp) {
      sum += static_cast<const Acc<T>*>(parts.sums)[part * w.channels + c];
    }
    sum = warp_sum(sum);
    if (lane == 0) grad_bias[c] = narrow<T>(sum);
  }
}

void find_sources(const Widening& w) {
  if (w.source == nullptr) throw std::invalid_argument("source is required on CUDA");
  launch(find_sources_kernel, 1, kThreads, kThreads * sizeof(int), w);
}

bool is_aligned(const void* data) { return reinterpret_cast<uintptr_t>(data) % 16 == 0; }

}  // namespace

void widen_channels(const Widening& w, const void* input, const void* bias, void* output) {
  find_sources(w);
  visit_float(w.dtype, [&](auto element) {
    using T = decltype(element);
    constexpr int kSize = Packet<T>::kSize;
    int64_t count = w.outer * w.channels * w.inner;
    auto kernel = widen_gather_kernel<T, 1>;
    if (count % kSize == 0 && is_aligned(output)) {
      const bool whole_planes = w.inner % kSize == 0 && is_aligned(input);
      kernel = whole_planes ? widen_planes_kernel<T> : widen_gather_kernel<T, kSize>;
      count /= kSize;
    }
    launch(kernel, ceil_div(count, kThreads), kThreads, 0, w, count, static_cast<const T*>(input),
           static_cast<const T*>(bias), static_cast<T*>(output));
  });
}

void narrow_channels(const Widening& w, const Parts& parts, const void* grad, void* grad_input,
                     void* grad_bias) {
  find_sources(w);
  visit_float(w.dtype, [&](auto element) {
    using T = decltype(element);
    const int64_t count = parts.count(w) * w.channels;
    const bool rows = w.inner == 1;
    launch(rows ? narrow_rows_kernel<T> : narrow_planes_kernel<T>,
           ceil_div(count, rows ? kThreads : kWarps), kThreads, 0, w, parts, count,
           static_cast<const T*>(grad), static_cast<T*>(grad_input));
    launch(add_parts_kernel<T>, ceil_div(w.channels, kWarps), kThreads, 0, w, parts,
           static_cast<T*>(grad_bias));
  });
}

}  // namespace mylib::pruning
