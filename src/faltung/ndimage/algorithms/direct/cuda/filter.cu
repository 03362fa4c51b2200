// One pass of a filter, with a tile of targets in each thread's registers.
//
// A block in the interior can load straight from the source, through L1. One that meets a border
// stages its window in shared memory first, so neither has a test in its arithmetic.
#include "plain_sums.cuh"
#include "results.cuh"
#include "sums.cuh"

inline bool is_inside(Point corner, const Params& params) {
  return corner.plane >= 0 && corner.plane + kWindowPlanes <= params.planes.size &&
         corner.row >= 0 && corner.row + kWindowRows <= params.rows.size &&
         corner.col >= 0 && corner.col + kWindowCols <= params.cols.size * kChannels;
}

// `origin` is where the window of the block's first tap starts in the source.
template <class Method, class Size, Loads loads>
void sum_tile(Sums& sums, Window& window, const Source* source, const Params& params, Point origin,
              const Header& header, const Real* taps, Real cval) {
  Pivots<Method> pivots;
  if constexpr (!kIsOneWindow) {
    pivots.load(header, [&](int plane, int row, int col) {
      const Point point = {origin.plane + plane, origin.row + tile_row() + row,
                           origin.col + tile_col() + col};
      return read_padded(source, params, point, cval);
    });
  }
  Tap first;
  const auto add = [&](auto view) {
    if constexpr (kIsOneWindow)
      pivots.load(header, [&](int plane, int row, int col) { return view.from(plane, row).corner[col]; });
    add_window<Size>(sums, pivots, view, taps, first);
  };
  ROLLED for (first.plane = 0; first.plane < Planes::taps; first.plane += Planes::reach)
  ROLLED for (first.row = 0; first.row < Rows::taps; first.row += Rows::reach)
  ROLLED for (first.col = 0; first.col < Cols::taps; first.col += Cols::reach) {
    const Point corner = {origin.plane + first.plane, origin.row + first.row,
                          origin.col + first.col * kChannels};
    if (loads != Loads::staged && is_inside(corner, params)) {
      const Index plane_stride = params.source.plane, row_stride = params.source.row;
      const Real* start = reinterpret_cast<const Real*>(source) + corner.plane * plane_stride +
                          (corner.row + tile_row()) * row_stride + corner.col + tile_col();
      add(View<loads>{start, plane_stride, row_stride});
    } else {
      window.stage(source, params, corner, cval);
      const Real* start = &window.lines[tile_row()][tile_col()];
      add(View<Loads::staged>{start, kWindowRows * kWindowCols, kWindowCols});
    }
  }
  pivots.restore(sums, header);
}

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    filter(const Pointers pointers, const __grid_constant__ Params params,
           const __grid_constant__ Values values) {
  __shared__ Window window;
  const unsigned line = blockIdx.x / (unsigned)params.blocks.cols;
  const unsigned sheet = line / (unsigned)params.blocks.rows;
  const unsigned sample = sheet / (unsigned)params.blocks.planes;
  const Point block = {Index(sheet - sample * (unsigned)params.blocks.planes) * Planes::tile,
                       Index(line - sheet * (unsigned)params.blocks.rows) * kBlockRows,
                       Index(blockIdx.x - line * (unsigned)params.blocks.cols) * kBlockCols};
  const Point origin = {block.plane - params.planes.padding, block.row - params.rows.padding,
                        block.col - params.cols.padding * kChannels - kSkew};
  const Source* source = pointers.source + sample * params.source.sample;
  const Header header = kTapsByValue ? values.header : *pointers.header;
  const Real* taps = kTapsByValue ? values.taps : reinterpret_cast<const Real*>(pointers.header + 1);

  if (!kTapsByValue && header.method == kPlain) {
    Target* target = pointers.target + sample * params.target.sample;
    return filter_plainly(source, target, params, values, block, header, reinterpret_cast<const double*>(taps));
  }

  Sums sums = {};
  if (!kHasTwoMethods || header.method == kUsual) {
    using Size = Patch<Planes::patch, Rows::patch, Cols::patch>;
    sum_tile<Usual, Size, kLoads>(sums, window, source, params, origin, header, taps, values.cval);
  } else {
    using Size = Patch<1, 1, Cols::patch>;  // More would triple the time to compile.
    sum_tile<General, Size, Loads::staged>(sums, window, source, params, origin, header, taps, values.cval);
  }

  // Read afresh, the divisor holds no register during the sums.
  finish(sums, values, kTapsByValue ? values.header.divisor : pointers.header->divisor);
  Target* corner = pointers.target + sample * params.target.sample +
                   block.plane * params.target.plane + block.row * params.target.row +
                   block.col;
  const Point room = {params.planes.length - block.plane, params.rows.length - block.row,
                      params.cols.length * kChannels - block.col};
  if constexpr (kTargetPack == Cols::tile) store_tile(sums, corner, params, room);
  else trade_and_store(sums, corner, params, room, window);
}
