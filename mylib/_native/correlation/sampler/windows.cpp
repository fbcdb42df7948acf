// The sampler on the CPU for windows that lie apart.
//
// Products of whole planes would include all the pixels between the windows. Here lanes run along
// the channels, and each pixel of input1 is loaded once for a group of shifts along x. A vector's
// worth of neighbouring outputs is then reduced into one store.
#include "common/parallel.h"
#include "common/transpose.h"
#include "correlation/sampler/sampler.h"

namespace mylib::correlation {
namespace {

constexpr int kGroup = 9;

// An image's rows with channels last: the image itself, or a ring that stays in the cache.
template <class T>
struct Rows {
  const T* data;
  int64_t size, mask;

  const T* at(int64_t row) const { return data + (row & mask) * size; }
};

// Lays out those rows of a planar image that the windows read, each once.
template <class T>
class Ring {
 public:
  Ring(const Windows& p, int64_t span)
      : p_(p),
        slots_(p.planar ? slots_for(least(span, p.y.size)) : 0),
        held_(slots_),
        rows_(slots_ * row_size()) {
    for (int64_t slot = 0; slot < slots_; ++slot) held_.part()[slot] = nullptr;
  }

  void fetch(const T* image, int64_t row) const {
    if (row < 0 || row >= p_.y.size) return;
    const int64_t slot = row & (slots_ - 1), width = p_.x.size;
    if (held_.part()[slot] == image + row * width) return;
    held_.part()[slot] = image + row * width;
    transpose(image + row * width, p_.y.size * width, p_.channels, width,
              rows_.part() + slot * row_size(), p_.channels);
  }

  Rows<T> rows(const T* image) const {
    return {p_.planar ? rows_.part() : image, row_size(), slots_ - 1};
  }

 private:
  static int64_t slots_for(int64_t rows) { return rows > 1 ? 2 * slots_for(ceil_div(rows, 2)) : 1; }
  int64_t row_size() const { return p_.x.size * p_.channels; }

  const Windows& p_;
  int64_t slots_;
  Scratch<const T*> held_;
  Scratch<T> rows_;
};

// One output's sums at one shift along y, for kGroup shifts along x from `first_shift` on. With
// kWhole, all of those exist and lie inside, and the channels are whole vectors.
template <bool kWhole, class T>
MYLIB_INLINE void sum_window(const Windows& p, Rows<T> first, Rows<T> second, int64_t top,
                             int64_t left, int64_t down, int64_t first_shift, Wide<T>* result) {
  const WindowAxis &y = p.y, &x = p.x;
  const int64_t across = x.shift(first_shift), channels = p.channels,
                pitch = x.shift_step * channels;
  Wide<T> sums[kGroup] = {};
  for (int64_t v = 0, column = left; v < x.kernel; ++v, column += x.dilation) {
    if (!kWhole && (column < 0 || column >= x.size)) continue;
    const int64_t count = least(kGroup, x.shifts - first_shift);
    const Range live =
        kWhole ? Range{} : steps_within(column + across, x.shift_step, count, 0, x.size);
    for (int64_t u = 0, row = top; u < y.kernel; ++u, row += y.dilation) {
      if (least(row, row + down) < 0 || most(row, row + down) >= y.size) continue;
      const T* own = first.at(row) + column * channels;
      const T* far = second.at(row + down);
      const int64_t others = (column + across) * channels;
      for (int64_t c = 0; c < channels; c += kWidth<T>) {
        const int64_t lanes = kWhole ? kWidth<T> : channels - c;
        const Wide<T> value = load(own + c, lanes);
        MYLIB_UNROLL
        for (int j = 0; j < kGroup; ++j) {
          if (!kWhole && !live.contains(j)) continue;
          sums[j] = mul_add(value, load(far + (others + c + j * pitch), lanes), sums[j]);
        }
      }
    }
  }
  MYLIB_UNROLL
  for (int j = 0; j < kGroup; ++j) result[j * kWidth<T>] = sums[j];
}

// `count` neighbouring outputs of one row, at every shift.
template <class T>
MYLIB_NOINLINE void run_outputs(const Windows p, const Rows<T> first, const Rows<T> second,
                                int64_t row, int64_t column, int64_t count, T* volume) {
  constexpr int V = kWidth<T>;
  const WindowAxis &y = p.y, &x = p.x;
  const int64_t plane = y.outputs * x.outputs, top = row * y.stride - y.padding;
  Wide<T> sums[kGroup * V] = {};
  for (int64_t i = 0; i < y.shifts; ++i) {
    for (int64_t j = 0; j < x.shifts; j += kGroup) {
      const bool whole = j + kGroup <= x.shifts && p.channels % V == 0;
      const int64_t before = least(0, x.shift(j));
      const int64_t after = (x.kernel - 1) * x.dilation + most(0, x.shift(j + kGroup - 1));
      for (int64_t n = 0; n < count; ++n) {
        const int64_t left = (column + n) * x.stride - x.padding;
        if (whole && left + before >= 0 && left + after < x.size) {
          sum_window<true>(p, first, second, top, left, y.shift(i), j, sums + n);
        } else {
          sum_window<false>(p, first, second, top, left, y.shift(i), j, sums + n);
        }
      }
      for (int64_t n = 0; n < least(kGroup, x.shifts - j); ++n) {
        Wide<T> lanes[V];
        memcpy(lanes, sums + n * V, sizeof(lanes));
        T* to = volume + (i * x.shifts + j + n) * plane + row * x.outputs + column;
        store(to, sums_of_lanes<Acc<T>>(lanes), count);
      }
    }
  }
}

template <class T>
void run(const Windows& p, const T* input1, const T* input2, T* volume) {
  const WindowAxis y = p.y, x = p.x;
  const int64_t image_size = y.size * x.size * p.channels,
                row_size = x.outputs * y.shifts * x.shifts;
  const double work = 1.0 * row_size * y.kernel * x.kernel * p.channels;
  const int64_t span = (y.kernel - 1) * y.dilation + 1;
  const auto run_rows = [&](int64_t begin, int64_t end) {
    const Ring<T> near(p, span), far(p, span + (y.shifts - 1) * y.shift_step);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t image = task / y.outputs, row = task % y.outputs;
      const T *first = input1 + image * image_size, *second = input2 + image * image_size;
      for (int64_t u = 0; p.planar && u < y.kernel; ++u) {
        const int64_t own = row * y.stride - y.padding + u * y.dilation;
        near.fetch(first, own);
        for (int64_t i = 0; i < y.shifts; ++i) far.fetch(second, own + y.shift(i));
      }
      for (int64_t column = 0; column < x.outputs; column += kWidth<T>) {
        run_outputs(p, near.rows(first), far.rows(second), row, column,
                    least(kWidth<T>, x.outputs - column), volume + image * y.outputs * row_size);
      }
    }
  };
  parallel_for(p.batch * y.outputs, static_cast<int64_t>(2e5 / work), run_rows);
}

}  // namespace

void windows(const Windows& p, const void* input1, const void* input2, void* volume) {
  visit_float(p.dtype, [&](auto element) {
    using T = decltype(element);
    run(p, static_cast<const T*>(input1), static_cast<const T*>(input2), static_cast<T*>(volume));
  });
}

}  // namespace mylib::correlation
