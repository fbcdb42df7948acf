// The forward pass on the CPU. The inputs' product is taken for many steps at once, but no more
// than stay in cache; each step then adds the state's product to it and applies the gates.
#include "lstm/formulas.h"
#include "lstm/product.h"

namespace mylib::lstm {
namespace {

constexpr int64_t kChunkRows = 120, kMostRowsInPlace = 4;
constexpr double kCyclesPerGateVector = 60;

struct Sources {
  Source ih, hh, hr;
};

template <class A>
class alignas(kApart) ForwardShard {
 public:
  // `unprojected` is (batch, H), and shared by the team.
  ForwardShard(const Seat& seat, Arena& arena, const Layer& layer, const Forward& pass,
               const Sources& sources, A* unprojected)
      : layer_(layer),
        pass_(pass),
        seat_(seat),
        samples_(seat.samples(layer.batch)),
        chunk_steps_(bounded(kChunkRows / samples_.size(), 1, layer.steps)),
        ih_(sources.ih, seat, chunk_steps_ * samples_.size(), layer.steps > chunk_steps_, arena),
        hh_(sources.hh, seat, samples_.size(), layer.steps > 1, arena),
        hr_(sources.hr, seat, samples_.size(), layer.steps > 1, arena),
        bias_{arena.take<Vec<A>>(hh_.panels() * kGates), kGates, 0},
        state_bias_{arena.take<Vec<A>>(layer.is_gru * hh_.panels() * kGates), kGates, 0},
        from_state_(sums_in<A>(arena, layer.is_gru * hh_.panels(), samples_.size())),
        chunk_(sums_in<A>(arena, hh_.panels(), chunk_steps_ * samples_.size())),
        projected_(sums_in<A>(arena, hr_.panels(), samples_.size())),
        unprojected_(unprojected),
        last_first_(pass.last_first && layer.steps == 1 && sources.ih.in_place) {}

  void run(int64_t phase) {
    const int64_t number = layer_.projects ? phase / 2 : phase;
    const Step step = layer_.step(number);
    if (layer_.projects && phase % 2) return project(step);
    if (number == 0) {
      // A GRU's reset gate multiplies the state's product with its bias, so those stay apart.
      gather_bias(bias_, pass_.bias_ih, layer_.is_gru ? nullptr : pass_.bias_hh);
      if (layer_.is_gru) gather_bias(state_bias_, pass_.bias_hh, nullptr);
    }
    const int64_t rows = samples_.below(step.rows).size();
    set_state(step, rows);
    if (last_first_) hh_.read_in_place(rows, true);
    if (number == chunk_end_) multiply_inputs(number);
    advance(step, rows);
  }

 private:
  int64_t first_unit(int64_t n) const { return (hh_.units().begin + n) * kLanes<A>; }

  void gather_bias(Sums<A> to, const void* first, const void* second) {
    const int64_t hidden = layer_.hidden;
    Vec<A>* next = to.data;
    for (int64_t n = 0; n < hh_.units().size(); ++n) {
      const int64_t unit = first_unit(n);
      for (int gate = 0; gate < layer_.gates(); ++gate) {
        Vec<A> sum{};
        for (const void* bias : {first, second}) {
          if (bias) sum += load(static_cast<const A*>(bias) + gate * hidden + unit, hidden - unit);
        }
        *next++ = sum;
      }
    }
    while (next != to.at(hh_.panels(), 0)) *next++ = Vec<A>{};
  }

  void multiply_inputs(int64_t number) {
    chunk_end_ = least(number + chunk_steps_, layer_.steps);
    int64_t rows = 0;
    for (; number < chunk_end_; ++number) {
      const Step step = layer_.step(number);
      for (int64_t sample = samples_.begin; sample < samples_.below(step.rows).end; ++sample) {
        ih_.set_row(rows++, static_cast<const A*>(pass_.x) + (step.first + sample) * layer_.inputs);
      }
    }
    if (last_first_) ih_.read_in_place(rows, true);
    ih_.multiply(rows, bias_, chunk_);
    chunk_row_ = 0;
  }

  A* saved_row(int64_t row) const {
    return pass_.saved ? static_cast<A*>(pass_.saved) + row * layer_.saved_width() : nullptr;
  }

  void set_state(const Step& step, int64_t rows) {
    const int64_t width = layer_.outputs;
    const A* const y = static_cast<A*>(pass_.y);
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t sample = samples_.begin + row;
      const A* const h = state_row<const A>(step, sample, y, static_cast<const A*>(pass_.h), width);
      hh_.set_row(row, h);
      if (pass_.saved) {
        const Range own = seat_.columns(width);
        memcpy(saved_row(step.first + sample) + layer_.saved_h() + own.begin, h + own.begin,
               own.size() * sizeof(A));
      }
    }
  }

  void advance(const Step& step, int64_t rows) {
    const int64_t width = layer_.outputs;
    A* const y = static_cast<A*>(pass_.y);
    const Sums<A> sums = chunk_.from(0, chunk_row_);
    chunk_row_ += rows;
    hh_.multiply(rows, layer_.is_gru ? state_bias_ : sums, layer_.is_gru ? from_state_ : sums);
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t sample = samples_.begin + row, at = sample * layer_.hidden;
      A* const c = static_cast<A*>(pass_.last_c) + at;
      const A* const before = sample < step.carried ? c : static_cast<const A*>(pass_.c) + at;
      A* const out = layer_.projects ? unprojected_ + at : y + (step.first + sample) * width;
      A* const saved = saved_row(step.first + sample);
      if (layer_.is_gru) {
        apply_gru(sums.from(0, row), from_state_.from(0, row), before, c, out, saved);
      } else {
        apply_lstm(sums.from(0, row), before, c, out, saved);
      }
    }
  }

  MYLIB_INLINE void save(A* saved, int64_t unit, const Vec<A>* gates, Vec<A> c) const {
    const int64_t hidden = layer_.hidden;
    MYLIB_UNROLL
    for (int n = 0; n < kGates; ++n) store(saved + n * hidden + unit, gates[n], hidden - unit);
    store(saved + layer_.saved_c() + unit, c, hidden - unit);
  }

  MYLIB_INTERLEAVED void apply_gru(Sums<A> sums, Sums<A> from_state, const A* c, A* next_c, A* out,
                                   A* saved) const {
    const int64_t hidden = layer_.hidden, end = 3 * hh_.units().size();
    for (int64_t n = 0, unit = first_unit(0); n < end; n += 3, unit += kLanes<A>) {
      Vec<A> gates[kGates], state[3];
      MYLIB_UNROLL
      for (int k = 0; k < 3; ++k) {
        gates[k] = sums.vector(n + k, 0), state[k] = from_state.vector(n + k, 0);
      }
      const Vec<A> before = load(c + unit, hidden - unit);
      const Vec<A> after = advance_gru(gates, state, before);
      if (saved) save(saved, unit, gates, before);
      store(next_c + unit, after, hidden - unit);
      store(out + unit, after, hidden - unit);
    }
  }

  // In two loops, because the processor overlaps the turns of a short one better.
  MYLIB_INTERLEAVED void apply_lstm(Sums<A> sums, const A* c, A* next_c, A* out, A* saved) const {
    const int64_t hidden = layer_.hidden, panels = hh_.panels(), first = first_unit(0);
    for (int64_t panel = 0, unit = first; panel < panels; ++panel, unit += kLanes<A>) {
      Vec<A>* const slot = sums.at(panel, 0);
      Vec<A> gates[kGates] = {slot[0], slot[1], slot[2], slot[3]};
      activate(gates);
      const Vec<A> before = load(c + unit, hidden - unit);
      slot[0] = next_cell(gates, before), slot[1] = gates[3];
      if (saved) save(saved, unit, gates, before);
    }
    for (int64_t panel = 0, unit = first; panel < panels; ++panel, unit += kLanes<A>) {
      const Vec<A> after = sums.at(panel, 0)[0], output = sums.at(panel, 0)[1];
      store(next_c + unit, after, hidden - unit);
      store(out + unit, output * gate_tanh(after), hidden - unit);
    }
  }

  void project(const Step& step) {
    const int64_t rows = samples_.below(step.rows).size(), width = layer_.outputs;
    for (int64_t row = 0; row < rows; ++row) {
      const A* const values = unprojected_ + (samples_.begin + row) * layer_.hidden;
      hr_.set_row(row, values);
      if (A* const saved = saved_row(step.first + samples_.begin + row)) {
        const Range own = seat_.columns(layer_.hidden);
        memcpy(saved + layer_.saved_unprojected() + own.begin, values + own.begin,
               own.size() * sizeof(A));
      }
    }
    hr_.multiply(rows, Sums<A>::zeros(), projected_);
    for (int64_t row = 0; row < rows; ++row) {
      A* const y = static_cast<A*>(pass_.y) + (step.first + samples_.begin + row) * width;
      projected_.for_each_vector(hr_.units(), row, [&](int64_t column, Vec<A> sum) {
        store(y + column, sum, width - column);
      });
    }
  }

  const Layer& layer_;
  const Forward& pass_;
  Seat seat_;
  Range samples_;
  int64_t chunk_steps_, chunk_end_ = 0, chunk_row_ = 0;
  Product<A> ih_, hh_, hr_;
  Sums<A> bias_, state_bias_, from_state_, chunk_, projected_;
  A* unprojected_;
  bool last_first_;
};

template <class A>
void run(const Layer& layer, const Forward& pass) {
  const int64_t batch = layer.batch, projects = layer.projects;
  const auto source = [&](Matrix matrix, int gates, int64_t columns, int64_t depth, int64_t rows) {
    // Packed halves would be floats, and one row at a time waits for memory alone.
    const bool in_place = layer.rows() <= kMostRowsInPlace || (matrix.is_half && rows == 1);
    return Source{matrix, gates, columns, depth, false, in_place, !pass.any_order && !matrix.scale};
  };
  const Sources sources{
      source(pass.ih, layer.gates(), layer.hidden, layer.inputs, layer.rows()),
      source(pass.hh, layer.gates(), layer.hidden, layer.outputs, batch),
      source(pass.hr, 1, projects * layer.outputs, projects * layer.hidden, batch)};
  const int64_t panels = sources.hh.parts<A>();
  const double cycles = sources.ih.cycles<A>(layer.rows()) / layer.steps +
                        sources.hh.cycles<A>(batch) + sources.hr.cycles<A>(batch) +
                        kCyclesPerGateVector * panels * batch;
  const Scratch<A> unprojected(projects * batch * layer.hidden);
  const int64_t bytes = sources.ih.bytes<A>() + sources.hh.bytes<A>() + sources.hr.bytes<A>();
  run_team<ForwardShard<A>>(plan_team({layer.steps, batch, panels, cycles, bytes}),
                            layer.steps * (1 + projects), layer, pass, sources, unprojected.part());
}

}  // namespace

void forward(const Layer& layer, const Forward& pass) {
  (layer.is_double ? run<double> : run<float>)(layer, pass);
}

}  // namespace mylib::lstm
