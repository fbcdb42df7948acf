// Checks one direction's weights against its layer.
#pragma once

#include <optional>

#include "common/bind.h"
#include "lstm/layer.h"

namespace mylib::lstm {

using Optional = std::optional<Tensor>;

// Keeps the length of every row, the four gates' too, within an int.
inline constexpr int64_t kWidest = 1 << 28;

struct Weights {
  Optional ih, hh, hr, bias_ih, bias_hh, scale_ih, scale_hh, scale_hr;
};

// Only an int8 weight has a use for its scale.
inline Matrix to_matrix(const Call& call, DType dtype, const Tensor& weight, const Optional& scale,
                        int64_t rows, int64_t depth, bool any_order) {
  require(weight.dim() == 2 && weight.size(1) == depth, "a weight", "has the wrong shape");
  const DType stored = any_order ? dtype : dtype_of(weight);
  if (stored != DType::kInt8) {
    const bool is_half = stored == DType::kFloat16;
    return {call.input(weight, "a weight", is_half ? stored : dtype, {rows, depth}), nullptr,
            is_half};
  }
  require(scale.has_value(), "an int8 weight", "needs a scale");
  require(depth <= kLongestInt8Row, "an int8 weight", "has too many columns");
  return {call.input(weight, "a weight", stored, {rows, depth}),
          static_cast<const float*>(call.input(*scale, "a scale", dtype, {rows}))};
}

// A pass that still lacks its inputs and outputs. With `any_order`, the layer is a plain float one.
inline Forward with_weights(const Call& call, const Layer& layer, const Weights& given,
                            bool any_order) {
  require(any_order || !layer.is_double, "x", "must be float32 in a quantized layer");
  const DType dtype = layer.is_double ? DType::kFloat64 : DType::kFloat32;
  const int64_t gates = layer.gates() * layer.hidden;
  Forward pass{};
  pass.ih = to_matrix(call, dtype, *given.ih, given.scale_ih, gates, layer.inputs, any_order);
  pass.hh = to_matrix(call, dtype, *given.hh, given.scale_hh, gates, layer.outputs, any_order);
  if (given.hr) {
    pass.hr =
        to_matrix(call, dtype, *given.hr, given.scale_hr, layer.outputs, layer.hidden, any_order);
  }
  if (given.bias_ih) pass.bias_ih = call.input(*given.bias_ih, "bias_ih", dtype, {gates});
  if (given.bias_hh) pass.bias_hh = call.input(*given.bias_hh, "bias_hh", dtype, {gates});
  pass.any_order = any_order;
  return pass;
}

}  // namespace mylib::lstm
