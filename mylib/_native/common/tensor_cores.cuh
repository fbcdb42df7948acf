// Products of 16 x 16 tiles on tensor cores, through wmma, whose fragments are opaque.
//
// Operands are Half, BFloat16, or float rounded to TF32, and sums are float. A sum reads only its
// own row and column, so an infinity reaches no other. The whole warp makes every call, with tiles
// at multiples of 32 bytes and pitches that are multiples of 16.
#pragma once

#include <mma.h>

#include "common/launch.cuh"

namespace mylib {

inline constexpr int kTile = 16;

// One product takes 32 bytes of each row.
template <class T>
inline constexpr int kTileDepth = 32 / sizeof(T);

template <class T>
inline constexpr int kFirstArchitecture = std::is_same_v<T, Half> ? 70 : 80;

#ifdef __CUDA_ARCH__
#define MYLIB_ARCHITECTURE (__CUDA_ARCH__ / 10)
#else
#define MYLIB_ARCHITECTURE 1000
#endif

// For an older architecture a kernel is compiled empty, and `has_tensor_cores` says so.
template <class T>
inline constexpr bool kCompilesTensorCores = MYLIB_ARCHITECTURE >= kFirstArchitecture<T>;

// Asked of the code and not of the GPU, which may be running an older architecture's PTX.
template <class T, class... Parameters>
bool has_tensor_cores(void (*kernel)(Parameters...)) {
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, kernel));
  return attributes.ptxVersion >= kFirstArchitecture<T>;
}

template <class T>
struct TensorCores;

#if MYLIB_ARCHITECTURE >= 70

namespace wmma = nvcuda::wmma;

template <class T, class Element, class Stored = Element>
struct Fragments {
  template <class Use, class Order>
  using Operand = wmma::fragment<Use, kTile, kTile, kTileDepth<T>, Element, Order>;
  // In memory, the depth runs along the lines of `Rows` and `Columns`, and across `TurnedRows`.
  using Rows = Operand<wmma::matrix_a, wmma::row_major>;
  using TurnedRows = Operand<wmma::matrix_a, wmma::col_major>;
  using Columns = Operand<wmma::matrix_b, wmma::col_major>;
  using Sums = wmma::fragment<wmma::accumulator, kTile, kTile, kTileDepth<T>, float>;

  template <class Fragment>
  static __device__ __forceinline__ Fragment load(const T* tile, int pitch) {
    Fragment fragment;
    wmma::load_matrix_sync(fragment, reinterpret_cast<const Stored*>(tile), pitch);
    return fragment;
  }

  static __device__ __forceinline__ void clear(Sums& sums) { wmma::fill_fragment(sums, 0.0f); }

  template <class Left>
  static __device__ __forceinline__ void add(Sums& sums, const Left& rows, const Columns& columns) {
    wmma::mma_sync(sums, rows, columns, sums);
  }

  // The sum of row r and column c goes to tile[c * pitch + r].
  static __device__ __forceinline__ void store(float* tile, int pitch, const Sums& sums) {
    wmma::store_matrix_sync(tile, sums, pitch, wmma::mem_col_major);
  }

  static __device__ __forceinline__ T operand(T value) { return value; }
};

template <>
struct TensorCores<Half> : Fragments<Half, __half> {};

#endif
#if MYLIB_ARCHITECTURE >= 80

template <>
struct TensorCores<BFloat16> : Fragments<BFloat16, __nv_bfloat16> {};

template <>
struct TensorCores<float> : Fragments<float, wmma::precision::tf32, float> {
  static __device__ __forceinline__ float operand(float value) {
    return wmma::__float_to_tf32(value);
  }
};

#endif

}  // namespace mylib
