// One pass of a filter, with a tile of targets in each thread's registers.
//
// A block in the interior can load straight from the source, through L1. One that meets a border
// stages its window in shared memory first, so neither has a test in its arithmetic.
#include "results.cuh"
#include "sums.cuh"

inline bool is_inside(Point corner, const Job& job) {
  return corner.plane >= 0 && corner.plane + kWindowPlanes <= job.planes.size &&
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
  Tap first;
  ROLLED for (first.plane = 0; first.plane < Planes::taps; first.plane += Planes::reach)
  ROLLED for (first.row = 0; first.row < Rows::taps; first.row += Rows::reach)
  ROLLED for (first.col = 0; first.col < Cols::taps; first.col += Cols::reach) {
    const Point corner = {block.plane + first.plane - job.planes.anchor,
                          block.row + first.row - job.rows.anchor,
                          block.col + (first.col - job.cols.anchor) * kChannels - kSkew};
    if (kLoads != Loads::staged && is_inside(corner, job)) {
      const Index plane_stride = job.planes.source_stride, row_stride = job.rows.source_stride;
      const Real* start = reinterpret_cast<const Real*>(source) + corner.plane * plane_stride +
                          (corner.row + tile_row()) * row_stride + corner.col + tile_col();
      add_window<kLoads>(sums, {start, plane_stride, row_stride}, taps, first);
    } else {
      window.stage(source, job, corner, values.cval);
      const Real* start = &window.lines[tile_row()][tile_col()];
      add_window<Loads::staged>(sums, {start, kWindowRows * kWindowCols, kWindowCols}, taps, first);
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
