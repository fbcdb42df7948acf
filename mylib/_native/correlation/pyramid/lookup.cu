// The pyramid lookup on CUDA.
//
// Forward gives each of a block's neighbouring pixels a warp, whose lanes read whole rows of the
// window in 16-byte packets. Outputs turn through shared memory, so that stores run along the
// image. The pyramid's gradient is a gather, and so repeats exactly: once pixels are sorted by
// where their windows start, those that reach a point form one run for each row of a window.
#include "common/launch.cuh"
#include "correlation/pyramid/pyramid.h"

namespace mylib::correlation {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarp;
// Asking for few keeps ptxas from spilling registers to fit more.
constexpr int kBlocksAtOnce = 2;
constexpr int kStagedBlocks = 16;
// Keeps the warps' staged channels in different banks.
constexpr int kStagedSize = kStagedBlocks * kBlock + 4;

template <class A>
constexpr int kPackets = kBlock / Packet<A>::kSize;  // In one block of channels.

template <class A>
__device__ __forceinline__ Packet<A> packet_at(const A* at) {
  return *reinterpret_cast<const Packet<A>*>(at);
}

template <class A>
__device__ __forceinline__ void add_scaled(Packet<A>& sum, A factor, const Packet<A>& term) {
  MYLIB_UNROLL
  for (int k = 0; k < Packet<A>::kSize; ++k) sum.at[k] = mul_add(factor, term.at[k], sum.at[k]);
}

template <class A>
__device__ __forceinline__ Window<A> window_of(const Lookup& p, const A* coords, int64_t image,
                                               int pixel, int index, const Level& level) {
  const int width = static_cast<int>(p.width);
  return Window<A>(p, coords + image * 2 * p.pixels(), pixel / width, pixel % width, index, level);
}

// Adds `blocks` staged blocks of channels to one warp's dot products.
template <class A>
__device__ __forceinline__ void add_dots(const Lookup& p, const Level& level,
                                         const Window<A>& window, const A* staged, const A* pyramid,
                                         int blocks, int64_t block_stride, A* dots) {
  constexpr int kSize = Packet<A>::kSize;
  const int lane = threadIdx.x % kWarp, part = lane % kPackets<A> * kSize;
  for (int base = 0; base < p.taps(); base += kWarp / kPackets<A>) {
    const int tap = base + lane / kPackets<A>;
    const int y = window.y.first + tap / p.window_columns(),
              x = window.x.first + tap % p.window_columns();
    const bool inside = tap < p.taps() && 0 <= y && y < level.height && 0 <= x && x < level.width;
    A sum = 0;
    if (inside) {
      const A* point = pyramid + (level.offset + y * level.width + x) * kBlock + part;
      MYLIB_PRAGMA(unroll 4)
      for (int block = 0; block < blocks; ++block) {
        const Packet<A> own = packet_at(staged + block * kBlock + part);
        const Packet<A> other = packet_at(point + block * block_stride);
        MYLIB_UNROLL
        for (int k = 0; k < kSize; ++k) sum = mul_add(own.at[k], other.at[k], sum);
      }
    }
    MYLIB_UNROLL
    for (int distance = 1; distance < kPackets<A>; distance *= 2) {
      sum += __shfl_xor_sync(kWholeWarp, sum, distance);
    }
    if (inside && part == 0) dots[tap] += sum;
  }
}

template <class A>
__global__ void __launch_bounds__(kThreads, kBlocksAtOnce)
    lookup_kernel(const Lookup p, A scale, int64_t points, const A* __restrict__ first,
                  const A* __restrict__ pyramid, const A* __restrict__ coords,
                  const A* __restrict__ grad, A* __restrict__ result) {
  const int warps = blockDim.x / kWarp, warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  // When moving planes, neighbouring threads take neighbouring pixels.
  const int slot = threadIdx.x % warps, plane0 = threadIdx.x / warps;
  A* const staged = shared_memory<A>();
  A* const dots = staged + warps * kStagedSize;
  const int pitch = p.taps() | 1, side_y = p.outputs() / p.side();
  const int64_t pixels = p.pixels(), groups = ceil_div(pixels, warps);

  MYLIB_FOR_EACH_TASK(task, p.batch * groups) {
    const int64_t image = task / groups;
    const int pixel0 = static_cast<int>(task % groups * warps);
    const bool real = pixel0 + warp < pixels, real_slot = pixel0 + slot < pixels;
    A by_x = 0, by_y = 0;
    for (int index = 0; index < p.levels; ++index) {
      const Level level = p.level(index);
      const Window<A> window =
          window_of(p, coords, image, real ? pixel0 + warp : pixel0, index, level);
      A* const own = dots + warp * pitch;
      for (int tap = lane; tap < p.taps(); tap += kWarp) own[tap] = 0;
      for (int64_t block = 0; block < p.blocks(); block += kStagedBlocks) {
        const int blocks = static_cast<int>(least(kStagedBlocks, p.blocks() - block));
        if (index == 0 || p.blocks() > kStagedBlocks) {
          for (int c = plane0; c < blocks * kBlock; c += kWarp) {
            const int64_t channel = block * kBlock + c;
            const int64_t at = (image * p.channels + channel) * pixels + pixel0 + slot;
            staged[slot * kStagedSize + c] = real_slot && channel < p.channels ? first[at] : 0;
          }
        }
        __syncthreads();
        if (real) {
          add_dots(p, level, window, staged + warp * kStagedSize,
                   pyramid + (image * p.blocks() + block) * points * kBlock, blocks,
                   points * kBlock, own);
        }
        __syncthreads();
      }
      const int64_t planes = (image * p.levels + index) * p.outputs() * pixels + pixel0;
      const A* const read = dots + (grad ? warp : slot) * pitch;
      auto dot = [&](int row, int column) { return read[row * p.window_columns() + column]; };
      if (grad && real) {
        for (int n = lane; n < p.outputs(); n += kWarp) {
          add_slopes(p, n / side_y, n % side_y, window.x.fraction, window.y.fraction, dot,
                     grad[planes + n * pixels + warp] * (scale / (1 << index)), by_x, by_y);
        }
      } else if (!grad && real_slot) {
        const Window<A> at = window_of(p, coords, image, pixel0 + slot, index, level);
        for (int n = plane0; n < p.outputs(); n += kWarp) {
          result[planes + n * pixels + slot] =
              interpolate(p, n / side_y, n % side_y, at.x.fraction, at.y.fraction, dot) * scale;
        }
      }
      __syncthreads();
    }
    if (grad && real) {
      by_x = warp_sum(by_x), by_y = warp_sum(by_y);
      if (lane < 2) result[(image * 2 + lane) * pixels + pixel0 + warp] = lane ? by_y : by_x;
    }
  }
}

// Windows start on a grid that extends one window above and to the left of the level.
__device__ __forceinline__ int64_t cell_of(const Lookup& p, const Level& level, int64_t y,
                                           int64_t x) {
  const int margin = p.window_columns() + 1;
  return (y + margin) * (level.width + margin + 1) + x + margin;
}

template <class A>
__global__ void __launch_bounds__(kThreads, kBlocksAtOnce)
    weights_kernel(const Lookup p, A scale, const A* __restrict__ grad,
                   const A* __restrict__ coords, A* __restrict__ weights,
                   int64_t* __restrict__ cells) {
  const int side_y = p.outputs() / p.side();
  // A warp takes 8 neighbouring pixels by 4 taps, so that it reads whole sectors.
  const int64_t groups = ceil_div(p.pixels(), 8);
  MYLIB_FOR_EACH_INDEX(thread, p.batch * p.levels * groups * kWarp) {
    TaskNumber number{thread / kWarp};
    const int64_t pixel = number.take(groups) * 8 + thread % 8, plane = number.rest;
    const int index = static_cast<int>(number.take(p.levels));
    if (pixel >= p.pixels()) continue;
    const Level level = p.level(index);
    const Window<A> window =
        window_of(p, coords, number.rest, static_cast<int>(pixel), index, level);
    const A* own = grad + plane * p.outputs() * p.pixels() + pixel;
    auto output = [&](int ix, int iy) { return own[(ix * side_y + iy) * p.pixels()]; };
    for (int tap = thread % kWarp / 8; tap < p.taps(); tap += 4) {
      weights[(plane * p.pixels() + pixel) * p.taps() + tap] =
          scale * tap_gradient(p, tap / p.window_columns(), tap % p.window_columns(),
                               window.x.fraction, window.y.fraction, output);
    }
    if (thread % kWarp < 8)
      cells[plane * p.pixels() + pixel] = cell_of(p, level, window.y.first, window.x.first);
  }
}

// One thread for each packet of channels of each pixel.
template <class A>
__global__ void __launch_bounds__(kThreads, kBlocksAtOnce)
    first_backward_kernel(const Lookup p, int64_t points, const A* __restrict__ weights,
                          const A* __restrict__ pyramid, const A* __restrict__ coords,
                          Packet<A>* __restrict__ grad_first) {
  MYLIB_FOR_EACH_INDEX(thread, p.batch * p.pixels() * p.blocks() * kPackets<A>) {
    TaskNumber number{thread / kPackets<A>};
    const int64_t block = number.take(p.blocks()), pixel = number.take(p.pixels()),
                  image = number.rest;
    const A* own = pyramid + (image * p.blocks() + block) * points * kBlock +
                   thread % kPackets<A> * Packet<A>::kSize;
    Packet<A> sum = {};
    for (int index = 0; index < p.levels; ++index) {
      const Level level = p.level(index);
      const Window<A> window = window_of(p, coords, image, static_cast<int>(pixel), index, level);
      const Range rows = window.y.inside(p.window_rows(), level.height);
      const Range columns = window.x.inside(p.window_columns(), level.width);
      const A* weight = weights + ((image * p.levels + index) * p.pixels() + pixel) * p.taps();
      for (int row = rows.begin; row < rows.end; ++row) {
        const int64_t point = level.offset + (window.y.first + row) * level.width + window.x.first;
        for (int column = columns.begin; column < columns.end; ++column) {
          add_scaled(sum, weight[row * p.window_columns() + column],
                     packet_at(own + (point + column) * kBlock));
        }
      }
    }
    grad_first[thread] = sum;
  }
}

__device__ __forceinline__ int first_at_least(const int64_t* sorted, int count, int64_t value) {
  int low = 0;
  while (low < count) {
    const int middle = (low + count) / 2;
    sorted[middle] < value ? low = middle + 1 : count = middle;
  }
  return low;
}

// One block for each point. Lanes take packets of channels, and warps share out the pixels.
template <class A>
__global__ void __launch_bounds__(kThreads, kBlocksAtOnce)
    pyramid_backward_kernel(const Lookup p, int64_t points, const A* __restrict__ weights,
                            const int64_t* __restrict__ cells, const int64_t* __restrict__ order,
                            const Packet<A>* __restrict__ first,
                            Packet<A>* __restrict__ grad_pyramid) {
  Packet<A>* const partial = shared_memory<Packet<A>>();
  int* const runs = reinterpret_cast<int*>(partial + kThreads);
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, columns = p.window_columns();
  const int64_t packets = p.blocks() * kPackets<A>;
  MYLIB_FOR_EACH_TASK(task, p.batch * points) {
    // The coarsest levels have the most pixels a point, so they start first.
    const int64_t image = task % p.batch, point = points - 1 - task / p.batch;
    int index = 0;
    while (point >= p.level(index + 1).offset) ++index;
    const Level level = p.level(index);
    const int64_t y = (point - level.offset) / level.width,
                  x = (point - level.offset) % level.width;
    const int64_t plane = (image * p.levels + index) * p.pixels();
    if (static_cast<int>(threadIdx.x) < 2 * p.window_rows()) {
      const int64_t cell =
          cell_of(p, level, y - threadIdx.x / 2, threadIdx.x % 2 ? x + 1 : x + 1 - columns);
      runs[threadIdx.x] = first_at_least(cells + plane, static_cast<int>(p.pixels()), cell);
    }
    for (int64_t packet = lane; packet < packets + lane; packet += kWarp) {
      __syncthreads();
      Packet<A> sum = {};
      for (int row = 0; row < p.window_rows() && packet < packets; ++row) {
        const int64_t last = cell_of(p, level, y - row, x);
        for (int n = runs[2 * row] + warp; n < runs[2 * row + 1]; n += kWarps) {
          const uint64_t pixel = order[plane + n], column = last - cells[plane + n];
          // Only a caller that did not sort can fail this.
          if (pixel >= uint64_t(p.pixels()) || column >= uint64_t(columns)) continue;
          add_scaled(sum, weights[(plane + pixel) * p.taps() + row * columns + column],
                     first[(image * p.pixels() + pixel) * packets + packet]);
        }
      }
      partial[threadIdx.x] = sum;
      __syncthreads();
      if (warp == 0 && packet < packets) {
        for (int other = 1; other < kWarps; ++other)
          add_scaled(sum, A(1), partial[other * kWarp + lane]);
        const int64_t block = image * p.blocks() + packet / kPackets<A>;
        grad_pyramid[(block * points + point) * kPackets<A> + packet % kPackets<A>] = sum;
      }
    }
  }
}

void require_aligned(const void* one, const void* other) {
  if ((reinterpret_cast<uintptr_t>(one) | reinterpret_cast<uintptr_t>(other)) % 16 != 0) {
    throw std::invalid_argument("the lookup's features must be aligned to 16 bytes");
  }
}

}  // namespace

void lookup(const Lookup& p, const void* first, const void* pyramid, const void* coords,
            const void* grad, void* result) {
  require_aligned(pyramid, nullptr);
  if (!grad && p.dtype == DType::kFloat32 && p.operands != Operands::kExact &&
      lookup_on_tensor_cores(p, static_cast<const float*>(first),
                             static_cast<const float*>(pyramid), static_cast<const float*>(coords),
                             static_cast<float*>(result))) {
    return;
  }
  visit_wide(p.dtype, [&](auto type) {
    using A = decltype(type);
    const int64_t bytes_per_warp = (kStagedSize + (p.taps() | 1)) * sizeof(A);
    const int warps = static_cast<int>(least(kWarps, kSharedBytes / bytes_per_warp));
    launch(lookup_kernel<A>, p.batch * ceil_div(p.pixels(), warps), warps * kWarp,
           warps * bytes_per_warp, p, p.scale<A>(), p.points(), static_cast<const A*>(first),
           static_cast<const A*>(pyramid), static_cast<const A*>(coords),
           static_cast<const A*>(grad), static_cast<A*>(result));
  });
}

void lookup_first_backward(const Lookup& p, const void* grad, const void* pyramid,
                           const void* coords, void* weights, int64_t* cells, void* grad_first) {
  require_aligned(pyramid, grad_first);
  visit_wide(p.dtype, [&](auto type) {
    using A = decltype(type);
    const A* const at = static_cast<const A*>(coords);
    launch(weights_kernel<A>, ceil_div(p.batch * p.levels * ceil_div(p.pixels(), 8), kWarps),
           kThreads, 0, p, p.scale<A>(), static_cast<const A*>(grad), at, static_cast<A*>(weights),
           cells);
    launch(first_backward_kernel<A>,
           ceil_div(p.batch * p.pixels() * p.blocks() * kPackets<A>, kThreads), kThreads, 0, p,
           p.points(), static_cast<const A*>(weights), static_cast<const A*>(pyramid), at,
           static_cast<Packet<A>*>(grad_first));
  });
}

void lookup_pyramid_backward(const Lookup& p, const void* weights, const int64_t* cells,
                             const int64_t* pixels, const void* first, void* grad_pyramid) {
  require_aligned(first, grad_pyramid);
  visit_wide(p.dtype, [&](auto type) {
    using A = decltype(type);
    launch(pyramid_backward_kernel<A>, p.batch * p.points(), kThreads,
           kThreads * sizeof(Packet<A>) + 2 * p.window_rows() * sizeof(int), p, p.points(),
           static_cast<const A*>(weights), cells, pixels, static_cast<const Packet<A>*>(first),
           static_cast<Packet<A>*>(grad_pyramid));
  });
}

}  // namespace mylib::correlation
