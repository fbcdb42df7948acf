#include "common/bind.h"

#include "correlation/bind_local.h"
#include "correlation/pyramid/pyramid.h"
#include "correlation/sampler/sampler.h"

namespace mylib::correlation {
namespace {

using Numbers = std::vector<int64_t>;

// Keeps every product of two numbers, and sums of a few, within 64 bits.
constexpr int64_t kLargestNumber = int64_t{1} << 30;

void require_numbers(const Numbers& numbers, size_t count) {
  require(numbers.size() == count, "an axis", "has the wrong number of entries");
  for (int64_t number : numbers) {
    require(-kLargestNumber <= number && number <= kLargestNumber, "an axis", "is too large");
  }
}

Axis to_axis(int64_t size, const Numbers& n) {
  require_numbers(n, 7);
  const Axis axis{size, n[0], n[1], n[2], n[3], n[4], n[5], n[6] != 0};
  require(axis.step > 0 && axis.shift_step > 0 && axis.count > 0 && axis.shifts > 0, "an axis",
          "needs positive steps and counts");
  require(size <= kLargestNumber && axis.origin >= 0 &&
              axis.origin + (axis.count - 1) * axis.step < size,
          "an axis", "leaves the image");
  return axis;
}

Products to_products(const Tensor& image, const Numbers& y, const Numbers& x, double scale) {
  require(image.dim() == 4, "an input", "must have 4 dimensions");
  return {
      float_dtype_of(image, "an input"), image.size(0), image.size(1), to_axis(image.size(2), y),
      to_axis(image.size(3), x),         scale};
}

BoxAxis to_box_axis(const Numbers& n) {
  require_numbers(n, 6);
  const BoxAxis axis{n[0], n[1], n[2], n[3], n[4], n[5]};
  require(axis.points > 0 && axis.sums > 0 && axis.stride > 0 && axis.dilation > 0 && axis.taps > 0,
          "an axis", "needs positive steps and counts");
  return axis;
}

void bound_products(Tensor input1, Tensor input2, Tensor volume, const Numbers& y, const Numbers& x,
                    double scale, bool tf32) {
  const Call call(input1);
  Products p = to_products(input1, y, x, scale);
  p.tf32 = tf32;
#ifndef MYLIB_CUDA
  p.channels_last = !input1.is_contiguous() && input1.stride(1) == 1 && input2.dim() == 4 &&
                    input2.stride(1) == 1;
#endif
  const auto read = p.channels_last ? &Call::dense_input : &Call::input;
  const void* first = (call.*read)(input1, "input1", p.dtype, {input1.numel()});
  const void* second = (call.*read)(input2, "input2", p.dtype, {input1.numel()});
  void* out = call.output(volume, "volume", p.dtype, {p.batch, p.shifts(), p.volume_plane()});
  if (input1.numel() > 0) products(p, first, second, out);
}

void bound_products_backward(Tensor grad, Tensor other, Tensor result, bool second,
                             const Numbers& y, const Numbers& x, double scale) {
  const Call call(grad);
  const Products p = to_products(other, y, x, scale);
  const void* weights = call.input(grad, "grad", p.dtype, {p.batch, p.shifts(), p.volume_plane()});
  const void* source = call.input(other, "other", p.dtype, {other.numel()});
  void* out = call.output(result, "result", p.dtype, {other.numel()});
  if (other.numel() > 0) products_backward(p, weights, source, second, out);
}

void bound_box_sum(Tensor source, Tensor result, int64_t planes, bool backward, const Numbers& y,
                   const Numbers& x) {
  const Call call(source);
  const DType dtype = acc_dtype(float_dtype_of(source, "source"));
  const Box box{dtype == DType::kFloat64, planes, to_box_axis(y), to_box_axis(x)};
  const int64_t points = box.y.points * box.x.points, sums = box.y.sums * box.x.sums;
  const void* in = call.input(source, "source", dtype, {planes, backward ? sums : points});
  void* out = call.output(result, "result", dtype, {planes, backward ? points : sums});
  if (planes > 0) (backward ? box_sum_backward : box_sum)(box, in, out);
}

// `shape` is (batch, channels, height, width, levels, radius, planar).
Lookup to_lookup(const Tensor& like, const Numbers& shape) {
  require_numbers(shape, 7);
  const Lookup p{acc_dtype(float_dtype_of(like, "a tensor")),
                 shape[0],
                 shape[1],
                 shape[2],
                 shape[3],
                 shape[4],
                 shape[5],
                 shape[6] != 0};
  require(p.batch > 0 && p.channels > 0 && p.height > 0 && p.width > 0 &&
              p.pixels() <= kLargestNumber && 0 < p.levels && p.levels <= kMostLevels &&
              0 <= p.radius && p.radius <= kLargestRadius,
          "the lookup", "has a size out of range");
  return p;
}

// Hands out a lookup's tensors, each checked for its own shape.
struct LookupCall {
  LookupCall(const Tensor& like, const Numbers& shape) : call(like), p(to_lookup(like, shape)) {}

  void* get(const Tensor& tensor, const char* name, Call::Shape shape) const {
    return const_cast<void*>(call.input(tensor, name, p.dtype, shape));
  }
  void* first(const Tensor& t) const { return get(t, "first", {p.batch, p.channels, p.pixels()}); }
  void* coords(const Tensor& t) const { return get(t, "coords", {p.batch, 2, p.pixels()}); }
  void* pyramid(const Tensor& t) const {
    return get(t, "pyramid", {p.batch, p.blocks(), p.points(), kBlock});
  }
  void* volume(const Tensor& t) const {
    return get(t, "volume", {p.batch, p.levels * p.outputs(), p.pixels()});
  }

  const Call call;
  const Lookup p;
};

void bound_lookup(Tensor first, Tensor pyramid, Tensor coords, Tensor volume, const Numbers& shape,
                  int64_t operands, bool widened) {
  const LookupCall c(first, shape);
  require(0 <= operands && operands <= int64_t(Operands::kHalf), "operands", "is out of range");
  Lookup p = c.p;
  p.operands = static_cast<Operands>(operands), p.widened = widened;
  lookup(p, c.first(first), c.pyramid(pyramid), c.coords(coords), nullptr,
         c.call.output(volume, "volume", c.p.dtype,
                       {c.p.batch, c.p.levels * c.p.outputs(), c.p.pixels()}));
}

void bound_lookup_coords_backward(Tensor grad, Tensor first, Tensor pyramid, Tensor coords,
                                  Tensor grad_coords, const Numbers& shape) {
  const LookupCall c(first, shape);
  lookup(c.p, c.first(first), c.pyramid(pyramid), c.coords(coords), c.volume(grad),
         c.coords(grad_coords));
}

#ifndef MYLIB_CUDA

WindowAxis to_window_axis(int64_t size, const Numbers& n) {
  require_numbers(n, 7);
  const WindowAxis axis{size, n[0], n[1], n[2], n[3], n[4], n[5], n[6]};
  require(size <= kLargestNumber && axis.outputs > 0 && axis.kernel > 0 && axis.shifts > 0 &&
              axis.stride > 0 && axis.dilation > 0 && axis.shift_step > 0,
          "an axis", "needs positive steps and counts");
  return axis;
}

void bound_windows(Tensor input1, Tensor input2, Tensor volume, const Numbers& y,
                   const Numbers& x) {
  const Call call(input1);
  require(input1.dim() == 4 && input1.numel() > 0, "an input",
          "must have 4 dimensions and elements");
  const bool planar = input1.is_contiguous();
  require(planar || (input1.stride(1) == 1 && input2.dim() == 4 && input2.stride(1) == 1),
          "the inputs", "must have one layout");
  const Windows p{float_dtype_of(input1, "an input"),
                  input1.size(0),
                  input1.size(1),
                  to_window_axis(input1.size(2), y),
                  to_window_axis(input1.size(3), x),
                  planar};
  const auto read = planar ? &Call::input : &Call::dense_input;
  windows(p, (call.*read)(input1, "input1", p.dtype, {input1.numel()}),
          (call.*read)(input2, "input2", p.dtype, {input1.numel()}),
          call.output(volume, "volume", p.dtype,
                      {p.batch, p.y.shifts, p.x.shifts, p.y.outputs, p.x.outputs}));
}

void bound_stored_lookup(Tensor stored, Tensor coords, Tensor volume, const Numbers& shape) {
  const LookupCall c(stored, shape);
  require(!c.p.planar, "a stored volume", "must be 1-D");
  int64_t products = 0;
  require(!__builtin_mul_overflow(c.p.points() * c.p.width, c.p.batch, &products), "stored",
          "has a bad size");
  stored_lookup(c.p, c.get(stored, "stored", {products + 2 * kStoredMargin}), c.coords(coords),
                c.volume(volume));
}

void bound_lookup_backward(Tensor grad, Tensor first, Tensor pyramid, Tensor coords,
                           Tensor grad_first, Tensor grad_pyramid, const Numbers& shape) {
  const LookupCall c(first, shape);
  lookup_backward(c.p, c.volume(grad), c.first(first), c.pyramid(pyramid), c.coords(coords),
                  c.first(grad_first), c.pyramid(grad_pyramid));
}

#else

void* weights_of(const LookupCall& c, const Tensor& weights) {
  return c.get(weights, "weights", {c.p.batch, c.p.levels, c.p.pixels(), c.p.taps()});
}

void* by_pixel(const LookupCall& c, const Tensor& features) {
  return c.get(features, "features", {c.p.batch, c.p.pixels(), c.p.blocks() * kBlock});
}

int64_t* per_window(const LookupCall& c, const Tensor& numbers) {
  return static_cast<int64_t*>(
      c.call.output(numbers, "cells", DType::kInt64, {c.p.batch, c.p.levels, c.p.pixels()}));
}

void bound_lookup_first_backward(Tensor grad, Tensor pyramid, Tensor coords, Tensor weights,
                                 Tensor cells, Tensor grad_first, const Numbers& shape) {
  const LookupCall c(grad, shape);
  lookup_first_backward(c.p, c.volume(grad), c.pyramid(pyramid), c.coords(coords),
                        weights_of(c, weights), per_window(c, cells), by_pixel(c, grad_first));
}

void bound_lookup_pyramid_backward(Tensor weights, Tensor cells, Tensor pixels, Tensor first,
                                   Tensor grad_pyramid, const Numbers& shape) {
  const LookupCall c(weights, shape);
  lookup_pyramid_backward(c.p, weights_of(c, weights), per_window(c, cells), per_window(c, pixels),
                          by_pixel(c, first), c.pyramid(grad_pyramid));
}

#endif

}  // namespace
}  // namespace mylib::correlation

MYLIB_KERNELS(list) {
  using namespace mylib::correlation;
  list_local_kernels(list);
  list.add(TORCH_BOX(&bound_products),
           "products(Tensor input1, Tensor input2, Tensor(a!) volume, int[] y, int[] x,"
           " float scale, bool tf32) -> ()");
  list.add(TORCH_BOX(&bound_products_backward),
           "products_backward(Tensor grad, Tensor other, Tensor(a!) result, bool second, int[] y,"
           " int[] x, float scale) -> ()");
  list.add(TORCH_BOX(&bound_box_sum),
           "box_sum(Tensor source, Tensor(a!) result, int planes, bool backward, int[] y, int[] x)"
           " -> ()");
  list.add(TORCH_BOX(&bound_lookup),
           "lookup(Tensor first, Tensor pyramid, Tensor coords, Tensor(a!) volume, int[] shape,"
           " int operands, bool widened) -> ()");
  list.add(TORCH_BOX(&bound_lookup_coords_backward),
           "lookup_coords_backward(Tensor grad, Tensor first, Tensor pyramid, Tensor coords,"
           " Tensor(a!) grad_coords, int[] shape) -> ()");
#ifndef MYLIB_CUDA
  list.add(TORCH_BOX(&bound_windows),
           "windows(Tensor input1, Tensor input2, Tensor(a!) volume, int[] y, int[] x) -> ()");
  list.add(TORCH_BOX(&bound_stored_lookup),
           "stored_lookup(Tensor stored, Tensor coords, Tensor(a!) volume, int[] shape) -> ()");
  list.add(TORCH_BOX(&bound_lookup_backward),
           "lookup_backward(Tensor grad, Tensor first, Tensor pyramid, Tensor coords,"
           " Tensor(a!) grad_first, Tensor(b!) grad_pyramid, int[] shape) -> ()");
#else
  list.add(TORCH_BOX(&bound_lookup_first_backward),
           "lookup_first_backward(Tensor grad, Tensor pyramid, Tensor coords, Tensor(a!) weights,"
           " Tensor(b!) cells, Tensor(c!) grad_first, int[] shape) -> ()");
  list.add(TORCH_BOX(&bound_lookup_pyramid_backward),
           "lookup_pyramid_backward(Tensor weights, Tensor cells, Tensor pixels, Tensor first,"
           " Tensor(a!) grad_pyramid, int[] shape) -> ()");
#endif
}
