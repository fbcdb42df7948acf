#include "common/bind.h"

#include "correlation/sampler.h"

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
  require_numbers(n, 6);
  const Axis axis{size, n[0], n[1], n[2], n[3], n[4], n[5]};
  require(axis.step > 0 && axis.shift_step > 0 && axis.count > 0 && axis.shifts > 0, "an axis",
          "needs positive steps and counts");
  require(size <= kLargestNumber && axis.origin >= 0 &&
              axis.origin + (axis.count - 1) * axis.step < size,
          "an axis", "leaves the image");
  return axis;
}

Products to_products(const Tensor& image, const Numbers& y, const Numbers& x) {
  require(image.dim() == 4, "an input", "must have 4 dimensions");
  return {float_dtype_of(image, "an input"), image.size(0), image.size(1),
          to_axis(image.size(2), y), to_axis(image.size(3), x)};
}

BoxAxis to_box_axis(const Numbers& n) {
  require_numbers(n, 6);
  const BoxAxis axis{n[0], n[1], n[2], n[3], n[4], n[5]};
  require(axis.points > 0 && axis.sums > 0 && axis.stride > 0 && axis.dilation > 0 && axis.taps > 0,
          "an axis", "needs positive steps and counts");
  return axis;
}

void bound_products(Tensor input1, Tensor input2, Tensor volume, const Numbers& y,
                    const Numbers& x) {
  const Call call(input1);
  const Products p = to_products(input1, y, x);
  const void* first = call.input(input1, "input1", p.dtype, {input1.numel()});
  const void* second = call.input(input2, "input2", p.dtype, {input1.numel()});
  void* out = call.output(volume, "volume", p.dtype, {p.batch, p.shifts(), p.volume_plane()});
  if (input1.numel() > 0) products(p, first, second, out);
}

void bound_products_backward(Tensor grad, Tensor other, Tensor result, bool second,
                             const Numbers& y, const Numbers& x) {
  const Call call(grad);
  const Products p = to_products(other, y, x);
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

}  // namespace
}  // namespace mylib::correlation

MYLIB_KERNELS(list) {
  using namespace mylib::correlation;
  list.add(TORCH_BOX(&bound_products),
           "products(Tensor input1, Tensor input2, Tensor(a!) volume, int[] y, int[] x) -> ()");
  list.add(TORCH_BOX(&bound_products_backward),
           "products_backward(Tensor grad, Tensor other, Tensor(a!) result, bool second, int[] y,"
           " int[] x) -> ()");
  list.add(TORCH_BOX(&bound_box_sum),
           "box_sum(Tensor source, Tensor(a!) result, int planes, bool backward, int[] y, int[] x)"
           " -> ()");
}
