// Staging a block's window in shared memory: converted, aligned, and with its borders filled in.
#pragma once

#include <borders.cuh>

#include "params.cuh"

constexpr Index kBlank = -1;  // in place of a position or an offset: it shows cval

// The element that a position shows.
inline Index resolve(Index position, const Axis& axis) {
  if (0 <= position && position < axis.size) return position;
  return axis.border == Border::constant ? kBlank : resolve_far(position, axis.size, axis.border);
}

// An element of the padded source, past any window.
inline Real read_padded(const Source* source, const Params& params, Point point, Real cval) {
  const int channel = (point.col % kChannels + kChannels) % kChannels;
  const Index plane = resolve(point.plane, params.planes), row = resolve(point.row, params.rows);
  const Index pixel = resolve((point.col - channel) / kChannels, params.cols);
  if (plane == kBlank || row == kBlank || pixel == kBlank) return cval;
  source += plane * params.source.plane + row * params.source.row;
  return load<1>(source + pixel * kChannels + channel)[0];
}

struct Window {
  alignas(16) Real lines[kWindowLines][kWindowCols];
  Index offsets[kWindowLines];  // of each line's row in the source

  // Every thread of the block calls this. `corner` is where the window starts in the source.
  void stage(const Source* source, const Params& params, Point corner, Real cval) {
    ROLLED for (int line = threadIdx.x; line < kWindowLines; line += kThreads) {
      const Index plane = resolve(corner.plane + line / kWindowRows, params.planes);
      const Index row = resolve(corner.row + line % kWindowRows, params.rows);
      const Index offset = plane * params.source.plane + row * params.source.row;
      offsets[line] = plane == kBlank || row == kBlank ? kBlank : offset;
    }
    __syncthreads();  // This also waits for the readers of the previous window.
    const int first = clamp(-corner.col), end = clamp(params.cols.size * kChannels - corner.col);
    const int col = lane() * kSourcePack;
    copy_columns<kSourcePack, kWindowCols>(source + corner.col + col, col, first, end);
    stage_margins(source, params.cols, corner.col, first, end, cval);
    if (params.planes.border == Border::constant || params.rows.border == Border::constant)
      stage_blank_lines(cval);
    wait_for_async_copies();
    __syncthreads();
  }

 private:
  static constexpr int kWarps = kThreads / kWarpSize;
  static constexpr int kLoadsInFlight = 24;  // from one thread
  static int warp() { return threadIdx.x / kWarpSize; }
  static int lane() { return threadIdx.x % kWarpSize; }
  static int clamp(Index col) { return col < 0 ? 0 : col > kWindowCols ? kWindowCols : col; }

  // In each of this warp's lines, copies the pack at `col`, and those a warp's width apart from it
  // over a stretch of `width`, but only between `first` and `end`. `column` is col's source.
  template <int size, int width>
  void copy_columns(const Source* column, int col, int first, int end) {
    constexpr int gap = kWarpSize * size, packs = (width + gap - 1) / gap;
    constexpr int rounds = (kWindowLines + kWarps - 1) / kWarps;
    constexpr int batches = (rounds * packs + kLoadsInFlight - 1) / kLoadsInFlight;
    constexpr int batch = (rounds + batches - 1) / batches;
    ROLLED for (int top = warp(); top < kWindowLines; top += batch * kWarps) {
      const auto for_each = [&](auto visit) {
        UNROLL for (int i = 0; i < batch; ++i) {
          const int line = top + i * kWarps;
          const Index offset = line < kWindowLines ? offsets[line] : kBlank;
          const Source* row = settled(column + offset);
          UNROLL for (int j = 0; j < packs; ++j) {
            if (offset != kBlank && first <= col + j * gap && col + j * gap < end)
              visit(i * packs + j, row + j * gap, &lines[line][col + j * gap]);
          }
        }
      };
      if constexpr (kIsSame<Source, Real>) {
        for_each([](int, auto from, auto to) { copy_async<size * sizeof(Real)>(to, from, true); });
      } else {
        Pack<Source, size> held[batch * packs];
        for_each([&](int i, auto from, auto) { held[i] = load<size>(from); });
        for_each([&](int i, auto, auto to) {
          Real values[size];
          UNROLL for (int k = 0; k < size; ++k) values[k] = held[i][k];
          store<size>(to, values);
        });
      }
    }
  }

  // A lane takes a column, so it resolves that once for all its lines.
  void stage_margins(const Source* source, const Axis& cols, Index left, int first, int end,
                     Real cval) {
    ROLLED for (int i = lane(); i < kWindowCols - (end - first); i += kWarpSize) {
      const int col = i < first ? i : i + (end - first);
      const int channel = ((left + col) % kChannels + kChannels) % kChannels;
      const Index pixel = resolve((left + col - channel) / kChannels, cols);
      if (pixel != kBlank) {
        copy_columns<1, 1>(source + pixel * kChannels + channel, col, col, col + 1);
      } else {
        ROLLED for (int line = warp(); line < kWindowLines; line += kWarps)
          if (offsets[line] != kBlank) lines[line][col] = cval;
      }
    }
  }

  void stage_blank_lines(Real cval) {
    ROLLED for (int line = warp(); line < kWindowLines; line += kWarps) {
      if (offsets[line] != kBlank) continue;
      ROLLED for (int col = lane(); col < kWindowCols; col += kWarpSize) lines[line][col] = cval;
    }
  }
};
