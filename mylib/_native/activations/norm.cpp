// The norms on the CPU. A thread takes all that shares statistics through both of its passes, so
// the second finds x in the cache and memory is read once.
#include "activations/norm_tiles.h"
#include "common/parallel.h"
#include "common/transpose.h"

namespace mylib::activations {
namespace {

using namespace tiles;

constexpr int64_t kRunElements = 8192, kColumnRows = 128, kWidest = 1024, kPadding = 64;

// Cuts x into blocks that need nothing from each other, and those into tiles.
//
// Where a channel lies in long runs, a block is a set and a tile holds runs of one channel, or
// the only run of each of several. Otherwise a block is a sample, and a tile holds rows in which
// channels lie side by side. Narrow rows are joined `fold` at a time, so that few steps are
// partial.
struct Cut {
  NormShape s;
  bool by_columns;
  int64_t fold = 1;
  int64_t channels;    // Of a tile.
  int64_t rows;        // Of a tile.
  int64_t pieces = 1;  // Of a run.
  int64_t parts;       // The tiles that a cell is spread over.

  explicit Cut(const NormShape& shape)
      : s(shape), by_columns(s.inner == 1 || (s.inner < 32 && s.outer >= 16)) {
    if (by_columns) {
      channels = least(s.channels, kWidest / s.inner);
      while (fold * s.stride() % 64 && 2 * fold * s.stride() <= kWidest) fold *= 2;
      while (fold * s.stride() < 128) fold *= 2;
      rows = kColumnRows;
    } else {
      channels = s.outer == 1 ? bounded(kRunElements / s.inner, 1, s.cells_per_set()) : 1;
      pieces = ceil_div(s.inner, kRunElements);
      rows = most(1, kRunElements / s.inner);
    }
    parts = ceil_div(s.outer, rows * fold) * pieces;
  }

  int64_t blocks() const { return by_columns ? s.samples : s.sets(); }
  int64_t sets_per_block() const { return by_columns ? s.groups : 1; }
  int64_t tiles() const { return parts * ceil_div(sets_per_block() * s.cells_per_set(), channels); }
  // The length of a sample's row of coefficients, and how often a channel repeats in it.
  int64_t repeats() const { return by_columns ? s.inner : 1; }
  int64_t pitch() const { return fold * s.channels * repeats() + kPadding; }
};

struct Place {
  Tile tile;
  int64_t sample, channel, channels, part;
};

Place place_of(const Cut& cut, int64_t block, int64_t number) {
  const NormShape& s = cut.s;
  TaskNumber task{number};
  const int64_t part = task.take(cut.parts);
  if (cut.by_columns) {
    const int64_t channel = task.rest * cut.channels, first = part * cut.rows * cut.fold;
    const int64_t channels = least(cut.channels, s.channels - channel), width = channels * s.inner;
    const int64_t count = least(cut.rows * cut.fold, s.outer - first);
    return {{s.start_of(block, channel) + first * s.stride(), ceil_div(count, cut.fold),
             cut.fold * s.stride(), least(count, cut.fold) * width,
             ((count - 1) % cut.fold + 1) * width},
            block,
            channel,
            channels,
            part};
  }
  const int64_t sample = block / s.groups;
  const int64_t channel = block % s.groups * s.cells_per_set() + task.rest * cut.channels;
  const int64_t first = part / cut.pieces * cut.rows, column = part % cut.pieces * kRunElements;
  const int64_t width = least(kRunElements, s.inner - column);
  return {{s.start_of(sample, channel) + first * s.stride() + column,
           least(cut.rows, s.outer - first), s.stride(), width, width},
          sample,
          channel,
          least(cut.channels, s.cells_per_set() - task.rest * cut.channels),
          part};
}

// Calls `body(tile, k)` for each of a place's channels, or once if they lie in columns.
template <class Body>
MYLIB_INLINE void for_tiles(const Cut& cut, const Place& p, Body body) {
  Tile tile = p.tile;
  for (int64_t k = 0; k < (cut.by_columns ? 1 : p.channels); ++k, tile.start += cut.s.inner) {
    body(tile, k);
  }
}

// The steps of a pass, in order. Each block takes them all.
struct Steps {
  virtual void prepare(int64_t set) = 0;
  virtual void reduce(const Place& place) = 0;
  virtual void conclude(int64_t set) = 0;
  virtual void write(const Place& place) = 0;
};

void run(const Cut& cut, Steps& steps, bool reduces, bool writes) {
  const int64_t blocks = cut.blocks(), tiles = cut.tiles(), sets = cut.sets_per_block();
  const int64_t block_size = sets * cut.s.set_size();
  constexpr int64_t kGrain = 16384;
  if (parts_to_balance(blocks, thread_count(), 2) == 1 || blocks * block_size <= kGrain) {
    return parallel_for(blocks, ceil_div(kGrain, block_size), [&](int64_t begin, int64_t end) {
      for (int64_t block = begin; block < end; ++block) {
        for (int64_t n = 0; n < sets; ++n) steps.prepare(block * sets + n);
        for (int64_t n = 0; reduces && n < tiles; ++n) steps.reduce(place_of(cut, block, n));
        for (int64_t n = 0; n < sets; ++n) steps.conclude(block * sets + n);
        // From the end, which is what the caches hold of a large block.
        for (int64_t n = tiles; writes && n--;) steps.write(place_of(cut, block, n));
      }
    });
  }
  // Too few blocks to keep the threads busy, so they share each step.
  for (int64_t set = 0; set < blocks * sets; ++set) steps.prepare(set);
  parallel_for(reduces ? blocks * tiles : 0, 1, [&](int64_t begin, int64_t end) {
    for (int64_t n = begin; n < end; ++n) steps.reduce(place_of(cut, n / tiles, n % tiles));
  });
  parallel_for(blocks * sets, ceil_div(kGrain, cut.parts), [&](int64_t begin, int64_t end) {
    for (int64_t set = begin; set < end; ++set) steps.conclude(set);
  });
  parallel_for(writes ? blocks * tiles : 0, 1, [&](int64_t begin, int64_t end) {
    for (int64_t n = end; n-- > begin;) steps.write(place_of(cut, n / tiles, n % tiles));
  });
}

// What both passes keep between their steps.
template <class A>
struct Tables : Steps {
  static constexpr int kCoefficients = sizeof(Coefficients<A>) / sizeof(A*);
  const Norm n;
  const Cut cut;
  Scratch<Sums> partials;  // (cells, parts)
  Scratch<A> table;        // Each coefficient, as (samples, pitch).

  explicit Tables(const Norm& norm)
      : n(norm),
        cut(n.shape),
        partials(n.shape.cells() * cut.parts),
        table(n.shape.samples * cut.pitch(), kCoefficients) {
    for (int k = 0; k < kCoefficients; ++k) {
      for (int64_t sample = 1; sample <= n.shape.samples; ++sample) {
        memset(table.part(k) + sample * cut.pitch() - kPadding, 0, kPadding * sizeof(A));
      }
    }
  }

  Coefficients<A> coefficients(int64_t sample, int64_t channel) const {
    const int64_t at = sample * cut.pitch() + channel * cut.repeats();
    return {table.part(0) + at, table.part(1) + at, table.part(2) + at, table.part(3) + at,
            table.part(4) + at};
  }

  // Calls `body` with each of the columns below `width` that hold the first channel.
  template <class Body>
  MYLIB_INLINE void for_columns(int64_t width, Body body) const {
    if (cut.fold == 1 && cut.repeats() == 1) return body(0);
    for (int64_t start = 0; start < width; start += n.shape.channels * cut.repeats()) {
      for (int64_t column = start; column < start + cut.repeats(); ++column) body(column);
    }
  }

  void set_affine(int64_t set) {
    const int64_t sample = set / n.shape.groups, count = n.shape.cells_per_set();
    const A mean = static_cast<const A*>(n.mean)[set], inverse = inverse_deviation<A>(n, set);
    for (int64_t first = set % n.shape.groups * count, at = first; at < first + count; ++at) {
      const Coefficients<A> c = coefficients(sample, at);
      const A scale = weight_of<A>(n, at) * inverse, shift = bias_of<A>(n, at);
      for_columns(cut.pitch() - kPadding, [&](int64_t column) {
        c.mean[column] = mean, c.scale[column] = scale, c.shift[column] = shift;
      });
    }
  }

  Sums& partial(const Place& p, int64_t channel) const {
    return partials
        .part()[(p.sample * n.shape.channels + p.channel + channel) * cut.parts + p.part];
  }

  Sums total(int64_t first_cell, int64_t cells) const {
    Sums sums{};
    const Sums* from = partials.part() + first_cell * cut.parts;
    for (int64_t part = 0; part < cells * cut.parts; ++part) sums += from[part];
    return sums;
  }
};

template <class A>
struct ColumnTotals {
  A first[kWidest + kPadding], second[kWidest + kPadding];

  Totals<A> cleared(int64_t width) {
    memset(first, 0, round_up(width, kPadding) * sizeof(A));
    memset(second, 0, round_up(width, kPadding) * sizeof(A));
    return {first, second};
  }
  Sums at(int64_t column) const { return {first[column], second[column]}; }
  Sums across_lanes() const {
    return {sum_of_lanes<A>(load(first)), sum_of_lanes<A>(load(second))};
  }
};

template <class T, class A = Acc<T>>
struct NormForward final : Tables<A> {
  using Tables<A>::n, Tables<A>::cut;
  const T* const x = static_cast<const T*>(n.x);
  const Curve<A> curve = curve_of<A, false>(n.kind);

  explicit NormForward(const Norm& norm) : Tables<A>(norm) {}

  void prepare(int64_t) override {}

  // Squares are summed about the mean of the tile's first eighth. That lies within three of the
  // tile's deviations of its mean, whatever the data, so little cancels.
  void reduce(const Place& p) override { cut.by_columns ? reduce_columns(p) : reduce_runs(p); }

  void reduce_runs(const Place& p) {
    ColumnTotals<A> totals;
    Tile tile = p.tile;
    tile.last_width = tile.width *= p.channels;  // Neighbours in a set are summed as one run.
    Tile head = tile;
    head.rows = ceil_div(head.rows, 8);
    if (tile.rows < 8) head.width = head.last_width = ceil_div(head.width * tile.rows, 8);
    A pivot = widen(x[head.start]);
    add_moments<T, false>(head, x, &pivot, {totals.first, totals.second});
    pivot += sum_of_lanes<A>(load(totals.first)) / (head.rows * head.width);
    add_moments<T, false>(tile, x, &pivot, {totals.first, totals.second});
    const double origin = origin_of<T>(n, p.sample, p.channel / n.shape.cells_per_set());
    this->partial(p, 0) = totals.across_lanes().moved(pivot - origin, tile.rows * tile.width);
    for (int64_t k = 1; k < p.channels; ++k) this->partial(p, k) = {};
  }

  void reduce_columns(const Place& p) {
    ColumnTotals<A> totals;
    A pivots[kWidest + kPadding];
    pivots[0] = 0;  // g++ cannot tell that a tile is never empty, and would warn.
    Tile head = p.tile;
    head.rows = ceil_div(head.rows, 8), head.last_width = head.width;
    const int64_t padded = round_up(head.width, kPadding);
    for (int64_t at = 0; at < padded; at += kLanes<A>) {
      store(pivots + at, at < head.width ? load(x + head.start + at, head.width - at) : Vec<A>{});
    }
    add_moments<T, true>(head, x, pivots, totals.cleared(head.width));
    for (int64_t at = 0; at < padded; at += kLanes<A>) {
      store(pivots + at, load(pivots + at) + load(totals.first + at) / static_cast<A>(head.rows));
    }
    add_moments<T, true>(p.tile, x, pivots, totals.cleared(head.width));
    const int64_t per_set = n.shape.cells_per_set();
    const T* origin = x + n.shape.start_of(p.sample, p.channel / per_set * per_set);
    for (int64_t channel = 0, place = p.channel % per_set; channel < p.channels; ++channel) {
      Sums sums{};
      this->for_columns(head.width, [&](int64_t column) {
        column += channel * n.shape.inner;
        const double distance = double{pivots[column]} - widen(*origin);
        sums += totals.at(column).moved(distance, p.tile.rows - (column >= p.tile.last_width));
      });
      this->partial(p, channel) = sums;
      if (++place == per_set) place = 0, origin += per_set * n.shape.inner;
    }
  }

  void conclude(int64_t set) override {
    if (!n.fixed) {
      const int64_t cells = n.shape.cells_per_set();
      const double origin = origin_of<T>(n, set / n.shape.groups, set % n.shape.groups);
      store_statistics<A>(n, set, origin, this->total(set * cells, cells));
    }
    this->set_affine(set);
  }

  void write(const Place& p) override {
    for_tiles(cut, p, [&](Tile tile, int64_t k) {
      (cut.by_columns ? write_output<T, true>
                      : write_output<T, false>)(tile, x, static_cast<T*>(n.result),
                                                this->coefficients(p.sample, p.channel + k), curve);
    });
  }
};

// The first step leaves dz in the result, so that the activation's slope is computed once.
template <class T, class A = Acc<T>>
struct NormBackward final : Tables<A> {
  using Tables<A>::n, Tables<A>::cut;
  const T *const x = static_cast<const T*>(n.x), *const grad;
  T* const result = static_cast<T*>(n.result);
  const Curve<A> slope = curve_of<A, true>(n.kind);
  Scratch<Sums> cells{n.shape.cells()};

  NormBackward(const Norm& norm, const void* output)
      : Tables<A>(norm), grad(static_cast<const T*>(output)) {}

  void prepare(int64_t set) override { this->set_affine(set); }

  void reduce(const Place& p) override {
    ColumnTotals<A> totals;
    const Totals<A> into = totals.cleared(cut.by_columns ? p.tile.width : 0);
    for_tiles(cut, p, [&](Tile tile, int64_t k) {
      (cut.by_columns
           ? add_gradients<T, true>
           : add_gradients<T, false>)(tile, x, grad, slope || n.fixed ? result : nullptr, n.fixed,
                                      this->coefficients(p.sample, p.channel + k), slope, into);
      if (!cut.by_columns) this->partial(p, k) = totals.across_lanes();
    });
    if (!cut.by_columns) return;
    for (int64_t channel = 0; channel < p.channels; ++channel) {
      Sums sums{};
      this->for_columns(p.tile.width, [&](int64_t column) {
        sums += totals.at(column + channel * n.shape.inner);
      });
      this->partial(p, channel) = sums;
    }
  }

  void conclude(int64_t set) override {
    const int64_t sample = set / n.shape.groups, count = n.shape.cells_per_set();
    const int64_t first = set % n.shape.groups * count;
    const double inverse = inverse_deviation<A>(n, set);
    Sums weighted{};
    for (int64_t k = 0; k < count; ++k) {
      const Sums sums = this->total(set * count + k, 1);
      const double weight = weight_of<A>(n, first + k);
      cells.part()[set * count + k] = {sums.first, sums.second * inverse};
      weighted += {sums.first * weight, sums.second * weight};
    }
    const auto correction = Correction<A>::of(n, inverse, weighted);
    for (int64_t k = 0; k < count; ++k) {
      const Coefficients<A> c = this->coefficients(sample, first + k);
      this->for_columns(cut.pitch() - kPadding, [&](int64_t column) {
        c.linear[column] = correction.linear, c.constant[column] = correction.constant;
      });
    }
  }

  void write(const Place& p) override {
    for_tiles(cut, p, [&](Tile tile, int64_t k) {
      (cut.by_columns ? write_gradient<T, true>
                      : write_gradient<T, false>)(tile, x, slope ? result : grad, result,
                                                  this->coefficients(p.sample, p.channel + k));
    });
  }
};

}  // namespace

int64_t norm_workspace(const NormShape&) { return 0; }

void norm_forward(const Norm& norm) {
  visit_float(norm.dtype, [&](auto type) {
    NormForward<decltype(type)> pass(norm);
    run(pass.cut, pass, !norm.fixed, true);
  });
}

void norm_backward(const Norm& norm, const NormGradients& gradients) {
  visit_float(norm.dtype, [&](auto type) {
    NormBackward<decltype(type)> pass(norm, gradients.output);
    run(pass.cut, pass, true, !norm.fixed);
    for (int64_t channel = 0; channel < norm.shape.channels; ++channel) {
      store_channel_gradients<Acc<decltype(type)>>(norm.shape, gradients, pass.cells.part(),
                                                   channel);
    }
  });
}

}  // namespace mylib::activations
