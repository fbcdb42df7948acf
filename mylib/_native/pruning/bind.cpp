#include "common/bind.h"

#include <optional>

#include "pruning/widen.h"

namespace mylib::pruning {
namespace {

Widening to_widening(const Call& call, const Tensor& like, const Tensor& mask,
                     const std::optional<Tensor>& source, int64_t outer, int64_t kept,
                     int64_t inner, bool prune_bias) {
  const int64_t channels = mask.numel();
  require(channels <= INT32_MAX && kept <= channels, "mask", "has the wrong number of elements");
  require(outer > 0 && channels > 0 && inner > 0, "the wide tensor", "is empty");
  return {float_dtype_of(like, "input"),
          outer,
          channels,
          kept,
          inner,
          prune_bias,
          static_cast<const uint8_t*>(call.input(mask, "mask", DType::kBool, {channels})),
          static_cast<int32_t*>(source ? call.output(*source, "source", DType::kInt32, {channels})
                                       : nullptr)};
}

void bound_widen(Tensor input, Tensor mask, std::optional<Tensor> bias, Tensor output,
                 std::optional<Tensor> source, int64_t outer, int64_t kept, int64_t inner,
                 bool prune_bias) {
  const Call call(input);
  const Widening w = to_widening(call, input, mask, source, outer, kept, inner, prune_bias);
  widen_channels(w, call.dense_input(input, "input", w.dtype, {outer, kept, inner}),
                 bias ? call.input(*bias, "bias", w.dtype, {w.channels}) : nullptr,
                 call.dense_output(output, "output", w.dtype, {outer, w.channels, inner}));
}

void bound_narrow(Tensor grad, Tensor mask, Tensor grad_input, Tensor grad_bias,
                  std::optional<Tensor> source, Tensor sums, int64_t outer, int64_t kept,
                  int64_t inner, int64_t span, bool prune_bias) {
  const Call call(grad);
  const Widening w = to_widening(call, grad, mask, source, outer, kept, inner, prune_bias);
  const void* wide = call.dense_input(grad, "grad", w.dtype, {outer, w.channels, inner});
  require(span > 0 && span <= INT32_MAX, "span", "is out of range");
  Parts parts{span, nullptr};
  parts.sums = call.output(sums, "sums", acc_dtype(w.dtype), {parts.count(w), w.channels});
  narrow_channels(w, parts, wide,
                  call.dense_output(grad_input, "grad_input", w.dtype, {outer, kept, inner}),
                  call.output(grad_bias, "grad_bias", w.dtype, {w.channels}));
}

}  // namespace
}  // namespace mylib::pruning

MYLIB_KERNELS(list) {
  using namespace mylib::pruning;
  list.add(TORCH_BOX(&bound_widen),
           "widen_channels(Tensor input, Tensor mask, Tensor? bias, Tensor(a!) output,"
           " Tensor(b!)? source, int outer, int kept, int inner, bool prune_bias) -> ()");
  list.add(TORCH_BOX(&bound_narrow),
           "narrow_channels(Tensor grad, Tensor mask, Tensor(a!) grad_input, Tensor(b!) grad_bias,"
           " Tensor(c!)? source, Tensor(d!) sums, int outer, int kept, int inner, int span,"
           " bool prune_bias) -> ()");
}
