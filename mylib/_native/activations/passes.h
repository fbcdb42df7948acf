// Each activation's three passes, as element-wise formulas.
#pragma once

#include "activations/formulas.h"
#include "activations/kernels.h"

namespace mylib::activations {

template <class Activation>
struct Forward : Formula {
  static constexpr int kOperands = kX | kWritesBit;

  template <class V>
  MYLIB_INLINE V operator()(V x, V, Mask<V>& bit) const {
    if constexpr (std::is_same_v<Activation, HardSigmoid>) {
      bit = magnitude(x) <= 3;
    } else {
      // NaN counts as rising, where its slope comes out as NaN.
      bit = (x < static_cast<Scalar<V>>(Activation::kLowest)) == 0;
    }
    return Activation::value(x);
  }
};

template <class Activation>
struct Backward : Formula {
  static constexpr int kOperands = kX | kGrad;

  template <class V>
  MYLIB_INLINE V operator()(V x, V grad, Mask<V>&) const {
    return grad * Activation::slope(x);
  }
};

template <class Activation>
struct BackwardFromOutput : Formula {
  static constexpr int kOperands = kX | kGrad | kReadsBit;

  template <class V>
  MYLIB_INLINE V operator()(V y, V grad, Mask<V>& rising) const {
    return grad * Activation::slope_at_output(y, rising);
  }
};

void forward(int64_t kind, const Elements& elements) {
  visit_kind(kind, [&](auto which) { map_elements(elements, Forward<decltype(which)>{}); });
}

void backward(int64_t kind, const Elements& elements) {
  visit_kind(kind, [&](auto which) {
    using Activation = decltype(which);
    if (elements.bits == nullptr) {
      map_elements(elements, Backward<Activation>{});
    } else if constexpr (std::is_same_v<Activation, HardSigmoid>) {
      map_elements(elements, MaskedGradient{{}, 1.0 / 6});
    } else {
      map_elements(elements, BackwardFromOutput<Activation>{});
    }
  });
}

}  // namespace mylib::activations
