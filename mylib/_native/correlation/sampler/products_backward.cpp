// The gradient of pixel products on the CPU.
//
// Either gradient is a sum over shifts of a weight times a shifted pixel of the other input, so one
// gather kernel serves both. A register tile of 3 rows by up to 8 channels takes 24 multiply-adds
// from 11 loads. The other input's rows are packed into a ring that stays in cache.
#include "correlation/sampler/rows.h"

namespace mylib::correlation {
namespace {

constexpr int kTileChannels = kRegisters == 32 ? 8 : 4;

// Consecutive shifts along one source row, and the rows of a tile that they add to.
template <class A>
struct Stretch {
  const A* source;  // (channels, pitch)
  const A* end;     // Of its weights, (shifts, rows, lanes), which follow the previous stretch's.
  Range rows;
};

template <class A>
struct Tile {
  const Stretch<A>* first;
  Stretch<A>* end;
  const A* weights;
  int64_t pitch, spread;
  Prefetcher* prefetcher;
};

template <class A>
using Sums = Vec<A>[kTileChannels][kTileRows];

// Adds to the tile rows [kBegin, kEnd). The others get no term at all, since a zero weight would
// turn an infinite pixel into NaN.
template <int kBegin, int kEnd, class A>
MYLIB_INLINE void add_stretch(Sums<A>& sums, const A* source, const A*& weights, const A* end,
                              int64_t pitch, int64_t spread) {
  constexpr int V = kLanes<A>;
  do {
    Vec<A> weight[kTileRows];
    MYLIB_UNROLL
    for (int r = kBegin; r < kEnd; ++r) weight[r] = load(weights + (r - kBegin) * V);
    MYLIB_UNROLL
    for (int c = 0; c < kTileChannels; ++c) {
      const Vec<A> pixel = in_register(load(source + c * pitch));
      MYLIB_UNROLL
      for (int r = kBegin; r < kEnd; ++r) sums[c][r] = mul_add(weight[r], pixel, sums[c][r]);
    }
    source += spread;
  } while ((weights += (kEnd - kBegin) * V) != end);
}

// out: (kTileChannels, kTileRows, lanes)
template <class A>
MYLIB_NOINLINE void gather(const Tile<A>& tile, int64_t channel, A* out) {
  static_assert(kTileRows == 3);
  constexpr int V = kLanes<A>, kLines = kVectorBytes == 64 ? 2 : 1;
  Sums<A> sums;
  MYLIB_UNROLL
  for (int n = 0; n < kTileChannels * kTileRows; ++n) sums[n / kTileRows][n % kTileRows] = Vec<A>{};
  const A* weights = tile.weights;
  const int64_t pitch = tile.pitch, spread = tile.spread, offset = channel * pitch;
  for (const Stretch<A>* each = tile.first; each != tile.end; ++each) {
    tile.prefetcher->issue();
    // An unaligned load that misses the level 1 cache holds up those behind it, so fetch the next
    // row, or after the last one the next channels' first.
    const A* ahead =
        each + 1 != tile.end ? each[1].source : tile.first->source + kTileChannels * pitch;
    MYLIB_UNROLL
    for (int n = 0; n < kLines * kTileChannels; ++n) {
      __builtin_prefetch(ahead + offset + n / kLines * pitch + n % kLines * V);
    }
    const A *source = each->source + offset, *end = each->end;
    const Range rows = each->rows;
    if (rows.size() == 3) {
      add_stretch<0, 3>(sums, source, weights, end, pitch, spread);
    } else if (rows.size() == 2) {
      rows.begin == 0 ? add_stretch<0, 2>(sums, source, weights, end, pitch, spread)
                      : add_stretch<1, 3>(sums, source, weights, end, pitch, spread);
    } else if (rows.begin == 0) {
      add_stretch<0, 1>(sums, source, weights, end, pitch, spread);
    } else {
      rows.begin == 1 ? add_stretch<1, 2>(sums, source, weights, end, pitch, spread)
                      : add_stretch<2, 3>(sums, source, weights, end, pitch, spread);
    }
  }
  MYLIB_UNROLL
  for (int n = 0; n < kTileChannels * kTileRows; ++n) {
    store(out + n * V, sums[n / kTileRows][n % kTileRows]);
  }
}

// Shuffles that put the second vector's lanes into every other lane of the first.
template <int kCount>
constexpr int into_low_lane(int lane) {
  return lane % 2 == 0 ? kCount + lane / 2 : lane;
}

template <int kCount>
constexpr int into_high_lane(int lane) {
  return lane % 2 == 1 ? kCount + (kCount - 1 + lane) / 2 : lane;
}

// One thread's piece of work: a strip of columns and a slab of channels, for rows `spread` apart.
// `near` is the lattice of the result, and `far` that of the other input.
template <class T>
struct Strip {
  using A = Acc<T>;
  static constexpr int V = kWidth<T>;

  const Products& p;
  Phase y, x;
  bool second, accumulate, stream;
  int64_t first_row;
  Range columns;
  int64_t channels;
  const T *grad, *other;
  T* result;
  int64_t slots, slot_size, pitch;
  A *ring, *weights;
  const A** source;
  Stretch<A>* stretches;
  Int<Vec<A>>* masks;

  void run(int64_t bands, int64_t band) const {
    const int64_t rows = ceil_div(y.near.count - first_row, y.spread);
    const Range tiles = share(ceil_div(rows, kTileRows), bands, band);
    const FarWindow<T> window(x, columns);
    for (int64_t slot = 0; slot < slots; ++slot) {
      A* block = ring + slot * slot_size;
      window.clear_margins(x, block, channels, pitch);
      memset(block + channels * pitch, 0, -channels % uint64_t{kTileChannels} * pitch * sizeof(A));
    }
    const SideBySide beside(y, x, columns, V);
    Prefetcher prefetcher;
    Tile<A> tile{stretches, stretches, weights, pitch, x.spread, &prefetcher};
    int64_t packed = 0;
    for (int64_t m = tiles.begin * kTileRows; m < tiles.end * kTileRows; m += kTileRows) {
      const int64_t height = least(kTileRows, rows - m), top = first_row + m * y.spread;
      const Range met = steps_within(top + y.lead, y.spread, y.shifts + height - 1, 0, y.far.count);
      for (int64_t s = met.begin; s < met.end; ++s) {
        A* block = ring + (m + s) % slots * slot_size;
        source[s - met.begin] = block;
        if (m + s < packed) continue;
        const T* row = other + y.far.at(top + y.lead + s * y.spread) * p.x.size;
        window.fill(x, row, p.image_plane(), channels, block, pitch);
        packed = m + s + 1;
      }
      plan_prefetch(prefetcher, top + kTileRows * y.spread, window);
      const int64_t per_row = ceil_div(columns.end - beside.end, V) +
                              (beside.end - columns.begin) / beside.tile_width * beside.kStretches;
      prefetcher.pace(per_row * met.size() * ceil_div(channels, kTileChannels));
      for (int64_t r = 0; r < height; ++r) {
        const A* block = met.contains(r) ? source[r - met.begin] : nullptr;
        for (int64_t column = columns.begin; column < beside.end; column += beside.tile_width) {
          gather_side_by_side(tile, top + r * y.spread, column, block, beside, window);
        }
      }
      for (int64_t column = beside.end; column < columns.end; column += V) {
        gather_column(tile, top, height, column, met, window);
      }
    }
  }

  MYLIB_NOINLINE void plan_prefetch(Prefetcher& prefetcher, int64_t top,
                                    const FarWindow<T>& window) const {
    prefetcher.clear();
    for (int64_t r = 0, row = top; r < kTileRows && row < y.near.count; ++r, row += y.spread) {
      const Range met = y.live_shifts(row, row + 1);
      for (int64_t i = met.begin; i < met.end; ++i) {
        prefetcher.add(grad, weight_offset(row, columns.begin, i, 0), weight_stride(), x.shifts,
                       columns.size());
      }
      if (met.end == y.shifts) {
        const int64_t last = y.far.at(row + y.lead + (y.shifts - 1) * y.spread);
        window.prefetch(prefetcher, x, other, last * p.x.size, p.image_plane(), channels);
      }
      if (stream) continue;
      prefetcher.add(result, y.near.at(row) * p.x.size + x.near.at(columns.begin), p.image_plane(),
                     channels, columns.size() * x.near.step);
    }
  }

  // The volume is indexed by input1's points: the result's own, or for `second` the shifted ones.
  int64_t weight_offset(int64_t row, int64_t column, int64_t i, int64_t j) const {
    const int64_t shift =
        (y.shift0 + i * y.shift_stride) * p.x.shifts + x.shift0 + j * x.shift_stride;
    if (second) row += y.lead + i * y.spread, column += x.lead + j * x.spread;
    return shift * p.volume_plane() + row * p.x.count + column;
  }

  int64_t weight_stride() const { return x.shift_stride * p.volume_plane() + second * x.spread; }

  // Tile row r meets source row s at vertical shift s - r.
  void gather_column(Tile<A>& tile, int64_t top, int64_t height, int64_t column, Range met,
                     const FarWindow<T>& window) const {
    const Sweep sweep(x, column, {0, x.shifts}, least(V, columns.end - column));
    const int64_t at = weight_offset(top, column, 0, 0);
    const int64_t down = weight_offset(top, column, 1, 0) - at;
    const int64_t next_row = weight_offset(top + y.spread, column, -1, 0) - at;
    set_masks(sweep);
    tile.end = stretches;
    for (int64_t s = met.begin; s < met.end; ++s) {
      const Range rows{most(0, s - y.shifts + 1), least(height, s + 1)};
      append(tile, source[s - met.begin], window, sweep, rows, at + s * down, next_row);
    }
    finish(tile, top, column, y.spread * y.near.step * p.x.size, height, sweep.lanes);
  }

  // `block` is null where the source row lies outside the image.
  void gather_side_by_side(Tile<A>& tile, int64_t row, int64_t column, const A* block,
                           const SideBySide& beside, const FarWindow<T>& window) const {
    tile.end = stretches;
    for (int stretch = 0; block && stretch < beside.kStretches; ++stretch) {
      const Range shifts = beside.shifts_of(stretch);
      const Sweep sweep(x, column, shifts, V);
      set_masks(sweep);
      append(tile, block, window, sweep, beside.rows_of(stretch),
             weight_offset(row, column, 0, shifts.begin), V - beside.lag * weight_stride());
    }
    finish(tile, row, column, V * x.near.step, kTileRows, V);
  }

  MYLIB_NOINLINE void set_masks(const Sweep& sweep) const {
    if (sweep.inside && sweep.lanes == V) return;
    int64_t begin = -sweep.start - sweep.live.begin * x.spread;
    for (int64_t j = 0; j < sweep.live.size(); ++j, begin -= x.spread) {
      masks[j] = lanes_between<Vec<A>>(begin, least(sweep.lanes, x.far.count + begin));
    }
  }

  // Adds a stretch to the tile and packs its weights. Row 0's would start at `at` in the volume.
  MYLIB_NOINLINE void append(Tile<A>& tile, const A* block, const FarWindow<T>& window,
                             const Sweep& sweep, Range rows, int64_t at, int64_t next_row) const {
    const int64_t shifts = sweep.live.size(), across = weight_stride(), step = rows.size() * V;
    if (shifts == 0) return;
    A* to = tile.end == stretches ? weights : const_cast<A*>(tile.end[-1].end);
    *tile.end++ = {block + (sweep.start + sweep.live.begin * x.spread - window.begin),
                   to + shifts * step, rows};
    const int64_t total = p.shifts() * p.volume_plane();
    const bool whole = sweep.inside && sweep.lanes == V;
    const Int<Vec<A>>* const paired = masks;
    const T* const volume = grad;
    at += sweep.live.begin * across + rows.begin * next_row;
    for (int64_t r = rows.begin; r < rows.end; ++r, at += next_row, to += V) {
      const int64_t last = at + (shifts - 1) * across;
      if (whole) {
        for (int64_t j = 0; j < shifts; ++j) store(to + j * step, load(volume + (at + j * across)));
      } else if (least(at, last) >= 0 && most(at, last) + V <= total) {
        for (int64_t j = 0; j < shifts; ++j) {
          store(to + j * step, paired[j] ? load(volume + (at + j * across)) : Vec<A>{});
        }
      } else {
        for (int64_t j = 0; j < shifts; ++j) {
          store(to + j * step, paired[j] ? clipped(at + j * across, total) : Vec<A>{});
        }
      }
    }
  }

  // The tile's rows lie `down` apart in the result.
  MYLIB_NOINLINE void finish(const Tile<A>& tile, int64_t row, int64_t column, int64_t down,
                             int64_t height, int64_t lanes) const {
    T* out = result + y.near.at(row) * p.x.size + x.near.at(column);
    alignas(64) A sums[kTileChannels * kTileRows * V];
    for (int64_t channel = 0; channel < channels; channel += kTileChannels) {
      gather(tile, channel, sums);
      write(sums, out + channel * p.image_plane(), least(kTileChannels, channels - channel), down,
            height, lanes);
    }
  }

  // For the vectors that overhang the volume's first or last element.
  MYLIB_NOINLINE Vec<A> clipped(int64_t at, int64_t total) const {
    T kept[V] = {};
    for (int64_t n = most(at, 0); n < least(at + V, total); ++n) kept[n - at] = grad[n];
    return load(kept);
  }

  void write(const A* sums, T* out, int64_t count, int64_t down, int64_t height,
             int64_t lanes) const {
    const int64_t plane = p.image_plane();
    const int64_t step = x.near.step;
    const A scale = p.scale;
    const bool plain = step == 1 && !accumulate;
    for (int64_t c = 0; c < count; ++c) {
      for (int64_t r = 0; r < height; ++r) {
        T* to = out + c * plane + r * down;
        Vec<A> sum = load(sums + (c * kTileRows + r) * V) * scale;
        if (plain) {
          std::is_same_v<T, float>&& stream ? isa::stream(to, sum) : store(to, sum, lanes);
          continue;
        }
        if (accumulate) sum += load_every(to, step, lanes);
        if (step == 2 && lanes == V) {
          // As in load_every, the second vector starts one early to end on the last point.
          const Vec<A> low = load(to), high = load(to + V - 1);
          store(to + V - 1, shuffle<into_high_lane<V>>(high, sum));
          store(to, shuffle<into_low_lane<V>>(low, sum));
          continue;
        }
        T narrowed[V];
        store(narrowed, sum);
        for (int64_t lane = 0; lane < lanes; ++lane) to[lane * step] = narrowed[lane];
      }
    }
  }
};

template <class T>
void run_phase(const Products& p, const Phase& y, const Phase& x, bool second, bool accumulate,
               const T* grad, const T* other, T* result) {
  using A = Acc<T>;
  constexpr int V = kWidth<T>;
  constexpr int64_t kNarrowestSlab = 32;
  const int64_t classes = least(y.spread, y.near.count), rows = ceil_div(y.near.count, y.spread);
  const int64_t slots = least(y.shifts + kTileRows - 1, ceil_div(y.far.count, y.spread));
  const int64_t floats_per_slot = kCacheBytes / sizeof(A) / slots;
  const int64_t widest = most(4 * V, floats_per_slot / kNarrowestSlab);
  const int64_t width = strip_width(x.near.count, widest, V), pitch = FarWindow<T>::pitch(x, width);
  const int64_t slab =
      strip_width(p.channels, most(kNarrowestSlab, floats_per_slot / pitch), kTileChannels);
  const int64_t strips = ceil_div(x.near.count, width), slabs = ceil_div(p.channels, slab);
  const int64_t tasks = p.batch * classes * strips * slabs;
  const int64_t bands = parts_to_balance(tasks, useful_workers(p), ceil_div(rows, kTileRows));
  const int workers = static_cast<int>(least(useful_workers(p), tasks * bands));

  const int64_t slot_size = slab * pitch + V, ring_size = slots * slot_size;
  const int64_t live_shifts = least(x.shifts, x.far.count + V);
  const Scratch<A> scratch(ring_size + slots * live_shifts * kTileRows * V, workers);
  const Scratch<Stretch<A>> stretches(most(slots, SideBySide::kStretches), workers);
  const Scratch<const A*> sources(slots, workers);
  const Scratch<Int<Vec<A>>> masks(live_shifts, workers);
  const bool stream =
      p.covers_image() && streams_rows(result, p.x.size, p.batch * p.channels * p.image_plane());

  parallel_tasks(tasks * bands, workers, [&](int64_t task, int worker) {
    TaskNumber number{task};
    const int64_t channel = number.take(slabs) * slab, column = number.take(strips) * width;
    const int64_t first_row = number.take(classes), band = number.take(bands), image = number.rest;
    const int64_t offset = (image * p.channels + channel) * p.image_plane();
    const Strip<T> strip{p,
                         y,
                         x,
                         second,
                         accumulate,
                         stream,
                         first_row,
                         {column, least(column + width, x.near.count)},
                         least(slab, p.channels - channel),
                         grad + image * p.shifts() * p.volume_plane(),
                         other + offset,
                         result + offset,
                         slots,
                         slot_size,
                         pitch,
                         scratch.part(worker),
                         scratch.part(worker) + ring_size,
                         sources.part(worker),
                         stretches.part(worker),
                         masks.part(worker)};
    strip.run(bands, band);
    isa::finish_streams();
  });
}

template <class T>
void run(const Products& p, const T* grad, const T* other, bool second, T* result) {
  if (!p.covers_image()) {
    parallel_for(p.batch * p.channels * p.image_plane(), 1 << 16, [&](int64_t begin, int64_t end) {
      memset(result + begin, 0, (end - begin) * sizeof(T));
    });
  }
  for_each_gradient_phase(p, second, [&](const Phase& y, const Phase& x, bool accumulate) {
    run_phase(p, y, x, second, accumulate, grad, other, result);
  });
}

}  // namespace

void products_backward(const Products& problem, const void* grad_volume, const void* other,
                       bool second, void* result) {
  visit_float(problem.dtype, [&](auto element) {
    using T = decltype(element);
    run(problem, static_cast<const T*>(grad_volume), static_cast<const T*>(other), second,
        static_cast<T*>(result));
  });
}

}  // namespace mylib::correlation
