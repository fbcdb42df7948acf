// Pixel products on CUDA.
//
// A block takes a tile of 8 x 32 points, and each of its 9 warps one vertical shift by 9 horizontal
// ones. A thread holds 8 neighbouring points by 9 shifts in registers: 72 multiply-adds from six
// 16-byte reads of shared memory. The next channels are fetched into registers while the present
// ones are multiplied, and results turn through shared memory so that stores coalesce.
#include "correlation/sampler/tiles.cuh"

namespace mylib::correlation {
namespace {

constexpr int kRows = 8, kWarps = 9, kThreads = kWarps * kWarp;
// Groups of shifts start 8 apart, which keeps their reads aligned. The last one has a ninth.
constexpr int kShifts = 9, kGroupStride = 8;
// Enough for each thread's part of both tiles, in every arrangement of the warps.
constexpr int kFetches = 4;

template <class A>
struct Shape {
  static constexpr int kChannels = 16 / sizeof(A);  // In one stage.
  static constexpr int kPoints = sizeof(A) == 8 ? 2 : 8;
  static constexpr int kColumns = kPoints * kWarp / kRows;
  // An odd count of packets, so that two rows read together use different banks.
  static constexpr int kPad = Packet<A>::kSize;
  static constexpr int kNearPitch = kColumns + kPad, kNearSize = kRows * kNearPitch;
  static constexpr int kChannelSize = kNearSize + kRows * (kColumns + kWarps * kGroupStride + kPad);
  static constexpr int kStageSize = kChannels * kChannelSize;
  static constexpr int kBytes = 2 * kStageSize * sizeof(A);
};

struct Job {
  Tiling y, x;
  int warps_across, warps_down;
  int64_t windows_across, windows_down, tasks;
  int64_t channels, width, image_plane, volume_width, volume_plane, x_shifts, shifts;
  double scale;
};

template <class T>
struct Fetch {
  const T* from;  // Null outside the image.
  int to;         // Negative when the thread has no such fetch.
};

// Element `index` of the near tile followed by the far one.
template <class T>
__device__ Fetch<T> plan_fetch(const Job& job, int index, const T* input1, const T* input2,
                               int64_t top, int64_t left, int64_t i0, int64_t j0) {
  using S = Shape<Acc<T>>;
  const Phase &y = job.y.phase, &x = job.x.phase;
  const bool far = index >= kRows * S::kColumns;
  if (far) index -= kRows * S::kColumns;
  const int columns = S::kColumns + (far ? job.warps_across * kGroupStride : 0);
  const int row = index / columns, column = index % columns;
  if (row >= kRows + job.warps_down - 1) return {nullptr, -1};
  const int to = (far ? S::kNearSize : 0) + row * (columns + S::kPad) + column;
  const int64_t m = top + row * y.spread + (far ? y.lead + i0 * y.spread : 0);
  const int64_t n = left + column * x.spread + (far ? x.lead + j0 * x.spread : 0);
  const Lattice down = far ? y.far : y.near, across = far ? x.far : x.near;
  if (!exists(m, down) || !exists(n, across)) return {nullptr, to};
  return {(far ? input2 : input1) + down.at(m) * job.width + across.at(n), to};
}

template <class A>
using Sums = A[kShifts][Shape<A>::kPoints];

template <class A>
__device__ __forceinline__ void multiply_stage(Sums<A>& sums, const A* near_at, const A* far_at) {
  using S = Shape<A>;
  // Unrolled, the loads of every channel would be held at once, and spill.
  MYLIB_NO_UNROLL
  for (int c = 0; c < S::kChannels; ++c) {
    A near[S::kPoints], far[S::kPoints + kGroupStride];
    load_packets<S::kPoints>(near, near_at + c * S::kChannelSize);
    load_packets<S::kPoints + kGroupStride>(far, far_at + c * S::kChannelSize);
    MYLIB_UNROLL
    for (int j = 0; j < kShifts; ++j) {
      MYLIB_UNROLL
      for (int k = 0; k < S::kPoints; ++k) sums[j][k] = mul_add(near[k], far[k + j], sums[j][k]);
    }
  }
}

// Writes one warp's sums: vertical shift i, and `count` horizontal shifts from j0.
template <class T>
__device__ __forceinline__ void write_sums(const Job& job, const Sums<Acc<T>>& sums, Acc<T>* turn,
                                           int own, T* volume, int64_t top, int64_t left, int64_t i,
                                           int64_t j0, int count) {
  using S = Shape<Acc<T>>;
  constexpr int kRowsAtOnce = kWarp / S::kColumns;
  const Phase &y = job.y.phase, &x = job.x.phase;
  const int lane = threadIdx.x % kWarp, row = lane / S::kColumns, column = lane % S::kColumns;
  const int64_t m = top + row * y.spread, n = left + column * x.spread;
  unsigned wanted = 0, paired = 0;
  MYLIB_UNROLL
  for (int k = 0; k < S::kPoints; ++k) {
    const int64_t point = m + k * kRowsAtOnce * y.spread;
    wanted |= unsigned{exists(point, y.near) && exists(n, x.near)} << k;
    paired |= unsigned{exists(point + y.lead + i * y.spread, y.far)} << k;
  }
  const int64_t shift =
      (y.shift0 + i * y.shift_stride) * job.x_shifts + x.shift0 + j0 * x.shift_stride;
  int64_t at = shift * job.volume_plane + m * job.volume_width + n;
  const int64_t down = kRowsAtOnce * y.spread * job.volume_width;
  MYLIB_UNROLL
  for (int j = 0; j < kShifts; ++j) {
    if (j >= count) break;
    store_packets<S::kPoints>(turn + own, sums[j]);
    __syncwarp();
    // Masked rather than left to the zero margin, since infinity times zero is NaN.
    const unsigned kept = exists(n + x.lead + (j0 + j) * x.spread, x.far) ? paired : 0;
    MYLIB_UNROLL
    for (int k = 0; k < S::kPoints; ++k) {
      const Acc<T> sum = turn[(row + k * kRowsAtOnce) * S::kNearPitch + column];
      if (wanted >> k & 1)
        volume[at + k * down] = narrow<T>(kept >> k & 1 ? sum * static_cast<Acc<T>>(job.scale) : 0);
    }
    __syncwarp();
    at += x.shift_stride * job.volume_plane;
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    products_kernel(const Job job, const T* __restrict__ input1, const T* __restrict__ input2,
                    T* __restrict__ volume) {
  using A = Acc<T>;
  using S = Shape<A>;
  A* const shared = shared_memory<A>();
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int row = lane / (kWarp / kRows), column = lane % (kWarp / kRows) * S::kPoints;
  const int warp_row = warp / job.warps_across, warp_column = warp % job.warps_across;
  const int far_pitch = S::kColumns + job.warps_across * kGroupStride + S::kPad;
  const int near_at = row * S::kNearPitch + column;
  const int far_at =
      S::kNearSize + (row + warp_row) * far_pitch + column + warp_column * kGroupStride;

  MYLIB_FOR_EACH_TASK(task, job.tasks) {
    TaskNumber number{task};
    const int64_t j0 = number.take(job.windows_across) * job.warps_across * kGroupStride;
    const int64_t i0 = number.take(job.windows_down) * job.warps_down;
    const int64_t left = job.x.take(number, S::kColumns), top = job.y.take(number, kRows);
    const int64_t image = number.rest * job.channels * job.image_plane;

    const int64_t i = i0 + warp_row, j = j0 + warp_column * kGroupStride;
    const int64_t rest = job.x.phase.shifts - j;
    const bool active = i < job.y.phase.shifts && (j == 0 || rest > 1);

    Fetch<T> fetches[kFetches];
    MYLIB_UNROLL
    for (int f = 0; f < kFetches; ++f) {
      fetches[f] = plan_fetch(job, threadIdx.x + f * kThreads, input1 + image, input2 + image, top,
                              left, i0, j0);
    }
    T fetched[kFetches][S::kChannels];
    auto fetch = [&](int64_t channel) {
      MYLIB_UNROLL
      for (int n = 0; n < kFetches * S::kChannels; ++n) {
        const int f = n / S::kChannels, c = n % S::kChannels;
        const bool real = fetches[f].from != nullptr && channel + c < job.channels;
        fetched[f][c] = real ? fetches[f].from[(channel + c) * job.image_plane] : T{};
      }
    };

    Sums<A> sums = {};
    fetch(0);
    // With two stages in turn, one barrier a stage keeps writers off what is still being read.
    int stage = 0;
    for (int64_t channel = 0; channel < job.channels; channel += S::kChannels) {
      MYLIB_UNROLL
      for (int n = 0; n < kFetches * S::kChannels; ++n) {
        const int f = n / S::kChannels, c = n % S::kChannels;
        if (fetches[f].to >= 0) {
          shared[stage + c * S::kChannelSize + fetches[f].to] = widen(fetched[f][c]);
        }
      }
      __syncthreads();
      fetch(channel + S::kChannels);
      if (active) multiply_stage(sums, shared + stage + near_at, shared + stage + far_at);
      stage = S::kStageSize - stage;
    }
    // The stage that is not being read is free already.
    if (active) {
      write_sums(job, sums, shared + stage + warp * S::kNearSize, near_at,
                 volume + number.rest * job.shifts * job.volume_plane, top, left, i, j,
                 static_cast<int>(rest <= kShifts ? rest : kGroupStride));
    }
    __syncthreads();
  }
}

template <class T>
void run_phase(const Products& p, const Phase& y, const Phase& x, const T* input1, const T* input2,
               T* volume) {
  if (products_on_tensor_cores(p, y, x, input1, input2, volume)) return;
  using S = Shape<Acc<T>>;
  static_assert(S::kBytes <= kSharedBytes && kWarps * S::kNearSize <= S::kStageSize);
  const int64_t groups = most(1, ceil_div(x.shifts - 1, kGroupStride));
  auto windows = [&](int across) {
    return ceil_div(groups, across) * ceil_div(y.shifts, kWarps / across);
  };
  int across = 1;
  for (int wider : {3, kWarps}) across = windows(wider) < windows(across) ? wider : across;
  const Tiling rows(y, kRows), columns(x, S::kColumns);
  const Job job{rows,
                columns,
                across,
                kWarps / across,
                ceil_div(groups, across),
                ceil_div(y.shifts, kWarps / across),
                p.batch * rows.tasks() * columns.tasks() * windows(across),
                p.channels,
                p.x.size,
                p.image_plane(),
                p.x.count,
                p.volume_plane(),
                p.x.shifts,
                p.shifts(),
                p.scale};
  launch(products_kernel<T>, job.tasks, kThreads, S::kBytes, job, input1, input2, volume);
}

}  // namespace

void products(const Products& problem, const void* input1, const void* input2, void* volume) {
  const Phases ys(problem.y), xs(problem.x);
  visit_float(problem.dtype, [&](auto element) {
    using T = decltype(element);
    for (int64_t index = 0; index < ys.count() * xs.count(); ++index) {
      run_phase(problem, ys[index / xs.count()], xs[index % xs.count()],
                static_cast<const T*>(input1), static_cast<const T*>(input2),
                static_cast<T*>(volume));
    }
  });
}

}  // namespace mylib::correlation
