// Pixel products on tensor cores.
//
// A patch of 4 x 4 points is one side of a tile. A block takes 2 x 4 patches of input1, and each
// warp multiplies one of them with a window of 3 x 3 patches of input2. Every pair of points is a
// different shift, and 56% of the pairs are wanted for 9 x 9 shifts, 77% for 21 x 21. The next
// channels are fetched during the present ones, and results turn through shared memory.
#include "common/tensor_cores.cuh"
#include "correlation/sampler/tiles.cuh"

namespace mylib::correlation {
namespace {

constexpr int kSide = 4, kReach = 3, kWindow = kSide * kReach;
constexpr int kRows = 8, kColumns = 16, kNear = kRows * kColumns;
constexpr int kFarColumns = kColumns + kWindow - kSide, kFarRows = kRows + kWindow - kSide;
constexpr int kPoints = kNear + kFarRows * kFarColumns;
constexpr int kThreads = kNear / kTile * kWarp, kFetches = kPoints / kThreads;
// The padding of points, patches and sums keeps neighbours in different banks.
constexpr int kPointBytes = 48, kPatchBytes = kTile * kPointBytes + 64, kSumPitch = kNear + 4;
constexpr int kBytes = kPoints / kTile * kPatchBytes;
static_assert(kPoints % kThreads == 0 && kReach * kTile * kSumPitch * sizeof(float) <= kBytes);

struct Job {
  Tiling y, x;
  int64_t windows_down, windows_across, tasks;
  int64_t channels, width, image_plane, volume_width, volume_plane, x_shifts, shifts;
  float scale;
};

// A block's first point, and how many points its window starts beyond the first shift.
struct Corner {
  int64_t top, left, down, across;
};

// Points are numbered patch by patch.
__device__ __forceinline__ int point_number(int row, int column, int columns) {
  return row / kSide * columns * kSide + column / kSide * kTile + row % kSide * kSide +
         column % kSide;
}

template <class T>
__device__ __forceinline__ T* staged(int point) {
  return reinterpret_cast<T*>(shared_memory<char>() + point / kTile * kPatchBytes +
                              point % kTile * kPointBytes);
}

template <class T>
struct Fetch {
  const T* from;  // Null outside the image.
  T* to;
};

// Point `index` of the near tile followed by the far one.
template <class T>
__device__ __forceinline__ Fetch<T> plan_fetch(const Job& job, const Corner& corner, int index,
                                               const T* input1, const T* input2) {
  const Phase &y = job.y.phase, &x = job.x.phase;
  const bool far = index >= kNear;
  const int first = far ? kNear : 0, columns = far ? kFarColumns : kColumns;
  const int row = (index - first) / columns, column = (index - first) % columns;
  const int64_t m = corner.top + row * y.spread + (far ? y.lead + corner.down * y.spread : 0);
  const int64_t n = corner.left + column * x.spread + (far ? x.lead + corner.across * x.spread : 0);
  const Lattice down = far ? y.far : y.near, across = far ? x.far : x.near;
  T* const to = staged<T>(first + point_number(row, column, columns));
  if (!exists(m, down) || !exists(n, across)) return {nullptr, to};
  return {(far ? input2 : input1) + down.at(m) * job.width + across.at(n), to};
}

// Writes the sums with one row of the window's patches, which starts `down` points below its top.
// Neighbouring threads take neighbouring points at the same shift.
template <class T>
__device__ __forceinline__ void write_sums(const Job& job, const Corner& corner, int down,
                                           T* volume) {
  const Phase &y = job.y.phase, &x = job.x.phase;
  const int row = threadIdx.x % kNear / kColumns, column = threadIdx.x % kColumns;
  const int64_t m = corner.top + row * y.spread, n = corner.left + column * x.spread;
  if (!exists(m, y.near) || !exists(n, x.near)) return;
  const float* const sums = shared_memory<float>() + point_number(row, column, kColumns);
  const int64_t end = least(corner.across + kWindow, x.shifts);
  MYLIB_NO_UNROLL
  for (int far_row = threadIdx.x / kNear; far_row < kSide; far_row += kThreads / kNear) {
    const int64_t i = corner.down + down + far_row - row % kSide;
    if (i < 0 || i >= y.shifts) continue;
    const bool paired = exists(m + y.lead + i * y.spread, y.far);
    const int64_t shift = (y.shift0 + i * y.shift_stride) * job.x_shifts + x.shift0;
    T* const to = volume + shift * job.volume_plane + m * job.volume_width + n;
    MYLIB_NO_UNROLL
    for (int64_t j = most(0, corner.across - (kSide - 1)); j < end; ++j) {
      const int far_column = static_cast<int>(j - corner.across) + column % kSide;
      if (far_column < 0 || far_column >= kWindow) continue;
      const float sum = sums[point_number(far_row, far_column, kWindow) * kSumPitch];
      // Masked rather than left to the zero margin, since infinity times zero is NaN.
      const bool kept = paired && exists(n + x.lead + j * x.spread, x.far);
      to[j * x.shift_stride * job.volume_plane] = narrow<T>(kept ? sum * job.scale : 0);
    }
  }
}

template <class T>
__device__ __forceinline__ void multiply(const Job& job, const Corner& corner, const T* input1,
                                         const T* input2, T* volume) {
  using Cores = TensorCores<T>;
  constexpr int kDepth = kTileDepth<T>, kPitch = kPointBytes / sizeof(T);
  const int warp = threadIdx.x / kWarp;
  const int row = warp / (kColumns / kSide) * kSide, column = warp % (kColumns / kSide) * kSide;
  const T* const far = staged<T>(kNear + point_number(row, column, kFarColumns));

  Fetch<T> fetches[kFetches];
  MYLIB_UNROLL
  for (int f = 0; f < kFetches; ++f) {
    fetches[f] = plan_fetch(job, corner, threadIdx.x + f * kThreads, input1, input2);
  }
  T fetched[kFetches][kDepth];
  auto fetch = [&](int64_t channel) {
    const int left = static_cast<int>(least(job.channels - channel, kDepth));
    MYLIB_UNROLL
    for (int f = 0; f < kFetches; ++f) {
      const int real = fetches[f].from ? left : 0;
      const T* from = fetches[f].from + (real > 0 ? channel * job.image_plane : 0);
      MYLIB_UNROLL
      for (int c = 0; c < kDepth; ++c) fetched[f][c] = c < real ? from[c * job.image_plane] : T{};
    }
  };

  typename Cores::Sums sums[kReach * kReach];
  MYLIB_UNROLL
  for (int n = 0; n < kReach * kReach; ++n) Cores::clear(sums[n]);
  fetch(0);
  MYLIB_NO_UNROLL
  for (int64_t channel = 0; channel < job.channels; channel += kDepth) {
    MYLIB_UNROLL
    for (int f = 0; f < kFetches; ++f) {
      MYLIB_UNROLL
      for (int c = 0; c < kDepth; ++c) fetched[f][c] = Cores::operand(fetched[f][c]);
      store_packets<kDepth>(fetches[f].to, fetched[f]);
    }
    __syncthreads();
    fetch(channel + kDepth);
    const auto near = Cores::template load<typename Cores::Rows>(staged<T>(warp * kTile), kPitch);
    MYLIB_UNROLL
    for (int n = 0; n < kReach * kReach; ++n) {
      const int patch = n / kReach * (kFarColumns / kSide) + n % kReach;
      const T* const tile = far + patch * (kPatchBytes / sizeof(T));
      Cores::add(sums[n], near, Cores::template load<typename Cores::Columns>(tile, kPitch));
    }
    __syncthreads();
  }

  MYLIB_UNROLL
  for (int down = 0; down < kReach; ++down) {
    MYLIB_UNROLL
    for (int n = 0; n < kReach; ++n) {
      Cores::store(shared_memory<float>() + (n * kSumPitch + warp) * kTile, kSumPitch,
                   sums[down * kReach + n]);
    }
    __syncthreads();
    write_sums(job, corner, down * kSide, volume);
    __syncthreads();
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    tensor_products_kernel(const Job job, const T* __restrict__ input1,
                           const T* __restrict__ input2, T* __restrict__ volume) {
  if constexpr (kCompilesTensorCores<T>) {
    MYLIB_FOR_EACH_TASK(task, job.tasks) {
      TaskNumber number{task};
      const int64_t across = number.take(job.windows_across) * kWindow;
      const int64_t down = number.take(job.windows_down) * kWindow;
      const int64_t left = job.x.take(number, kColumns), top = job.y.take(number, kRows);
      const int64_t image = number.rest * job.channels * job.image_plane;
      multiply(job, {top, left, down, across}, input1 + image, input2 + image,
               volume + number.rest * job.shifts * job.volume_plane);
    }
  }
}

}  // namespace

bool products_on_tensor_cores(const Products& p, const Phase& y, const Phase& x, const void* input1,
                              const void* input2, void* volume) {
  // Otherwise most of each tile would be wasted.
  if (p.channels < 8 || y.shifts < 3 || x.shifts < 3) return false;
  const Tiling rows(y, kRows), columns(x, kColumns);
  const int64_t down = ceil_div(y.shifts + kSide - 1, kWindow);
  const int64_t across = ceil_div(x.shifts + kSide - 1, kWindow);
  const Job job{rows,
                columns,
                down,
                across,
                p.batch * rows.tasks() * columns.tasks() * down * across,
                p.channels,
                p.x.size,
                p.image_plane(),
                p.x.count,
                p.volume_plane(),
                p.x.shifts,
                p.shifts(),
                static_cast<float>(p.scale)};
  auto run = [&](auto element) {
    using T = decltype(element);
    if (!has_tensor_cores<T>(tensor_products_kernel<T>)) return false;
    launch(tensor_products_kernel<T>, job.tasks, kThreads, kBytes, job,
           static_cast<const T*>(input1), static_cast<const T*>(input2), static_cast<T*>(volume));
    return true;
  };
  if (p.dtype == DType::kFloat16) return run(Half{});
  if (p.dtype == DType::kBFloat16) return run(BFloat16{});
  return p.dtype == DType::kFloat32 && p.tf32 && run(float{});
}

}  // namespace mylib::correlation
