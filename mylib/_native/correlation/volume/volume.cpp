// Windows of a stored volume on the CPU, with lanes along the pixels and no gathers.
//
// Each lane wants its own run of the volume's rows. The rows that any lane wants are loaded whole,
// and then slid into place by powers of two, with one blend a row for each bit in which the lanes'
// starts differ. Smooth positions need one or two such steps.
#include "correlation/volume/volume.h"

#include "common/parallel.h"
#include "common/simd.h"

namespace mylib::correlation {
namespace {

constexpr int kTaskVectors = 32;

// The windows of one vector of pixels.
template <class A>
struct Slide {
  Int<Vec<A>> shift;  // Of each lane's first row, from `first`.
  Vec<A> fraction;
  int64_t first, spread, pixel, count;

  MYLIB_NOINLINE void place(const VolumeRead& p, int64_t entry, int64_t at) {
    pixel = at, count = least(kLanes<A>, p.pixels - at);
    int64_t last = first = p.span<A>(entry, at).first;
    for (int lane = 0; lane < kLanes<A>; ++lane) {
      const Span<A> span = p.span<A>(entry, at + (lane < count ? lane : 0));
      shift[lane] = span.first, fraction[lane] = span.fraction;
      first = least(first, span.first), last = most(last, span.first);
    }
    shift -= static_cast<int>(first), spread = last - first;
  }

  // Leaves each lane's window in rows[0, length).
  MYLIB_INLINE void gather(Vec<A>* rows, int64_t length) const {
    int64_t left = spread;
    for (int64_t bit = spread ? int64_t{1} << (63 - __builtin_clzll(spread)) : 0; bit; bit /= 2) {
      const auto moves = (shift & static_cast<int>(bit)) != 0;
      // Rows from `left - bit + length` on are wanted only by lanes that stay.
      for (int64_t n = 0; n < left - bit + length; ++n) rows[n] = moves ? rows[n + bit] : rows[n];
      left = bit - 1;
    }
  }

  // The reverse, with zeros around each lane's window. It fills rows[0, length + spread).
  MYLIB_INLINE void scatter(Vec<A>* rows, int64_t length) const {
    for (int64_t n = length; n < length + spread; ++n) rows[n] = Vec<A>{};
    for (int64_t bit = 1; bit <= spread; bit *= 2) {
      const auto moves = (shift & static_cast<int>(bit)) != 0;
      for (int64_t n = length + least(spread, 2 * bit - 1) - 1; n >= 0; --n) {
        rows[n] = moves ? (n >= bit ? rows[n - bit] : Vec<A>{}) : rows[n];
      }
    }
  }
};

template <class T>
MYLIB_INLINE void read_windows(const VolumeRead& p, const Slide<Acc<T>>& slide, const T* planes,
                               Wide<T>* rows) {
  const int64_t length = p.side() + 1, total = length + slide.spread, pixels = p.pixels;
  const int64_t begin = bounded(-slide.first, 0, total);
  const int64_t end = bounded(p.depth - slide.first, begin, total);
  for (int64_t n = 0; n < begin; ++n) rows[n] = Wide<T>{};
  for (int64_t n = begin; n < end; ++n) {
    const T* from = planes + (slide.first + n) * pixels + slide.pixel;
    __builtin_prefetch(from + 128 / sizeof(T));
    rows[n] = load(from, slide.count);
  }
  for (int64_t n = end; n < total; ++n) rows[n] = Wide<T>{};
  slide.gather(rows, length);
}

// Calls `body(entry, slides, count, rows)` for runs of pixels, with scratch rows.
template <class A, class Body>
void for_each_run(const VolumeRead& p, Body body) {
  constexpr int64_t kRun = kTaskVectors * kLanes<A>;
  const int64_t runs = ceil_div(p.pixels, kRun);
  const int workers = static_cast<int>(least(p.batch * runs, thread_count()));
  const Scratch<Vec<A>> scratch(p.depth + 2 * p.side() + 4, workers);
  parallel_tasks(p.batch * runs, workers, [&](int64_t task, int worker) {
    const int64_t entry = task / runs, begin = task % runs * kRun;
    const int64_t count = ceil_div(least(kRun, p.pixels - begin), kLanes<A>);
    Slide<A> slides[kTaskVectors];
    for (int64_t n = 0; n < count; ++n) slides[n].place(p, entry, begin + n * kLanes<A>);
    body(entry, slides, count, scratch.part(worker));
  });
}

}  // namespace

void volume_lookup(const VolumeRead& given, const void* volume, void* window) {
  visit_float(given.dtype, [&](auto type) {
    using T = decltype(type);
    for_each_run<Acc<T>>(given, [&](int64_t entry, const auto* slides, int64_t count,
                                    Wide<T>* rows) {
      const VolumeRead p = given;  // A copy that stores cannot alias.
      for (int64_t plane = entry * p.groups; plane < (entry + 1) * p.groups; ++plane) {
        for (int64_t n = 0; n < count; ++n) {
          const auto slide = slides[n];
          read_windows(p, slide, static_cast<const T*>(volume) + plane * p.depth * p.pixels, rows);
          T* to = static_cast<T*>(window) + plane * p.side() * p.pixels + slide.pixel;
          for (int k = 0; k < p.side(); ++k, to += p.pixels) {
            __builtin_prefetch(to + 128 / sizeof(T), 1);
            store(to, between(rows[k], rows[k + 1], slide.fraction), slide.count);
          }
        }
      }
    });
  });
}

void volume_backward(const VolumeRead& given, const void* grad, void* grad_volume) {
  visit_float(given.dtype, [&](auto type) {
    using T = decltype(type);
    using V = Wide<T>;
    for_each_run<Acc<T>>(given, [&](int64_t entry, const auto* slides, int64_t count, V* rows) {
      const VolumeRead p = given;
      for (int64_t plane = entry * p.groups; plane < (entry + 1) * p.groups; ++plane) {
        for (int64_t n = 0; n < count; ++n) {
          const auto slide = slides[n];
          const T* from = static_cast<const T*>(grad) + plane * p.side() * p.pixels + slide.pixel;
          V before{};
          for (int k = 0; k <= p.side(); ++k) {
            const V own = k < p.side() ? load(from + k * p.pixels, slide.count) : V{};
            rows[k] = between(own, before, slide.fraction), before = own;
          }
          slide.scatter(rows, p.side() + 1);
          T* to = static_cast<T*>(grad_volume) + plane * p.depth * p.pixels + slide.pixel;
          for (int64_t row = -slide.first; row < p.depth - slide.first; ++row, to += p.pixels) {
            store(to, 0 <= row && row <= p.side() + slide.spread ? rows[row] : V{}, slide.count);
          }
        }
      }
    });
  });
}

void volume_position_backward(const VolumeRead& p, const void* grad, const void* volume,
                              void* grad_position) {
  visit_float(p.dtype, [&](auto type) {
    using T = decltype(type);
    for_each_run<Acc<T>>(p, [&](int64_t entry, const auto* slides, int64_t count, Wide<T>* rows) {
      for (int64_t n = 0; n < count; ++n) {
        const auto slide = slides[n];
        Wide<T> sum{};
        for (int64_t plane = entry * p.groups; plane < (entry + 1) * p.groups; ++plane) {
          read_windows(p, slide, static_cast<const T*>(volume) + plane * p.depth * p.pixels, rows);
          const T* from = static_cast<const T*>(grad) + plane * p.side() * p.pixels + slide.pixel;
          for (int k = 0; k < p.side(); ++k) {
            sum = mul_add(load(from + k * p.pixels, slide.count), rows[k + 1] - rows[k], sum);
          }
        }
        store(static_cast<Acc<T>*>(grad_position) + entry * p.pixels + slide.pixel, sum,
              slide.count);
      }
    });
  });
}

}  // namespace mylib::correlation
