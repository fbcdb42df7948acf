// The activations' kernels, which cpu.cpp and cuda.cu both take from passes.h.
#pragma once

#include "common/elements.h"

namespace mylib::activations {

// Writes bits if it is given any.
void forward(int64_t kind, const Elements& elements);

// With bits, `x` is the forward pass's output. Otherwise it is its input.
void backward(int64_t kind, const Elements& elements);

}  // namespace mylib::activations
