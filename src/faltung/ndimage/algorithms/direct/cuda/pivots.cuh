// The pivots of a thread's tile, which ../pivots.py explains. Without samples there are none.
#pragma once

#include "params.cuh"

template <class Method>
class Pivots {
  using Group = typename Method::group;
  static constexpr int kPlanes = Planes::tile / Group::planes;
  static constexpr int kRows = Rows::tile / Group::rows;
  static constexpr int kCols = Cols::tile / Group::cols;
  Real values[kPlanes][kRows][kCols];

  Real of(Tap output) const {
    return values[output.plane / Group::planes][output.row / Group::rows][output.col / Group::cols];
  }

 public:
  static constexpr int kGroupRows = Method::samples ? Group::rows : Rows::tile;

  // `read(plane, row, col)` gives an element, counted from the corner of the tile's window.
  template <class Read>
  void load(const Header& header, Read read) {
    UNROLL for (int group = 0; group < kPlanes * kRows * kCols && Method::samples; ++group) {
      const Tap place = {group / kCols / kRows, group / kCols % kRows, group % kCols};
      Real least, most;
      UNROLL for (int i = 0; i < Method::samples; ++i) {
        const unsigned tap = header.samples[i];
        const Real sample = read(place.plane * Group::planes + tap / Cols::taps / Rows::taps,
                                 place.row * Group::rows + tap / Cols::taps % Rows::taps,
                                 place.col * Group::cols + tap % Cols::taps * kChannels + kSkew);
        least = i ? fmin(least, sample) : sample;
        most = i ? fmax(most, sample) : sample;
      }
      const Real minmod = Method::samples > 1 ? fmin(fmax(least, Real(0)), most) : least;
      values[place.plane][place.row][place.col] = is_finite(minmod) ? minmod : 0;
    }
  }

  // Half the difference. The compiler computes it once for all the outputs of a group.
  Real difference(Real value, Tap output) const {
    return Method::samples ? fma(value, Real(0.5), Real(-0.5) * of(output)) : value;
  }

  static void add_product(Real& sum, Real weight, Real value) {
    if (!Method::skips_zeros || weight != 0) sum += weight * value;
  }

  // Turns sums of differences into results.
  void restore(Sums& sums, const Header& header) const {
    UNROLL for (int plane = 0; plane < Planes::tile && Method::samples; ++plane) {
      UNROLL for (int row = 0; row < Rows::tile; ++row) {
        UNROLL for (int col = 0; col < Cols::tile; ++col) {
          Real& sum = sums[plane][row][col];
          sum = fma(header.scale, sum, header.gain * of({plane, row, col}));
        }
      }
    }
  }
};
