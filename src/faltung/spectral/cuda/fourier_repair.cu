// Direct sums in float64 for the results that the last pass doubted, and left as NaN. A warp makes each.
// Constants: Source, Weight, Target, kThreads, kSumsSamples and kSkipsZeros.
#include "tiles.cuh"

struct Pointers {
  const Source* source;
  const Weight* weights;
  Target* target;
  const unsigned long long* doubts;
};

struct Params {
  Array source, weights, target;
  Index samples, channels, results, threads;
};

struct Values { double cval; };

struct Place {
  Index sample, channel, plane, row, col;

  Index offset(const Array& array) const {
    return sample * array.sample_stride + channel * array.channel_stride + plane * array.planes.stride +
           row * array.rows.stride + col * array.cols.stride;
  }
};

inline Place place_of(Index number, const Params& params) {
  const auto next = [&](Index size) {
    const Index index = number % size;
    number /= size;
    return index;
  };
  const Index col = next(params.target.cols.size), row = next(params.target.rows.size);
  const Index plane = next(params.target.planes.size), channel = next(params.channels);
  return {number, channel, plane, row, col};
}

// This lane's share of one sample's products.
inline double share(const Pointers& pointers, const Params& params, const Place& result, double cval) {
  const Array &source = params.source, &weights = params.weights;
  const unsigned rows = weights.rows.size, cols = weights.cols.size, taps = weights.planes.size * rows * cols;
  double sum = 0;
  for (unsigned number = threadIdx.x % kWarpSize; number < taps; number += kWarpSize) {
    const Place tap = {result.sample, result.channel, number / cols / rows, number / cols % rows, number % cols};
    const auto at = [](const Side& side, Index position) { return shown(side.start + position, side.size, side.border); };
    const Place read = {result.sample, result.channel, at(source.planes, result.plane + tap.plane),
                        at(source.rows, result.row + tap.row), at(source.cols, result.col + tap.col)};
    const bool has_data = read.plane >= 0 && read.row >= 0 && read.col >= 0;
    const double weight = load<1>(pointers.weights + tap.offset(weights))[0];
    const double value = has_data ? load<1>(pointers.source + read.offset(source))[0] : cval;
    if (weight != 0 || !kSkipsZeros) sum += weight * value;
  }
  return sum;
}

extern "C" __global__ void __launch_bounds__(kThreads)
fourier_repair(const __grid_constant__ Pointers pointers, const __grid_constant__ Params params, const Values values) {
  if (*pointers.doubts == 0) return;
  const int lane = threadIdx.x % kWarpSize;
  for (Index first = blockIdx.x * kThreads + threadIdx.x - lane; first < params.results; first += params.threads) {
    Target* own = pointers.target + place_of(first + lane, params).offset(params.target);
    const float result = load<1>(own, first + lane < params.results)[0];
    for (unsigned doubted = __ballot_sync(~0u, result != result); doubted; doubted &= doubted - 1) {
      const int owner = __ffs(doubted) - 1;
      Place place = place_of(first + owner, params);
      double sum = 0;
      for (const Index end = kSumsSamples ? params.samples : place.sample + 1; place.sample < end; ++place.sample)
        sum += share(pointers, params, place, values.cval);
      UNROLL for (int step = kWarpSize / 2; step > 0; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
      if (lane == owner) store<1>(own, &sum);
    }
  }
}
