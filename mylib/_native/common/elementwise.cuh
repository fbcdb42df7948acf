// Runs a formula over elements on CUDA. A warp reads and writes 512 adjacent bytes at a time, in
// 16-byte accesses, and each thread has two of them in flight. Neighbours pool their bits by
// shuffle.
#pragma once

#include "common/elements.h"
#include "common/launch.cuh"

namespace mylib {
namespace elementwise {

inline constexpr int kThreads = 256, kPackets = 2;

// `whole` says that all the packet's elements exist and are aligned.
template <class T>
__device__ __forceinline__ Packet<T> read(const void* array, int64_t at, int64_t count,
                                          bool whole) {
  const T* from = static_cast<const T*>(array) + at;
  if (whole) return *reinterpret_cast<const Packet<T>*>(from);
  Packet<T> packet;
  MYLIB_UNROLL
  for (int n = 0; n < Packet<T>::kSize; ++n) packet.at[n] = at + n < count ? from[n] : T{};
  return packet;
}

template <class T, class F>
__global__ void __launch_bounds__(kThreads)
    map_kernel(const Elements e, const F start, int64_t tasks, bool aligned) {
  constexpr int kSize = Packet<T>::kSize;
  MYLIB_FOR_EACH_TASK(task, tasks) {
    const int64_t first = (task * kPackets * kThreads + threadIdx.x) * kSize;
    Packet<T> x[kPackets] = {}, grad[kPackets] = {};
    unsigned bits[kPackets] = {};
    MYLIB_UNROLL
    for (int p = 0; p < kPackets; ++p) {
      const int64_t at = first + p * kThreads * kSize;
      const bool whole = aligned && at + kSize <= e.count;
      if (at >= e.count) continue;
      if constexpr (F::kOperands & kX) x[p] = read<T>(e.x, at, e.count, whole);
      if constexpr (F::kOperands & kReadsBit) bits[p] = e.bits[at / 8] >> at % 8;
      if constexpr (F::kOperands & kGrad) {
        if (e.one_grad) {
          MYLIB_UNROLL
          for (int n = 0; n < kSize; ++n) grad[p].at[n] = *static_cast<const T*>(e.grad);
        } else {
          grad[p] = read<T>(e.grad, at, e.count, whole);
        }
      }
    }
    MYLIB_UNROLL
    for (int p = 0; p < kPackets; ++p) {
      const int64_t at = first + p * kThreads * kSize;
      unsigned written = 0;
      if (at < e.count) {
        F formula = start;
        formula.seek(at);
        Packet<T> result;
        MYLIB_UNROLL
        for (int n = 0; n < kSize; ++n) {
          bool bit = bits[p] >> n & 1;
          result.at[n] = narrow<T>(formula(widen(x[p].at[n]), widen(grad[p].at[n]), bit));
          written |= unsigned{bit} << n;
        }
        T* to = static_cast<T*>(e.result) + at;
        if (aligned && at + kSize <= e.count) {
          *reinterpret_cast<Packet<T>*>(to) = result;
        } else {
          MYLIB_UNROLL
          for (int n = 0; n < kSize; ++n) {
            if (at + n < e.count) to[n] = result.at[n];
          }
          written &= (1u << least(kSize, e.count - at)) - 1;
        }
      }
      if constexpr (F::kOperands & kWritesBit) {
        if (e.bits == nullptr) continue;
        MYLIB_UNROLL
        for (int width = kSize; width < 8; width *= 2) {
          written |= __shfl_down_sync(kWholeWarp, written, width / kSize) << width;
        }
        if (at < e.count && at % 8 == 0) e.bits[at / 8] = static_cast<uint8_t>(written);
      }
    }
  }
}

}  // namespace elementwise

template <class T, class F>
void map_typed(const Elements& e, const F& formula) {
  using namespace elementwise;
  const uintptr_t addresses = reinterpret_cast<uintptr_t>(e.x) |
                              reinterpret_cast<uintptr_t>(e.result) |
                              (e.one_grad ? 0 : reinterpret_cast<uintptr_t>(e.grad));
  const int64_t tasks = ceil_div(e.count, kPackets * kThreads * Packet<T>::kSize);
  launch(map_kernel<T, F>, tasks, kThreads, 0, e, formula, tasks, addresses % 16 == 0);
}

}  // namespace mylib
