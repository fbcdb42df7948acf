// The quantization kernels, which the CPU and the CUDA sources both implement.
#pragma once

#include "common/elements.h"

namespace mylib::quantization {

// In the order of ROUNDINGS in quantization/reference.py.
enum Rounding { kRound, kFloor, kCeil, kSign, kRoundings };

void round_elements(int64_t rounding, const Elements& elements);
void clamp_elements(double low, double high, const Elements& elements);
// Both write the bits that say where the gradient passes, if they are given any.
void binarize(const Elements& elements);
struct QParams;
void fake_quantize(const QParams& qparams, const Elements& elements);
void mask_gradient(const Elements& elements);

// A dense tensor's memory as (outer, count, inner), where `count` is the number of channels.
struct Channels {
  int64_t outer, count, inner;

  MYLIB_INLINE int64_t period() const { return count * inner; }
  MYLIB_INLINE int64_t elements() const { return outer * period(); }
};

struct QParams {
  Channels channels;
  const void *scale, *zero_point;  // (channels.count) each, in the type that x is computed in
  double low, high;
  // For one channel, where the pointers are null. A GPU then needs no launch to fill them.
  double only_scale = 0, only_zero_point = 0;
};

// How a reduction to two numbers a channel is cut into parts. The cut depends on the shape alone,
// and parts are joined in order, so the result is the same for any number of threads.
struct Reduction {
  static constexpr int64_t kRunElements = 4096, kColumnRows = 64, kShortestRun = 32;

  Channels channels;
  // Long runs of one channel are reduced along the run. Short ones are reduced down the columns of
  // a matrix whose rows hold whole periods.
  bool by_runs;
  int64_t width;   // Of a run's piece, or of the matrix.
  int64_t pieces;  // Of one run.
  int64_t rows;    // Of one part.
  int64_t parts;   // For each channel, or for each column.

  explicit Reduction(const Channels& c) : channels(c), by_runs(c.inner >= kShortestRun) {
    width = by_runs ? least(c.inner, kRunElements) : round_up(4 * kShortestRun, c.period());
    pieces = by_runs ? ceil_div(c.inner, width) : 1;
    rows = by_runs ? kRunElements / width : kColumnRows;
    parts = ceil_div(by_runs ? c.outer : ceil_div(c.elements(), width), rows) * pieces;
  }

  MYLIB_INLINE int64_t columns() const { return by_runs ? channels.count : width; }

  // Partial results are (2, parts, columns).
  MYLIB_INLINE int64_t partials() const { return parts * columns(); }

  // A channel has `per_channel` partial results, and this is where its n-th lies.
  MYLIB_INLINE int64_t per_channel() const { return partials() / channels.count; }
  MYLIB_INLINE int64_t partial_of(int64_t channel, int64_t n) const {
    if (by_runs || channels.inner == 1) return n * channels.count + channel;
    return n / channels.inner * channels.period() + channel * channels.inner + n % channels.inner;
  }
};

// `partials` is scratch memory and `totals` is (2, channels), both in the type that x is computed
// in.

// Writes x's gradient to `elements.result`, and those of scale and zero point to `totals`.
void learned_backward(const QParams& qparams, const Elements& elements, void* partials,
                      void* totals);

// The smallest and the largest finite value, or +inf and -inf for a channel with none.
void finite_range(const Channels& channels, const Elements& elements, void* partials, void* totals);

// A FakeQuantize's buffers, and what a call does to them. As ranges.py has it.
struct Observer {
  void *low, *high;  // (channels) each. Null where each call takes its own range.
  void* observed;    // (2)
  const bool* frozen;
  bool observes;    // Unless frozen.
  double momentum;  // Of this call's range in the new one. Negative to take the hull of both.
};

// In the type that x is computed in: scales, zero points, the (2, channels) range, and partials.
inline int64_t fitting_room(const Channels& c) { return 4 * c.count + 2 * Reduction(c).partials(); }

// Takes x's range, updates the observer, and fake-quantizes with the qparams that result, which are
// symmetric if `low` is negative. The CPU brings its own room, and returns whether the observer
// now holds a whole range; a GPU is not waited for, and returns -1.
int64_t fit_and_quantize(const Channels& channels, double low, double high,
                         const Observer& observer, const Elements& elements, void* room);

}  // namespace mylib::quantization
