// Stands in for CUDA's header, so that a host compiler builds the shipped .cu files unchanged.
// runtime.cpp runs the kernels. Add a function here when a kernel first needs it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <tuple>

#define __global__
#define __device__
#define __host__
// Only `extern __shared__` memory is simulated; a test keeps kernels to that.
#define __shared__
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(...)

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorLaunchFailure };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };
using cudaStream_t = struct SimulatedStream*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

struct cudaFuncAttributes {
  int ptxVersion;
};

cudaError_t cudaGetLastError();
const char* cudaGetErrorString(cudaError_t);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int device);
cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t);

namespace simulator {

cudaError_t launch(const cudaLaunchConfig_t&, void* kernel, void (*thread)(void*), void* data);
void block_barrier();
// Waits for the lanes in `mask`, and returns what each of the 32 lanes offered.
const uint64_t* warp_exchange(unsigned mask, uint64_t offer);
int lane();
extern int architecture;

// For mma.h. Of a tile in row order, the element that is number `own` of a lane's `count`.
inline int tile_element(int lane, int own, int count) {
  return ((lane * count + own) * 37 + 11) % (32 * count);
}
// The whole warp must name the same tile, aligned as wmma demands.
void check_tile(const void* tile, size_t pitch_bytes);
void multiply_tiles(const float* a, const float* b, float* sums, int depth);

template <class T>
T shuffle(unsigned mask, T value, int source) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof(T));
  bits = warp_exchange(mask, bits)[source];
  memcpy(&value, &bits, sizeof(T));
  return value;
}

}  // namespace simulator

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "CUDA limits a kernel's parameters");
  // Static, because a kernel may not read the host's stack.
  static void (*chosen)(Parameters...);
  alignas(16) static char storage[sizeof(std::tuple<Parameters...>)];
  chosen = kernel;
  auto* copies = new (storage) std::tuple<Parameters...>(arguments...);
  return simulator::launch(
      *config, reinterpret_cast<void*>(kernel),
      [](void* data) { std::apply(chosen, *static_cast<decltype(copies)>(data)); }, copies);
}

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel*) {
  attributes->ptxVersion = simulator::architecture;
  return cudaSuccess;
}

inline void __syncthreads() { simulator::block_barrier(); }
inline void __syncwarp(unsigned mask = ~0u) { simulator::warp_exchange(mask, 0); }

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  return simulator::shuffle(mask, value,
                            simulator::lane() / width * width + (source & (width - 1)));
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits) {
  return simulator::shuffle(mask, value, simulator::lane() ^ bits);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, int distance, int width = 32) {
  const int lane = simulator::lane();
  return simulator::shuffle(mask, value, lane % width + distance < width ? lane + distance : lane);
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  const uint64_t* votes = simulator::warp_exchange(mask, vote);
  unsigned ballot = 0;
  for (int lane = 0; lane < 32; ++lane) ballot |= unsigned{votes[lane] == 1} << lane;
  return ballot;
}

inline int __dp4a(int a, int b, int sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += int8_t(a >> shift) * int8_t(b >> shift);
  return sum;
}
