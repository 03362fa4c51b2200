// Direct sums in float64 for the results that the last pass doubted, and left as NaN. A warp makes each.
// Constants: Source, Weight, Target, kThreads, kSumsSamples and kSkipsZeros.
#include "tiles.cuh"

struct Pointers {
  const Source* source;
  const Weight* weights;
  Target* target;
  const unsigned long long* doubts;
};

// A block takes a run of kThreads results at a time, all of one sample and channel.
struct Params {
  Array source, weights, target;
  Index samples, channels, results_of_channel, runs_of_channel, runs, blocks;
};

struct Values { double cval; };

constexpr Index kMostVisits = 1 << 30;  // of a walk, which counts them in 32 bits

struct Place {
  Index sample, channel, plane, row, col;

  Index offset(const Array& array) const {
    return sample * array.sample_stride + channel * array.channel_stride + plane * array.planes.stride +
           row * array.rows.stride + col * array.cols.stride;
  }
};

inline Place place_of(Index channel, Index result, const Params& params) {
  const Index rows = params.target.rows.size, cols = params.target.cols.size, line = result / cols;
  return {channel / params.channels, channel % params.channels, line / rows, line % rows, result % cols};
}

// Calls `visit(value, weight)` for every `stride`th product from `first` on, until it returns false.
// The window is that of the result at `corner`, with `more` positions of the source along each axis.
template <class Visit>
inline void walk(const Pointers& pointers, const Params& params, double cval, Place corner, const Place& more,
                 int first, int stride, Visit visit) {
  const Array &source = params.source, &weights = params.weights;
  const unsigned rows = weights.rows.size + more.row, cols = weights.cols.size + more.col;
  const unsigned count = (weights.planes.size + more.plane) * rows * cols;
  const auto at = [](const Side& side, Index position) { return shown(side.start + position, side.size, side.border); };
  for (const Index end = kSumsSamples ? params.samples : corner.sample + 1; corner.sample < end; ++corner.sample) {
    for (unsigned number = first; number < count; number += stride) {
      const Place tap = {corner.sample, corner.channel, number / cols / rows, number / cols % rows, number % cols};
      const Place read = {corner.sample, corner.channel, at(source.planes, corner.plane + tap.plane),
                          at(source.rows, corner.row + tap.row), at(source.cols, corner.col + tap.col)};
      const bool is_tap = tap.plane < weights.planes.size && tap.row < weights.rows.size && tap.col < weights.cols.size;
      const bool has_data = read.plane >= 0 && read.row >= 0 && read.col >= 0;
      const double weight = load<1>(pointers.weights + tap.offset(weights), is_tap)[0];
      if (!visit(has_data ? load<1>(pointers.source + read.offset(source))[0] : cval, weight)) return;
    }
  }
}

// Whether all results from `first` to `last` are zero, as over a sequence's padding or an empty
// background. That takes about as long as one of their sums.
inline bool are_zeros(const Pointers& pointers, const Params& params, double cval, Place first, const Place& last) {
  Place more = {0, 0, last.plane - first.plane, last.row - first.row, last.col - first.col};
  if (more.plane > 0) first.row = 0, more.row = params.target.rows.size - 1;
  if (more.plane > 0 || more.row > 0) first.col = 0, more.col = params.target.cols.size - 1;
  const Array& taps = params.weights;
  if ((taps.planes.size + more.plane) * (taps.rows.size + more.row) > kMostVisits / (taps.cols.size + more.col)) return false;
  bool has_sum = false;
  walk(pointers, params, cval, first, more, threadIdx.x, kThreads, [&](double value, double weight) {
    has_sum = value != 0 || !is_finite(weight);
    return !has_sum;
  });
  return !__syncthreads_or(has_sum);
}

extern "C" __global__ void __launch_bounds__(kThreads)
fourier_repair(const __grid_constant__ Pointers pointers, const __grid_constant__ Params params, const Values values) {
  if (*pointers.doubts == 0) return;
  const int lane = threadIdx.x % kWarpSize;
  for (Index run = blockIdx.x; run < params.runs; run += params.blocks) {
    const Index channel = run / params.runs_of_channel, first = run % params.runs_of_channel * kThreads;
    const Index last = min(first + kThreads, params.results_of_channel) - 1, own = first + threadIdx.x;
    Target* target = pointers.target + place_of(channel, own, params).offset(params.target);
    const float result = load<1>(target, own <= last)[0];
    if (!__syncthreads_or(result != result)) continue;
    if (are_zeros(pointers, params, values.cval, place_of(channel, first, params), place_of(channel, last, params))) {
      const double zero = 0;
      if (own <= last) store<1>(target, &zero);
      continue;
    }
    for (unsigned doubted = __ballot_sync(~0u, result != result); doubted; doubted &= doubted - 1) {
      const int owner = __ffs(doubted) - 1;
      double sum = 0;
      walk(pointers, params, values.cval, place_of(channel, own - lane + owner, params), {}, lane, kWarpSize, [&](double value, double weight) {
        if (weight != 0 || !kSkipsZeros) sum += weight * value;
        return sum == sum;
      });
      UNROLL for (int step = kWarpSize / 2; step > 0; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
      if (lane == owner) store<1>(target, &sum);
    }
  }
}
