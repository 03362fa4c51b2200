// Staging a block's window in shared memory: converted, aligned, and with its borders filled in.
#pragma once

#include "job.cuh"

constexpr Index kBlank = -1;  // in place of a position or an offset: it shows cval

// The element that a position shows. As in ndimage/borders.py.
inline Index resolve(Index position, const Axis& axis) {
  if (0 <= position && position < axis.size) return position;
  if (axis.border == Border::constant) return kBlank;
  if (axis.border == Border::nearest || axis.size == 1) return position < 0 ? 0 : axis.size - 1;
  const int repeats_edge = axis.border == Border::reflect;
  const Index period = axis.border == Border::wrap ? axis.size : 2 * (axis.size - 1 + repeats_edge);
  if (position < -period || position >= period) position %= period;  // Slow, and seldom needed.
  if (position < 0) position += period;
  return position < axis.size ? position : period - repeats_edge - position;
}

struct Window {
  alignas(16) Real lines[kWindowLines][kWindowCols];
  Index offsets[kWindowLines];  // of each line's row in the source

  // Every thread of the block calls this. `corner` is where the window starts in the source.
  void stage(const Source* source, const Job& job, Point corner, Real cval) {
    ROLLED for (int line = threadIdx.x; line < kWindowLines; line += kThreads) {
      const Index plane = resolve(corner.plane + line / kWindowRows, job.planes);
      const Index row = resolve(corner.row + line % kWindowRows, job.rows);
      const Index offset = plane * job.planes.source_stride + row * job.rows.source_stride;
      offsets[line] = plane == kBlank || row == kBlank ? kBlank : offset;
    }
    __syncthreads();  // This also waits for the readers of the previous window.
    const int first = clamp(-corner.col), end = clamp(job.cols.size * kChannels - corner.col);
    stage_inside(source + corner.col, first, end, cval);
    stage_margins(source, job.cols, corner.col, first, end, cval);
    wait_for_async_copies();
    __syncthreads();
  }

 private:
  static int clamp(Index col) { return col < 0 ? 0 : col > kWindowCols ? kWindowCols : col; }

  void stage_inside(const Source* left, int first, int end, Real cval) {
    constexpr int packs = kWindowCols / kSourcePack, total = kWindowLines * packs;
    _Pragma("unroll 8") for (unsigned step = 0; step < total; step += kThreads) {
      const unsigned line = (step + threadIdx.x) / packs;
      const int col = (step + threadIdx.x) % packs * kSourcePack;
      if (line < kWindowLines && first <= col && col < end)
        put<kSourcePack>(&lines[line][col], left + offsets[line] + col, offsets[line] != kBlank, cval);
    }
  }

  // A lane takes a column, so it resolves that once. The warps share out the lines.
  void stage_margins(const Source* source, const Axis& cols, Index left, int first, int end,
                     Real cval) {
    ROLLED for (int i = threadIdx.x % kWarpSize; i < kWindowCols - (end - first); i += kWarpSize) {
      const int col = i < first ? i : i + (end - first);
      const int channel = ((left + col) % kChannels + kChannels) % kChannels;
      const Index pixel = resolve((left + col - channel) / kChannels, cols);
      const Source* column = source + pixel * kChannels + channel;
      _Pragma("unroll 4")
      for (int line = threadIdx.x / kWarpSize; line < kWindowLines; line += kThreads / kWarpSize) {
        const bool has_data = pixel != kBlank && offsets[line] != kBlank;
        put<1>(&lines[line][col], column + offsets[line], has_data, cval);
      }
    }
  }

  template <int size>
  static void put(Real* place, const Source* address, bool has_data, Real cval) {
    if constexpr (kIsSame<Source, Real>) {
      if (has_data) return copy_async<size * sizeof(Real)>(place, address, true);
    }
    const auto pack = load<size>(address, has_data);
    Real values[size];
    UNROLL for (int i = 0; i < size; ++i) values[i] = has_data ? Real(pack[i]) : cval;
    store<size>(place, values);
  }
};
