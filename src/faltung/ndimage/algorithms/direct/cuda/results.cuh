// Turning a tile's sums into the target's type, and storing them.
#pragma once

#include "window.cuh"

// An integer's value is left to `store`, which truncates it and wraps it around.
inline void finish(Sums& sums, const Values& values, Real divisor) {
  const auto for_each = [&](auto change) {
    UNROLL for (auto& sheet : sums) UNROLL for (auto& line : sheet)
      UNROLL for (Real& sum : line) sum = change(sum);
  };
  if (divisor != 1) for_each([&](Real sum) { return sum / divisor; });
  if constexpr (kIsInteger<Target>)
    for_each([&](Real sum) { return as_level<Target, kRounding == Rounding::nearest>(sum, values); });
}

// `corner` is the block's first target, and `room` says how far the target goes on from there.
inline void store_tile(const Sums& sums, Target* corner, const Params& params, Point room) {
  corner += tile_row() * params.target.row + tile_col();
  UNROLL for (int plane = 0; plane < Planes::tile; ++plane) {
    UNROLL for (int row = 0; row < Rows::tile; ++row) {
      Target* place = corner + plane * params.target.plane + row * params.target.row;
      // Unless the address is settled, NVRTC 13 splits this store into one for each element.
      if (plane < room.plane && tile_row() + row < room.row && tile_col() < room.col)
        store<Cols::tile>(settled(place), sums[plane][row]);
    }
  }
}

// Without alignment a thread stores one element at a time. The threads of a row first trade
// elements through shared memory, so that each of their stores covers one stretch of the target.
inline void trade_and_store(const Sums& sums, Target* corner, const Params& params, Point room,
                            Window& window) {
  const auto line = [&](int plane, int row) {
    return window.lines[plane * kWindowRows + tile_row() + row];
  };
  __syncthreads();
  UNROLL for (int plane = 0; plane < Planes::tile; ++plane) {
    UNROLL for (int row = 0; row < Rows::tile; ++row)
      store<Cols::tile>(line(plane, row) + tile_col(), sums[plane][row]);
  }
  __syncthreads();
  const int first = threadIdx.x % kThreadCols;
  const int cols = min(room.col, Index(kBlockCols)) - first;
  corner += tile_row() * params.target.row + first;
  UNROLL for (int plane = 0; plane < Planes::tile; ++plane) {
    UNROLL for (int row = 0; row < Rows::tile; ++row) {
      if (plane >= room.plane || tile_row() + row >= room.row) continue;
      Target* place = corner + plane * params.target.plane + row * params.target.row;
      UNROLL for (int col = 0; col < kBlockCols; col += kThreadCols)
        if (col < cols) store<1>(place + col, line(plane, row) + first + col);
    }
  }
}
