// A 2-D convolution of contiguous float32 images with integer weights, on the CPU.
#pragma once

#include "quantization/linear.h"

namespace mylib::quantization {

struct Axis {
  int64_t size, kernel, stride, padding, dilation;

  int64_t reach() const { return (kernel - 1) * dilation; }
  int64_t outputs() const { return (size + 2 * padding - reach() - 1) / stride + 1; }
};

struct Convolution {
  Weights weights;  // With one scale a row.
  int64_t batch, channels;
  bool is_depthwise;  // Otherwise it has one group.
  Axis down, across;
  const float *x, *bias;
  float* y;
  // If x holds only (byte - zero_point) * input_scale, the product may be in integers. 0 if
  // unknown.
  float input_scale, zero_point;
};

void convolve(const Convolution& call);

}  // namespace mylib::quantization
