// Fake quantization on the CPU. Lanes always run along memory. Where a channel's runs are shorter
// than a vector or two, as on the last axis, each lane reads its step from a table of one period.
#include "common/elementwise.h"
#include "common/transpose.h"
#include "quantization/passes.h"

namespace mylib::quantization {

template <class A>
MYLIB_INLINE Step<Vec<A>> in_all_lanes(const Step<A>& step) {
  using V = Vec<A>;
  return {splat<V>(step.scale), splat<V>(step.inverse), splat<V>(step.zero_point)};
}

// The steps of the first `count` elements, and of a vector's worth beyond.
template <class A>
class StepTable {
 public:
  MYLIB_NOINLINE StepTable(const QParams& qparams, int64_t count) : rows_(count + kLanes<A>, 3) {
    A *scale = rows_.part(0), *inverse = rows_.part(1), *zero_point = rows_.part(2);
    for (int64_t n = 0, channel = 0; count > 0 && n < count + kLanes<A>; ++channel) {
      if (channel == qparams.channels.count) channel = 0;
      const Step<A> step = step_of<A>(qparams, channel);
      for (const int64_t end = least(n + qparams.channels.inner, count + kLanes<A>); n < end; ++n) {
        scale[n] = step.scale, inverse[n] = step.inverse, zero_point[n] = step.zero_point;
      }
    }
  }

  Step<const A*> rows() const { return {rows_.part(0), rows_.part(1), rows_.part(2)}; }

 private:
  Scratch<A> rows_;
};

template <class A>
MYLIB_INLINE Step<Vec<A>> load_step(const Step<const A*>& table, int64_t at) {
  return {load(table.scale + at), load(table.inverse + at), load(table.zero_point + at)};
}

template <class A>
struct FakeQuantize {
  static constexpr int kOperands = kX | kWritesBit;
  using V = Vec<A>;

  const QParams* qparams;
  A low, high;
  Step<const A*> table;
  int64_t table_size;  // Zero when runs are long.
  int64_t at = 0;      // In the table, or else the channel.
  int64_t left = 0;    // Of the channel's run.
  Step<V> present = {};

  void seek(int64_t index) {
    const Channels& channels = qparams->channels;
    at = table_size ? index % table_size : index / channels.inner % channels.count;
    left = channels.inner - index % channels.inner;
    if (!table_size) present = in_all_lanes(step_of<A>(*qparams, at));
  }

  MYLIB_INLINE V operator()(V x, V, Mask<V>& passes) {
    Step<V> step = present;
    if (table_size) {
      step = load_step(table, at);
      at += kLanes<A> - (at + kLanes<A> >= table_size ? table_size : 0);
    } else if ((left -= kLanes<A>) < 0) {
      at = at + 1 == qparams->channels.count ? 0 : at + 1;
      present = in_all_lanes(step_of<A>(*qparams, at));
      const Mask<V> old = lanes_between<V>(0, left + kLanes<A>);
      step = {old ? step.scale : present.scale, old ? step.inverse : present.inverse,
              old ? step.zero_point : present.zero_point};
      left += qparams->channels.inner;
    }
    const Quantized<V> quantized(x, step, low, high);
    passes = quantized.in_range;
    return quantized.steps * step.scale;
  }
};

template <class T, class Reducer>
struct Visitor {
  using V = Wide<T>;
  static constexpr int64_t kAhead = 2048 / sizeof(T);
  Reducer reducer;
  const T *x, *grad;
  T* result;
  bool stream;

  // Joins the `count` elements at `at`, or a vector of them if there are more, into `running`.
  MYLIB_INLINE Two<V> operator()(Two<V> running, int64_t at, int64_t count,
                                 const Step<V>& step) const {
    V grads{}, results;
    if constexpr (Reducer::kUsesQParams) grads = load(grad + at, count);
    Two<V> two = reducer.visit(load(x + at, count), grads, step, results);
    if constexpr (Reducer::kUsesQParams) {
      __builtin_prefetch(grad + at + kAhead);
      stream ? isa::stream(result + at, narrow_lanes<T>(results))
             : store(result + at, results, count);
    }
    __builtin_prefetch(x + at + kAhead);
    if (count < kWidth<T>) {
      const Mask<V> real = lanes_between<V>(0, count);
      const Two<V> start = Reducer::template start<V>();
      two = {real ? two.first : start.first, real ? two.second : start.second};
    }
    return Reducer::join(running, two);
  }
};

template <class T, class Reducer>
void reduce_runs(const Visitor<T, Reducer> visit, const Reduction& plan, const QParams& qparams,
                 Acc<T>* partials, int64_t begin, int64_t end) {
  using A = Acc<T>;
  using V = Vec<A>;
  const Channels channels = plan.channels;
  for (int64_t task = begin; task < end; ++task) {
    // Pieces vary fastest, so that a thread walks along memory.
    TaskNumber number{task};
    const int64_t piece = number.take(plan.pieces), channel = number.take(channels.count);
    const int64_t first = piece * plan.width, count = least(plan.width, channels.inner - first);
    const int64_t last_row = least((number.rest + 1) * plan.rows, channels.outer);
    const Step<V> step =
        Reducer::kUsesQParams ? in_all_lanes(step_of<A>(qparams, channel)) : Step<V>{};
    Two<V> lanes = Reducer::template start<V>();
    for (int64_t row = number.rest * plan.rows; row < last_row; ++row) {
      const int64_t at = row * channels.period() + channel * channels.inner + first;
      int64_t n = 0;
      if constexpr (!Reducer::kUsesQParams) {  // Order does not matter to a range, so chains may
                                               // overlap.
        Two<V> other = lanes;
        for (; n + 2 * kWidth<T> <= count; n += 2 * kWidth<T>) {
          lanes = visit(lanes, at + n, kWidth<T>, step);
          other = visit(other, at + n + kWidth<T>, kWidth<T>, step);
        }
        lanes = Reducer::join(lanes, other);
      }
      for (; n < count; n += kWidth<T>) lanes = visit(lanes, at + n, count - n, step);
    }
    Two<A> two = Reducer::template start<A>();
    for (int n = 0; n < kWidth<T>; ++n) two = Reducer::join(two, {lanes.first[n], lanes.second[n]});
    const int64_t slot = (number.rest * plan.pieces + piece) * channels.count + channel;
    partials[slot] = two.first, partials[plan.partials() + slot] = two.second;
  }
}

constexpr int64_t kColumnBlock = 2048;

template <class T, class Reducer>
void reduce_columns(const Visitor<T, Reducer> visit, const Reduction& plan,
                    const Step<const Acc<T>*> table, Acc<T>* partials, int64_t begin, int64_t end) {
  using V = Wide<T>;
  for (int64_t task = begin; task < end; ++task) {
    TaskNumber number{task};
    const int64_t first = number.take(ceil_div(plan.width, kColumnBlock)) * kColumnBlock;
    const int64_t count = least(kColumnBlock, plan.width - first);
    Two<V> sums[kColumnBlock / kWidth<T>];
    for (int64_t n = 0; n < count; n += kWidth<T>)
      sums[n / kWidth<T>] = Reducer::template start<V>();
    for (int64_t row = number.rest * plan.rows; row < (number.rest + 1) * plan.rows; ++row) {
      const int64_t at = row * plan.width + first,
                    real = least(count, plan.channels.elements() - at);
      for (int64_t n = 0; n < real; n += kWidth<T>) {
        const Step<V> step = Reducer::kUsesQParams ? load_step(table, first + n) : Step<V>{};
        sums[n / kWidth<T>] = visit(sums[n / kWidth<T>], at + n, real - n, step);
      }
    }
    Acc<T>* to = partials + number.rest * plan.width + first;
    for (int64_t n = 0; n < count; n += kWidth<T>) {
      store(to + n, sums[n / kWidth<T>].first, count - n);
      store(to + plan.partials() + n, sums[n / kWidth<T>].second, count - n);
    }
  }
}

template <class Reducer, class A>
MYLIB_NOINLINE void join_partials(const Reduction& plan, const A* partials, A* totals) {
  const int64_t count = plan.channels.count, per_channel = plan.per_channel();
  parallel_for(count, 1 + 16384 / per_channel, [&](int64_t begin, int64_t end) {
    for (int64_t channel = begin; channel < end; ++channel) {
      Two<double> total = Reducer::template start<double>();
      for (int64_t n = 0; n < per_channel; ++n) {
        const A* partial = partials + plan.partial_of(channel, n);
        total = Reducer::join(total, {partial[0], partial[plan.partials()]});
      }
      totals[channel] = total.first, totals[count + channel] = total.second;
    }
  });
}

template <class T, class Reducer>
void reduce(const Reducer& reducer, const QParams& qparams, const Elements& e, Acc<T>* partials,
            Acc<T>* totals) {
  const Reduction plan(qparams.channels);
  const bool whole_lines =
      (plan.by_runs ? qparams.channels.inner : plan.width) % 32 == 0 && e.count % 32 == 0;
  const Visitor<T, Reducer> visit{reducer, static_cast<const T*>(e.x),
                                  static_cast<const T*>(e.grad), static_cast<T*>(e.result),
                                  whole_lines && worth_streaming(e.result, e.count * sizeof(T))};
  const StepTable<Acc<T>> table(qparams, Reducer::kUsesQParams && !plan.by_runs ? plan.width : 0);
  const int64_t tasks =
      plan.by_runs ? plan.partials() : plan.parts * ceil_div(plan.width, kColumnBlock);
  parallel_for(tasks, ceil_div(tasks, ceil_div(e.count, 16384)), [&](int64_t begin, int64_t end) {
    plan.by_runs ? reduce_runs(visit, plan, qparams, partials, begin, end)
                 : reduce_columns(visit, plan, table.rows(), partials, begin, end);
    isa::finish_streams();
  });
  join_partials<Reducer>(plan, partials, totals);
}

void fake_quantize(const QParams& qparams, const Elements& e) {
  visit_float(e.dtype, [&](auto type) {
    using A = Acc<decltype(type)>;
    const bool short_runs = qparams.channels.inner < Reduction::kShortestRun;
    const int64_t size = short_runs ? round_up(kLanes<A>, qparams.channels.period()) : 0;
    const StepTable<A> table(qparams, size);
    map_typed<decltype(type)>(
        e, FakeQuantize<A>{&qparams, A(qparams.low), A(qparams.high), table.rows(), size});
  });
}

namespace {

// Lane n of the result joins the lanes of ranges[n], which it overwrites.
template <class A, int kDistance = kLanes<A> / 2>
MYLIB_INLINE Two<Vec<A>> ranges_of_lanes(Two<Vec<A>>* ranges) {
  constexpr auto kLow = butterfly::low<kLanes<A>, kDistance>;
  constexpr auto kHigh = butterfly::high<kLanes<A>, kDistance>;
  MYLIB_UNROLL
  for (int n = 0; n < kDistance; ++n) {
    const Two<Vec<A>> a = ranges[n], b = ranges[n + kDistance];
    ranges[n] = FiniteRange::join<Vec<A>>(
        {shuffle<kLow>(a.first, b.first), shuffle<kLow>(a.second, b.second)},
        {shuffle<kHigh>(a.first, b.first), shuffle<kHigh>(a.second, b.second)});
  }
  if constexpr (kDistance > 1) return ranges_of_lanes<A, kDistance / 2>(ranges);
  return ranges[0];
}

// For rows of whole vectors, whose steps lie ready.
template <class A>
struct QuantizeRows {
  static constexpr int kOperands = kX | kWritesBit;
  using V = Vec<A>;

  Step<const A*> steps;
  A low, high;
  int64_t length, last_row, row = 0, left = 0;

  void seek(int64_t index) { row = index / length, left = length - index % length; }

  MYLIB_INLINE V operator()(V x, V, Mask<V>& passes) {
    const Step<V> step =
        in_all_lanes<A>({steps.scale[row], steps.inverse[row], steps.zero_point[row]});
    if ((left -= kLanes<A>) == 0) row = least(row + 1, last_row), left = length;
    const Quantized<V> quantized(x, step, low, high);
    passes = quantized.in_range;
    return quantized.steps * step.scale;
  }
};

// Rows that each take their own range: a few at a time, so that they are read from memory once.
template <class T>
void fit_rows(const QParams& qparams, const Elements& e, Acc<T>* scale, Acc<T>* zero_point) {
  using A = Acc<T>;
  using V = Vec<A>;
  const int64_t count = qparams.channels.count, length = qparams.channels.inner;
  constexpr int64_t kBlock = 8192, kLargestHeight = kBlock / kLanes<A>;
  const int64_t height = round_up(ceil_div(kBlock, length), 16);
  parallel_for(ceil_div(count, height), 2, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * height; first < least(end * height, count); first += height) {
      const int64_t last = least(first + height, count);
      A inverse[kLargestHeight];
      for (int64_t row = first; row < last; row += kLanes<A>) {
        Two<V> ranges[kLanes<A>];
        for (int n = 0; n < kLanes<A>; ++n) {
          const T* const x = static_cast<const T*>(e.x) + least(row + n, last - 1) * length;
          Two<V> range{};  // Every range holds zero, which is also what a short load gives.
          for (int64_t k = 0; k < length; k += kLanes<A>) {
            __builtin_prefetch(x + k + 2048 / sizeof(T));
            const V value = load(x + k, length - k);
            const V finite = magnitude(value) < splat<V>(INFINITY) ? value : V{};
            range = FiniteRange::join(range, {finite, finite});
          }
          ranges[n] = range;
        }
        const Two<V> steps = qparams_for(ranges_of_lanes<A>(ranges), qparams.low, qparams.high);
        store(scale + row, steps.first, last - row);
        store(inverse + row - first, 1 / steps.first, last - row);
        store(zero_point + row, steps.second, last - row);
      }
      const int64_t at = first * length;
      const Elements block{e.dtype,
                           (last - first) * length,
                           static_cast<const T*>(e.x) + at,
                           nullptr,
                           false,
                           e.bits ? e.bits + at / 8 : nullptr,
                           static_cast<T*>(e.result) + at};
      const A low = qparams.low, high = qparams.high;
      if (length % kLanes<A> == 0) {
        map_typed<T>(
            block,
            QuantizeRows<A>{
                {scale + first, inverse, zero_point + first}, low, high, length, last - first - 1});
      } else {
        const QParams own{{1, last - first, length},
                          scale + first,
                          zero_point + first,
                          qparams.low,
                          qparams.high};
        map_typed<T>(block, FakeQuantize<A>{&own, low, high, {}, 0});
      }
    }
  });
}

// Fills in the qparams, and returns whether the observer holds a whole range.
template <class A>
bool fit(const QParams& qparams, const Observer& observer, const Elements& e, A* room) {
  const int64_t count = qparams.channels.count;
  const Observation<A> observation(observer);
  A* const own = room + 2 * count;
  bool needs_range = observation.moves, any_real = false, all_real = true;
  for (int64_t n = 0; n < count && !needs_range; ++n) needs_range = !is_real(observation.stored(n));
  if (needs_range) finite_range(qparams.channels, e, own + 2 * count, own);
  for (int64_t n = 0; n < count; ++n) {
    const Two<A> seen = needs_range ? Two<A>{own[n], own[count + n]} : Two<A>{0, 0};
    const Two<A> range = observation.update(n, seen);
    const bool real = is_real(range);
    const Two<A> step = qparams_for(real ? range : seen, A(qparams.low), A(qparams.high));
    room[n] = step.first, room[count + n] = step.second;
    any_real |= real, all_real &= real;
  }
  observation.finish(observer, any_real);
  const A* const observed = static_cast<const A*>(observer.observed);
  return all_real && observed[0] == 1 && observed[1] == -1;
}

}  // namespace

int64_t fit_and_quantize(const Channels& channels, double low, double high,
                         const Observer& observer, const Elements& e, void*) {
  bool whole = false;
  visit_float(e.dtype, [&](auto type) {
    using A = Acc<decltype(type)>;
    const Scratch<A> room(fitting_room(channels));
    const QParams qparams{channels, room.part(), room.part() + channels.count, low, high};
    if (!observer.low && channels.outer == 1 && channels.count >= 32 &&
        channels.inner >= kLanes<A>) {
      return fit_rows<decltype(type)>(qparams, e, room.part(), room.part() + channels.count);
    }
    whole = fit(qparams, observer, e, room.part());
    fake_quantize(qparams, e);
  });
  return whole;
}

}  // namespace mylib::quantization
