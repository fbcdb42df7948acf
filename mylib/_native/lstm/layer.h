// One direction of one recurrent layer, over a whole sequence. The CPU and CUDA kernels define the
// two passes. All arrays are contiguous, and of float or double as `is_double` says.
//
// A GRU is the layer with G = 3 gates whose output is its c, so callers give its state as h and as
// c.
#pragma once

#include "common/base.h"

namespace mylib::lstm {

// An LSTM's: input, forget, cell, output. A GRU saves four values too; see formulas.h.
inline constexpr int kGates = 4;

// Keeps the int32 sums exact, and a row of codes within a CUDA block's shared memory.
inline constexpr int64_t kLongestInt8Row = 32768;

// The rows that one step of time works on. Row `first + n` belongs to sample n.
struct Step {
  int64_t first, rows;
  // Samples below `carried` take their state from rows that start at `previous`. The rest start
  // now.
  int64_t previous, carried;
};

struct Layer {
  bool is_double, is_gru, reverse, projects;
  int64_t inputs, hidden, outputs;  // I, H, and P, which is H unless the layer projects
  int64_t steps, batch;
  const int64_t* starts;  // (steps + 1) first rows of packed sequences, on the host; or null

  MYLIB_INLINE int gates() const { return is_gru ? 3 : kGates; }
  // Where, in a row of the gates' gradients, those of the state's product start.
  MYLIB_INLINE int64_t state_gates() const { return (kGates - gates()) * hidden; }

  int64_t start(int64_t time) const { return starts ? starts[time] : time * batch; }
  int64_t rows() const { return start(steps); }

  // Steps are numbered in the order that the forward pass takes them.
  Step step(int64_t number) const {
    const int64_t time = reverse ? steps - 1 - number : number;
    const int64_t first = start(time), count = start(time + 1) - first;
    if (number == 0) return {first, count, 0, 0};
    const int64_t before = reverse ? time + 1 : time - 1;
    return {first, count, start(before), least(count, start(before + 1) - start(before))};
  }

  // A saved row holds the four gates, the c and h that came in, and what the projection read.
  MYLIB_INLINE int64_t saved_c() const { return kGates * hidden; }
  MYLIB_INLINE int64_t saved_h() const { return saved_c() + hidden; }
  MYLIB_INLINE int64_t saved_unprojected() const { return saved_h() + outputs; }
  MYLIB_INLINE int64_t saved_width() const { return saved_unprojected() + (projects ? hidden : 0); }
};

struct Matrix {
  const void* weight;    // (rows, depth)
  const float* scale;    // (rows) if the weight is int8, within +-127; otherwise null
  bool is_half = false;  // A float16 weight, in a layer of float.
};

struct Forward {
  const void *x, *h, *c;          // (rows, I), (batch, P), (batch, H)
  Matrix ih, hh, hr;              // (GH, I), (GH, P), (P, H)
  const void *bias_ih, *bias_hh;  // (GH) or null
  void *y, *last_c;               // (rows, P), (batch, H)
  void* saved;                    // (rows, saved_width). Only the CPU can do without it.
  bool any_order;  // Whether a float sum's order, and so its last bits, may depend on the sizes.
  // On CUDA, `saved` then starts with the inputs' products, and the biases that join them.

  // On the CPU, a single step may read its weights from last to first. That changes no result, and
  // lets every second frame of a stream start with what is still in the cache.
  bool last_first;
};

struct Backward {
  const void* saved;                  // (rows, saved_width)
  const void *weight_hh, *weight_hr;  // (GH, P), (P, H); for CUDA, their transposes
  void* grad_y;                       // (rows, P); what later steps send back is added to it
  void* grad_h;                       // (batch, P), zero at first
  void* grad_c;                       // (batch, H): of the last c at first, then of the first
  void* grad_gates;                   // (rows, 4H), before their activations
};

void forward(const Layer& layer, const Forward& pass);
void backward(const Layer& layer, const Backward& pass);

// The row of h, or of its gradient, that `sample` reads at `step`.
template <class T>
MYLIB_INLINE T* state_row(const Step& step, int64_t sample, T* sequence, T* first, int64_t width) {
  return sample < step.carried ? sequence + (step.previous + sample) * width
                               : first + sample * width;
}

}  // namespace mylib::lstm
