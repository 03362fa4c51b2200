// Sums in float64, one output at a time, for the extreme weights of ../pivots.py. They are rare, so
// this code is slow, but short, and holds few registers.
#pragma once

#include "window.cuh"

inline double plain_sum(const Source* source, const Params& params, Point output, const double* weights, Real cval) {
  double sum = 0;
  ROLLED for (int tap = 0; tap < Planes::taps * Rows::taps * Cols::taps; ++tap) {
    const Point point = {output.plane + tap / Cols::taps / Rows::taps - params.planes.padding,
                         output.row + tap / Cols::taps % Rows::taps - params.rows.padding,
                         output.col + (tap % Cols::taps - params.cols.padding) * kChannels};
    if (weights[tap] != 0) sum += weights[tap] * read_padded(source, params, point, cval);
  }
  return sum;
}

// `block` is the place of the block's first output in its sample.
inline void filter_plainly(const Source* source, Target* target, const Params& params, const Values& values,
                           Point block, const Header& header, const double* weights) {
  ROLLED for (int i = threadIdx.x; i < Planes::tile * kBlockRows * kBlockCols; i += kThreads) {
    const Point output = {block.plane + i / kBlockCols / kBlockRows, block.row + i / kBlockCols % kBlockRows,
                          block.col + i % kBlockCols};
    if (output.plane >= params.planes.length || output.row >= params.rows.length ||
        output.col >= params.cols.length * kChannels)
      continue;
    Real sum = plain_sum(source, params, output, weights, values.cval) / header.divisor;
    if constexpr (kIsInteger<Target>) sum = as_level<Target, kRounding == Rounding::nearest>(sum, values);
    store<1>(target + output.plane * params.target.plane + output.row * params.target.row + output.col, &sum);
  }
}
