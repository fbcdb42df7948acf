// Widening on the CPU, at about the speed of a copy.
//
// Where channels come last, the kept channels of one output vector are adjacent in the input, so a
// load and a lane permutation replace a gather. Short runs are written as whole vectors that spill
// into the run that the same thread writes next, since masked stores are slow on some CPUs.
#include "pruning/widen.h"

#include <stdexcept>

#include "common/parallel.h"
#include "common/simd.h"

// For work that is done once a channel. Compiling it for size shortens the build.
#define MYLIB_SETUP __attribute__((cold, noinline))

namespace mylib::pruning {
namespace {

// Elements below which waking another thread costs more than it saves.
constexpr int64_t kGrain = 1 << 15;
// Bytes by which prefetches lead. The hardware's own stop at each page boundary.
constexpr int kAhead = 2048;
// One for each vector costs more than it saves, unless a vector is a whole cache line.
constexpr bool kPrefetches = kVectorBytes == 64;

MYLIB_SETUP Widening with_sources(Widening w, int32_t* workspace) {
  w.source = workspace;
  int64_t rank = 0;
  for (int64_t c = 0; c < w.channels; ++c) {
    w.source[c] = w.place(c, rank);
    rank += w.mask[c] != 0;
  }
  if (w.kept != w.channels && w.kept != rank) {
    throw std::invalid_argument("mask must keep as many channels as the narrow tensor has");
  }
  return w;
}

// Lane i of the result is lane from[i] of x, or zero where from[i] is negative.
template <class V>
MYLIB_INLINE V pick_lanes(V x, Int<V> from) {
#ifdef __clang__
  V picked;
  for (int i = 0; i < kLanes<Scalar<V>>; ++i) picked[i] = x[from[i] & (kLanes<Scalar<V>> - 1)];
#else
  const V picked = __builtin_shuffle(x, from);
#endif
  return from < 0 ? V{} : picked;
}

// For each vector of a wide row: where its channels start in the narrow row, and how lanes move.
template <class T>
struct RowPlan {
  const int64_t vectors;
  Scratch<int64_t> starts;
  Scratch<Int<Wide<T>>> lanes;

  MYLIB_SETUP RowPlan(const Widening& w, bool widening)
      : vectors(ceil_div(w.channels, kWidth<T>)), starts(vectors), lanes(vectors) {
    int64_t start = 0;
    for (int64_t v = 0; v < vectors; ++v) {
      const int64_t first = v * kWidth<T>;
      if (w.kept == w.channels) start = first;
      Int<Wide<T>> from = Int<Wide<T>>{} - 1;
      int count = 0;
      for (int lane = 0; lane < least(kWidth<T>, w.channels - first); ++lane) {
        if (w.source[first + lane] < 0) continue;
        const int narrow_lane = static_cast<int>(w.source[first + lane] - start);
        from[widening ? lane : narrow_lane] = widening ? narrow_lane : lane;
        ++count;
      }
      starts.part()[v] = start;
      lanes.part()[v] = from;
      start += count;
    }
  }
};

// With kNearEnd these stop at `end`. Without it the caller knows that a whole vector fits.
template <bool kNearEnd, class T>
MYLIB_INLINE Wide<T> load_before(const T* from, const T* end) {
  if constexpr (kNearEnd) return from < end ? load(from, end - from) : Wide<T>{};
  if (kPrefetches) __builtin_prefetch(reinterpret_cast<const char*>(from) + kAhead);
  return load(from);
}

template <bool kNearEnd, class T>
MYLIB_INLINE void store_before(T* to, Wide<T> x, const T* end) {
  if constexpr (!kNearEnd) {
    if (kPrefetches) __builtin_prefetch(reinterpret_cast<const char*>(to) + kAhead, 1);
    store(to, x);
  } else if (to < end) {
    store(to, x, end - to);
  }
}

// Calls `body(std::true_type{})` if a vector of slack is lacking, or else with std::false_type.
template <class T, class Body>
MYLIB_INLINE void with_slack(int64_t slack, Body body) {
  slack < kWidth<T> ? body(std::true_type{}) : body(std::false_type{});
}

template <class T>
void widen_rows(const Widening& w, const T* input, const Acc<T>* bias, T* output) {
  const RowPlan<Acc<T>> plan(w, true);
  parallel_for(w.outer, ceil_div(kGrain, w.channels), [&](int64_t begin, int64_t end) {
    const int64_t* starts = plan.starts.part();
    const Int<Wide<T>>* lanes = plan.lanes.part();
    const int64_t vectors = plan.vectors, kept = w.kept, channels = w.channels;
    const Acc<T>* biases = bias;
    const T *in = input + begin * kept, *in_end = input + end * kept;
    T *out = output + begin * channels, *out_end = output + end * channels;
    for (; out < out_end; in += kept, out += channels) {
      with_slack<T>(in_end - in - kept, [&](auto near_end) {
        for (int64_t v = 0; v < vectors; ++v) {
          const Wide<T> x = pick_lanes(load_before<near_end>(in + starts[v], in_end), lanes[v]);
          store_before<near_end>(out + v * kWidth<T>, x + load(biases + v * kWidth<T>), out_end);
        }
      });
    }
  });
}

template <class T>
void widen_planes(const Widening& w, const T* input, const Acc<T>* bias, T* output) {
  parallel_for(w.outer * w.channels, ceil_div(kGrain, w.inner), [&](int64_t begin, int64_t end) {
    const int64_t inner = w.inner;
    const T *in_end = input + w.outer * w.kept * inner, *out_end = output + end * inner;
    int64_t outer = begin / w.channels, c = begin % w.channels;
    for (T* out = output + begin * inner; out < out_end; out += inner) {
      const Wide<T> added = splat<Wide<T>>(bias[c]);
      const bool pruned = w.source[c] < 0;
      const T* in = pruned ? input : input + (outer * w.kept + w.source[c]) * inner;
      with_slack<T>(least(out_end - out, in_end - in) - inner, [&](auto near_end) {
        for (int64_t i = 0; i < inner; i += kWidth<T>) {
          const Wide<T> x = pruned ? added : load_before<near_end>(in + i, in_end) + added;
          store_before<near_end>(out + i, x, out_end);
        }
      });
      if (++c == w.channels) c = 0, ++outer;
    }
  });
}

template <class T>
void narrow_rows(const Widening& w, const Parts& parts, const T* grad, T* result) {
  const RowPlan<Acc<T>> plan(w, false);
  const int64_t count = parts.count(w), grain = ceil_div(kGrain, w.channels * parts.span);
  const int workers = static_cast<int>(least(thread_count(), ceil_div(count, grain)));
  const Scratch<Wide<T>> totals(plan.vectors, workers);
  parallel_tasks(count, workers, [&](int64_t part, int worker) {
    const int64_t* starts = plan.starts.part();
    const Int<Wide<T>>* lanes = plan.lanes.part();
    const int64_t vectors = plan.vectors, kept = w.kept, channels = w.channels;
    const int64_t begin = part * parts.span, end = least(begin + parts.span, w.outer);
    Wide<T>* total = totals.part(worker);
    memset(total, 0, vectors * sizeof(Wide<T>));
    const T *in = grad + begin * channels, *in_end = grad + end * channels;
    T *out = result + begin * kept, *out_end = result + end * kept;
    for (; in < in_end; in += channels, out += kept) {
      with_slack<T>(out_end - out - kept, [&](auto near_end) {
        for (int64_t v = 0; v < vectors; ++v) {
          const Wide<T> x = load_before<near_end>(in + v * kWidth<T>, in_end);
          total[v] += x;
          store_before<near_end>(out + starts[v], pick_lanes(x, lanes[v]), out_end);
        }
      });
    }
    memcpy(static_cast<Acc<T>*>(parts.sums) + part * channels, total, channels * sizeof(Acc<T>));
  });
}

// Adds the lanes in halves, which makes the shortest chain of additions.
template <class A, int kBytes>
MYLIB_INLINE A sum_lanes(typename VectorOf<A, kBytes>::Type x) {
  if constexpr (kBytes == 2 * sizeof(A)) {
    return x[0] + x[1];
  } else {
    typename VectorOf<A, kBytes / 2>::Type halves[2];
    memcpy(halves, &x, kBytes);
    return sum_lanes<A, kBytes / 2>(halves[0] + halves[1]);
  }
}

// Returns the sum of `count` elements, and copies them unless `to` is null.
template <class T>
MYLIB_INLINE Acc<T> sum_and_copy(const T* from, int64_t count, T* to) {
  Wide<T> sum = {};
  int64_t i = 0;
  for (; i + kWidth<T> <= count; i += kWidth<T>) {
    const Wide<T> x = load_before<false>(from + i, from + count);
    sum += x;
    if (to != nullptr) store_before<false>(to + i, x, to + count);
  }
  if (i < count) {
    const Wide<T> x = load(from + i, count - i);
    sum += x;
    if (to != nullptr) store(to + i, x, count - i);
  }
  return sum_lanes<Acc<T>, kVectorBytes>(sum);
}

template <class T>
void narrow_planes(const Widening& w, const Parts& parts, const T* grad, T* result) {
  const int64_t pieces = parts.pieces(w);
  Acc<T>* sums = static_cast<Acc<T>*>(parts.sums);
  parallel_for(w.outer * w.channels, ceil_div(kGrain, w.inner), [&](int64_t begin, int64_t end) {
    int64_t outer = begin / w.channels, c = begin % w.channels;
    for (int64_t plane = begin; plane < end; ++plane) {
      const int64_t place = w.kept == w.channels ? c : w.source[c];
      T* out = place < 0 ? nullptr : result + (outer * w.kept + place) * w.inner;
      if (out != nullptr && !w.mask[c]) {
        memset(static_cast<void*>(out), 0, w.inner * sizeof(T));
        out = nullptr;
      }
      for (int64_t piece = 0; piece < pieces; ++piece) {
        const int64_t first = piece * parts.span, count = least(parts.span, w.inner - first);
        sums[(outer * pieces + piece) * w.channels + c] =
            w.has_bias(c)
                ? sum_and_copy(grad + plane * w.inner + first, count, out ? out + first : nullptr)
                : 0;
      }
      if (++c == w.channels) c = 0, ++outer;
    }
  });
}

// One value for each channel, in whole vectors, that is zero where a channel has no bias.
template <class A>
struct Biases {
  const int64_t size;
  const Scratch<A> values;

  explicit Biases(const Widening& w) : size(round_up(w.channels, kWidth<A>)), values(size) {
    memset(values.part(), 0, size * sizeof(A));
  }

  MYLIB_SETUP void clear_pruned(const Widening& w) const {
    for (int64_t c = 0; c < w.channels; ++c)
      values.part()[c] = w.has_bias(c) ? values.part()[c] : 0;
  }
};

template <class A>
void add_parts(const Widening& w, const Parts& parts, A* total) {
  const A* sums = static_cast<const A*>(parts.sums);
  for (int64_t part = parts.count(w); part > 0; --part, sums += w.channels) {
    for (int64_t c = 0; c < w.channels; c += kWidth<A>) {
      store(total + c, load(total + c) + load(sums + c, w.channels - c));
    }
  }
}

}  // namespace

void widen_channels(const Widening& given, const void* input, const void* bias, void* output) {
  const Scratch<int32_t> workspace(given.channels);
  const Widening w = with_sources(given, workspace.part());
  visit_float(w.dtype, [&](auto element) {
    using T = decltype(element);
    const Biases<Acc<T>> added(w);
    for (int64_t c = 0; bias != nullptr && c < w.channels; c += kWidth<T>) {
      store(added.values.part() + c, load(static_cast<const T*>(bias) + c, w.channels - c));
    }
    added.clear_pruned(w);
    const auto kernel = w.inner == 1 ? widen_rows<T> : widen_planes<T>;
    kernel(w, static_cast<const T*>(input), added.values.part(), static_cast<T*>(output));
  });
}

void narrow_channels(const Widening& given, const Parts& parts, const void* grad, void* grad_input,
                     void* grad_bias) {
  const Scratch<int32_t> workspace(given.channels);
  const Widening w = with_sources(given, workspace.part());
  visit_float(w.dtype, [&](auto element) {
    using T = decltype(element);
    const auto kernel = w.inner == 1 ? narrow_rows<T> : narrow_planes<T>;
    kernel(w, parts, static_cast<const T*>(grad), static_cast<T*>(grad_input));
    const Biases<Acc<T>> total(w);
    add_parts(w, parts, total.values.part());
    total.clear_pruned(w);
    for (int64_t c = 0; c < w.channels; c += kWidth<T>) {
      store(static_cast<T*>(grad_bias) + c, load(total.values.part() + c), w.channels - c);
    }
  });
}

}  // namespace mylib::pruning
