// The bindings of linear.h.
#pragma once

#include "common/bind.h"
#include "quantization/linear.h"

namespace mylib::quantization {

// A size of -1, or one beyond the row, is the whole row.
inline int64_t group_size_of(int64_t size, int64_t inputs) {
  require(size >= -1, "a group's size", "must be at least -1");
  return size < 0 ? inputs : least(size, inputs);
}

inline DType narrow_dtype_of(const Tensor& tensor, const char* name) {
  const DType dtype = float_dtype_of(tensor, name);
  require(dtype != DType::kFloat64, name, "must be float32 or narrower");
  return dtype;
}

inline Weights weights_of(const Call& call, const Tensor& weight, const Tensor& scale,
                          int64_t inputs, int64_t group_size) {
  require(weight.dim() == 2 && weight.numel() && 0 < inputs && inputs < 1 << 30 && group_size,
          "weight", "must be a matrix with elements");
  const bool is_packed = dtype_of(weight) == DType::kUInt8;
  Weights w{nullptr, nullptr, is_packed, weight.size(0), inputs, group_size_of(group_size, inputs)};
  w.values = static_cast<const uint8_t*>(call.input(
      weight, "weight", is_packed ? DType::kUInt8 : DType::kInt8, {w.outputs, w.row_bytes()}));
  w.scale = static_cast<const float*>(
      call.input(scale, "scale", DType::kFloat32, {w.outputs, w.groups()}));
  return w;
}

inline void bound_linear(Tensor x, Tensor weight, Tensor scale, std::optional<Tensor> bias,
                         Tensor y, int64_t inputs, int64_t group_size, int64_t input_group_size) {
  const Call call(x);
  require(x.dim() > 0 && x.size(x.dim() - 1) == inputs, "x", "has the wrong width");
#ifdef MYLIB_CUDA
  require(input_group_size == 0, "x", "must be rounded already on CUDA");
#endif
  const Weights w = weights_of(call, weight, scale, inputs, group_size);
  const DType dtype = narrow_dtype_of(x, "x");
  const DType bias_dtype = bias ? narrow_dtype_of(*bias, "bias") : dtype;
  const int64_t rows = x.numel() / inputs;
  if (rows == 0) return;
  linear({w, dtype, bias_dtype, rows, call.input(x, "x", dtype, {rows, inputs}),
          bias ? call.input(*bias, "bias", bias_dtype, {w.outputs}) : nullptr,
          call.output(y, "y", dtype, {rows, w.outputs}), group_size_of(input_group_size, inputs)});
}

inline void bound_dequantize(Tensor weight, Tensor scale, Tensor result, int64_t inputs,
                             int64_t group_size) {
  const Call call(weight);
  const Weights w = weights_of(call, weight, scale, inputs, group_size);
  const DType dtype = narrow_dtype_of(result, "result");
  dequantize(w, dtype, call.output(result, "result", dtype, {w.outputs, inputs}));
}

}  // namespace mylib::quantization
