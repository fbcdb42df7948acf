// Windows of a stored volume on CUDA. Neighbouring threads take neighbouring pixels, so every write
// is coalesced, and so is every read where positions are smooth.
#include "common/launch.cuh"
#include "correlation/volume/volume.h"

namespace mylib::correlation {
namespace {

constexpr int kThreads = 256;

// One of a pixel's `count` rows, or zero outside them.
template <class T>
__device__ __forceinline__ Acc<T> row_of(const T* rows, int64_t row, int64_t count,
                                         int64_t pixels) {
  return 0 <= row && row < count ? widen(rows[row * pixels]) : 0;
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    volume_lookup_kernel(const VolumeRead p, const T* volume, T* window) {
  MYLIB_FOR_EACH_INDEX(index, p.batch * p.groups * p.pixels) {
    const int64_t pixel = index % p.pixels, plane = index / p.pixels;
    const auto span = p.span<Acc<T>>(plane / p.groups, pixel);
    const T* rows = volume + plane * p.depth * p.pixels + pixel;
    Acc<T> low = row_of(rows, span.first, p.depth, p.pixels);
    for (int k = 0; k < p.side(); ++k) {
      const Acc<T> high = row_of(rows, span.first + k + 1, p.depth, p.pixels);
      window[(plane * p.side() + k) * p.pixels + pixel] =
          narrow<T>(between(low, high, span.fraction));
      low = high;
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    volume_backward_kernel(const VolumeRead p, const T* grad, T* grad_volume) {
  MYLIB_FOR_EACH_INDEX(index, p.batch * p.groups * p.pixels) {
    const int64_t pixel = index % p.pixels, plane = index / p.pixels;
    const auto span = p.span<Acc<T>>(plane / p.groups, pixel);
    const T* rows = grad + plane * p.side() * p.pixels + pixel;
    for (int64_t row = 0, k = -span.first; row < p.depth; ++row, ++k) {
      Acc<T> sum = 0;
      if (0 <= k && k <= p.side()) {
        sum = between(row_of(rows, k, p.side(), p.pixels), row_of(rows, k - 1, p.side(), p.pixels),
                      span.fraction);
      }
      grad_volume[(plane * p.depth + row) * p.pixels + pixel] = narrow<T>(sum);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    volume_position_kernel(const VolumeRead p, const T* grad, const T* volume, Acc<T>* result) {
  MYLIB_FOR_EACH_INDEX(index, p.batch * p.pixels) {
    const int64_t pixel = index % p.pixels, entry = index / p.pixels;
    const auto span = p.span<Acc<T>>(entry, pixel);
    Acc<T> sum = 0;
    for (int64_t plane = entry * p.groups; plane < (entry + 1) * p.groups; ++plane) {
      const T* rows = volume + plane * p.depth * p.pixels + pixel;
      Acc<T> low = row_of(rows, span.first, p.depth, p.pixels);
      for (int k = 0; k < p.side(); ++k) {
        const Acc<T> high = row_of(rows, span.first + k + 1, p.depth, p.pixels);
        sum = mul_add(widen(grad[(plane * p.side() + k) * p.pixels + pixel]), high - low, sum);
        low = high;
      }
    }
    result[index] = sum;
  }
}

}  // namespace

void volume_lookup(const VolumeRead& p, const void* volume, void* window) {
  visit_float(p.dtype, [&](auto type) {
    using T = decltype(type);
    launch(volume_lookup_kernel<T>, ceil_div(p.batch * p.groups * p.pixels, kThreads), kThreads, 0,
           p, static_cast<const T*>(volume), static_cast<T*>(window));
  });
}

void volume_backward(const VolumeRead& p, const void* grad, void* grad_volume) {
  visit_float(p.dtype, [&](auto type) {
    using T = decltype(type);
    launch(volume_backward_kernel<T>, ceil_div(p.batch * p.groups * p.pixels, kThreads), kThreads,
           0, p, static_cast<const T*>(grad), static_cast<T*>(grad_volume));
  });
}

void volume_position_backward(const VolumeRead& p, const void* grad, const void* volume,
                              void* grad_position) {
  visit_float(p.dtype, [&](auto type) {
    using T = decltype(type);
    launch(volume_position_kernel<T>, ceil_div(p.batch * p.pixels, kThreads), kThreads, 0, p,
           static_cast<const T*>(grad), static_cast<const T*>(volume),
           static_cast<Acc<T>*>(grad_position));
  });
}

}  // namespace mylib::correlation
