// The kernels that read a window along the depth of a stored volume. All tensors are contiguous.
//
// volume: (batch, groups, depth, pixels)
// position: (batch, pixels), of the type that `dtype` is summed in, as is its gradient
// window: (batch, groups, 2 * radius + 1, pixels)
#pragma once

#include "correlation/pyramid/pyramid.h"

namespace mylib::correlation {

struct VolumeRead {
  DType dtype;
  int64_t batch, groups, depth, pixels, radius;
  const void* position;

  MYLIB_INLINE int side() const { return static_cast<int>(2 * radius + 1); }

  template <class A>
  MYLIB_INLINE Span<A> span(int64_t entry, int64_t pixel) const {
    return Span<A>(static_cast<const A*>(position)[entry * pixels + pixel], 0, depth, radius);
  }
};

void volume_lookup(const VolumeRead& p, const void* volume, void* window);
void volume_backward(const VolumeRead& p, const void* grad, void* grad_volume);
void volume_position_backward(const VolumeRead& p, const void* grad, const void* volume,
                              void* grad_position);

}  // namespace mylib::correlation
