// Launching CUDA kernels, and what their bodies share. The tests compile this with a host compiler
// too, so kernels launch through `launch` and take their shared memory from `shared_memory`.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "common/convert.h"

extern __shared__ __align__(32) unsigned char mylib_shared_memory[];

#define MYLIB_NO_UNROLL MYLIB_PRAGMA(unroll 1)

namespace mylib {

// bind.h defines this: torch's current stream on the device of the call.
void* current_stream();

inline constexpr int kWarp = 32;
inline constexpr unsigned kWholeWarp = 0xffffffffu;

// What a block may have on every GPU, without opting in to more.
inline constexpr int64_t kSharedBytes = 48 << 10;

inline void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Otherwise torch would report it again, against its next kernel.
  throw std::runtime_error(std::string("a mylib CUDA kernel failed: ") +
                           cudaGetErrorString(status));
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int device = 0, value = 0;
  check_cuda(cudaGetDevice(&device));
  check_cuda(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

// Runs `kernel` on the current stream for `tasks` blocks' worth of work. The grid may be smaller
// than that, so the kernel loops with MYLIB_FOR_EACH_TASK or MYLIB_FOR_EACH_INDEX.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t tasks, int threads, int64_t shared_bytes,
            Arguments... arguments) {
  if (tasks <= 0) return;
  constexpr int64_t kBlocksPerProcessor = 64;
  const int64_t most_blocks =
      kBlocksPerProcessor * device_attribute(cudaDevAttrMultiProcessorCount);
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>(least(tasks, most_blocks)));
  config.blockDim = dim3(threads);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = static_cast<cudaStream_t>(current_stream());
  check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// One block for each task.
#define MYLIB_FOR_EACH_TASK(task, tasks) \
  for (int64_t task = blockIdx.x; task < (tasks); task += gridDim.x)

// One thread for each index.
#define MYLIB_FOR_EACH_INDEX(index, count)                                              \
  for (int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; index < (count); \
       index += int64_t{gridDim.x} * blockDim.x)

template <class T>
__device__ __forceinline__ T* shared_memory() {
  return reinterpret_cast<T*>(mylib_shared_memory);
}

// Elements that move in one 16-byte access. Their address must be a multiple of 16.
template <class T>
struct alignas(16) Packet {
  static constexpr int kSize = 16 / sizeof(T);
  T at[kSize];
};

template <int kCount, class T>
__device__ __forceinline__ void load_packets(T* to, const T* from) {
  constexpr int kSize = Packet<T>::kSize;
  static_assert(kCount % kSize == 0);
  MYLIB_UNROLL
  for (int n = 0; n < kCount; n += kSize) {
    const Packet<T> packet = *reinterpret_cast<const Packet<T>*>(from + n);
    MYLIB_UNROLL
    for (int k = 0; k < kSize; ++k) to[n + k] = packet.at[k];
  }
}

template <int kCount, class T>
__device__ __forceinline__ void store_packets(T* to, const T* from) {
  constexpr int kSize = Packet<T>::kSize;
  static_assert(kCount % kSize == 0);
  MYLIB_UNROLL
  for (int n = 0; n < kCount; n += kSize) {
    Packet<T> packet;
    MYLIB_UNROLL
    for (int k = 0; k < kSize; ++k) packet.at[k] = from[n + k];
    *reinterpret_cast<Packet<T>*>(to + n) = packet;
  }
}

// Every lane gets the sum, added in a fixed order. The whole warp must call it.
template <class A>
__device__ __forceinline__ A warp_sum(A value) {
  MYLIB_UNROLL
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kWholeWarp, value, distance);
  }
  return value;
}

}  // namespace mylib
