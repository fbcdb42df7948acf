// The bindings of linear.h and convolution.h.
#pragma once

#include "common/bind.h"
#include "quantization/convolution.h"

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

#ifndef MYLIB_CUDA
inline void bound_convolve(Tensor x, Tensor weight, Tensor scale, Tensor bias, Tensor y,
                           const std::vector<int64_t>& window, double input_scale,
                           double zero_point) {
  const Call call(x);
  require(x.dim() == 4 && x.numel() && window.size() == 9, "x", "must be images with elements");
  Axis axes[2];
  for (int n = 0; n < 2; ++n) {
    const Axis& a =
        axes[n] = {x.size(2 + n), window[n], window[2 + n], window[4 + n], window[6 + n]};
    const int64_t smallest = least(least(a.kernel, a.stride), least(a.dilation, a.padding + 1));
    require(smallest > 0 && most(most(a.kernel, a.stride), most(a.dilation, a.padding)) < 1 << 12 &&
                a.reach() < a.size + 2 * a.padding,
            "the window", "does not fit");
  }
  const int64_t batch = x.size(0), channels = x.size(1), groups = window[8];
  require(groups == 1 || groups == channels, "groups", "must be 1 or the number of channels");
  const Weights w = weights_of(call, weight, scale, channels / groups * window[0] * window[1], -1);
  require(groups == 1 || w.outputs == channels, "weight", "must have a row for each channel");
  require(0 <= zero_point && zero_point <= 255 && zero_point == int(zero_point), "zero_point",
          "must be a byte");
  constexpr DType kFloat = DType::kFloat32;
  convolve({w, batch, channels, groups > 1, axes[0], axes[1],
            static_cast<const float*>(call.input(x, "x", kFloat, {x.numel()})),
            static_cast<const float*>(call.input(bias, "bias", kFloat, {w.outputs})),
            static_cast<float*>(call.output(
                y, "y", kFloat, {batch, w.outputs, axes[0].outputs(), axes[1].outputs()})),
            float(input_scale), float(zero_point)});
}
#endif

}  // namespace mylib::quantization
