// Both passes on CUDA. All inputs are multiplied at once: in a float layer, by the caller's cuBLAS.
// Then each step is one launch across the whole GPU, which quantizes the state, multiplies it and
// applies the gates.
#include "lstm/products.cuh"

namespace mylib::lstm {
namespace {

// What the ends of every step's product know.
template <class A, class Pass>
struct At {
  Layer layer;
  Pass pass;
  Step step;

  __device__ auto* saved(int64_t sample) const {
    using Element = std::conditional_t<std::is_same_v<Pass, Forward>, A, const A>;
    return static_cast<Element*>(pass.saved) + (step.first + sample) * layer.saved_width();
  }
  __device__ A* row_of(void* sequence, int64_t sample, int64_t width) const {
    return static_cast<A*>(sequence) + (step.first + sample) * width;
  }
};

template <class A>
struct Gates : At<A, Forward> {
  __device__ const A* row(int64_t sample) const {
    return state_row(this->step, sample, static_cast<const A*>(this->pass.y),
                     static_cast<const A*>(this->pass.h), this->layer.outputs);
  }
  __device__ A start(int64_t sample, int64_t column) const {
    if (!this->layer.is_gru) return this->saved(sample)[column];
    return this->pass.bias_hh ? static_cast<const A*>(this->pass.bias_hh)[column] : 0;
  }
  __device__ void finish(int64_t sample, int64_t unit, A* gates) const {
    const Layer& layer = this->layer;
    const int64_t at = sample * layer.hidden + unit;
    A* const saved = this->saved(sample);
    A* const last_c = static_cast<A*>(this->pass.last_c);
    const A before =
        (sample < this->step.carried ? last_c : static_cast<const A*>(this->pass.c))[at];
    A after, output;
    if (layer.is_gru) {
      const A from_state[] = {gates[0], gates[1], gates[2]};
      MYLIB_UNROLL
      for (int n = 0; n < 3; ++n) gates[n] = saved[n * layer.hidden + unit];
      output = after = advance_gru(gates, from_state, before);
    } else {
      activate(gates);
      after = next_cell(gates, before);
      output = gates[3] * gate_tanh(after);
    }
    MYLIB_UNROLL
    for (int n = 0; n < kGates; ++n) saved[n * layer.hidden + unit] = gates[n];
    saved[layer.saved_c() + unit] = before;
    for (int64_t n = unit; n < layer.outputs; n += layer.hidden) {
      saved[layer.saved_h() + n] = row(sample)[n];
    }
    last_c[at] = after;
    A* const out = layer.projects ? saved + layer.saved_unprojected()
                                  : this->row_of(this->pass.y, sample, layer.outputs);
    out[unit] = output;
  }
};

template <class A>
__device__ __forceinline__ void store_panel(A* row, int64_t width, int64_t panel, const A* sums) {
  MYLIB_UNROLL
  for (int n = 0; n < kGates; ++n) {
    if (panel * kGates + n < width) row[panel * kGates + n] = sums[n];
  }
}

template <class A>
struct Projection : At<A, Forward> {
  __device__ const A* row(int64_t sample) const {
    return this->saved(sample) + this->layer.saved_unprojected();
  }
  __device__ A start(int64_t, int64_t) const { return 0; }
  __device__ void finish(int64_t sample, int64_t panel, A* sums) const {
    const int64_t width = this->layer.outputs;
    store_panel(this->row_of(this->pass.y, sample, width), width, panel, sums);
  }
};

// Takes the gradient of a step's output through the projection, if any, and through the gates.
template <class A>
struct ThroughGates : At<A, Backward> {
  __device__ const A* row(int64_t sample) const {
    return this->row_of(this->pass.grad_y, sample, this->layer.outputs);
  }
  __device__ A start(int64_t, int64_t) const { return 0; }
  __device__ void finish(int64_t sample, int64_t panel, A* sums) const {
    MYLIB_UNROLL
    for (int n = 0; n < kGates; ++n) {
      if (panel * kGates + n < this->layer.hidden) one_unit(sample, panel * kGates + n, sums[n]);
    }
  }
  __device__ void one_unit(int64_t sample, int64_t unit, A grad_out) const {
    const int64_t hidden = this->layer.hidden;
    const A* const saved = this->saved(sample) + unit;
    A gates[kGates] = {saved[0], saved[hidden], saved[2 * hidden], saved[3 * hidden]};
    const A c = saved[this->layer.saved_c()];
    A& grad_c = static_cast<A*>(this->pass.grad_c)[sample * hidden + unit];
    this->layer.is_gru ? differentiate_gru(gates, c, grad_out, grad_c)
                       : differentiate(gates, c, grad_out, grad_c);
    A* const out = this->row_of(this->pass.grad_gates, sample, kGates * hidden) + unit;
    MYLIB_UNROLL
    for (int n = 0; n < kGates; ++n) out[n * hidden] = gates[n];
  }
};

constexpr int kThreads = 128;

template <class A>
__global__ void __launch_bounds__(kThreads) through_gates_kernel(const ThroughGates<A> ends) {
  MYLIB_FOR_EACH_INDEX(index, ends.step.rows * ends.layer.hidden) {
    const int64_t sample = index / ends.layer.hidden, unit = index % ends.layer.hidden;
    ends.one_unit(sample, unit, ends.row(sample)[unit]);
  }
}

// Adds the gates' gradient to that of the state which the step read.
template <class A>
struct SendBack : At<A, Backward> {
  __device__ const A* row(int64_t sample) const {
    return this->row_of(this->pass.grad_gates, sample, kGates * this->layer.hidden) +
           this->layer.state_gates();
  }
  __device__ A* target(int64_t sample) const {
    return state_row(this->step, sample, static_cast<A*>(this->pass.grad_y),
                     static_cast<A*>(this->pass.grad_h), this->layer.outputs);
  }
  __device__ A start(int64_t sample, int64_t column) const { return target(sample)[column]; }
  __device__ void finish(int64_t sample, int64_t panel, A* sums) const {
    store_panel(target(sample), this->layer.outputs, panel, sums);
  }
};

template <class A>
void run_forward(const Layer& layer, const Forward& pass) {
  const int hidden = static_cast<int>(layer.hidden), outputs = static_cast<int>(layer.outputs);
  if (!pass.any_order) {
    all_steps::multiply({static_cast<const float*>(pass.x), pass.ih,
                         static_cast<const float*>(pass.bias_ih),
                         layer.is_gru ? nullptr : static_cast<const float*>(pass.bias_hh),
                         static_cast<float*>(pass.saved), layer.rows(), layer.gates() * hidden,
                         layer.saved_width(), static_cast<int>(layer.inputs)});
  }
  for (int64_t number = 0; number < layer.steps; ++number) {
    const At<A, Forward> at{layer, pass, layer.step(number)};
    one_step::multiply<A, true>(
        {pass.hh, at.step.rows, hidden, outputs, layer.gates(), pass.any_order}, Gates<A>{at});
    if (layer.projects) {
      one_step::multiply<A, true>({pass.hr, at.step.rows, outputs, hidden, 0, pass.any_order},
                                  Projection<A>{at});
    }
  }
}

template <class A>
void run_backward(const Layer& layer, const Backward& pass) {
  const int hidden = static_cast<int>(layer.hidden), outputs = static_cast<int>(layer.outputs);
  for (int64_t number = layer.steps - 1; number >= 0; --number) {
    const At<A, Backward> at{layer, pass, layer.step(number)};
    const int64_t rows = at.step.rows;
    if (layer.projects) {
      one_step::multiply<A, false>({{pass.weight_hr, nullptr}, rows, hidden, outputs, 0, true},
                                   ThroughGates<A>{at});
    } else {
      launch(through_gates_kernel<A>, ceil_div(rows * hidden, kThreads), kThreads, 0,
             ThroughGates<A>{at});
    }
    one_step::multiply<A, false>(
        {{pass.weight_hh, nullptr}, rows, outputs, layer.gates() * hidden, 0, true},
        SendBack<A>{at});
  }
}

}  // namespace

void forward(const Layer& layer, const Forward& pass) {
  (layer.is_double ? run_forward<double> : run_forward<float>)(layer, pass);
}

void backward(const Layer& layer, const Backward& pass) {
  (layer.is_double ? run_backward<double> : run_backward<float>)(layer, pass);
}

}  // namespace mylib::lstm
