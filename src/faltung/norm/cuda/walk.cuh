// A thread's way down the columns of a matrix: see matrix.py, and walks.py for the fields.
// The host declares kThreads, kPack, kLoads, kIsRowMajor and kHasOwnEntries.
//
//   row-major:  slot 0   slot 1        otherwise:   slot 0   w0 w1 w0 w1 w0 w1 ...
//               w0       w0                         slot 1   w0 w1 w0 w1 w0 w1 ...
//               w1       w1
//               w0       w0            Each cell is one pack, and w is the walker that takes it.
#pragma once

constexpr int kWidth = kIsRowMajor ? kPack : 1;  // the columns of one thread

struct Walk {
  long long rows, columns, spread, period;
  long long blocks, tiles, splits, slots, walkers, split_step, stride, span;
};

// A coefficient for each of a thread's columns, by the place in a pack.
struct Coefficient {
  float values[kWidth];

  float operator[](int i) const { return values[i % kWidth]; }
};

// Sums go from the end to the start, and pointwise passes from the start to the end. Each then
// begins with what the kernel before it has left in L2.
template <bool is_reversed>
struct Walker {
  unsigned sample, column, split, member;
  bool has_column;
  long long offset, jump, left, stride;

  Walker(const Walk& walk) : stride(walk.stride) {
    const unsigned block = is_reversed ? walk.blocks - 1 - blockIdx.x : blockIdx.x;
    const unsigned tiles = walk.tiles, splits = walk.splits, slots = walk.slots, walkers = walk.walkers;
    const unsigned tile = kIsRowMajor ? block % tiles : block / splits;
    const unsigned slot = kIsRowMajor ? threadIdx.x % slots : threadIdx.x / walkers;
    member = kIsRowMajor ? threadIdx.x / slots : threadIdx.x % walkers;
    split = (kIsRowMajor ? block / tiles : block) % splits;
    sample = kIsRowMajor ? block / tiles / splits : 0;
    column = (tile * slots + slot) * kWidth;
    has_column = column < walk.columns && member < walkers;

    const long long steps = kIsRowMajor ? walk.rows : walk.rows / kPack;
    const long long step_size = kIsRowMajor ? walk.columns : kPack;
    const long long first = split * walk.split_step + member;
    const long long top = kIsRowMajor ? sample * walk.rows * walk.columns + column : column * walk.rows;
    offset = top + (is_reversed ? steps - 1 - first : first) * step_size;
    jump = (is_reversed ? -stride : stride) * step_size;
    left = has_column ? min(steps - first, walk.span) : 0;
  }

  // Of the next kLoads steps, whose loads are in flight together.
  bool has(int step) const { return step * stride < left; }
  long long at(int step) const { return offset + step * jump; }

  void advance() {
    offset += kLoads * jump;
    left -= kLoads * stride;
  }

  template <class Scalar>
  void read(const Scalar* tensor, Pack<Scalar, kPack> (&packs)[kLoads]) const {
    UNROLL for (int step = 0; step < kLoads; ++step) packs[step] = load<kPack>(tensor + at(step), has(step));
  }

  Coefficient look_up(const float* table, const Walk& walk) const {
    Coefficient found = {};
    if (!has_column) return found;
    const unsigned spread = walk.spread, period = walk.period;
    table += sample * period;
    if constexpr (kHasOwnEntries) {
      const auto pack = load<kWidth>(table + column);
      UNROLL for (int i = 0; i < kWidth; ++i) found.values[i] = pack[i];
    } else {
      unsigned entry = column / spread % period, within = column % spread;
      UNROLL for (float& value : found.values) {
        value = table[entry];
        if (++within == spread) within = 0, entry = entry + 1 == period ? 0 : entry + 1;
      }
    }
    return found;
  }
};

struct Table { const float *mean, *scale, *shift; };

// Forward and backward share this, so that both find the same side of a ReLU.
struct Affine {
  Coefficient mean, scale, shift;

  template <class AnyWalker>
  Affine(const AnyWalker& walker, const Table& table, const Walk& walk)
      : mean(walker.look_up(table.mean, walk)),
        scale(walker.look_up(table.scale, walk)),
        shift(walker.look_up(table.shift, walk)) {}

  float operator()(float x, int i) const { return fma(x - mean[i], scale[i], shift[i]); }
};
