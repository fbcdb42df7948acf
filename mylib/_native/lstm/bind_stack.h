// All layers of a module in one call on the CPU, in float32 and without gradients. It takes the
// module's own arguments, checks them and allocates its results, because on a frame of a stream
// each of those steps would take longer in Python than the arithmetic does.
#pragma once

#ifndef MYLIB_CUDA

#include "common/parallel.h"
#include "lstm/bind_weights.h"

namespace mylib::lstm {

// The lowest eight bits say which members of Weights each direction has. As in _ops/stack.py.
enum Form {
  kGru = 1 << 8,
  kBidirectional = 1 << 9,
  kBatchFirst = 1 << 10,
  kCell = 1 << 11,
  kHasState = 1 << 12,
};

inline Weights next_weights(const Tensors& all, int64_t& next, int64_t form) {
  const auto take = [&](int bit) { return form >> bit & 1 ? Optional(all[next++]) : Optional(); };
  return {take(0), take(1), take(2), take(3), take(4), take(5), take(6), take(7)};
}

// The sizes and contiguous strides of (count, batch, width), of which a call may lack the first
// two.
struct Axes {
  int64_t count = 0, sizes[3], strides[3];

  Axes(bool leading, int64_t length, bool batched, int64_t batch, int64_t width) {
    if (leading) sizes[count] = length, strides[count++] = batch * width;
    if (batched) sizes[count] = batch, strides[count++] = width;
    sizes[count] = width, strides[count++] = 1;
  }

  float* allocate(const Call& call, Tensors& results) const {
    const Tensor made = results.add(count, sizes, strides);
    return static_cast<float*>(
        call.dense_output(made, "a result", DType::kFloat32, {made.numel()}));
  }

  const float* read(const Call& call, const Tensor& state) const {
    require(state.dim() == count, "a state", "has the wrong shape");
    for (int64_t n = 0; n < count; ++n) {
      require(state.size(n) == sizes[n], "a state", "has the wrong shape");
    }
    return static_cast<const float*>(
        call.input(state, "a state", DType::kFloat32, {state.numel()}));
  }
};

inline void copy_rows(const float* from, int64_t from_stride, int64_t rows, int64_t width,
                      float* to, int64_t to_stride) {
  for (int64_t row = 0; row < rows; ++row) {
    memcpy(to + row * to_stride, from + row * from_stride, width * sizeof(float));
  }
}

// Takes x, the state's parts if there is one, and each direction's weights: one list is the
// quickest for torch to pass. Returns the outputs, unless it is a cell, then the last h, then an
// LSTM's last c.
inline Tensors bound_stack(const Tensors& tensors, int64_t form) {
  const bool gru = form & kGru, sequence = !(form & kCell), has_state = form & kHasState;
  const int64_t directions = form & kBidirectional ? 2 : 1, each = __builtin_popcount(form & 0xff);
  const int64_t first_weight = 1 + has_state * (2 - gru), weights = tensors.size() - first_weight;
  require((form & 3) == 3 && weights > 0 && weights % (each * directions) == 0 &&
              (sequence || weights == each) && tensors[first_weight + 1].dim() == 2,
          "the tensors", "do not have that form");
  const Tensor x = tensors[0], weight_hh = tensors[first_weight + 1];
  const Call call(x);
  const bool batched = x.dim() == 2 + sequence;
  const bool batch_first = sequence && batched && form & kBatchFirst;
  require(batched || x.dim() == 1 + sequence, "x", "has the wrong number of dimensions");

  Layer layer{false,
              gru,
              false,
              (form & 4) != 0,
              x.size(x.dim() - 1),
              0,
              weight_hh.size(1),
              sequence ? x.size(batch_first) : 1,
              batched ? x.size(sequence && !batch_first) : 1,
              nullptr};
  layer.hidden = weight_hh.size(0) / layer.gates();
  const int64_t steps = layer.steps, batch = layer.batch, rows = layer.rows();
  const int64_t hidden = layer.hidden, outputs = layer.outputs, count = weights / each;
  require(least(least(rows, layer.inputs), least(hidden, outputs)) > 0 &&
              most(layer.inputs, most(hidden, outputs)) <= kWidest &&
              (layer.projects ? !gru : outputs == hidden),
          "x or a weight", "has a bad size");
  const float* input = static_cast<const float*>(call.input(x, "x", DType::kFloat32, {x.numel()}));

  const Axes h_axes(sequence, count, batched, batch, outputs);
  const Axes c_axes(sequence, count, batched, batch, hidden);
  const float* const first_h = has_state ? h_axes.read(call, tensors[1]) : nullptr;
  const float* const first_c = has_state && !gru ? c_axes.read(call, tensors[2]) : first_h;
  Axes y_axes(true, steps, batched, batch, directions * outputs);
  if (batch_first) {
    std::swap(y_axes.sizes[0], y_axes.sizes[1]), std::swap(y_axes.strides[0], y_axes.strides[1]);
  }
  Tensors results;
  float* const y = sequence ? y_axes.allocate(call, results) : nullptr;
  float* const last_h = h_axes.allocate(call, results);
  float* const last_c = gru ? last_h : c_axes.allocate(call, results);

  const bool transposing = batch_first && least(steps, batch) > 1;
  const int64_t y_size = rows * directions * outputs,
                zeros_size = has_state ? 0 : batch * most(hidden, outputs);
  // The layers write to `other` and to y by turns, so that the last one writes to y.
  const int64_t other_size = count > directions || !sequence ? y_size : 0;
  const int64_t own_size = directions == 2 ? rows * outputs : 0;
  const Scratch<float> room(other_size + own_size + zeros_size + transposing * rows * layer.inputs);
  float *const other = room.part(), *const one_direction = other + other_size;
  float *const zeros = one_direction + own_size, *const by_steps = zeros + zeros_size;
  memset(zeros, 0, zeros_size * sizeof(float));
  static thread_local bool last_first = false;
  last_first = !last_first;
  if (transposing) {
    for (int64_t sample = 0, width = layer.inputs; sample < batch; ++sample) {
      copy_rows(input + sample * steps * width, width, steps, width, by_steps + sample * width,
                batch * width);
    }
    input = by_steps;
  }
  for (int64_t n = 0, next = first_weight; n < count; ++n) {
    float* const out = sequence && (count - 1 - n) / directions % 2 == 0 ? y : other;
    float* const own = directions == 2 ? one_direction : out;
    layer.reverse = n % directions;
    Forward pass = with_weights(call, layer, next_weights(tensors, next, form), !(form & 0xe0));
    pass.x = input, pass.y = own, pass.last_c = last_c + n * batch * hidden;
    pass.h = has_state ? first_h + n * batch * outputs : zeros;
    pass.c = has_state ? first_c + n * batch * hidden : zeros;
    pass.last_first = last_first;
    forward(layer, pass);
    if (!gru) {
      copy_rows(own + (layer.reverse ? 0 : rows - batch) * outputs, 0, 1, batch * outputs,
                last_h + n * batch * outputs, 0);
    }
    if (directions == 2) {
      copy_rows(own, outputs, rows, outputs, out + layer.reverse * outputs, 2 * outputs);
    }
    if (n % directions == directions - 1) input = out, layer.inputs = directions * outputs;
  }
  return results;
}

}  // namespace mylib::lstm

#endif
