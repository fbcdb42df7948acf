// The bindings of local correlation and of the volume lookup. Only bind.cpp includes this.
#pragma once

#include "common/bind.h"
#include "correlation/local/local.h"
#include "correlation/volume/volume.h"

namespace mylib::correlation {
namespace {

using MaybeTensor = const std::optional<Tensor>&;

// Whole positions up to this size are exact in float32.
constexpr int64_t kLongestAxis = 1 << 24, kMostTaps = 1 << 18;

// `numbers` are Local's, in order, from `batch` to `axes`; its four flags; and each LocalAxis's.
struct LocalCall {
  MYLIB_NOINLINE LocalCall(const Tensor& queries, const Tensor& features, MaybeTensor coords,
                           MaybeTensor offsets, MaybeTensor index,
                           const std::vector<int64_t>& numbers, double scale)
      : call(queries) {
    require(numbers.size() == 14 + 5 * kAxes, "the shape", "has the wrong number of entries");
    for (int64_t number : numbers)
      require(0 <= number && number <= INT32_MAX, "a size", "is out of range");
    const int64_t* n = numbers.data();
    p = {float_dtype_of(queries, "queries"),
         n[0],
         n[1],
         n[2],
         n[3],
         n[4],
         n[5],
         n[6],
         n[7],
         n[8],
         static_cast<int>(n[9]),
         {},
         n[10] != 0,
         n[11] != 0,
         n[12] != 0,
         n[13] != 0,
         scale,
         nullptr,
         nullptr,
         nullptr,
         nullptr,
         nullptr};
    bool fits = p.batch && p.maps && p.channels && p.groups && p.sites && p.sharing && p.taps &&
                p.channels % p.groups == 0 && p.taps <= kMostTaps && 0 < p.axes && p.axes <= kAxes;
    int64_t window = 1, last = 0;
    double extent = 1, points = 1;
    for (int a = 0; a < kAxes; ++a) {
      const int64_t* own = n + 14 + 5 * a;
      const LocalAxis axis =
          p.axis[a] = {int(own[0]), int(own[1]), int(own[2]), int(own[3]), int(own[4])};
      require(axis.size && axis.extent && axis.dilation && axis.step && axis.size <= kLongestAxis &&
                  axis.radius <= kLargestWindowRadius && own[2] * own[3] <= kLongestAxis &&
                  (a < p.axes || (axis.size == 1 && axis.extent == 1 && axis.radius == 0)),
              "an axis", "has a size out of range");
      window *= axis.side(), last += 2 * own[2] * own[4];
      extent *= axis.extent, points *= axis.size;
    }
    fits = fits && points < 0x1p48 && (offsets || (window == p.taps && last == p.taps - 1));
    fits = fits && (coords || (extent == p.sites && p.sharing == 1));
    fits = fits && (p.offset_batch == 1 || p.offset_batch == p.batch) &&
           (p.offset_sites == 1 || p.offset_sites == p.sites) && (index || p.maps == p.batch);
    require(fits, "the sizes", "do not fit together");
    wide = acc_dtype(p.dtype);
    p.queries = call.input(queries, "queries", p.dtype, {p.batch, p.sites, p.sharing, p.channels});
    p.features = call.input(features, "features", p.dtype, {p.maps, p.points(), p.channels});
    if (coords) p.coords = call.input(*coords, "coords", wide, {p.batch, p.axes, p.sites});
    if (offsets) {
      p.offsets =
          call.input(*offsets, "offsets", wide, {p.offset_batch, p.taps, p.axes, p.offset_sites});
    }
    if (index)
      p.index = static_cast<const int64_t*>(call.input(*index, "index", DType::kInt64, {p.batch}));
  }

  void* volume(const Tensor& t) const {
    return call.output(t, "volume", p.dtype, {p.batch, p.groups, p.taps, p.rows()});
  }
  const void* grad(const Tensor& t) const {
    require(!p.planar_queries, "queries", "must not be planar for a gradient");
    return call.input(t, "grad", wide, {p.batch, p.groups, p.taps, p.rows()});
  }
  void* grad_queries(const Tensor& t) const {
    return call.output(t, "grad_queries", wide, {p.batch, p.rows(), p.channels});
  }
  void* grad_features(const Tensor& t) const {
    return call.output(t, "grad_features", wide, {p.maps, p.points(), p.channels});
  }
  int64_t* per_tap(const Tensor& t) const {
    return static_cast<int64_t*>(
        call.output(t, "cells", DType::kInt64, {p.batch, p.sites, p.taps}));
  }

  const Call call;
  Local p;
  DType wide;
};

// Every kernel of local correlation starts with these arguments.
#define MYLIB_LOCAL_PARAMETERS                                                                 \
  Tensor queries, Tensor features, MaybeTensor coords, MaybeTensor offsets, MaybeTensor index, \
      const std::vector<int64_t>&shape, double scale
#define MYLIB_LOCAL_CALL(name) \
  const LocalCall name(queries, features, coords, offsets, index, shape, scale)

void bound_local(MYLIB_LOCAL_PARAMETERS, Tensor volume) {
  MYLIB_LOCAL_CALL(c);
  local(c.p, c.volume(volume));
}

void bound_local_positions_backward(MYLIB_LOCAL_PARAMETERS, Tensor grad, Tensor result) {
  MYLIB_LOCAL_CALL(c);
  local_positions_backward(
      c.p, c.grad(grad),
      c.call.output(result, "result", c.wide, {c.p.batch, c.p.positions(), c.p.axes, c.p.sites}));
}

#ifndef MYLIB_CUDA

void bound_local_shifts(MYLIB_LOCAL_PARAMETERS, Tensor volume) {
  MYLIB_LOCAL_CALL(c);
  require(!coords && !offsets && c.p.planar_queries && c.p.nearest, "the call",
          "is no whole shift");
  local_shifts(c.p, c.volume(volume));
}

void bound_local_backward(MYLIB_LOCAL_PARAMETERS, Tensor grad, Tensor grad_queries,
                          Tensor grad_features) {
  MYLIB_LOCAL_CALL(c);
  local_backward(c.p, c.grad(grad), c.grad_queries(grad_queries), c.grad_features(grad_features));
}

void bound_swap_axes(Tensor source, Tensor result, int64_t batch, int64_t rows, int64_t columns) {
  const Call call(source);
  const DType dtype = float_dtype_of(source, "source");
  swap_axes(dtype, batch, rows, columns,
            call.input(source, "source", dtype, {batch, rows, columns}),
            call.output(result, "result", dtype, {batch, rows, columns}));
}

#else

void bound_local_queries_backward(MYLIB_LOCAL_PARAMETERS, Tensor grad, Tensor result,
                                  Tensor cells) {
  MYLIB_LOCAL_CALL(c);
  local_queries_backward(c.p, c.grad(grad), c.grad_queries(result), c.per_tap(cells));
}

void bound_local_features_backward(MYLIB_LOCAL_PARAMETERS, Tensor grad, Tensor cells, Tensor taps,
                                   Tensor result) {
  MYLIB_LOCAL_CALL(c);
  local_features_backward(c.p, c.grad(grad), c.per_tap(cells), c.per_tap(taps),
                          c.grad_features(result));
}

#endif

// `shape` is (batch, groups, depth, pixels, radius).
struct VolumeCall {
  MYLIB_NOINLINE VolumeCall(const Tensor& like, const Tensor& position,
                            const std::vector<int64_t>& shape)
      : call(like) {
    require(shape.size() == 5, "the shape", "has the wrong number of entries");
    p = {float_dtype_of(like, "a tensor"),
         shape[0],
         shape[1],
         shape[2],
         shape[3],
         shape[4],
         nullptr};
    require(
        0 < p.depth && p.depth <= kLongestAxis && 0 <= p.radius && p.radius <= kLargestWindowRadius,
        "the lookup", "has a size out of range");
    p.position = call.input(position, "position", acc_dtype(p.dtype), {p.batch, p.pixels});
  }

  const void* input(const Tensor& t, const char* name, int64_t rows) const {
    return call.input(t, name, p.dtype, {p.batch, p.groups, rows, p.pixels});
  }
  void* output(const Tensor& t, int64_t rows) const {
    return call.output(t, "result", p.dtype, {p.batch, p.groups, rows, p.pixels});
  }

  const Call call;
  VolumeRead p;
};

void bound_volume_lookup(Tensor volume, Tensor position, Tensor result,
                         const std::vector<int64_t>& shape) {
  const VolumeCall c(volume, position, shape);
  volume_lookup(c.p, c.input(volume, "volume", c.p.depth), c.output(result, c.p.side()));
}

void bound_volume_backward(Tensor grad, Tensor position, Tensor result,
                           const std::vector<int64_t>& shape) {
  const VolumeCall c(grad, position, shape);
  volume_backward(c.p, c.input(grad, "grad", c.p.side()), c.output(result, c.p.depth));
}

void bound_volume_position_backward(Tensor grad, Tensor volume, Tensor position, Tensor result,
                                    const std::vector<int64_t>& shape) {
  const VolumeCall c(grad, position, shape);
  volume_position_backward(
      c.p, c.input(grad, "grad", c.p.side()), c.input(volume, "volume", c.p.depth),
      c.call.output(result, "result", acc_dtype(c.p.dtype), {c.p.batch, c.p.pixels}));
}

void list_local_kernels(KernelList& list) {
  const auto schema = [](const char* name, const char* rest) {
    return std::string(name) +
           "(Tensor queries, Tensor features, Tensor? coords, Tensor? offsets, Tensor? index,"
           " int[] shape, float scale, " +
           rest + ") -> ()";
  };
  list.add(TORCH_BOX(&bound_local), schema("local", "Tensor(a!) volume"));
  list.add(TORCH_BOX(&bound_local_positions_backward),
           schema("local_positions_backward", "Tensor grad, Tensor(a!) result"));
#ifndef MYLIB_CUDA
  list.add(TORCH_BOX(&bound_local_shifts), schema("local_shifts", "Tensor(a!) volume"));
  list.add(
      TORCH_BOX(&bound_local_backward),
      schema("local_backward", "Tensor grad, Tensor(a!) grad_queries, Tensor(b!) grad_features"));
  list.add(TORCH_BOX(&bound_swap_axes),
           "swap_axes(Tensor source, Tensor(a!) result, int batch, int rows, int columns) -> ()");
#else
  list.add(TORCH_BOX(&bound_local_queries_backward),
           schema("local_queries_backward", "Tensor grad, Tensor(a!) result, Tensor(b!) cells"));
  list.add(TORCH_BOX(&bound_local_features_backward),
           schema("local_features_backward",
                  "Tensor grad, Tensor cells, Tensor taps, Tensor(a!) result"));
#endif
  list.add(TORCH_BOX(&bound_volume_lookup),
           "volume_lookup(Tensor volume, Tensor position, Tensor(a!) result, int[] shape) -> ()");
  list.add(TORCH_BOX(&bound_volume_backward),
           "volume_backward(Tensor grad, Tensor position, Tensor(a!) result, int[] shape) -> ()");
  list.add(
      TORCH_BOX(&bound_volume_position_backward),
      "volume_position_backward(Tensor grad, Tensor volume, Tensor position, Tensor(a!) result,"
      " int[] shape) -> ()");
}

}  // namespace
}  // namespace mylib::correlation
