// How the sampler's CUDA kernels cut a phase into tiles.
//
// Points `spread` apart form a class, within which shifts are one point apart. A tile holds
// neighbouring points of one class, so the kernels see neither strides nor dilations.
#pragma once

#include "common/launch.cuh"
#include "correlation/sampler/phase.h"

namespace mylib::correlation {

// A phase along one axis, cut into tiles.
struct Tiling {
  Phase phase;
  int64_t classes, tiles;

  Tiling(const Phase& phase, int tile_size)
      : phase(phase),
        classes(least(phase.spread, phase.near.count)),
        tiles(ceil_div(ceil_div(phase.near.count, phase.spread), tile_size)) {}

  int64_t tasks() const { return classes * tiles; }

  // The first point of the next tile in `number`.
  __device__ int64_t take(TaskNumber& number, int tile_size) const {
    const int64_t first = number.take(classes);
    return first + number.take(tiles) * tile_size * phase.spread;
  }
};

MYLIB_INLINE bool exists(int64_t point, const Lattice& lattice) {
  return static_cast<uint64_t>(point) < static_cast<uint64_t>(lattice.count);
}

// Runs one phase of `products` if tensor cores suit it, and says whether it did.
bool products_on_tensor_cores(const Products& p, const Phase& y, const Phase& x, const void* input1,
                              const void* input2, void* volume);

}  // namespace mylib::correlation
