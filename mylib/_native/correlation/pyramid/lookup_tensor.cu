// The pyramid lookup on tensor cores.
//
// Where flow is smooth, neighbours' windows overlap. So a block takes 32 neighbouring pixels at one
// level, and its warps share out the patches of 16 points that any of their windows touches. Each
// patch is read once, multiplied with all 32 pixels, and each pixel keeps the products that lie in
// its window. Scattered windows only make the list of patches longer.
#include "common/tensor_cores.cuh"
#include "correlation/pyramid/pyramid.h"

namespace mylib::correlation {
namespace {

constexpr int kWarps = 6, kThreads = kWarps * kWarp;
constexpr int kPixels = kWarp, kPixelPitch = kPixels + 8;
// A warp stages this many channels of a patch at once, and each lane one block of one point.
constexpr int kStep = kBlock * kWarp / kTile;
constexpr int kNone = INT32_MAX;

template <class T>
struct Stage {
  static constexpr int kChannels = 512 / sizeof(T), kPointPitch = kStep + Packet<T>::kSize;

  alignas(32) T first[kChannels][kPixelPitch];
  union {
    alignas(32) T patch[kTile][kPointPitch];
    alignas(32) float sums[kTile][kPixels + 4];
  } warps[kWarps];
};

// A tile of pixels, and a patch of points, is one row in the 1-D form.
MYLIB_INLINE int tile_width(const Lookup& p) { return p.planar ? 8 : kPixels; }
MYLIB_INLINE int patch_width(const Lookup& p) { return p.planar ? 4 : kTile; }
MYLIB_INLINE int64_t tiles_across(const Lookup& p) { return ceil_div(p.width, tile_width(p)); }
MYLIB_INLINE int64_t tiles_down(const Lookup& p) {
  return ceil_div(p.height, kPixels / tile_width(p));
}
MYLIB_INLINE int64_t task_count(const Lookup& p) {
  return p.batch * p.levels * tiles_down(p) * tiles_across(p);
}

__device__ __forceinline__ int warp_least(int value) {
  MYLIB_UNROLL
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    const int other = __shfl_xor_sync(kWholeWarp, value, distance);
    value = other < value ? other : value;
  }
  return value;
}

// Along one axis: where the warp's patches start, and those that this lane's window touches.
struct Reach {
  int origin, first, last;

  __device__ __forceinline__ Reach(int start, const Range& taps, bool any, int side) {
    const int begin = start + static_cast<int>(taps.begin);
    origin = warp_least(any ? begin : kNone);
    first = any ? (begin - origin) / side : 0;
    last = any ? (start + static_cast<int>(taps.end) - 1 - origin) / side : -1;
  }
};

// The first patch after `patch` that any lane touches, in rows of `across`.
__device__ __forceinline__ int next_patch(const Reach& y, const Reach& x, int across, int patch) {
  int row = (patch + 1) / across, column = (patch + 1) % across;
  if (column > x.last) ++row, column = 0;
  if (row < y.first) row = y.first, column = 0;
  return warp_least(row > y.last ? kNone : row * across + (column < x.first ? x.first : column));
}

// Leaves in the warp's `sums` the products of the staged pixels with a patch. `point` is this
// lane's, at the first of `blocks` blocks of channels, or null outside the level.
template <class T>
__device__ __forceinline__ void multiply(Stage<T>& stage, const float* point, int blocks,
                                         int64_t block_stride, int pieces) {
  using Cores = TensorCores<T>;
  const int lane = threadIdx.x % kWarp, own_block = lane / kTile;
  auto& own = stage.warps[threadIdx.x / kWarp];
  typename Cores::Sums sums[kPixels / kTile];
  MYLIB_UNROLL
  for (auto& each : sums) Cores::clear(each);

  float next[kBlock];
  auto fetch = [&](int block) {
    MYLIB_UNROLL
    for (int c = 0; c < kBlock; ++c) next[c] = 0;
    if (point && block < blocks) load_packets<kBlock>(next, point + block * block_stride);
  };
  fetch(own_block);
  MYLIB_NO_UNROLL
  for (int block = 0; block < blocks; block += kStep / kBlock) {
    float values[kBlock];
    MYLIB_UNROLL
    for (int c = 0; c < kBlock; ++c) values[c] = next[c];
    fetch(block + kStep / kBlock + own_block);
    // A second piece holds what rounding took from the first.
    MYLIB_NO_UNROLL
    for (int piece = 0; piece < pieces; ++piece) {
      T rounded[kBlock];
      MYLIB_UNROLL
      for (int c = 0; c < kBlock; ++c) {
        rounded[c] = Cores::operand(narrow<T>(values[c]));
        values[c] -= widen(rounded[c]);
      }
      store_packets<kBlock>(&own.patch[lane % kTile][own_block * kBlock], rounded);
      __syncwarp();
      MYLIB_UNROLL
      for (int c = 0; c < kStep; c += kTileDepth<T>) {
        const auto points =
            Cores::template load<typename Cores::Columns>(&own.patch[0][c], Stage<T>::kPointPitch);
        MYLIB_UNROLL
        for (int n = 0; n < kPixels / kTile; ++n) {
          const T* const pixels = &stage.first[block * kBlock + c][n * kTile];
          Cores::add(sums[n], Cores::template load<typename Cores::TurnedRows>(pixels, kPixelPitch),
                     points);
        }
      }
      __syncwarp();
    }
  }
  MYLIB_UNROLL
  for (int n = 0; n < kPixels / kTile; ++n) {
    Cores::store(&own.sums[0][n * kTile], kPixels + 4, sums[n]);
  }
  __syncwarp();
}

// In every warp, a lane stands for the same pixel. The tensors are those of one image.
template <class T>
__device__ __forceinline__ void look_up(const Lookup& p, int index, int64_t row, int64_t column,
                                        float scale, int64_t points, const float* first,
                                        const float* pyramid, const float* coords, float* volume) {
  Stage<T>& stage = *shared_memory<Stage<T>>();
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int rows = p.window_rows(), columns = p.window_columns();
  float* const dots = reinterpret_cast<float*>(&stage + 1) + lane * (p.taps() | 1);
  const bool real = row < p.height && column < p.width;
  const int64_t pixel = row * p.width + column;
  const Level level = p.level(index);
  const Window<float> window(p, coords, real ? row : 0, real ? column : 0, index, level);
  const Range down = window.y.inside(rows, level.height);
  const Range along = window.x.inside(columns, level.width);
  const bool any = real && down.size() > 0 && along.size() > 0;
  const int wide = patch_width(p), high = kTile / wide;
  const int across = static_cast<int>(level.width) / wide + 1;
  const Reach y(window.y.first, down, any, high), x(window.x.first, along, any, wide);
  // The finest level of half maps loses nothing to rounding.
  const int pieces = index > 0 && p.widened ? 2 : 1;

  for (int tap = warp; tap < p.taps(); tap += kWarps) dots[tap] = 0;
  for (int64_t channel = 0; channel < p.channels; channel += Stage<T>::kChannels) {
    const int count = static_cast<int>(least(Stage<T>::kChannels, p.channels - channel));
    for (int c = warp; c < round_up(count, kStep); c += kWarps) {
      const float value = real && c < count ? first[(channel + c) * p.pixels() + pixel] : 0;
      stage.first[c][lane] = TensorCores<T>::operand(narrow<T>(value));
    }
    __syncthreads();
    int turn = 0;
    for (int patch = -1; (patch = next_patch(y, x, across, patch)) != kNone; ++turn) {
      if (turn % kWarps != warp) continue;
      const int top = y.origin + patch / across * high, left = x.origin + patch % across * wide;
      const int64_t m = top + lane % kTile / wide, n = left + lane % wide;
      const int64_t point = channel / kBlock * points + level.offset + m * level.width + n;
      multiply(stage, m < level.height && n < level.width ? pyramid + point * kBlock : nullptr,
               static_cast<int>(ceil_div(count, kBlock)), points * kBlock, pieces);
      for (int k = 0; k < kTile && any; ++k) {
        const int i = top + k / wide - window.y.first, j = left + k % wide - window.x.first;
        if (down.contains(i) && along.contains(j)) {
          dots[i * columns + j] += stage.warps[warp].sums[k][lane];
        }
      }
      __syncwarp();
    }
    __syncthreads();
  }

  const int side_y = p.outputs() / p.side();
  auto dot = [&](int i, int j) { return dots[i * columns + j]; };
  for (int n = warp; n < p.outputs() && real; n += kWarps) {
    volume[(index * p.outputs() + n) * p.pixels() + pixel] =
        interpolate(p, n / side_y, n % side_y, window.x.fraction, window.y.fraction, dot) * scale;
  }
  __syncthreads();
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    tensor_lookup_kernel(const Lookup p, float scale, int64_t points,
                         const float* __restrict__ first, const float* __restrict__ pyramid,
                         const float* __restrict__ coords, float* __restrict__ volume) {
  if constexpr (kCompilesTensorCores<T>) {
    const int lane = threadIdx.x % kWarp, wide = tile_width(p);
    MYLIB_FOR_EACH_TASK(task, task_count(p)) {
      TaskNumber number{task};
      const int64_t column = number.take(tiles_across(p)) * wide + lane % wide;
      const int64_t row = number.take(tiles_down(p)) * (kPixels / wide) + lane / wide;
      const int index = static_cast<int>(number.take(p.levels));
      const int64_t planes = number.rest * p.pixels();
      look_up<T>(p, index, row, column, scale, points, first + planes * p.channels,
                 pyramid + number.rest * p.blocks() * points * kBlock, coords + planes * 2,
                 volume + planes * p.levels * p.outputs());
    }
  }
}

}  // namespace

bool lookup_on_tensor_cores(const Lookup& p, const float* first, const float* pyramid,
                            const float* coords, float* volume) {
  auto run = [&](auto element) {
    using T = decltype(element);
    const int64_t bytes = sizeof(Stage<T>) + kPixels * (p.taps() | 1) * sizeof(float);
    if (bytes > kSharedBytes || !has_tensor_cores<T>(tensor_lookup_kernel<T>)) return false;
    launch(tensor_lookup_kernel<T>, task_count(p), kThreads, bytes, p, p.scale<float>(), p.points(),
           first, pyramid, coords, volume);
    return true;
  };
  return p.operands == Operands::kHalf ? run(Half{}) : run(float{});
}

}  // namespace mylib::correlation
