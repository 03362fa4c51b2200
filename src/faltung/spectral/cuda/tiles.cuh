// Where the tiles lie in an array and in scratch, as tiles.py gives it. Needs the enum Border.
//
// Two tiles are transformed at once, as the real and the imaginary part of a pair. In scratch a pair
// is [planes][rows][cols], and its three axes are transformed in that order. An image has one row.
// A signal is folded: its point `plane * kFold + col` lies at [plane][0][col].
#pragma once

#include <borders.cuh>

#include "fourier.cuh"

using Index = long long;

// Tile t covers `extent` positions from `start + t * step`.
struct Side {
  Index size, stride, start, step, extent, tiles;
  Border border;
};

struct Array {
  Side planes, rows, cols;
  Index sample_stride, channel_stride;
  Index tiles;  // of a channel, in all its samples
};

// The pairs that a launch works on, which lie in scratch channel by channel.
struct Part { Index first_channel, first_pair, pairs; };

// Of a pair in scratch. Only `used_rows` and `used_cols` hold anything that is needed.
struct Scratch { Index rows, cols, used_rows, used_cols; };

// The high words of the largest |x| in some tiles, and negated, of the least that is not zero.
struct Range { unsigned largest, negated_least; };

// Which pair, or channel if its pairs are summed, has which `Range`.
struct RangeStrides { Index channel, pair; };

// Of the first and the last pass, whose blocks each have some lines of one pair, along the planes.
struct Pass {
  Array array;
  Part part;
  Scratch scratch;
  RangeStrides ranges;
  Index blocks_of_pair, pairs_apart;
};

// Negative where the position shows the constant.
inline int shown(int position, int size, Border border) {
  if (border != Border::constant) return resolve_near(position, size, border);
  return position < size ? position : -1;
}

// A line of one tile. It has `extent` positions from `origin`, or else shows the constant there.
struct Line {
  Index offset;
  int origin, extent;
  bool has_data;
};

template <int lines>
struct Block {
  Line of_tile[2][lines];
  Index in_scratch[lines];  // negative for a line that does not exist
  unsigned channel, range;
};

inline Line line_of(const Array& array, unsigned channel, unsigned tile, int row, int across, int along) {
  const bool exists = tile < array.tiles && row < array.rows.extent && across < array.cols.extent;
  const auto next = [&](const Side& side) -> int {
    const unsigned number = tile % unsigned(side.tiles);
    tile /= unsigned(side.tiles);
    return side.start + number * side.step;
  };
  const int shown_col = shown(next(array.cols) + across, array.cols.size, array.cols.border);
  const int shown_row = shown(next(array.rows) + row, array.rows.size, array.rows.border);
  const int origin = next(array.planes) + along, extent = exists ? array.planes.extent - along : 0;
  const Index start = tile * array.sample_stride + channel * array.channel_stride;
  return {start + shown_row * array.rows.stride + shown_col * array.cols.stride, origin, extent, shown_row >= 0 && shown_col >= 0};
}

// This takes as many instructions as a transform, so one thread does it for each line.
template <int lines, int planes, bool is_folded>
inline const Block<lines>& locate(const Pass& pass) {
  __shared__ Block<lines> block;
  if (threadIdx.x < 2 * lines) {
    const unsigned blocks = pass.blocks_of_pair, pairs = pass.part.pairs, cols = pass.scratch.used_cols;
    const unsigned number = blockIdx.x / blocks, half = threadIdx.x / lines, own = threadIdx.x % lines;
    const unsigned channel = pass.part.first_channel + number / pairs, pair = pass.part.first_pair + number % pairs;
    const int line = blockIdx.x % blocks * lines + own, row = line / cols, col = line % cols;
    block.of_tile[half][own] = line_of(pass.array, channel, 2 * pair + half, row, is_folded ? 0 : col, is_folded ? col : 0);
    const Index first_row = number * pass.pairs_apart * planes * pass.scratch.rows;
    if (half == 0) block.in_scratch[own] = row < pass.scratch.used_rows ? (first_row + row) * pass.scratch.cols + col : -1;
    if (threadIdx.x == 0) {
      block.channel = channel;
      block.range = channel * pass.ranges.channel + pair * pass.ranges.pair;
    }
  }
  __syncthreads();
  return block;
}

inline unsigned high_word(double magnitude) { return __double_as_longlong(magnitude) >> 32 & 0x7fffffff; }
inline double from_high_word(unsigned word) { return __longlong_as_double(Index(word) << 32); }
