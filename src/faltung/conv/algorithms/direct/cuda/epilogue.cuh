// From a warpgroup's sums for one plane to the target, and to its statistics.
//
// A product has 64 pixels, as one row or as 8 by 8, and a thread holds two of them. A tile's
// products lie side by side, or take turns along a row, each kInterleaving columns after the last:
//
//     side by side     0 0 0 0 ... 1 1 1 1 ...
//     interleaved      0 1 0 1 0 1 0 1 ...
//
// Interleaved products can share their windows (direct_fprop.cu). And where the target is channels
// first, they give a thread kAdjacent neighbours to store together, which are a spot.
//
// The filters are in such an order that a thread's columns are runs of kRun adjacent channels.
#pragma once

#include <wgmma.cuh>

#include "moments.cuh"
#include "stages.cuh"
#include "walk.cuh"

struct Target {
  Map map;
  StageMaps epilogue;
  Map slope_input;
  StageMaps slope;
  Grid grid;
  // [channel][share + sample][warp]. Along the walk neither number falls, so no two pairs that
  // occur have the same sum.
  Moments* of_channels;
  long long places;  // for each channel
  float *first_of_pixels, *second_of_pixels;  // [slice][sample][pixel]
  long long samples, pixels;
};

constexpr int kProductCols = 64 / kRows, kProducts = kCols / kProductCols;
constexpr int kSumsOfPlane = kOutputs / 2;  // that a thread holds of each product

// The column of a product's pixel `index` in a row, counted from the tile's corner.
constexpr int col_of(int product, int index) {
  return kInterleaving ? index * kProducts + product * kInterleaving
                       : product * kProductCols + index;
}

struct EpilogueTables {
  Table<EpilogueStage, kOutputs> epilogue;
  Table<SlopeStage, kOutputs> slope;

  void load(const Target& target, int sample, int slice) {
    for (int i = threadIdx.x % kWarpgroupSize; i < kOutputs; i += kWarpgroupSize) {
      const int channel = slice * kOutputs + i;
      epilogue.load(i, target.epilogue, sample, channel, channel < kTargetChannels);
      slope.load(i, target.slope, sample, channel, channel < kTargetChannels);
    }
  }
};

struct Epilogue {
  static constexpr int kRuns = kOutputs / (4 * kRun);
  static constexpr int kSpots = 2 * kProducts / kAdjacent;  // of kAdjacent pixels each

  struct Inputs {
    Terms<EpilogueStage, kAdjacent, kRun> epilogue;
    Fragment<SlopeInput, kAdjacent, kRun> slope_input;
    Terms<SlopeStage, kAdjacent, kRun> slope;
  };

  const int slice;
  int pixels[kSpots];  // within a plane
  int sample, plane;
  Inputs inputs[kRuns][kSpots];
  float count = 0;  // of the pixels in `of_channels`
  Sums of_channels[kRuns][kRun] = {};

  explicit Epilogue(int slice) : slice(slice) {}

  // The first channel of one of this thread's runs, within the slice.
  static int first_of(int run) { return (4 * run + threadIdx.x % 4) * kRun; }

  Place place(int run, int spot) const {
    const int channel = slice * kOutputs + first_of(run);
    return {sample, channel, plane, pixels[spot], room_after<kTargetChannels, kOutputs>(channel)};
  }

  void locate(const Grid& grid, Corner corner) {
    UNROLL for (int spot = 0; spot < kSpots; ++spot) {
      const unsigned index = threadIdx.x / 32 % 4 * 16 + spot % 2 * 8 + threadIdx.x % 32 / 4;
      const int col = col_of(spot / 2 * kAdjacent, index % kProductCols);
      pixels[spot] = joined(along(grid.rows, corner.row + index / kProductCols),
                            along(grid.cols, corner.col + col));
    }
  }

  // Starts the loads that `finish` will need.
  void fetch(const Target& target, Corner corner, bool is_wanted) {
    sample = corner.sample;
    plane = is_wanted ? along(target.grid.planes, corner.plane) : kOutside;
    UNROLL for (int run = 0; run < kRuns; ++run) {
      UNROLL for (int spot = 0; spot < kSpots; ++spot) {
        inputs[run][spot].epilogue.load(target.epilogue, place(run, spot));
        inputs[run][spot].slope_input.load(target.slope_input, place(run, spot));
        inputs[run][spot].slope.load(target.slope, place(run, spot));
      }
    }
  }

  // Stores the plane whose sums come first in each product.
  template <int size>
  void finish(const Target& target, const EpilogueTables& tables,
              const float (&sums)[kProducts][size]) {
    Sums of_pixels[kSpots][kAdjacent] = {};
    UNROLL for (int run = 0; run < kRuns; ++run) {
      const auto epilogue = tables.epilogue.part<kRun>(first_of(run));
      const auto slope = tables.slope.part<kRun>(first_of(run));
      UNROLL for (int spot = 0; spot < kSpots; ++spot) {
        const Inputs& given = inputs[run][spot];
        float values[kAdjacent][kRun];
        UNROLL for (int i = 0; i < kAdjacent * kRun; ++i) {
          const int p = i / kRun, c = i % kRun, col = run * kRun + c;
          const float sum = sums[spot / 2 * kAdjacent + p][col / 2 * 4 + spot % 2 * 2 + col % 2];
          values[p][c] = given.epilogue.apply(epilogue, sum, p, c);
          if (kHasSlope) values[p][c] *= given.slope.apply(slope, given.slope_input(p, c), p, c);
        }
        const auto result = Fragment<TargetAccess, kAdjacent, kRun>::of(values);
        result.store(target.map, place(run, spot));
        if (pixels[spot] < 0) continue;

        // The statistics are those of the values as they are stored.
        UNROLL for (int i = 0; i < kAdjacent * kRun; ++i) {
          const int p = i / kRun, c = i % kRun;
          const float centred =
              kHasSlope ? given.slope.centred(slope, given.slope_input(p, c), p, c) : 0.f;
          if (kGathersChannels) {
            // If any of a thread's pixels is inside the target, its first one is.
            if (spot == 0 && p == 0 && count == 0) of_channels[run][c].pivot = result(p, c);
            of_channels[run][c].add(result(p, c), centred);
          }
          if (kGathersPixels && c < place(run, spot).room) {
            if (run == 0 && c == 0) of_pixels[spot][p].pivot = result(p, c);
            of_pixels[spot][p].add(given.slope.scaled(slope, result(p, c), p, c), centred);
          }
        }
      }
    }
    UNROLL for (int spot = 0; spot < kSpots; ++spot) {
      if (kGathersChannels && pixels[spot] >= 0) count += kAdjacent;
      if (kGathersPixels) write_pixels(target, spot, of_pixels[spot]);
    }
  }

  // Four neighbouring lanes have the slice's channels of a pixel.
  void write_pixels(const Target& target, int spot, const Sums (&sums)[kAdjacent]) const {
    int channels = 0;
    UNROLL for (int run = 0; run < kRuns; ++run)
      channels += min(max(place(run, spot).room, 0), int(kRun));
    const long long first =
        (slice * target.samples + sample) * target.pixels + plane + pixels[spot];
    UNROLL for (int p = 0; p < kAdjacent; ++p) {
      Moments moments = sums[p].of(channels);
      moments.merge_lanes<1, 2>();
      if (pixels[spot] >= 0 && threadIdx.x % 4 == 0) {
        target.first_of_pixels[first + p] = moments.first;
        target.second_of_pixels[first + p] = moments.second;
      }
    }
  }

  // Comes after a share's last tile of each sample.
  void write_channels(const Target& target, int share) {
    UNROLL for (int i = 0; i < kRuns * kRun; ++i) {
      Moments moments = of_channels[i / kRun][i % kRun].of(count);
      of_channels[i / kRun][i % kRun] = {};
      moments.merge_lanes<4, 16>();
      const int channel = slice * kOutputs + first_of(i / kRun) + i % kRun;
      if (threadIdx.x % 32 >= 4 || channel >= kTargetChannels) continue;
      const long long first = channel * target.places + 4 * (share + sample);
      target.of_channels[first + threadIdx.x / 32 % 4] = moments;
    }
    count = 0;
  }
};
