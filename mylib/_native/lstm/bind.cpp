#include "common/bind.h"

#include <optional>
#include <vector>

#include "lstm/layer.h"

namespace mylib::lstm {
namespace {

using Numbers = std::vector<int64_t>;
using Optional = std::optional<Tensor>;

// Keeps the length of every row, the four gates' too, within an int.
constexpr int64_t kWidest = 1 << 28;

// Reads a layer's sizes off its tensors. Call then holds every tensor to those sizes.
struct Sizes {
  Numbers starts;
  DType dtype;
  Layer layer;

  Sizes(const Tensor& y, const Tensor& c, int64_t inputs, bool projects, const Numbers& batch_sizes,
        bool reverse)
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

Matrix to_matrix(const Call& call, DType dtype, const Tensor& weight, const Optional& scale,
                 int64_t rows, int64_t depth) {
  if (!scale) return {call.input(weight, "a weight", dtype, {rows, depth}), nullptr};
  require(dtype == DType::kFloat32, "x", "must be float32 beside an int8 weight");
  require(depth <= kLongestInt8Row, "an int8 weight", "has too many columns");
  return {call.input(weight, "a weight", DType::kInt8, {rows, depth}),
          static_cast<const float*>(call.input(*scale, "a scale", dtype, {rows}))};
}

void bound_forward(Tensor x, Tensor h, Tensor c, Tensor weight_ih, Tensor weight_hh,
                   Optional weight_hr, Optional bias_ih, Optional bias_hh, Optional scale_ih,
                   Optional scale_hh, Optional scale_hr, Tensor y, Tensor last_c, Optional saved,
                   Numbers batch_sizes, bool reverse, bool any_order) {
  const Call call(x);
  require(x.dim() >= 2 && x.size(x.dim() - 1) > 0, "x", "must have rows of features");
  const Sizes sizes(y, c, x.size(x.dim() - 1), weight_hr.has_value(), batch_sizes, reverse);
  const Layer& layer = sizes.layer;
  const DType dtype = sizes.dtype;
  const int64_t rows = layer.rows(), gates = kGates * layer.hidden;
#ifdef MYLIB_CUDA
  require(saved.has_value(), "saved", "is needed on CUDA");
#endif
  const Forward pass{
      call.input(x, "x", dtype, {rows, layer.inputs}),
      call.input(h, "h", dtype, {layer.batch, layer.outputs}),
      call.input(c, "c", dtype, {layer.batch, layer.hidden}),
      to_matrix(call, dtype, weight_ih, scale_ih, gates, layer.inputs),
      to_matrix(call, dtype, weight_hh, scale_hh, gates, layer.outputs),
      weight_hr ? to_matrix(call, dtype, *weight_hr, scale_hr, layer.outputs, layer.hidden)
                : Matrix{},
      bias_ih ? call.input(*bias_ih, "bias_ih", dtype, {gates}) : nullptr,
      bias_hh ? call.input(*bias_hh, "bias_hh", dtype, {gates}) : nullptr,
      call.output(y, "y", dtype, {rows, layer.outputs}),
      call.output(last_c, "last_c", dtype, {layer.batch, layer.hidden}),
      saved ? call.output(*saved, "saved", dtype, {rows, layer.saved_width()}) : nullptr,
      any_order};
  if (rows > 0) forward(layer, pass);
}

void bound_backward(Tensor saved, Tensor weight_hh, Optional weight_hr, Tensor grad_y,
                    Tensor grad_h, Tensor grad_c, Tensor grad_gates, Numbers batch_sizes,
                    bool reverse) {
  const Call call(saved);
  const Sizes sizes(grad_y, grad_c, 0, weight_hr.has_value(), batch_sizes, reverse);
  const Layer& layer = sizes.layer;
  const DType dtype = sizes.dtype;
  const int64_t rows = layer.rows(), gates = kGates * layer.hidden;
  const Backward pass{
      call.input(saved, "saved", dtype, {rows, layer.saved_width()}),
      call.input(weight_hh, "weight_hh", dtype, {gates, layer.outputs}),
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
      " int[] batch_sizes, bool reverse, bool any_order) -> ()");
  list.add(TORCH_BOX(&bound_backward),
           "lstm_backward(Tensor saved, Tensor weight_hh, Tensor? weight_hr, Tensor(a!) grad_y,"
           " Tensor(b!) grad_h, Tensor(c!) grad_c, Tensor(d!) grad_gates, int[] batch_sizes,"
           " bool reverse) -> ()");
}
