// A linear layer for few rows. It waits for memory, so a warp streams one row of weights in 16-byte
// loads and widens it in registers, for up to four rows of inputs at once.
#include "common/launch.cuh"
#include "quantization/linear.h"

namespace mylib::quantization {
namespace {

constexpr int kWarps = 4, kRows = 4, kPacket = 16;

// The value in a byte's part 0 or, if it is packed, its part 1.
__device__ __forceinline__ float value_of(bool is_packed, int part, uint8_t byte) {
  return is_packed ? (byte >> 4 * part & 15) - 8 : static_cast<int8_t>(byte);
}

__device__ __forceinline__ float bias_of(const Linear& call, int64_t column) {
  if (call.bias_dtype == DType::kFloat32) return static_cast<const float*>(call.bias)[column];
  if (call.bias_dtype == DType::kFloat16) return widen(static_cast<const Half*>(call.bias)[column]);
  return widen(static_cast<const BFloat16*>(call.bias)[column]);
}

// With kCount > 1, every run of so many bytes is aligned and lies in one group.
template <class T, int kCount>
__global__ void __launch_bounds__(kWarps* kWarp) linear_kernel(const Linear call) {
  const Weights& w = call.weights;
  const int lane = threadIdx.x % kWarp, bytes = w.row_bytes(), size = w.group_size;
  const int64_t blocks = ceil_div(w.outputs, kWarps);
  MYLIB_FOR_EACH_TASK(task, blocks * ceil_div(call.rows, kRows)) {
    const int64_t column = task % blocks * kWarps + threadIdx.x / kWarp;
    const int64_t first = task / blocks * kRows, rows = least(kRows, call.rows - first);
    if (column >= w.outputs) continue;
    const T* const x = static_cast<const T*>(call.x) + first * w.inputs;
    const float* const scale = w.scale + column * w.groups();
    float sums[kRows] = {};
    for (int start = lane * kCount; start < bytes; start += kWarp * kCount) {
      uint8_t stored[kCount];
      if constexpr (kCount > 1) load_packets<kCount>(stored, w.values + column * bytes + start);
      if constexpr (kCount == 1) stored[0] = w.values[column * bytes + start];
      for (int part = 0, k = start; part <= w.is_packed && k < w.inputs; ++part, k += bytes) {
        const float step = scale[k / size];
        float values[kCount];
        MYLIB_UNROLL
        for (int n = 0; n < kCount; ++n) values[n] = value_of(w.is_packed, part, stored[n]);
        MYLIB_UNROLL
        for (int row = 0; row < kRows; ++row) {
          if (row >= rows) break;
          T inputs[kCount];
          if constexpr (kCount > 1) load_packets<kCount>(inputs, x + row * w.inputs + k);
          if constexpr (kCount == 1) inputs[0] = x[row * w.inputs + k];
          float sum = 0;
          MYLIB_UNROLL
          for (int n = 0; n < kCount; ++n) sum = mul_add(widen(inputs[n]), values[n], sum);
          sums[row] = mul_add(sum, step, sums[row]);
        }
      }
    }
    const float bias = call.bias ? bias_of(call, column) : 0;
    MYLIB_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const float total = warp_sum(sums[row]) + bias;
      if (lane == 0 && row < rows) {
        static_cast<T*>(call.y)[(first + row) * w.outputs + column] = narrow<T>(total);
      }
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kWarps* kWarp) dequantize_kernel(const Weights w, T* to) {
  const int bytes = w.row_bytes(), size = w.group_size;
  MYLIB_FOR_EACH_TASK(row, w.outputs) {
    const float* const scale = w.scale + row * w.groups();
    for (int start = threadIdx.x; start < bytes; start += blockDim.x) {
      const uint8_t byte = w.values[row * bytes + start];
      for (int part = 0, k = start; part <= w.is_packed && k < w.inputs; ++part, k += bytes) {
        to[row * w.inputs + k] = narrow<T>(value_of(w.is_packed, part, byte) * scale[k / size]);
      }
    }
  }
}

bool is_aligned(const void* data) { return reinterpret_cast<uintptr_t>(data) % kPacket == 0; }

}  // namespace

void linear(const Linear& call) {
  const Weights& w = call.weights;
  const bool in_packets = w.inputs % (kPacket << w.is_packed) == 0 && w.group_size % kPacket == 0 &&
                          is_aligned(w.values) && is_aligned(call.x);
  visit_narrow(call.dtype, [&](auto type) {
    using T = decltype(type);
    launch(in_packets ? linear_kernel<T, kPacket> : linear_kernel<T, 1>,
           ceil_div(w.outputs, kWarps) * ceil_div(call.rows, kRows), kWarps * kWarp, 0, call);
  });
}

void dequantize(const Weights& w, DType dtype, void* to) {
  visit_narrow(dtype, [&](auto type) {
    using T = decltype(type);
    launch(dequantize_kernel<T>, w.outputs, kWarps * kWarp, 0, w, static_cast<T*>(to));
  });
}

}  // namespace mylib::quantization
