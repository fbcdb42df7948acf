// The backward pass through time on the CPU. It leaves the gradients of the gates' sums, from
// which a few large matrix products give those of the inputs and weights.
#include "lstm/formulas.h"
#include "lstm/product.h"

namespace mylib::lstm {
namespace {

template <class A>
class alignas(kApart) BackwardShard {
 public:
  BackwardShard(const Seat& seat, Arena& arena, const Layer& layer, const Backward& pass,
                const Source& hh, const Source& hr)
      : layer_(layer),
        pass_(pass),
        samples_(seat.samples(layer.batch)),
        hh_(hh, seat, samples_.size(), layer.steps > 1, arena),
        hr_(hr, seat, samples_.size(), layer.steps > 1, arena),
        sums_(sums_in<A>(arena, most(hh_.panels(), hr_.panels()), samples_.size())) {}

  // Without a projection, a shard needs only the columns of grad_y that it has just finished, so
  // one phase ends a step and starts the next.
  static int64_t phases(const Layer& layer) {
    return layer.projects ? 2 * layer.steps : layer.steps + 1;
  }

  void run(int64_t phase) {
    const int64_t number = layer_.steps - 1 - (layer_.projects ? phase / 2 : phase);
    if (layer_.projects) {
      return phase % 2 ? send_back(layer_.step(number)) : through_gates(layer_.step(number));
    }
    if (phase > 0) send_back(layer_.step(number + 1));
    if (number >= 0) through_gates(layer_.step(number));
  }

 private:
  A* grad_y(int64_t row) const { return static_cast<A*>(pass_.grad_y) + row * layer_.outputs; }
  A* grad_gates(int64_t row) const {
    return static_cast<A*>(pass_.grad_gates) + row * kGates * layer_.hidden;
  }

  void through_gates(const Step& step) {
    const int64_t rows = samples_.below(step.rows).size(), first = step.first + samples_.begin;
    const int64_t hidden = layer_.hidden;
    if (layer_.projects) {
      for (int64_t row = 0; row < rows; ++row) hr_.set_row(row, grad_y(first + row));
      hr_.multiply(rows, Sums<A>::zeros(), sums_);
    }
    const Range units = (layer_.projects ? hr_ : hh_).units();
    for (int64_t row = 0; row < rows; ++row) {
      const A* const saved =
          static_cast<const A*>(pass_.saved) + (first + row) * layer_.saved_width();
      A* const grad_c = static_cast<A*>(pass_.grad_c) + (samples_.begin + row) * hidden;
      A* const out = grad_gates(first + row);
      sums_.for_each_vector(units, row, [&](int64_t unit, const Vec<A>& unprojected) {
        const int64_t count = hidden - unit;
        Vec<A> gates[kGates], grad = load(grad_c + unit, count);
        MYLIB_UNROLL
        for (int n = 0; n < kGates; ++n) gates[n] = load(saved + n * hidden + unit, count);
        const Vec<A> c = load(saved + layer_.saved_c() + unit, count);
        const Vec<A> grad_out =
            layer_.projects ? unprojected : load(grad_y(first + row) + unit, count);
        layer_.is_gru ? differentiate_gru(gates, c, grad_out, grad)
                      : differentiate(gates, c, grad_out, grad);
        MYLIB_UNROLL
        for (int n = 0; n < kGates; ++n) store(out + n * hidden + unit, gates[n], count);
        store(grad_c + unit, grad, count);
      });
    }
  }

  // Adds the gates' gradient to that of the state which the step read.
  void send_back(const Step& step) {
    const int64_t rows = samples_.below(step.rows).size(), width = layer_.outputs;
    for (int64_t row = 0; row < rows; ++row) {
      hh_.set_row(row, grad_gates(step.first + samples_.begin + row) + layer_.state_gates());
    }
    hh_.multiply(rows, Sums<A>::zeros(), sums_);
    for (int64_t row = 0; row < rows; ++row) {
      A* const grad =
          state_row(step, samples_.begin + row, grad_y(0), static_cast<A*>(pass_.grad_h), width);
      sums_.for_each_vector(hh_.units(), row, [&](int64_t column, Vec<A> sum) {
        store(grad + column, load(grad + column, width - column) + sum, width - column);
      });
    }
  }

  const Layer& layer_;
  const Backward& pass_;
  Range samples_;
  Product<A> hh_, hr_;
  Sums<A> sums_;
};

template <class A>
void run(const Layer& layer, const Backward& pass) {
  const int64_t projects = layer.projects;
  const Source hh{{pass.weight_hh, nullptr}, 1, layer.outputs, layer.gates() * layer.hidden, true};
  const Source hr{
      {pass.weight_hr, nullptr}, 1, projects * layer.hidden, projects * layer.outputs, true};
  const double cycles = hh.cycles<A>(layer.batch) + hr.cycles<A>(layer.batch);
  const int64_t bytes = hh.bytes<A>() + hr.bytes<A>();
  run_team<BackwardShard<A>>(plan_team({layer.steps, layer.batch, hh.parts<A>(), cycles, bytes}),
                             BackwardShard<A>::phases(layer), layer, pass, hh, hr);
}

}  // namespace

void backward(const Layer& layer, const Backward& pass) {
  (layer.is_double ? run<double> : run<float>)(layer, pass);
}

}  // namespace mylib::lstm
