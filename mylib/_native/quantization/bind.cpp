#include "common/bind_elements.h"
#include "quantization/bind_linear.h"
#include "quantization/kernels.h"

namespace mylib::quantization {
namespace {

// `inner` is the channel axis's stride.
Channels channels_of(int64_t elements, int64_t count, int64_t inner) {
  require(count > 0 && inner > 0 && elements > 0 && elements % count == 0 &&
              elements / count % inner == 0,
          "the channels", "do not fit the tensor");
  return count == 1 ? Channels{1, 1, elements} : Channels{elements / count / inner, count, inner};
}

QParams qparams_of(const Call& call, const Elements& e, const Tensor& scale,
                   const Tensor& zero_point, int64_t inner, int64_t low, int64_t high) {
  const int64_t count = scale.numel();
  return {
      channels_of(e.count, count, inner), call.input(scale, "scale", acc_dtype(e.dtype), {count}),
      call.input(zero_point, "zero_point", acc_dtype(e.dtype), {count}), double(low), double(high)};
}

void bound_round(Tensor x, Tensor result, int64_t rounding) {
  const Call call(x);
  require(0 <= rounding && rounding < kRoundings, "rounding", "is unknown");
  round_elements(rounding, elements_of(call, kX, x, {}, {}, result));
}

void bound_clamp(Tensor x, Tensor result, double low, double high) {
  const Call call(x);
  clamp_elements(low, high, elements_of(call, kX, x, {}, {}, result));
}

void bound_binarize(Tensor x, Tensor result, Tensor bits) {
  const Call call(x);
  binarize(elements_of(call, kX, x, {}, bits, result));
}

void bound_mask_gradient(Tensor grad, Tensor bits, Tensor result) {
  const Call call(grad);
  mask_gradient(elements_of(call, kGrad, {}, grad, bits, result));
}

void bound_fake_quantize(Tensor x, Tensor scale, Tensor zero_point, Tensor result,
                         OptionalTensor bits, int64_t inner, int64_t low, int64_t high) {
  const Call call(x);
  const Elements e = elements_of(call, kX, x, {}, bits, result);
  fake_quantize(qparams_of(call, e, scale, zero_point, inner, low, high), e);
}

void bound_fake_quantize_by_numbers(Tensor x, double scale, double zero_point, Tensor result,
                                    OptionalTensor bits, int64_t low, int64_t high) {
  const Call call(x);
  const Elements e = elements_of(call, kX, x, {}, bits, result);
  fake_quantize(
      {channels_of(e.count, 1, 1), nullptr, nullptr, double(low), double(high), scale, zero_point},
      e);
}

int64_t bound_partials_needed(Tensor x, int64_t channels, int64_t inner) {
  return 2 * Reduction(channels_of(x.numel(), channels, inner)).partials();
}

void bound_learned_backward(Tensor grad, Tensor x, Tensor scale, Tensor zero_point, Tensor result,
                            Tensor partials, Tensor totals, int64_t inner, int64_t low,
                            int64_t high) {
  const Call call(x);
  require(grad.numel() == x.numel(), "grad", "has the wrong number of elements");
  const Elements e = elements_of(call, kX, x, grad, {}, result);
  const QParams qparams = qparams_of(call, e, scale, zero_point, inner, low, high);
  const DType wide = acc_dtype(e.dtype);
  learned_backward(
      qparams, e,
      call.output(partials, "partials", wide, {2, Reduction(qparams.channels).partials()}),
      call.output(totals, "totals", wide, {2, qparams.channels.count}));
}

void bound_finite_range(Tensor x, Tensor partials, Tensor totals, int64_t inner) {
  const Call call(x);
  const DType dtype = float_dtype_of(x, "x"), wide = acc_dtype(dtype);
  const Channels channels = channels_of(x.numel(), totals.numel() / 2, inner);
  const void* data = call.dense_input(x, "x", dtype, {x.numel()});
  finite_range(channels, {dtype, x.numel(), data, nullptr, false, nullptr, nullptr},
               call.output(partials, "partials", wide, {2, Reduction(channels).partials()}),
               call.output(totals, "totals", wide, {2, channels.count}));
}

// `state` is empty, or a module's min_value, max_value, observed and frozen.
int64_t bound_fit_and_quantize(Tensor x, Tensor result, OptionalTensor bits, OptionalTensor room,
                               const Tensors& state, int64_t count, int64_t inner, int64_t low,
                               int64_t high, bool observes, double momentum) {
  const Call call(x);
  const Elements e = elements_of(call, kX, x, {}, bits, result);
  const Channels channels = channels_of(e.count, count, inner);
  const DType wide = acc_dtype(e.dtype);
  require(state.size() == 0 || state.size() == 4, "state", "must be four tensors or none");
  Observer observer{};
  if (state.size()) {
    observer = {call.output(state[0], "min_value", wide, {count}),
                call.output(state[1], "max_value", wide, {count}),
                call.output(state[2], "observed", wide, {2}),
                static_cast<const bool*>(call.input(state[3], "frozen", DType::kBool, {1})),
                observes,
                momentum};
  }
#ifdef MYLIB_CUDA
  require(room.has_value(), "room", "is needed on CUDA");
#endif
  return fit_and_quantize(
      channels, low, high, observer, e,
      room ? call.output(*room, "room", wide, {fitting_room(channels)}) : nullptr);
}

}  // namespace
}  // namespace mylib::quantization

MYLIB_KERNELS(list) {
  using namespace mylib::quantization;
  list.add(TORCH_BOX(&bound_round),
           "round_elements(Tensor x, Tensor(a!) result, int rounding) -> ()");
  list.add(TORCH_BOX(&bound_clamp),
           "clamp_elements(Tensor x, Tensor(a!) result, float low, float high) -> ()");
  list.add(TORCH_BOX(&bound_binarize),
           "binarize(Tensor x, Tensor(a!) result, Tensor(b!) bits) -> ()");
  list.add(TORCH_BOX(&bound_mask_gradient),
           "mask_gradient(Tensor grad, Tensor bits, Tensor(a!) result) -> ()");
  list.add(TORCH_BOX(&bound_fake_quantize),
           "fake_quantize(Tensor x, Tensor scale, Tensor zero_point, Tensor(a!) result,"
           " Tensor(b!)? bits, int inner, int low, int high) -> ()");
  list.add(TORCH_BOX(&bound_fake_quantize_by_numbers),
           "fake_quantize_by_numbers(Tensor x, float scale, float zero_point, Tensor(a!) result,"
           " Tensor(b!)? bits, int low, int high) -> ()");
  list.add(TORCH_BOX(&bound_fit_and_quantize),
           "fit_and_quantize(Tensor x, Tensor(a!) result, Tensor(b!)? bits, Tensor(c!)? room,"
           " Tensor(d!)[] state, int channels, int inner, int low, int high, bool observes,"
           " float momentum) -> int");
  list.add(TORCH_BOX(&bound_partials_needed),
           "partials_needed(Tensor x, int channels, int inner) -> int");
  list.add(TORCH_BOX(&bound_learned_backward),
           "learned_backward(Tensor grad, Tensor x, Tensor scale, Tensor zero_point,"
           " Tensor(a!) result, Tensor(b!) partials, Tensor(c!) totals, int inner, int low,"
           " int high) -> ()");
  list.add(TORCH_BOX(&bound_linear),
           "linear(Tensor x, Tensor weight, Tensor scale, Tensor? bias, Tensor(a!) y, int inputs,"
           " int group_size, int input_group_size) -> ()");
  list.add(TORCH_BOX(&bound_dequantize),
           "dequantize(Tensor weight, Tensor scale, Tensor(a!) result, int inputs,"
           " int group_size) -> ()");
#ifndef MYLIB_CUDA
  list.add(TORCH_BOX(&bound_convolve),
           "convolve(Tensor x, Tensor weight, Tensor scale, Tensor bias, Tensor(a!) y,"
           " int[] window, float input_scale, float zero_point) -> ()");
#endif
  list.add(TORCH_BOX(&bound_finite_range),
           "finite_range(Tensor x, Tensor(a!) partials, Tensor(b!) totals, int inner) -> ()");
}
