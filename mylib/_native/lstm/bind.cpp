#include "common/bind.h"

#include <optional>
#include <vector>

#include "lstm/bind_stack.h"
#include "lstm/bind_weights.h"

namespace mylib::lstm {
namespace {

using Numbers = std::vector<int64_t>;

// Reads a layer's sizes off its tensors. Call then holds every tensor to those sizes.
struct Sizes {
  Numbers starts;
  DType dtype;
  Layer layer;

  Sizes(const Tensor& y, const Tensor& c, int64_t inputs, bool projects, const Numbers& batch_sizes,
        bool reverse, bool gru)
      : dtype(dtype_of(y)) {
    require(dtype <= DType::kFloat32, "y", "must be float32 or float64");
    require(y.dim() >= 2 && c.dim() == 2, "y or c", "has the wrong number of dimensions");
    const int64_t batch = c.size(0), hidden = c.size(1), outputs = y.size(y.dim() - 1);
    require(least(hidden, outputs) > 0 && most(inputs, most(hidden, outputs)) <= kWidest &&
                (projects || outputs == hidden),
            "x, y or c", "has a bad width");
    int64_t steps = batch == 0 ? 0 : y.numel() / outputs / batch;
    if (!batch_sizes.empty()) {
      require(batch_sizes[0] == batch, "batch_sizes", "must start with the batch size");
      starts.push_back(0);
      int64_t before = batch;
      for (int64_t size : batch_sizes) {
        require(0 < size && size <= before, "batch_sizes", "must be positive and never grow");
        starts.push_back(starts.back() + (before = size));
      }
      steps = batch_sizes.size();
    }
    layer = {dtype == DType::kFloat64,
             gru,
             reverse,
             projects,
             inputs,
             hidden,
             outputs,
             steps,
             batch,
             starts.empty() ? nullptr : starts.data()};
  }
};

void bound_forward(Tensor x, Tensor h, Tensor c, Tensor weight_ih, Tensor weight_hh,
                   Optional weight_hr, Optional bias_ih, Optional bias_hh, Optional scale_ih,
                   Optional scale_hh, Optional scale_hr, Tensor y, Tensor last_c, Optional saved,
                   Numbers batch_sizes, bool reverse, bool gru, bool any_order) {
  const Call call(x);
  require(x.dim() >= 2 && x.size(x.dim() - 1) > 0, "x", "must have rows of features");
  const Sizes sizes(y, c, x.size(x.dim() - 1), weight_hr.has_value(), batch_sizes, reverse, gru);
  const Layer& layer = sizes.layer;
  const DType dtype = sizes.dtype;
  const int64_t rows = layer.rows();
#ifdef MYLIB_CUDA
  require(saved.has_value(), "saved", "is needed on CUDA");
#endif
  Forward pass = with_weights(
      call, layer,
      {weight_ih, weight_hh, weight_hr, bias_ih, bias_hh, scale_ih, scale_hh, scale_hr}, any_order);
  pass.x = call.input(x, "x", dtype, {rows, layer.inputs});
  pass.h = call.input(h, "h", dtype, {layer.batch, layer.outputs});
  pass.c = call.input(c, "c", dtype, {layer.batch, layer.hidden});
  pass.y = call.output(y, "y", dtype, {rows, layer.outputs});
  pass.last_c = call.output(last_c, "last_c", dtype, {layer.batch, layer.hidden});
  if (saved) pass.saved = call.output(*saved, "saved", dtype, {rows, layer.saved_width()});
  if (rows > 0) forward(layer, pass);
}

void bound_backward(Tensor saved, Tensor weight_hh, Optional weight_hr, Tensor grad_y,
                    Tensor grad_h, Tensor grad_c, Tensor grad_gates, Numbers batch_sizes,
                    bool reverse, bool gru) {
  const Call call(saved);
  const Sizes sizes(grad_y, grad_c, 0, weight_hr.has_value(), batch_sizes, reverse, gru);
  const Layer& layer = sizes.layer;
  const DType dtype = sizes.dtype;
  const int64_t rows = layer.rows(), gates = kGates * layer.hidden;
  const Backward pass{
      call.input(saved, "saved", dtype, {rows, layer.saved_width()}),
      call.input(weight_hh, "weight_hh", dtype, {layer.gates() * layer.hidden, layer.outputs}),
      weight_hr ? call.input(*weight_hr, "weight_hr", dtype, {layer.outputs, layer.hidden})
                : nullptr,
      call.output(grad_y, "grad_y", dtype, {rows, layer.outputs}),
      call.output(grad_h, "grad_h", dtype, {layer.batch, layer.outputs}),
      call.output(grad_c, "grad_c", dtype, {layer.batch, layer.hidden}),
      call.output(grad_gates, "grad_gates", dtype, {rows, gates})};
  if (rows > 0) backward(layer, pass);
}

}  // namespace
}  // namespace mylib::lstm

MYLIB_KERNELS(list) {
  using namespace mylib::lstm;
  list.add(
      TORCH_BOX(&bound_forward),
      "lstm_forward(Tensor x, Tensor h, Tensor c, Tensor weight_ih, Tensor weight_hh,"
      " Tensor? weight_hr, Tensor? bias_ih, Tensor? bias_hh, Tensor? scale_ih,"
      " Tensor? scale_hh, Tensor? scale_hr, Tensor(a!) y, Tensor(b!) last_c, Tensor(c!)? saved,"
      " int[] batch_sizes, bool reverse, bool gru, bool any_order) -> ()");
  list.add(TORCH_BOX(&bound_backward),
           "lstm_backward(Tensor saved, Tensor weight_hh, Tensor? weight_hr, Tensor(a!) grad_y,"
           " Tensor(b!) grad_h, Tensor(c!) grad_c, Tensor(d!) grad_gates, int[] batch_sizes,"
           " bool reverse, bool gru) -> ()");
#ifndef MYLIB_CUDA
  list.add(TORCH_BOX(&bound_stack), "lstm_stack(Tensor[] tensors, int form) -> Tensor[]");
#endif
}
