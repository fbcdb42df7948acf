// Pixel products on the CPU.
//
// Lanes run along x. The kernel walks down input2's rows, each of which meets one row of input1 for
// every vertical shift. A register tile of 3 such rows by up to 9 horizontal shifts takes 27
// multiply-adds from 12 loads. Rows are packed just before use into a ring that stays in cache,
// because the planes of an image often lie a multiple of 4 KB apart and would evict each other.
#include "correlation/sampler/rows.h"

namespace mylib::correlation {
namespace {

// Doubles are for checking gradients, and not worth the compile time of the larger tiles.
template <class A>
constexpr int kTileShifts = sizeof(A) == 8     ? 3
                            : kRegisters == 32 ? 9
                                               : 4;

// So many channels of a tile's operands fit in the level 1 cache.
constexpr int64_t kChannelBlock = 64;
constexpr int64_t kChannelsPerPrefetch = kVectorBytes == 64 ? 8 : 16;

// What stays the same for all the tiles of a column.
template <class A>
struct Tile {
  const A* near[kTileRows];  // (channels, lanes) each
  int64_t pitch, spread;
  Prefetcher* prefetcher;
};

// Where a tile's sums go.
template <class A>
struct Target {
  A* at;
  int64_t row_stride, shift_stride;
  bool stream;
};

// far: (channels, pitch), at the first shift
// resume: (shifts, kTileRows, lanes), the sums of earlier channels, or null
template <class A, int kRows, int kShifts, bool kAdjacent>
MYLIB_INLINE void multiply_rows(const Tile<A>& tile, const A* const* rows, const A* far,
                                int64_t first_channel, int64_t channels, const A* resume,
                                const Target<A>& target) {
  constexpr int V = kLanes<A>;
  Vec<A> sums[kShifts][kRows];
  MYLIB_UNROLL
  for (int n = 0; n < kShifts * kRows; ++n) {
    const int j = n / kRows, r = n % kRows;
    sums[j][r] = resume ? load(resume + (j * kTileRows + r) * V) : Vec<A>{};
  }
  const int64_t spread = kAdjacent ? 1 : tile.spread, pitch = tile.pitch;
  const int64_t end = (first_channel + channels) * V;
  int64_t offset = first_channel * V;
  do {
    tile.prefetcher->issue();
    const int64_t stop = least(end, offset + kChannelsPerPrefetch * V);
    do {
      Vec<A> near[kRows];
      MYLIB_UNROLL
      for (int r = 0; r < kRows; ++r) near[r] = load(rows[r] + offset);
      MYLIB_UNROLL
      for (int j = 0; j < kShifts; ++j) {
        const Vec<A> shifted = in_register(load(far + j * spread));
        MYLIB_UNROLL
        for (int r = 0; r < kRows; ++r) sums[j][r] = mul_add(near[r], shifted, sums[j][r]);
      }
      far += pitch;
    } while ((offset += V) < stop);
  } while (offset < end);
  A* out = target.at;
  const int64_t row_stride = target.row_stride, shift_stride = target.shift_stride;
  const bool stream = kVectorBytes == 64 && target.stream;
  MYLIB_UNROLL
  for (int j = 0; j < kShifts; ++j, out += shift_stride) {
    MYLIB_UNROLL
    for (int r = 0; r < kRows; ++r) {
      stream ? isa::stream(out + r * row_stride, sums[j][r])
             : store(out + r * row_stride, sums[j][r]);
    }
  }
}

// A column whose sums go straight out, for the usual patch of 9 x 9. With few channels a tile is so
// short that a call for each would cost a fifth of the time. A last shift takes all rows at once.
constexpr int kPatch = 9;

template <class A>
MYLIB_NOINLINE void multiply_patch(const A* const* near, const A* far, int64_t channels,
                                   const Tile<A>& common, const Target<A>& target) {
  constexpr int kShifts = kTileShifts<A>, kWhole = kPatch - kPatch % kShifts;
  const Tile<A> tile = common;
  const auto at = [target](int row, int shift) {
    return Target<A>{target.at + row * target.row_stride + shift * target.shift_stride,
                     target.row_stride, target.shift_stride, target.stream};
  };
  for (int m = 0; m < kPatch; m += kTileRows) {
    for (int j = 0; j < kWhole; j += kShifts) {
      multiply_rows<A, kTileRows, kShifts, true>(tile, near + m, far + j, 0, channels, nullptr,
                                                 at(m, j));
    }
  }
  if constexpr (kWhole < kPatch) {
    multiply_rows<A, kPatch, kPatch - kWhole, true>(tile, near, far + kWhole, 0, channels, nullptr,
                                                    at(0, kWhole));
  }
}

template <class A, int kRows, int kShifts, bool kAdjacent = false>
void multiply(const Tile<A>& tile, const A* far, int64_t first_channel, int64_t channels,
              const A* resume, const Target<A>& target) {
  multiply_rows<A, kRows, kShifts, kAdjacent>(tile, tile.near, far, first_channel, channels, resume,
                                              target);
}

template <class A, int... kIndex>
auto multiplier(int64_t rows, int64_t shifts, std::integer_sequence<int, kIndex...>) {
  static constexpr decltype(&multiply<A, 1, 1>) kBySize[] = {
      multiply<A, kIndex % kTileRows + 1, kIndex / kTileRows + 1>...};
  return kBySize[(shifts - 1) * kTileRows + rows - 1];
}

// Multiplies `rows` rows over all channels and `shifts`, with `sums` to carry partial results.
template <class A>
MYLIB_INLINE void multiply_all(const Tile<A>& tile, const A* far, int64_t rows, uint32_t shifts,
                               int64_t channels, A* sums, const Target<A>& last) {
  constexpr int V = kLanes<A>;
  constexpr auto kSizes = std::make_integer_sequence<int, kTileRows * kTileShifts<A>>{};
  const uint32_t groups = (shifts + kTileShifts<A> - 1) / kTileShifts<A>;
  for (int64_t channel = 0; channel < channels; channel += kChannelBlock) {
    for (uint32_t left = groups, j = 0, count; left > 0; --left, j += count) {
      count = left == 1 ? shifts - j : (shifts - j) / left;
      A* partial = sums + j * kTileRows * V;
      const Target<A> target = channel + kChannelBlock < channels
                                   ? Target<A>{partial, V, kTileRows * V, false}
                                   : Target<A>{last.at + j * last.shift_stride, last.row_stride,
                                               last.shift_stride, last.stream};
      const auto kernel = tile.spread == 1 && rows == kTileRows && count == kTileShifts<A>
                              ? multiply<A, kTileRows, kTileShifts<A>, true>
                              : multiplier<A>(rows, count, kSizes);
      kernel(tile, far + channel * tile.pitch + j * tile.spread, channel,
             least(kChannelBlock, channels - channel), channel > 0 ? partial : nullptr, target);
    }
  }
}

// One thread's piece of work: a strip of columns of one phase, for rows `spread` apart.
template <class T>
struct Strip {
  using A = Acc<T>;
  static constexpr int V = kWidth<T>;

  const Products& p;
  Phase y, x;
  int64_t first_row;
  Range columns;
  const T *input1, *input2;
  T* volume;
  bool stream;
  int64_t slots, slot_size, pitch;
  A *ring, *far_row, *sums;

  // How far apart an input's pixels lie, and its channels.
  int64_t unit() const { return p.channels_last ? p.channels : 1; }
  int64_t plane() const { return p.channels_last ? 1 : p.image_plane(); }

  // Row m at shift i meets the row of input2 that belongs to diagonal m + i.
  void run(int64_t bands, int64_t band) const {
    const int64_t rows = ceil_div(y.near.count - first_row, y.spread);
    const Range diagonals = share(rows + y.shifts - 1, bands, band);
    const FarWindow<T> window(x, columns);
    window.clear_margins(x, far_row, p.channels, pitch);
    const SideBySide beside(y, x, columns, V);
    Prefetcher prefetcher;
    Tile<A> tile{{}, pitch, x.spread, &prefetcher};
    int64_t packed = 0;
    for (int64_t diagonal = diagonals.begin; diagonal < diagonals.end; ++diagonal) {
      const Range met{most(0, diagonal - y.shifts + 1), least(rows, diagonal + 1)};
      const int64_t far_y = first_row + y.lead + diagonal * y.spread;
      if (far_y < 0 || far_y >= y.far.count) {
        for (int64_t m = met.begin; m < met.end; ++m) clear(out_row(m, diagonal));
        continue;
      }
      for (packed = most(packed, met.begin); packed < met.end; ++packed) pack_near(packed);
      window.fill(x, input2 + y.far.at(far_y) * p.x.size * unit(), plane(), p.channels, far_row,
                  pitch, unit());
      plan_prefetch(prefetcher, diagonal + 1, rows, window);
      const int64_t tiles =
          ceil_div(columns.end - beside.end, V) * ceil_div(met.size(), kTileRows) +
          (beside.end - columns.begin) / beside.tile_width;
      prefetcher.pace(tiles * ceil_div(x.shifts, kTileShifts<A>) *
                      ceil_div(p.channels, kChannelsPerPrefetch));
      const int64_t slot = met.begin % slots;
      T* const out = out_row(met.begin, diagonal);
      int64_t column = columns.begin;
      for (; column < beside.end; column += beside.tile_width) {
        multiply_side_by_side(tile, column, out, beside, window);
      }
      for (; column < columns.end; column += V) {
        multiply_column(tile, column, slot, met.size(), out, window);
      }
    }
  }

  MYLIB_NOINLINE void plan_prefetch(Prefetcher& prefetcher, int64_t diagonal, int64_t rows,
                                    const FarWindow<T>& window) const {
    prefetcher.clear();
    const int64_t near_y = first_row + diagonal * y.spread, far_y = near_y + y.lead;
    if (diagonal < rows) {
      prefetch_pixels(prefetcher, input1, y.near.at(near_y) * p.x.size + x.near.at(columns.begin),
                      columns.size() * x.near.step, plane(), p.channels, unit());
    }
    if (far_y < y.far.count) {
      window.prefetch(prefetcher, x, input2, y.far.at(far_y) * p.x.size, plane(), p.channels,
                      unit());
    }
    if (stream) return;
    for (int64_t m = most(0, diagonal - y.shifts + 1); m < least(rows, diagonal + 1); ++m) {
      prefetcher.add(out_row(m, diagonal), columns.begin, shift_stride(), x.shifts, columns.size());
    }
  }

  int64_t row_stride() const {
    return y.spread * p.x.count - y.shift_stride * p.x.shifts * p.volume_plane();
  }

  int64_t shift_stride() const { return x.shift_stride * p.volume_plane(); }

  T* out_row(int64_t m, int64_t diagonal) const {
    const int64_t shift = (y.shift0 + (diagonal - m) * y.shift_stride) * p.x.shifts + x.shift0;
    return volume + shift * p.volume_plane() + (first_row + m * y.spread) * p.x.count;
  }

  MYLIB_NOINLINE void clear(T* row) const {
    for (int64_t j = 0; j < x.shifts; ++j) {
      memset(row + j * shift_stride() + columns.begin, 0, columns.size() * sizeof(T));
    }
  }

  void pack_near(int64_t m) const {
    const T* row = input1 + y.near.at(first_row + m * y.spread) * p.x.size * unit();
    pack<T>({row + x.near.at(columns.begin) * unit(), plane(), x.near.step * unit(), columns.size(),
             ring + m % slots * slot_size, V, p.channels * V},
            p.channels);
  }

  const A* near_vector(int64_t slot, int64_t column) const {
    return ring + slot * slot_size + (column - columns.begin) * p.channels;
  }

  bool is_direct(const Sweep& sweep) const {
    return std::is_same_v<T, A> && sweep.inside && sweep.lanes == V && p.scale == 1;
  }

  void multiply_column(Tile<A>& tile, int64_t column, int64_t slot, int64_t count, T* out,
                       const FarWindow<T>& window) const {
    const Sweep sweep(x, column, {0, x.shifts}, least(V, columns.end - column));
    const int64_t down = row_stride();
    if (count == kPatch && x.shifts == kPatch && x.spread == 1 && is_direct(sweep) &&
        p.channels <= kChannelBlock) {
      const A* near[kPatch];
      for (const A*& row : near)
        row = near_vector(slot, column), slot = slot + 1 == slots ? 0 : slot + 1;
      return multiply_patch(near, far_row + (sweep.start - window.begin), p.channels, tile,
                            {reinterpret_cast<A*>(out + column), down, shift_stride(), stream});
    }
    for (int64_t m = 0; m < count; m += kTileRows) {
      const int64_t rows = least(kTileRows, count - m);
      for (int r = 0; r < rows; ++r, slot = slot + 1 == slots ? 0 : slot + 1) {
        tile.near[r] = near_vector(slot, column);
      }
      multiply_sweep(tile, rows, sweep, out + m * down + column, down, window);
    }
  }

  void multiply_side_by_side(Tile<A>& tile, int64_t column, T* out, const SideBySide& beside,
                             const FarWindow<T>& window) const {
    const int64_t down = V - beside.lag * shift_stride();
    for (int stretch = 0; stretch < beside.kStretches; ++stretch) {
      const Range rows = beside.rows_of(stretch), shifts = beside.shifts_of(stretch);
      for (int r = 0; r < rows.size(); ++r) {
        tile.near[r] = near_vector(0, column + (rows.begin + r) * V);
      }
      multiply_sweep(tile, rows.size(), Sweep(x, column, shifts, V),
                     out + (column + shifts.begin * shift_stride() + rows.begin * down), down,
                     window);
    }
  }

  MYLIB_NOINLINE void multiply_sweep(const Tile<A>& tile, int64_t rows, const Sweep& sweep, T* out,
                                     int64_t down, const FarWindow<T>& window) const {
    Target<A> target{sums, V, kTileRows * V, false};
    const bool direct = is_direct(sweep);
    if (direct) target = {reinterpret_cast<A*>(out), down, shift_stride(), stream};
    if (sweep.live.size() > 0) {
      const A* far = far_row + (sweep.start + sweep.live.begin * x.spread - window.begin);
      multiply_all(tile, far, rows, sweep.live.size(), p.channels, sums, target);
    }
    if (!direct) write(out, down, rows, sweep);
  }

  // Masks rather than relying on the zero margin, since infinity times zero is NaN.
  void write(T* out, int64_t down, int64_t rows, const Sweep sweep) const {
    const int64_t across = shift_stride(), spread = x.spread, far_count = x.far.count;
    int64_t start = sweep.start;
    const bool streaming = std::is_same_v<T, float> && stream;
    const A scale = p.scale;
    const A* sum = sums;
    for (int64_t j = 0; j < sweep.shifts; ++j, out += across, start += spread) {
      const bool summed = sweep.live.contains(j);
      const auto paired =
          sweep.inside ? ~Int<Vec<A>>{} : lanes_between<Vec<A>>(-start, far_count - start);
      for (int r = 0; r < rows; ++r) {
        const Vec<A> value = summed ? paired ? load(sum + r * V) * scale : Vec<A>{} : Vec<A>{};
        streaming ? isa::stream(out + r * down, value) : store(out + r * down, value, sweep.lanes);
      }
      sum += summed * kTileRows * V;
    }
  }
};

template <class T>
void run(const Products& p, const T* input1, const T* input2, T* volume) {
  using A = Acc<T>;
  constexpr int V = kWidth<T>;
  const Phases ys(p.y), xs(p.x);
  Phase y = ys[0], x = xs[0];  // No phase has more shifts than the first.
  x.far.count = ceil_div(p.x.size, p.x.step);

  const int64_t classes = least(y.spread, p.y.count), rows = ceil_div(p.y.count, y.spread);
  const int64_t slots = least(y.shifts, rows);
  const int64_t column_bytes = (slots + 1) * p.channels * sizeof(A);
  const int64_t width = strip_width(p.x.count, kCacheBytes / column_bytes, V);
  const int64_t strips = ceil_div(p.x.count, width);
  const int64_t tasks = p.batch * ys.count() * xs.count() * classes * strips;
  const int64_t bands = parts_to_balance(tasks, useful_workers(p), rows);
  const int workers = static_cast<int>(least(useful_workers(p), tasks * bands));

  const int64_t slot_size = p.channels * width + V, pitch = FarWindow<T>::pitch(x, width);
  const int64_t ring_size = slots * slot_size, far_size = p.channels * pitch;
  const int64_t live_shifts = least(x.shifts, x.far.count + V);
  const Scratch<A> scratch(ring_size + far_size + live_shifts * kTileRows * V, workers);
  const bool stream = streams_rows(volume, p.x.count, p.batch * p.shifts() * p.volume_plane());

  parallel_tasks(tasks * bands, workers, [&](int64_t task, int worker) {
    TaskNumber number{task};
    const int64_t column = number.take(strips) * width, first_row = number.take(classes);
    const Phase x = xs[number.take(xs.count())], y = ys[number.take(ys.count())];
    const int64_t band = number.take(bands), image = number.rest;
    const int64_t offset = image * p.channels * p.image_plane();
    A* ring = scratch.part(worker);
    const Strip<T> strip{p,
                         y,
                         x,
                         first_row,
                         {column, least(column + width, p.x.count)},
                         input1 + offset,
                         input2 + offset,
                         volume + image * p.shifts() * p.volume_plane(),
                         stream,
                         slots,
                         slot_size,
                         pitch,
                         ring,
                         ring + ring_size,
                         ring + ring_size + far_size};
    strip.run(bands, band);
    isa::finish_streams();
  });
}

}  // namespace

void products(const Products& problem, const void* input1, const void* input2, void* volume) {
  visit_float(problem.dtype, [&](auto element) {
    using T = decltype(element);
    run(problem, static_cast<const T*>(input1), static_cast<const T*>(input2),
        static_cast<T*>(volume));
  });
}

}  // namespace mylib::correlation
