#include "activations/formulas.h"
#include "activations/kernels.h"
#include "common/bind_elements.h"

namespace mylib::activations {
namespace {

// Returns whether the kind's bit alone gives its slope.
bool require_kind(int64_t kind) {
  bool known = false, bit_suffices = false;
  visit_kind(kind, [&](auto which) {
    known = true, bit_suffices = std::is_same_v<decltype(which), HardSigmoid>;
  });
  require(known, "kind", "names no activation");
  return bit_suffices;
}

void bound_forward(Tensor x, Tensor result, OptionalTensor bits, int64_t kind) {
  const Call call(x);
  require_kind(kind);
  forward(kind, elements_of(call, kX, x, {}, bits, result));
}

void bound_backward(Tensor grad, OptionalTensor x, OptionalTensor bits, Tensor result,
                    int64_t kind) {
  const Call call(grad);
  const bool needs_x = !(require_kind(kind) && bits);
  backward(kind, elements_of(call, needs_x ? kX : 0, x, grad, bits, result));
}

}  // namespace
}  // namespace mylib::activations

MYLIB_KERNELS(list) {
  using namespace mylib::activations;
  list.add(TORCH_BOX(&bound_forward),
           "activate(Tensor x, Tensor(a!) result, Tensor(b!)? bits, int kind) -> ()");
  list.add(TORCH_BOX(&bound_backward),
           "activate_backward(Tensor grad, Tensor? x, Tensor? bits, Tensor(a!) result, int kind)"
           " -> ()");
}
