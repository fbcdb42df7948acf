// Local correlation on CUDA. Neighbouring threads take neighbouring channels wherever they read the
// map, so each point is one coalesced read.
//
// Forward interpolates a site's keys into shared memory once, for all the queries that share them.
// Backward gathers: the taps are sorted by the last point that they read, so a point finds those
// that touch it in a few ranges, and sums them in a fixed order.
#include "common/launch.cuh"
#include "correlation/local/local.h"

namespace mylib::correlation {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarp;
// A block's tile: keys by queries, over this many channels at a time.
constexpr int kKeys = 64, kQueries = 16, kDepth = 64, kOwnQueries = kQueries * kKeys / kThreads;

template <class T>
__device__ __forceinline__ Acc<T> key_of(const Local& p, const Place<Acc<T>>& place, int64_t entry,
                                         int64_t channel) {
  using A = Acc<T>;
  const T* features = static_cast<const T*>(p.features);
  const int64_t first = p.map_of(entry) * p.points();
  A key = 0;
  place.corners(p, [&](int64_t point, A weight, A, A, A) {
    key = mul_add(weight, widen(features[(first + point) * p.channels + channel]), key);
  });
  return key;
}

template <class T>
__device__ __forceinline__ Acc<T> query_of(const Local& p, int64_t entry, int64_t row,
                                           int64_t channel) {
  const int64_t at = p.planar_queries ? channel * p.rows() + row : row * p.channels + channel;
  return widen(static_cast<const T*>(p.queries)[entry * p.rows() * p.channels + at]);
}

// The gradient of one channel of one tap's key.
template <class T>
__device__ __forceinline__ Acc<T> key_gradient(const Local& p, const Acc<T>* grad,
                                               const Place<Acc<T>>& place, int64_t entry,
                                               int64_t site, int64_t number, int64_t channel) {
  using A = Acc<T>;
  const A key = p.squared ? key_of<T>(p, place, entry, channel) : 0;
  grad += ((entry * p.groups + channel / p.depth()) * p.taps + number) * p.rows();
  A sum = 0;
  for (int64_t row = site * p.sharing; row < (site + 1) * p.sharing; ++row) {
    sum = mul_add(grad[row], slope_by(key, query_of<T>(p, entry, row, channel), p.squared), sum);
  }
  return sum * static_cast<A>(p.scale);
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2) local_kernel(const Local p, T* volume) {
  using A = Acc<T>;
  // An odd stride, so that threads on different keys use different banks.
  A *keys = shared_memory<A>(), *queries = keys + kKeys * (kDepth + 1);
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int own_key = threadIdx.x % kKeys, own_query = threadIdx.x / kKeys;
  const int64_t key_tiles = ceil_div(p.taps, kKeys), query_tiles = ceil_div(p.sharing, kQueries);
  MYLIB_FOR_EACH_TASK(task, p.batch * p.sites * p.groups * key_tiles * query_tiles) {
    TaskNumber number{task};
    const int64_t first_query = number.take(query_tiles) * kQueries;
    const int64_t first_key = number.take(key_tiles) * kKeys, group = number.take(p.groups);
    const int64_t site = number.take(p.sites), entry = number.rest;
    const int key_count = static_cast<int>(least(kKeys, p.taps - first_key));
    const int query_count = static_cast<int>(least(kQueries, p.sharing - first_query));
    const int64_t row = site * p.sharing + first_query;
    A sums[kOwnQueries] = {};
    for (int64_t done = 0; done < p.depth(); done += kDepth) {
      const int depth = static_cast<int>(least(kDepth, p.depth() - done));
      const int64_t first = group * p.depth() + done;
      for (int key = warp; key < key_count; key += kWarps) {
        const Place<A> place(p, entry, site, first_key + key);
        for (int c = lane; c < depth; c += kWarp) {
          keys[key * (kDepth + 1) + c] = key_of<T>(p, place, entry, first + c) + place.poison();
        }
      }
      for (int n = threadIdx.x; n < query_count * depth; n += kThreads) {
        queries[n / depth * kDepth + n % depth] =
            query_of<T>(p, entry, row + n / depth, first + n % depth);
      }
      __syncthreads();
      for (int c = 0; c < depth && own_key < key_count && own_query < query_count; ++c) {
        const A key = keys[own_key * (kDepth + 1) + c];
        MYLIB_UNROLL
        for (int n = 0; n < kOwnQueries; ++n) {
          const int query = own_query + n * (kThreads / kKeys);
          if (query >= query_count) continue;
          const A value = queries[query * kDepth + c];
          sums[n] = p.squared ? add_term<true>(value, key, sums[n])
                              : add_term<false>(value, key, sums[n]);
        }
      }
      __syncthreads();
    }
    T* to = volume + ((entry * p.groups + group) * p.taps + first_key) * p.rows() + row;
    MYLIB_UNROLL
    for (int n = 0; n < kOwnQueries; ++n) {
      const int query = own_query + n * (kThreads / kKeys);
      if (own_key < key_count && query < query_count) {
        to[own_key * p.rows() + query] = narrow<T>(sums[n] * static_cast<A>(p.scale));
      }
    }
  }
}

// A warp for each position.
template <class T>
__global__ void __launch_bounds__(kThreads)
    local_positions_kernel(const Local p, const Acc<T>* grad, Acc<T>* result) {
  using A = Acc<T>;
  const T* features = static_cast<const T*>(p.features);
  MYLIB_FOR_EACH_INDEX(index, p.batch * p.sites * p.positions() * kWarp) {
    TaskNumber task{index};
    const int64_t lane = task.take(kWarp), position = task.take(p.positions());
    const int64_t site = task.take(p.sites), entry = task.rest,
                  first = p.map_of(entry) * p.points();
    A x = 0, y = 0, z = 0;
    for (int64_t number = position; number < (p.offsets ? position + 1 : p.taps); ++number) {
      const Place<A> place(p, entry, site, number);
      for (int64_t channel = lane; channel < p.channels; channel += kWarp) {
        const A grad_key = key_gradient<T>(p, grad, place, entry, site, number, channel);
        place.corners(p, [&](int64_t point, A, A by_x, A by_y, A by_z) {
          const A term = grad_key * widen(features[(first + point) * p.channels + channel]);
          x = mul_add(term, by_x, x), y = mul_add(term, by_y, y), z = mul_add(term, by_z, z);
        });
      }
    }
    x = warp_sum(x), y = warp_sum(y), z = warp_sum(z);
    if (lane < p.axes) {
      const int64_t row = (entry * p.positions() + position) * p.axes + lane;
      result[row * p.sites + site] = lane == 0 ? x : lane == 1 ? y : z;
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    local_queries_kernel(const Local p, const Acc<T>* grad, Acc<T>* result) {
  using A = Acc<T>;
  MYLIB_FOR_EACH_INDEX(index, p.batch * p.rows() * p.channels) {
    TaskNumber task{index};
    const int64_t channel = task.take(p.channels), row = task.take(p.rows()), entry = task.rest;
    const A* own = grad + (entry * p.groups + channel / p.depth()) * p.taps * p.rows() + row;
    const A query = query_of<T>(p, entry, row, channel);
    const int64_t site = row / p.sharing;
    A sum = 0;
    for (int64_t number = 0; number < p.taps; ++number) {
      const A key = key_of<T>(p, Place<A>(p, entry, site, number), entry, channel);
      sum = mul_add(own[number * p.rows()], slope_by(query, key, p.squared), sum);
    }
    result[index] = sum * static_cast<A>(p.scale);
  }
}

template <class A>
__global__ void __launch_bounds__(kThreads) local_cells_kernel(const Local p, int64_t* cells) {
  MYLIB_FOR_EACH_INDEX(index, p.batch * p.sites * p.taps) {
    TaskNumber task{index};
    const int64_t number = task.take(p.taps), site = task.take(p.sites), entry = task.rest;
    int64_t last = -1;
    Place<A>(p, entry, site, number).corners(p, [&](int64_t point, A, A, A, A) {
      last = most(last, point);
    });
    cells[index] = last < 0 ? -1 : p.map_of(entry) * p.points() + last;
  }
}

__device__ __forceinline__ int64_t first_at_least(const int64_t* sorted, int64_t count,
                                                  int64_t value) {
  int64_t begin = 0;
  while (count > 0) {
    const int64_t half = count / 2;
    const bool below = sorted[begin + half] < value;
    begin += below ? half + 1 : 0, count = below ? count - half - 1 : half;
  }
  return begin;
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    local_features_kernel(const Local p, const Acc<T>* grad, const int64_t* cells,
                          const int64_t* taps, Acc<T>* result) {
  using A = Acc<T>;
  const int64_t count = p.batch * p.sites * p.taps, width = p.axis[0].size, height = p.axis[1].size;
  MYLIB_FOR_EACH_INDEX(index, p.maps * p.points() * p.channels) {
    const int64_t channel = index % p.channels, cell = index / p.channels, own = cell % p.points();
    const int64_t reach = own % width + 1 < width;
    A sum = 0;
    MYLIB_NO_UNROLL
    for (int line = 0; line < 4; ++line) {
      const int dy = line % 2, dz = line / 2;
      if (own / width % height + dy >= height || own / width / height + dz >= p.axis[2].size)
        continue;
      const int64_t first = cell + (dz * height + dy) * width;
      for (int64_t n = first_at_least(cells, count, first); n < count && cells[n] <= first + reach;
           ++n) {
        TaskNumber task{bounded(taps[n], 0, count - 1)};
        const int64_t number = task.take(p.taps), site = task.take(p.sites), entry = task.rest;
        const Place<A> place(p, entry, site, number);
        A weight = 0;
        bool touches = false;
        place.corners(p, [&](int64_t point, A share, A, A, A) {
          if (point == own) weight += share, touches = true;
        });
        if (!touches) continue;
        sum = mul_add(weight, key_gradient<T>(p, grad, place, entry, site, number, channel), sum);
      }
    }
    result[index] = sum;
  }
}

int64_t blocks_for(int64_t threads) { return ceil_div(threads, kThreads); }

}  // namespace

void local(const Local& p, void* volume) {
  visit_float(p.dtype, [&](auto type) {
    using T = decltype(type);
    constexpr int64_t kBytes = (kKeys * (kDepth + 1) + kQueries * kDepth) * sizeof(Acc<T>);
    static_assert(kBytes <= kSharedBytes);
    const int64_t tiles = ceil_div(p.taps, kKeys) * ceil_div(p.sharing, kQueries);
    launch(local_kernel<T>, p.batch * p.sites * p.groups * tiles, kThreads, kBytes, p,
           static_cast<T*>(volume));
  });
}

void local_positions_backward(const Local& p, const void* grad, void* grad_positions) {
  visit_float(p.dtype, [&](auto type) {
    using A = Acc<decltype(type)>;
    launch(local_positions_kernel<decltype(type)>,
           blocks_for(p.batch * p.sites * p.positions() * kWarp), kThreads, 0, p,
           static_cast<const A*>(grad), static_cast<A*>(grad_positions));
  });
}

void local_queries_backward(const Local& p, const void* grad, void* grad_queries, int64_t* cells) {
  visit_float(p.dtype, [&](auto type) {
    using A = Acc<decltype(type)>;
    launch(local_queries_kernel<decltype(type)>, blocks_for(p.batch * p.rows() * p.channels),
           kThreads, 0, p, static_cast<const A*>(grad), static_cast<A*>(grad_queries));
    launch(local_cells_kernel<A>, blocks_for(p.batch * p.sites * p.taps), kThreads, 0, p, cells);
  });
}

void local_features_backward(const Local& p, const void* grad, const int64_t* cells,
                             const int64_t* taps, void* grad_features) {
  visit_float(p.dtype, [&](auto type) {
    using A = Acc<decltype(type)>;
    launch(local_features_kernel<decltype(type)>, blocks_for(p.maps * p.points() * p.channels),
           kThreads, 0, p, static_cast<const A*>(grad), cells, taps,
           static_cast<A*>(grad_features));
  });
}

}  // namespace mylib::correlation
