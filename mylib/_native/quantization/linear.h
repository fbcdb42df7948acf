// A linear layer on integer weights, in the format that integer/storage.py describes.
#pragma once

#include "common/base.h"

namespace mylib::quantization {

struct Weights {
  const uint8_t* values;
  const float* scale;  // (outputs, groups)
  bool is_packed;      // Two 4-bit values in a byte, rather than one int8.
  int64_t outputs, inputs;
  int64_t group_size;  // At most `inputs`.

  MYLIB_INLINE int64_t row_bytes() const { return is_packed ? (inputs + 1) / 2 : inputs; }
  MYLIB_INLINE int64_t groups() const { return ceil_div(inputs, group_size); }
};

struct Linear {
  Weights weights;
  DType dtype, bias_dtype;  // Float32 or narrower.
  int64_t rows;
  const void *x, *bias;  // The bias may be null.
  void* y;
  // So many inputs are rounded to bytes together. 0 leaves them, and is all that CUDA takes.
  int64_t input_group_size;
};

void linear(const Linear& call);

// Writes the (outputs, inputs) float weights, in a dtype of float32 or narrower.
void dequantize(const Weights& weights, DType dtype, void* to);

// As `visit_float`, without double.
template <class Body>
void visit_narrow(DType dtype, Body&& body) {
  dtype == DType::kFloat16    ? body(Half{})
  : dtype == DType::kBFloat16 ? body(BFloat16{})
                              : body(float{});
}

}  // namespace mylib::quantization
