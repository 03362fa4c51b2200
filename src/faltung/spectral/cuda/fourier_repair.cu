// Direct sums in float64 for the results that the last pass rejected, and left as NaN.
// Constants: Source, Weight, Target, kSumsSamples and kSkipsZeros.
//
// A block is one warp. It takes a run of neighbouring results in a row, one for each thread, and
// goes through each row of the filter in segments, which it stages in shared memory:
//
//     values    0 1 2 3 4 5 6 . . .
//     thread 0  a b c d e               the segment's weights
//     thread 1    a b c d e
#include "tiles.cuh"

constexpr int kSegmentTaps = 256;

struct Pointers {
  const Source* source;
  const Weight* weights;
  Target* target;
  const unsigned long long* rejections;
};

struct Params {
  Array source, weights, target;
  Index samples, channels, runs_of_row, runs, blocks;
};

struct Values { double cval; };

struct Place {
  Index sample, channel;
  int plane, row, col;

  Index offset(const Array& array) const {
    return sample * array.sample_stride + channel * array.channel_stride + plane * array.planes.stride +
           row * array.rows.stride + col * array.cols.stride;
  }
};

inline Place first_of_run(Index run, const Params& params) {
  const Index rows = params.target.rows.size, planes = params.target.planes.size;
  const Index row = run / params.runs_of_row, plane = row / rows, channel = plane / planes;
  return {channel / params.channels, channel % params.channels, int(plane % planes), int(row % rows),
          int(run % params.runs_of_row * kWarpSize)};
}

// The value at a place of the padded source.
inline double read_padded(const Source* source, const Array& array, Place place, double cval) {
  const auto in_source = [](int position, const Side& side) { return shown(side.start + position, side.size, side.border); };
  place.plane = in_source(place.plane, array.planes);
  place.row = in_source(place.row, array.rows);
  place.col = in_source(place.col, array.cols);
  const bool has_data = place.plane >= 0 && place.row >= 0 && place.col >= 0;
  return has_data ? load<1>(source + place.offset(array))[0] : cval;
}

struct Segment {
  double values[kSegmentTaps + kWarpSize], weights[kSegmentTaps];

  // For the run that starts at `first`, and so many `taps` from `tap` on. False if all products
  // are zero, as over padding or an empty background.
  bool stage(const Pointers& pointers, const Params& params, double cval, Place first, Place tap, int taps) {
    const int results = min(int(params.target.cols.size) - first.col, kWarpSize);
    bool has_products = false;
    for (int i = threadIdx.x; i < taps + results - 1; i += kWarpSize) {
      const Place place = {tap.sample, tap.channel, first.plane + tap.plane, first.row + tap.row, first.col + tap.col + i};
      values[i] = read_padded(pointers.source, params.source, place, cval);
      has_products |= values[i] != 0;
    }
    const Weight* given = pointers.weights + tap.offset(params.weights);
    for (int i = threadIdx.x; i < taps; i += kWarpSize) {
      weights[i] = load<1>(given + i * params.weights.cols.stride)[0];
      has_products |= !is_finite(weights[i]);
    }
    return __syncthreads_or(has_products);
  }

  double add_products(double sum, int taps) const {
    for (int i = 0; i < taps; ++i)
      if (!kSkipsZeros || weights[i] != 0) sum += weights[i] * values[threadIdx.x + i];
    return sum;
  }
};

// This thread's result, if it `is_wanted`. All threads of the block must call it.
inline double sum_window(const Pointers& pointers, const Params& params, double cval, Place first, bool is_wanted) {
  __shared__ Segment segment;
  const Array& filter = params.weights;
  const Index last_sample = kSumsSamples ? params.samples - 1 : first.sample;
  double sum = 0;
  for (Place tap = {first.sample, first.channel}; tap.sample <= last_sample; ++tap.sample) {
    for (tap.plane = 0; tap.plane < filter.planes.size; ++tap.plane) {
      for (tap.row = 0; tap.row < filter.rows.size; ++tap.row) {
        for (tap.col = 0; tap.col < filter.cols.size; tap.col += kSegmentTaps) {
          const int taps = min(int(filter.cols.size) - tap.col, kSegmentTaps);
          if (!segment.stage(pointers, params, cval, first, tap, taps)) continue;
          if (is_wanted) sum = segment.add_products(sum, taps);
          // A NaN stays one. This barrier also keeps the segment until all have read it.
          const bool may_change = is_wanted && sum == sum;
          if (!__syncthreads_or(may_change)) return sum;
        }
      }
    }
  }
  return sum;
}

extern "C" __global__ void __launch_bounds__(kWarpSize)
fourier_repair(const __grid_constant__ Pointers pointers, const __grid_constant__ Params params, const Values values) {
  if (*pointers.rejections == 0) return;
  for (Index run = blockIdx.x; run < params.runs; run += params.blocks) {
    const Place first = first_of_run(run, params);
    Target* target = pointers.target + first.offset(params.target) + threadIdx.x * params.target.cols.stride;
    const float result = load<1>(target, first.col + threadIdx.x < params.target.cols.size)[0];
    const bool is_rejected = result != result;
    if (!__syncthreads_or(is_rejected)) continue;
    const double sum = sum_window(pointers, params, values.cval, first, is_rejected);
    if (is_rejected) store<1>(target, &sum);
  }
}
