// The forward pass on the CPU. The inputs' product is taken for many steps at once, but no more
// than stay in cache; each step then adds the state's product to it and applies the gates.
#include "lstm/formulas.h"
#include "lstm/product.h"

namespace mylib::lstm {
namespace {

constexpr int64_t kChunkRows = 120, kUnpackedRows = 4;
constexpr double kCyclesPerGateVector = 60;

struct Sources {
  Source ih, hh, hr;
};

template <class A>
class alignas(kApart) ForwardShare {
 public:
  // `unprojected` is (batch, H), and shared by the team.
  ForwardShare(const Seat& seat, Arena& arena, const Layer& layer, const Forward& pass,
               const Sources& sources, A* unprojected)
      : layer_(layer),
        pass_(pass),
        seat_(seat),
        samples_(seat.samples(layer.batch)),
        chunk_steps_(bounded(kChunkRows / samples_.size(), 1, layer.steps)),
        ih_(sources.ih, seat, chunk_steps_ * samples_.size(), layer.steps > chunk_steps_, arena),
        hh_(sources.hh, seat, samples_.size(), layer.steps > 1, arena),
        hr_(sources.hr, seat, samples_.size(), layer.steps > 1, arena),
        bias_{arena.take<Vec<A>>(hh_.panels().size() * kGates), kGates, 0},
        chunk_(Sums<A>::in(arena, hh_.panels().size(), chunk_steps_ * samples_.size())),
        projected_(Sums<A>::in(arena, hr_.panels().size(), samples_.size())),
        unprojected_(unprojected) {}

  void run(int64_t phase) {
    const int64_t number = layer_.projects ? phase / 2 : phase;
    const Step step = layer_.step(number);
    if (layer_.projects && phase % 2) return project(step);
    if (number == 0) gather_bias();
    if (number == chunk_end_) multiply_inputs(number);
    advance(step);
  }

 private:
  int64_t first_unit(int64_t panel) const { return (hh_.panels().begin + panel) * kLanes<A>; }

  void gather_bias() {
    for (int64_t panel = 0; panel < hh_.panels().size(); ++panel) {
      const int64_t unit = first_unit(panel);
      for (int gate = 0; gate < kGates; ++gate) {
        Vec<A> sum{};
        for (const void* bias : {pass_.bias_ih, pass_.bias_hh}) {
          if (!bias) continue;
          sum +=
              load(static_cast<const A*>(bias) + gate * layer_.hidden + unit, layer_.hidden - unit);
        }
        bias_.at(panel, 0)[gate] = sum;
      }
    }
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
    ih_.multiply(rows, bias_, chunk_);
    chunk_row_ = 0;
  }

  A* saved_row(int64_t row) const {
    return pass_.saved ? static_cast<A*>(pass_.saved) + row * layer_.saved_width() : nullptr;
  }

  void advance(const Step& step) {
    const int64_t rows = samples_.below(step.rows).size(), width = layer_.outputs;
    A* const y = static_cast<A*>(pass_.y);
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
    const Sums<A> sums = chunk_.from(0, chunk_row_);
    chunk_row_ += rows;
    hh_.multiply(rows, sums, sums);
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t sample = samples_.begin + row, at = sample * layer_.hidden;
      A* const c = static_cast<A*>(pass_.last_c) + at;
      apply_gates(sums.from(0, row),
                  sample < step.carried ? c : static_cast<const A*>(pass_.c) + at, c,
                  layer_.projects ? unprojected_ + at : y + (step.first + sample) * width,
                  saved_row(step.first + sample));
    }
  }

  // In two loops, because the processor overlaps the turns of a short one better.
  MYLIB_INTERLEAVED void apply_gates(Sums<A> sums, const A* c, A* next_c, A* out, A* saved) const {
    const int64_t hidden = layer_.hidden, panels = hh_.panels().size(), first = first_unit(0);
    for (int64_t panel = 0, unit = first; panel < panels; ++panel, unit += kLanes<A>) {
      Vec<A>* const slot = sums.at(panel, 0);
      Vec<A> gates[kGates] = {slot[0], slot[1], slot[2], slot[3]};
      activate(gates);
      const Vec<A> before = load(c + unit, hidden - unit);
      slot[0] = next_cell(gates, before), slot[1] = gates[3];
      if (saved) {
        MYLIB_UNROLL
        for (int n = 0; n < kGates; ++n) store(saved + n * hidden + unit, gates[n], hidden - unit);
        store(saved + layer_.saved_c() + unit, before, hidden - unit);
      }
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
      projected_.for_each_vector(hr_.panels(), row, width, [&](int64_t column, Vec<A> sum) {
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
  Sums<A> bias_, chunk_, projected_;
  A* unprojected_;
};

template <class A>
void run(const Layer& layer, const Forward& pass) {
  const int64_t batch = layer.batch, projects = layer.projects;
  const auto source = [&](Matrix matrix, Layout layout, int64_t columns, int64_t depth) {
    const bool unpacked = pass.any_order && !matrix.scale && layer.rows() <= kUnpackedRows;
    return Source{matrix, layout, columns, depth, unpacked};
  };
  const Sources sources{
      source(pass.ih, Layout::kGated, layer.hidden, layer.inputs),
      source(pass.hh, Layout::kGated, layer.hidden, layer.outputs),
      source(pass.hr, Layout::kPlain, projects * layer.outputs, projects * layer.hidden)};
  const int64_t panels = sources.hh.panels<A>();
  const double cycles = sources.ih.cycles<A>(layer.rows()) / layer.steps +
                        sources.hh.cycles<A>(batch) + sources.hr.cycles<A>(batch) +
                        kCyclesPerGateVector * panels * batch;
  const Scratch<A> unprojected(projects * batch * layer.hidden);
  const int64_t bytes = sources.ih.bytes<A>() + sources.hh.bytes<A>() + sources.hr.bytes<A>();
  run_team<ForwardShare<A>>(plan_team({layer.steps, batch, panels, cycles, bytes}),
                            layer.steps * (1 + projects), layer, pass, sources, unprojected.part());
}

}  // namespace

void forward(const Layer& layer, const Forward& pass) {
  (layer.is_double ? run<double> : run<float>)(layer, pass);
}

}  // namespace mylib::lstm
