// Sixteen neighbouring pixels, as the CPU lookup takes them forward and backward.
#pragma once

#include "common/transpose.h"
#include "correlation/pyramid/pyramid.h"

namespace mylib::correlation {

// One number for each pixel of a tile, or for each channel of a block.
template <class A>
struct Sixteen {
  static constexpr int kParts = kBlock / kLanes<A>;
  A at[kBlock];

  MYLIB_INLINE Vec<A> part(int index) const { return load(at + index * kLanes<A>); }
  MYLIB_INLINE void set(int index, Vec<A> value) { store(at + index * kLanes<A>, value); }
};

// Sixteen pixels of one image: 4 x 4, or 1 x 16 when windows span the width alone.
template <class A>
class PixelTile {
 public:
  static int rows(const Lookup& p) { return p.planar ? 4 : 1; }
  static int columns(const Lookup& p) { return kBlock / rows(p); }

  PixelTile(const Lookup& p, int64_t top, int64_t left)
      : p_(p),
        top_(top),
        left_(left),
        columns_(columns(p)),
        height_(least(rows(p), p.height - top)),
        width_(least(columns_, p.width - left)) {}

  // Lanes beyond the image are zero.
  MYLIB_NOINLINE void read(const A* planes, int64_t count, Sixteen<A>* to) const {
    if (height_ * width_ < kBlock) memset(to, 0, count * sizeof(*to));
    copy_rows(count, [&](int64_t n, int lane, int64_t at, size_t bytes) {
      memcpy(to[n].at + lane, planes + at, bytes);
    });
  }

  MYLIB_NOINLINE void write(const Sixteen<A>* from, int64_t count, A* planes) const {
    copy_rows(count, [&](int64_t n, int lane, int64_t at, size_t bytes) {
      memcpy(planes + at, from[n].at + lane, bytes);
    });
  }

  // Places the windows. `inside` then holds each one's taps that lie in the level.
  MYLIB_NOINLINE void place(const A* coords, int64_t index) {
    level = p_.level(index);
    for (int lane = 0; lane < kBlock; ++lane) {
      const int row = lane / columns_, column = lane % columns_;
      fx.at[lane] = fy.at[lane] = 0, inside[lane] = {};
      if (row >= height_ || column >= width_) continue;
      const Window<A> window(p_, coords, top_ + row, left_ + column, index, level);
      fx.at[lane] = window.x.fraction, fy.at[lane] = window.y.fraction;
      const Range rows = window.y.inside(p_.window_rows(), level.height);
      const Range columns = window.x.inside(p_.window_columns(), level.width);
      if (rows.size() && columns.size())
        inside[lane] = {rows, columns, window.y.first, window.x.first};
    }
  }

  struct Taps {
    Range rows, columns;
    int64_t top, left;
  };

  // The point at the first of `taps` in one of their rows.
  int64_t point(const Taps& taps, int64_t row) const {
    return level.offset + (taps.top + row) * level.width + taps.left + taps.columns.begin;
  }

  Level level;
  Taps inside[kBlock];
  Sixteen<A> fx, fy;

 private:
  template <class Copy>
  MYLIB_INLINE void copy_rows(int64_t count, Copy copy) const {
    const int64_t start = top_ * p_.width + left_, plane = p_.pixels(), width = p_.width;
    if (height_ == 4 && width_ == 4) {
      for (int64_t n = 0; n < count; ++n) {
        MYLIB_UNROLL
        for (int row = 0; row < 4; ++row)
          copy(n, 4 * row, start + n * plane + row * width, 4 * sizeof(A));
      }
      return;
    }
    for (int64_t n = 0; n < count; ++n) {
      for (int row = 0; row < height_; ++row) {
        copy(n, row * columns_, start + n * plane + row * width, width_ * sizeof(A));
      }
    }
  }

  const Lookup& p_;
  int64_t top_, left_;
  int columns_;
  int64_t height_, width_;
};

// Swaps pixels and channels within each block.
template <class A>
void transpose_blocks(const Sixteen<A>* from, int64_t blocks, Sixteen<A>* to) {
  for (; blocks > 0; --blocks, from += kBlock, to += kBlock) {
    transpose(from->at, kBlock, kBlock, kBlock, to->at, kBlock);
  }
}

}  // namespace mylib::correlation
