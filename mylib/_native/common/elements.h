// An element-wise pass, as elementwise.h runs it on the CPU and elementwise.cuh on CUDA.
//
// A formula is a struct with `kOperands`, a set of the flags below, and
//   template <class V> V operator()(V x, V grad, Mask<V>& bit)
// One that depends on position also hides `seek`, and steps on by V's lanes in each call.
#pragma once

#include "common/convert.h"

namespace mylib {

enum Operands { kX = 1, kGrad = 2, kReadsBit = 4, kWritesBit = 8 };

// The tensors share one dense layout, and are walked in the order of their memory.
struct Elements {
  DType dtype;
  int64_t count;
  const void* x;
  const void* grad;
  bool one_grad;  // `grad` is a single value, as after a sum or a mean.
  uint8_t* bits;  // Element n is bit n % 8 of byte n / 8. A formula may write to null.
  void* result;
};

struct Formula {
  MYLIB_INLINE void seek(int64_t) {}
};

// elementwise.h and elementwise.cuh each define this.
template <class T, class F>
void map_typed(const Elements& elements, const F& formula);

template <class F>
void map_elements(const Elements& elements, const F& formula) {
  visit_float(elements.dtype, [&](auto type) { map_typed<decltype(type)>(elements, formula); });
}

// The gradient, times `factor`, where the saved bit is set.
struct MaskedGradient : Formula {
  static constexpr int kOperands = kGrad | kReadsBit;
  double factor;

  template <class V>
  MYLIB_INLINE V operator()(V, V grad, Mask<V>& bit) const {
    return bit ? grad * static_cast<Scalar<V>>(factor) : V{};
  }
};

}  // namespace mylib
