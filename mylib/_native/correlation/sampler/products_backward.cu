// The gradient of pixel products on CUDA: a gather, with no atomics.
//
// A block takes 4 x 32 points of the result for 32 channels, and a thread 4 neighbouring points by
// 8 channels. Each step down the vertical shifts brings one new row of the other input into a ring
// in shared memory, with the weights of up to 9 horizontal shifts, for 288 multiply-adds a thread.
#include "correlation/sampler/tiles.cuh"

namespace mylib::correlation {
namespace {

constexpr int kRows = 4, kColumns = kWarp, kThreads = kRows * kColumns;
constexpr int kPoints = 4, kShifts = 9, kPitch = kColumns + kShifts - 1;

template <class A>
struct Shape {
  static constexpr int kOwnChannels = 32 / sizeof(A);
  static constexpr int kChannels = kOwnChannels * kThreads / kWarp;
  static constexpr int kSlotSize = kChannels * kPitch;
  static constexpr int kRingSize = kRows * kSlotSize;
  static constexpr int kBytes = (kRingSize + kShifts * kThreads) * sizeof(A);
};

// `near` is the lattice of the result, and `far` that of the other input.
struct Job {
  Tiling y, x;
  bool second, accumulate;
  int64_t slabs, tasks;
  int64_t channels, width, image_plane, volume_width, volume_plane, x_shifts, shifts;
  double scale;
};

// Copies row m of `far`, from column n on, for `channels` channels. What does not exist is zero.
template <class T>
__device__ __forceinline__ void fetch_row(const Job& job, const T* other, int channels, int64_t m,
                                          int64_t n, Acc<T>* slot) {
  using S = Shape<Acc<T>>;
  constexpr int kAtOnce = kThreads / kPitch;
  const Phase &y = job.y.phase, &x = job.x.phase;
  const int first = threadIdx.x / kPitch, column = threadIdx.x % kPitch;
  if (first >= kAtOnce) return;
  n += column * x.spread;
  const int real = exists(m, y.far) && exists(n, x.far) ? channels : 0;
  const int64_t at = real ? y.far.at(m) * job.width + x.far.at(n) + first * job.image_plane : 0;
  MYLIB_UNROLL
  for (int c = 0; c < S::kChannels; c += kAtOnce) {
    const T pixel = first + c < real ? other[at + c * job.image_plane] : T{};
    if (first + c < S::kChannels) slot[(first + c) * kPitch + column] = widen(pixel);
  }
}

// The weights of this thread's point (m, n) at vertical shift i and `count` shifts from j0. The
// volume is indexed by input1's points: the result's own, or for `second` the shifted ones.
template <class T>
__device__ __forceinline__ void fetch_weights(const Job& job, const T* grad, int64_t m, int64_t n,
                                              int64_t i, int64_t j0, int count, Acc<T>* weights) {
  const Phase &y = job.y.phase, &x = job.x.phase;
  const int64_t far_m = m + y.lead + i * y.spread, far_n = n + x.lead + j0 * x.spread;
  if (!(exists(m, y.near) && exists(n, x.near) && exists(far_m, y.far))) count = 0;
  const int64_t shift =
      (y.shift0 + i * y.shift_stride) * job.x_shifts + x.shift0 + j0 * x.shift_stride;
  const int64_t at = shift * job.volume_plane +
                     (job.second ? far_m * job.volume_width + far_n : m * job.volume_width + n);
  const int64_t across = x.shift_stride * job.volume_plane + (job.second ? x.spread : 0);
  MYLIB_UNROLL
  for (int j = 0; j < kShifts; ++j) {
    const bool real = j < count && exists(far_n + j * x.spread, x.far);
    weights[j * kThreads + threadIdx.x] = widen(real ? grad[at + j * across] : T{});
  }
}

template <class A>
using Sums = A[Shape<A>::kOwnChannels][kPoints];

// Shifts past `count` get no term at all, since a zero weight would turn infinity into NaN.
template <class A>
__device__ __forceinline__ void add_row(Sums<A>& sums, const A* pixels_at, const A* weights_at,
                                        int count) {
  A weights[kShifts][kPoints];
  MYLIB_UNROLL
  for (int j = 0; j < kShifts; ++j) load_packets<kPoints>(weights[j], weights_at + j * kThreads);
  MYLIB_UNROLL
  for (int c = 0; c < Shape<A>::kOwnChannels; ++c) {
    A pixels[kPoints + kShifts - 1];
    load_packets<kPoints + kShifts - 1>(pixels, pixels_at + c * kPitch);
    MYLIB_UNROLL
    for (int n = 0; n < kShifts * kPoints; ++n) {
      const int j = n / kPoints, k = n % kPoints;
      if (j < count) sums[c][k] = mul_add(weights[j][k], pixels[k + j], sums[c][k]);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    products_backward_kernel(const Job job, const T* __restrict__ grad, const T* __restrict__ other,
                             T* __restrict__ result) {
  using A = Acc<T>;
  using S = Shape<A>;
  A* const ring = shared_memory<A>();
  A* const weights = ring + S::kRingSize;
  const Phase &y = job.y.phase, &x = job.x.phase;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int row = lane * kPoints / kColumns, column = lane * kPoints % kColumns;

  MYLIB_FOR_EACH_TASK(task, job.tasks) {
    TaskNumber number{task};
    const int64_t channel = number.take(job.slabs) * S::kChannels;
    const int64_t left = job.x.take(number, kColumns), top = job.y.take(number, kRows);
    const int channels = static_cast<int>(least(S::kChannels, job.channels - channel));
    const int64_t slab = (number.rest * job.channels + channel) * job.image_plane;
    const T* const volume = grad + number.rest * job.shifts * job.volume_plane;
    // The point that this thread fetches weights for and writes.
    const int64_t m = top + warp * y.spread, n = left + lane * x.spread;

    Sums<A> sums = {};
    for (int64_t j0 = 0; j0 < x.shifts; j0 += kShifts) {
      const int count = static_cast<int>(least(kShifts, x.shifts - j0));
      const int64_t far_left = left + x.lead + j0 * x.spread;
      if (far_left >= x.far.count || far_left + (kPitch - 1) * x.spread < 0) continue;
      // Tile row r meets source row s at vertical shift s - r.
      for (int s = 0; s < y.shifts + kRows - 1; ++s) {
        const int i = s - (kRows - 1);
        const int64_t far_m = top + y.lead + s * y.spread;
        if (far_m - (kRows - 1) * y.spread >= y.far.count) break;
        fetch_row(job, other + slab, channels, far_m, far_left, ring + s % kRows * S::kSlotSize);
        if (i < 0 || far_m < 0) continue;
        fetch_weights(job, volume, m, n, i, j0, count, weights);
        __syncthreads();
        const A* pixels = ring + (i + row) % kRows * S::kSlotSize + warp * S::kOwnChannels * kPitch;
        if (warp * S::kOwnChannels < channels) {
          add_row(sums, pixels + column, weights + lane * kPoints, count);
        }
        __syncthreads();
      }
    }

    // Turn the sums through shared memory, so that a warp stores along a row.
    __syncthreads();
    MYLIB_UNROLL
    for (int c = 0; c < S::kOwnChannels; ++c) {
      store_packets<kPoints>(ring + (warp * S::kOwnChannels + c) * kThreads + lane * kPoints,
                             sums[c]);
    }
    __syncthreads();
    if (exists(m, y.near) && exists(n, x.near)) {
      T* to = result + slab + y.near.at(m) * job.width + x.near.at(n);
      for (int c = 0; c < channels; ++c, to += job.image_plane) {
        const A sum = ring[c * kThreads + threadIdx.x] * static_cast<A>(job.scale);
        *to = narrow<T>(job.accumulate ? sum + widen(*to) : sum);
      }
    }
    __syncthreads();
  }
}

template <class T>
void run_phase(const Products& p, const Phase& y, const Phase& x, bool second, bool accumulate,
               const T* grad, const T* other, T* result) {
  using S = Shape<Acc<T>>;
  static_assert(S::kBytes <= kSharedBytes);
  const Tiling rows(y, kRows), columns(x, kColumns);
  const int64_t slabs = ceil_div(p.channels, S::kChannels);
  const Job job{rows,
                columns,
                second,
                accumulate,
                slabs,
                p.batch * slabs * rows.tasks() * columns.tasks(),
                p.channels,
                p.x.size,
                p.image_plane(),
                p.x.count,
                p.volume_plane(),
                p.x.shifts,
                p.shifts(),
                p.scale};
  launch(products_backward_kernel<T>, job.tasks, kThreads, S::kBytes, job, grad, other, result);
}

}  // namespace

void products_backward(const Products& p, const void* grad_volume, const void* other, bool second,
                       void* result) {
  visit_float(p.dtype, [&](auto element) {
    using T = decltype(element);
    if (!p.covers_image()) {
      check_cuda(cudaMemsetAsync(result, 0, p.batch * p.channels * p.image_plane() * sizeof(T),
                                 static_cast<cudaStream_t>(current_stream())));
    }
    for_each_gradient_phase(p, second, [&](const Phase& y, const Phase& x, bool accumulate) {
      run_phase(p, y, x, second, accumulate, static_cast<const T*>(grad_volume),
                static_cast<const T*>(other), static_cast<T*>(result));
    });
  });
}

}  // namespace mylib::correlation
