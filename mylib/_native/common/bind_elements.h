// Checks the tensors of an element-wise pass.
#pragma once

#include "common/bind.h"
#include "common/elements.h"

namespace mylib {

using OptionalTensor = const std::optional<Tensor>&;

// `grad` may be a single value. The caller says which operands its formula cannot do without.
inline Elements elements_of(const Call& call, int needed, OptionalTensor x, OptionalTensor grad,
                            OptionalTensor bits, const Tensor& result) {
  require((x || !(needed & kX)) && (grad || !(needed & kGrad)) && (bits || !(needed & kReadsBit)),
          "an operand", "is missing");
  const DType dtype = float_dtype_of(result, "result");
  const int64_t count = result.numel();
  const bool one_grad = grad && grad->numel() == 1;
  const void* packed =
      bits ? call.input(*bits, "bits", DType::kUInt8, {ceil_div(count, 8)}) : nullptr;
  return {dtype,
          count,
          x ? call.dense_input(*x, "x", dtype, {count}) : nullptr,
          grad ? call.dense_input(*grad, "grad", dtype, {one_grad ? 1 : count}) : nullptr,
          one_grad,
          static_cast<uint8_t*>(const_cast<void*>(packed)),
          call.dense_output(result, "result", dtype, {count})};
}

}  // namespace mylib
