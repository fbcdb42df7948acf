#include "activations/formulas.h"
#include "activations/kernels.h"
#include "activations/norm.h"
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

NormShape shape_of(const std::vector<int64_t>& sizes) {
  require(sizes.size() == 5, "sizes", "must hold five numbers");
  for (int64_t size : sizes) require(size > 0, "sizes", "must be positive");
  require(sizes[2] % sizes[4] == 0, "groups", "must divide the channels");
  return {sizes[0], sizes[1], sizes[2], sizes[3], sizes[4]};
}

int64_t bound_norm_workspace(Tensor, std::vector<int64_t> sizes) {
  return norm_workspace(shape_of(sizes));
}

Norm norm_of(const Call& call, const Tensor& x, OptionalTensor weight, OptionalTensor bias,
             const Tensor& mean, const Tensor& variance, const Tensor& result,
             OptionalTensor workspace, const std::vector<int64_t>& sizes, bool fixed, double eps,
             int64_t kind) {
  require(0 <= kind && kind < kNormKinds, "kind", "names no activation");
  const NormShape s = shape_of(sizes);
  const DType dtype = float_dtype_of(x, "x"), wide = acc_dtype(dtype);
  const void* data = call.dense_input(x, "x", dtype, {s.samples, s.outer, s.channels, s.inner});
  const int64_t needed = norm_workspace(s);
  require(workspace || needed == 0, "workspace", "is missing");
  void* room =
      workspace ? call.output(*workspace, "workspace", DType::kFloat64, {needed}) : nullptr;
  return {s,
          dtype,
          kind,
          fixed,
          eps,
          data,
          weight ? call.input(*weight, "weight", wide, {s.channels}) : nullptr,
          bias ? call.input(*bias, "bias", wide, {s.channels}) : nullptr,
          call.output(mean, "mean", wide, {s.sets()}),
          call.output(variance, "variance", wide, {s.sets()}),
          call.dense_output(result, "result", dtype, {x.numel()}),
          static_cast<double*>(room)};
}

void bound_norm_forward(Tensor x, OptionalTensor weight, OptionalTensor bias, Tensor mean,
                        Tensor variance, Tensor result, OptionalTensor workspace,
                        std::vector<int64_t> sizes, bool fixed, double eps, int64_t kind) {
  const Call call(x);
  norm_forward(
      norm_of(call, x, weight, bias, mean, variance, result, workspace, sizes, fixed, eps, kind));
}

void bound_norm_backward(Tensor grad, Tensor grad_weight, Tensor grad_bias, Tensor x,
                         OptionalTensor weight, OptionalTensor bias, Tensor mean, Tensor variance,
                         Tensor result, OptionalTensor workspace, std::vector<int64_t> sizes,
                         bool fixed, double eps, int64_t kind) {
  const Call call(x);
  const Norm norm =
      norm_of(call, x, weight, bias, mean, variance, result, workspace, sizes, fixed, eps, kind);
  const DType wide = acc_dtype(norm.dtype);
  norm_backward(norm, {call.dense_input(grad, "grad", norm.dtype, {x.numel()}),
                       call.output(grad_weight, "grad_weight", wide, {norm.shape.channels}),
                       call.output(grad_bias, "grad_bias", wide, {norm.shape.channels})});
}

#ifndef MYLIB_CUDA
// One call in place of three of torch's, which take longer than a small norm does.
void bound_move_running(Tensor running_mean, Tensor running_variance, Tensor mean, Tensor variance,
                        double momentum, double unbiasing) {
  const Call call(mean);
  const DType wide = acc_dtype(float_dtype_of(mean, "mean"));
  const int64_t count = mean.numel();
  void* running[] = {call.output(running_mean, "running_mean", wide, {count}),
                     call.output(running_variance, "running_variance", wide, {count})};
  const void* batch[] = {call.input(mean, "mean", wide, {count}),
                         call.input(variance, "variance", wide, {count})};
  visit_wide(wide, [&](auto type) {
    using A = decltype(type);
    for (int k = 0; k < 2; ++k) {
      A* to = static_cast<A*>(running[k]);
      const A* from = static_cast<const A*>(batch[k]);
      const double share = k ? momentum * unbiasing : momentum;
      for (int64_t n = 0; n < count; ++n)
        to[n] = static_cast<A>((1 - momentum) * to[n] + share * from[n]);
    }
  });
}
#endif

}  // namespace
}  // namespace mylib::activations

MYLIB_KERNELS(list) {
  using namespace mylib::activations;
  list.add(TORCH_BOX(&bound_forward),
           "activate(Tensor x, Tensor(a!) result, Tensor(b!)? bits, int kind) -> ()");
  list.add(TORCH_BOX(&bound_backward),
           "activate_backward(Tensor grad, Tensor? x, Tensor? bits, Tensor(a!) result, int kind)"
           " -> ()");
  list.add(TORCH_BOX(&bound_norm_workspace), "norm_workspace(Tensor x, int[] sizes) -> int");
  list.add(TORCH_BOX(&bound_norm_forward),
           "normalize(Tensor x, Tensor? weight, Tensor? bias, Tensor(a!) mean, Tensor(b!) variance,"
           " Tensor(c!) result, Tensor(d!)? workspace, int[] sizes, bool fixed, float eps,"
           " int kind) -> ()");
#ifndef MYLIB_CUDA
  list.add(TORCH_BOX(&bound_move_running),
           "move_running(Tensor(a!) running_mean, Tensor(b!) running_variance, Tensor mean,"
           " Tensor variance, float momentum, float unbiasing) -> ()");
#endif
  list.add(TORCH_BOX(&bound_norm_backward),
           "normalize_backward(Tensor grad, Tensor(a!) grad_weight, Tensor(b!) grad_bias, Tensor x,"
           " Tensor? weight, Tensor? bias, Tensor mean, Tensor variance, Tensor(c!) result,"
           " Tensor(d!)? workspace, int[] sizes, bool fixed, float eps, int kind) -> ()");
}
