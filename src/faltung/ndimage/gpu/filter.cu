// One pass of a filter. A thread loads each line of its window into registers once, and adds it to
// every row of its tile that the filter reaches from there.
//
// A block in the interior can load straight from the source, through L1. One that meets a border
// stages its window in shared memory first, so neither has a test in its arithmetic.
#include "results.cuh"

using Line = Real[kTileCols];

// The taps that are unrolled at once, from `plane`, `row` and `col` of the filter.
struct Patch { int plane, row, col; };

// The last patch along an axis may overhang the filter. Zeros there would spread NaNs.
template <class Extent>
bool is_tap(int first, int tap) {
  return tap <= (Extent::taps - 1) % Extent::patch || first + tap < Extent::taps;
}

inline Real load_tap(const Real* tap) { return kTapsByValue ? *tap : load_read_only(tap); }

inline void add_line(Real (&sums)[Cols::tile], const Line& line, const Real* taps, Patch patch) {
  UNROLL for (int tap = 0; tap < Cols::patch; ++tap) {
    if (!is_tap<Cols>(patch.col, tap)) continue;
    const Real weight = load_tap(taps + patch.col + tap);
    UNROLL for (int col = 0; col < Cols::tile; ++col)
      sums[col] += weight * line[kSkew + col + tap * kChannels];
  }
}

inline void add_dense(Sums& sums, const Line& line, int line_plane, int line_row, const Real* taps,
                      Patch patch) {
  UNROLL for (int plane = 0; plane < Planes::tile; ++plane) {
    UNROLL for (int row = 0; row < Rows::tile; ++row) {
      const int deep = line_plane - plane, down = line_row - row;
      if (deep < 0 || deep >= Planes::patch || down < 0 || down >= Rows::patch) continue;
      if (!is_tap<Planes>(patch.plane, deep) || !is_tap<Rows>(patch.row, down)) continue;
      const int filter_row = (patch.plane + deep) * Rows::taps + patch.row + down;
      add_line(sums[plane][row], line, taps + filter_row * Cols::taps, patch);
    }
  }
}

// A separable filter is a single patch.
inline void add_separable(Sums& sums, const Line& line, int line_row, const Real* taps, Patch patch) {
  Real across[Cols::tile] = {};
  add_line(across, line, taps + Rows::taps, patch);
  UNROLL for (int row = 0; row < Rows::tile; ++row) {
    const int down = line_row - row;
    if (down < 0 || down >= Rows::taps) continue;
    UNROLL for (int col = 0; col < Cols::tile; ++col)
      sums[0][row][col] += load_tap(taps + down) * across[col];
  }
}

// `corner` is where this thread's window starts, in shared memory or in the source.
template <Loads loads>
void add_patch(Sums& sums, const Real* corner, Index plane_stride, Index row_stride,
               const Real* taps, Patch patch) {
  using Columns = Pack<Real, Cols::tile>;
  UNROLL for (int plane = 0; plane < kTilePlanes; ++plane) {
    UNROLL for (int row = 0; row < kTileRows; ++row) {
      const Real* start = corner + plane * plane_stride + row * row_stride;
      Line line;
      UNROLL for (int col = 0; col < kTileCols; col += Cols::tile) {
        const auto* address = reinterpret_cast<const Columns*>(start + col);
        const Columns pack = loads == Loads::read_only ? load_read_only(address) : *address;
        UNROLL for (int i = 0; i < Cols::tile; ++i) line[col + i] = pack[i];
      }
      if constexpr (kIsSeparable) add_separable(sums, line, row, taps, patch);
      else add_dense(sums, line, plane, row, taps, patch);
    }
  }
}

inline bool is_inside(Point corner, const Job& job) {
  return corner.plane >= 0 && corner.plane + kTilePlanes <= job.planes.size &&
         corner.row >= 0 && corner.row + kWindowRows <= job.rows.size &&
         corner.col >= 0 && corner.col + kWindowCols <= job.cols.size * kChannels;
}

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    filter(const Pointers pointers, const __grid_constant__ Job job,
           const __grid_constant__ Values values) {
  __shared__ Window window;
  const unsigned line = blockIdx.x / (unsigned)job.blocks.col;
  const unsigned sheet = line / (unsigned)job.blocks.row;
  const unsigned sample = sheet / (unsigned)job.blocks.plane;
  const Point block = {Index(sheet - sample * (unsigned)job.blocks.plane) * Planes::tile,
                       Index(line - sheet * (unsigned)job.blocks.row) * kBlockRows,
                       Index(blockIdx.x - line * (unsigned)job.blocks.col) * kBlockCols};
  const Source* source = pointers.source + sample * job.samples.source_stride;
  const Real* taps = kTapsByValue ? values.taps : pointers.taps;

  Sums sums = {};
  Patch patch;
  ROLLED for (patch.plane = 0; patch.plane < Planes::taps; patch.plane += Planes::patch)
  ROLLED for (patch.row = 0; patch.row < Rows::taps; patch.row += Rows::patch)
  ROLLED for (patch.col = 0; patch.col < Cols::taps; patch.col += Cols::patch) {
    const Point corner = {block.plane + patch.plane - job.planes.anchor,
                          block.row + patch.row - job.rows.anchor,
                          block.col + (patch.col - job.cols.anchor) * kChannels - kSkew};
    if (kLoads != Loads::staged && is_inside(corner, job)) {
      const Index plane_stride = job.planes.source_stride, row_stride = job.rows.source_stride;
      const Real* start = reinterpret_cast<const Real*>(source) + corner.plane * plane_stride +
                          (corner.row + tile_row()) * row_stride + corner.col + tile_col();
      add_patch<kLoads>(sums, start, plane_stride, row_stride, taps, patch);
    } else {
      window.stage(source, job, corner, values.cval);
      const Real* start = &window.lines[tile_row()][tile_col()];
      add_patch<Loads::staged>(sums, start, kWindowRows * kWindowCols, kWindowCols, taps, patch);
    }
  }

  finish(sums, values);
  Target* corner = pointers.target + sample * job.samples.target_stride +
                   block.plane * job.planes.target_stride + block.row * job.rows.target_stride +
                   block.col;
  const Point room = {job.planes.length - block.plane, job.rows.length - block.row,
                      job.cols.length * kChannels - block.col};
  if constexpr (kTargetPack == Cols::tile) store_tile(sums, corner, job, room);
  else trade_and_store(sums, corner, job, room, window);
}
