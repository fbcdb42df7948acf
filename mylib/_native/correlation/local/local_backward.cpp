// The gradients of local correlation on the CPU, with lanes along the channels.
//
// For queries and features, threads share out the maps and the channels, so that no two add to one
// place and the order of additions is fixed. Positions sum over all channels, so they have a pass
// of their own.
#include "common/parallel.h"
#include "common/transpose.h"
#include "correlation/local/local_keys.h"

namespace mylib::correlation {
namespace {

// A vector of one group's channels. The last of a group may be short.
struct Strip {
  int64_t group, first, count;
};

template <class A>
MYLIB_INLINE Strip strip_of(int64_t depth, int64_t group, int64_t offset) {
  return {group, group * depth + offset, least(kLanes<A>, depth - offset)};
}

// One tap's view of its site's queries and of their gradients in the volume.
template <class T>
struct TapGradient {
  using A = Acc<T>;
  const Local& p;
  const A* grad;
  int64_t first_query;

  TapGradient(const Local& p, const A* volume, int64_t entry, int64_t site, int64_t number)
      : p(p),
        grad(volume + (entry * p.groups * p.taps + number) * p.rows() + site * p.sharing),
        first_query((entry * p.rows() + site * p.sharing) * p.channels) {}

  // The gradient of `key`. It adds those of the queries to `grad_queries`, unless that is null.
  MYLIB_INLINE Vec<A> of_key(Vec<A> key, const Strip& strip, A* grad_queries) const {
    const A* own = grad + strip.group * p.taps * p.rows();
    const bool squared = p.squared;
    Vec<A> sum{};
    for (int64_t n = 0, at = first_query + strip.first; n < p.sharing; ++n, at += p.channels) {
      const Vec<A> factor = splat<Vec<A>>(own[n] * static_cast<A>(p.scale));
      const Vec<A> query = load(static_cast<const T*>(p.queries) + at, strip.count);
      sum = mul_add(factor, slope_by(key, query, squared), sum);
      if (!grad_queries) continue;
      const Vec<A> before = load(grad_queries + at, strip.count);
      store(grad_queries + at, mul_add(factor, slope_by(query, key, squared), before), strip.count);
    }
    return sum;
  }
};

// Dot products in a window. Its taps share their points, so each point first collects its weight.
template <class T>
class WindowGradient {
  using A = Acc<T>;

 public:
  WindowGradient(const Local& p, const A* grad, A* grad_queries, A* grad_features)
      : p_(p),
        grad_(grad),
        grad_queries_(grad_queries),
        grad_features_(grad_features),
        weights_(serves(p) ? p.taps << p.axes : 0) {}

  static bool serves(const Local& p) { return !p.offsets && !p.squared && p.sharing == 1; }

  // For the channels [begin, end).
  MYLIB_NOINLINE void add(int64_t entry, int64_t site, int64_t begin, int64_t end) {
    for (int a = 0; a < kAxes; ++a) lines_[a].place(p_, entry, site, a);
    for (int64_t group = begin / p_.depth(); group * p_.depth() < end; ++group) {
      weigh(grad_ + (entry * p_.groups + group) * p_.taps * p_.sites + site);
      spread(entry, site, most(begin, group * p_.depth()), least(end, (group + 1) * p_.depth()));
    }
  }

 private:
  void weigh(const A* grad) const {
    const auto& [x, y, z] = lines_;
    A* weights = weights_.part();
    memset(weights, 0, sizeof(A) * x.count * y.count * z.count);
    for (int k = 0; k < p_.axis[2].side(); ++k) {
      for (int j = 0; j < p_.axis[1].side(); ++j) {
        const A* own = grad + (int64_t{k} * p_.axis[2].step + j * p_.axis[1].step) * p_.sites;
        for (int corner = 0; corner < (p_.nearest ? 1 : 1 << (p_.axes - 1)); ++corner) {
          const Tap<A> down = y.taps[j], deep = z.taps[k];
          const A factor = static_cast<A>(p_.scale) *
                           (corner & 1 ? down.fraction : 1 - down.fraction) *
                           (corner & 2 ? deep.fraction : 1 - deep.fraction);
          A* row = weights + ((corner & 2 ? deep.high : deep.low) * y.count +
                              (corner & 1 ? down.high : down.low)) *
                                 x.count;
          for (int i = 0; i < p_.axis[0].side(); ++i) {
            const A share = factor * own[i * p_.axis[0].step * p_.sites];
            row[x.taps[i].low] += share * (1 - x.taps[i].fraction);
            if (!p_.nearest) row[x.taps[i].high] += share * x.taps[i].fraction;
          }
        }
      }
    }
  }

  void spread(int64_t entry, int64_t site, int64_t begin, int64_t end) const {
    const auto& [x, y, z] = lines_;
    const int64_t channels = p_.channels, own = (entry * p_.sites + site) * channels;
    const T *query = static_cast<const T*>(p_.queries) + own,
            *features = static_cast<const T*>(p_.features);
    A *grad_query = grad_queries_ + own, *grad_features = grad_features_;
    for (int line = 0; line < y.count * z.count; ++line) {
      const int64_t row = y.cells[line % y.count], slice = z.cells[line / y.count];
      const int64_t first =
          p_.map_of(entry) * p_.points() + (slice * p_.axis[1].size + row) * p_.axis[0].size;
      for (int n = 0; n < x.count && row >= 0 && slice >= 0; ++n) {
        if (x.cells[n] < 0) continue;
        const Vec<A> weight = splat<Vec<A>>(weights_.part()[line * x.count + n]);
        const T* point = features + (first + x.cells[n]) * channels;
        A* grad_point = grad_features + (first + x.cells[n]) * channels;
        const auto step = [&](int64_t c, int64_t count) {
          store(grad_query + c,
                mul_add(weight, load(point + c, count), load(grad_query + c, count)), count);
          store(grad_point + c,
                mul_add(weight, load(query + c, count), load(grad_point + c, count)), count);
        };
        int64_t c = begin;
        for (; c + kLanes<A> <= end; c += kLanes<A>) step(c, kLanes<A>);
        if (c < end) step(c, end - c);
      }
    }
  }

  const Local& p_;
  const A* grad_;
  A *grad_queries_, *grad_features_;
  Scratch<A> weights_;
  Line<A> lines_[kAxes];
};

template <class T>
void run_backward(const Local& given, const Acc<T>* grad, Acc<T>* grad_queries,
                  Acc<T>* grad_features) {
  using A = Acc<T>;
  const int64_t depth = given.depth(), across = ceil_div(depth, kLanes<A>);
  const int64_t strips = given.groups * across, map_size = given.points() * given.channels;
  const int64_t shares = parts_to_balance(given.maps, thread_count(), strips);
  const auto clear = [](A* data, int64_t count) {
    parallel_for(count, 1 << 16, [&](int64_t begin, int64_t end) {
      memset(data + begin, 0, (end - begin) * sizeof(A));
    });
  };
  clear(grad_queries, given.batch * given.rows() * given.channels);
  clear(grad_features, given.maps * map_size);
  parallel_tasks(given.maps * shares, thread_count(), [&](int64_t task, int) {
    const Local p = given;  // A copy that stores cannot alias.
    const T* features = static_cast<const T*>(p.features);
    const int64_t map = task / shares, begin = strips * (task % shares) / shares;
    const int64_t end = strips * (task % shares + 1) / shares;
    const auto channel_of = [&](int64_t strip) {
      return strip / across * depth + strip % across * kLanes<A>;
    };
    WindowGradient<T> window(p, grad, grad_queries, grad_features);
    for (int64_t entry = p.index ? 0 : map; entry < (p.index ? p.batch : map + 1); ++entry) {
      for (int64_t site = 0; site < p.sites && p.map_of(entry) == map; ++site) {
        if (window.serves(p)) {
          window.add(entry, site, channel_of(begin), channel_of(end));
          continue;
        }
        for (int64_t number = 0; number < p.taps; ++number) {
          const Corners<A> corners(p, entry, site, number);
          const TapGradient<T> tap(p, grad, entry, site, number);
          int64_t group = begin / across, offset = begin % across * kLanes<A>;
          for (int64_t n = begin; n < end; ++n) {
            const Strip strip = strip_of<A>(depth, group, offset);
            const Vec<A> key = corners.key(features + strip.first, strip.count);
            const Vec<A> grad_key = tap.of_key(key, strip, grad_queries);
            for (int corner = 0; corner < corners.count; ++corner) {
              A* to = grad_features + corners.start[corner] + strip.first;
              const Vec<A> weight = splat<Vec<A>>(corners.weight[corner]);
              store(to, mul_add(weight, grad_key, load(to, strip.count)), strip.count);
            }
            if ((offset += kLanes<A>) >= depth) offset = 0, ++group;
          }
        }
      }
    }
  });
}

template <class T>
void run_positions(const Local& p, const Acc<T>* grad, Acc<T>* result) {
  using A = Acc<T>;
  const T* features = static_cast<const T*>(p.features);
  const int64_t depth = p.depth(), grain = 1 + 4096 / (p.taps * p.channels);
  parallel_for(p.batch * p.sites, grain, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t entry = task / p.sites, site = task % p.sites;
      Vec<A> sums[kAxes] = {};
      for (int64_t number = 0; number < p.taps; ++number) {
        const Corners<A> corners(p, entry, site, number);
        const TapGradient<T> tap(p, grad, entry, site, number);
        for (int64_t group = 0; group < p.groups && corners.count; ++group) {
          for (int64_t offset = 0; offset < depth; offset += kLanes<A>) {
            const Strip strip = strip_of<A>(depth, group, offset);
            const T* own = features + strip.first;
            const Vec<A> key = p.squared ? corners.key(own, strip.count) : Vec<A>{};
            Vec<A> slopes[kAxes] = {};
            for (int corner = 0; corner < corners.count; ++corner) {
              const Vec<A> value = load(own + corners.start[corner], strip.count);
              MYLIB_UNROLL
              for (int a = 0; a < kAxes; ++a) {
                slopes[a] = mul_add(splat<Vec<A>>(corners.slope[corner][a]), value, slopes[a]);
              }
            }
            const Vec<A> grad_key = tap.of_key(key, strip, nullptr);
            MYLIB_UNROLL
            for (int a = 0; a < kAxes; ++a) sums[a] = mul_add(grad_key, slopes[a], sums[a]);
          }
        }
        if (!p.offsets && number + 1 < p.taps) continue;
        A* to =
            result + (entry * p.positions() + (p.offsets ? number : 0)) * p.axes * p.sites + site;
        MYLIB_UNROLL
        for (int a = 0; a < kAxes; ++a) {
          if (a < p.axes) to[a * p.sites] = sum_of_lanes<A>(sums[a]);
          sums[a] = Vec<A>{};
        }
      }
    }
  });
}

}  // namespace

void local_backward(const Local& p, const void* grad, void* grad_queries, void* grad_features) {
  visit_float(p.dtype, [&](auto type) {
    using A = Acc<decltype(type)>;
    run_backward<decltype(type)>(p, static_cast<const A*>(grad), static_cast<A*>(grad_queries),
                                 static_cast<A*>(grad_features));
  });
}

void local_positions_backward(const Local& p, const void* grad, void* grad_positions) {
  visit_float(p.dtype, [&](auto type) {
    using A = Acc<decltype(type)>;
    run_positions<decltype(type)>(p, static_cast<const A*>(grad), static_cast<A*>(grad_positions));
  });
}

}  // namespace mylib::correlation
