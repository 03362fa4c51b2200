// Box sums along one axis, in float64. Nothing is subtracted again, so there is no drift, and a NaN
// stays in its own windows. A block stages a tile in shared memory, and each thread sums one run of it.
// A window is then the end of one run, the totals of some whole ones, and the start of what follows:
//
//   runs      │ a b c │ d e f │ g h i │ j k l │
//   window        b c   total   total   j k
//
// Constants: Source, Target, Staged, Border, kThreads, kRun, kRoundsToNearest, and kWidth, the
// neighbouring elements that a tile has at each position.
#include <borders.cuh>

using Index = long long;

struct Pointers {
  const Source* source;
  Target* target;
};

struct Strides { Index source, target; };

struct Params {
  Index counts[3];
  Strides outer[3], along;
  Index size, length, taps, padding;
  Border border;
  Index across, step, tiles_along, tiles_across;
};

struct Values { double cval, nudge, lowest, highest, divisor, weight; };

constexpr int kRuns = kThreads / kWidth;

extern "C" __global__ void __launch_bounds__(kThreads, 2)
box(const Pointers pointers, const __grid_constant__ Params params, const Values values) {
  __shared__ double totals[kThreads];
  const int run = threadIdx.x / kWidth, column = threadIdx.x % kWidth;
  Staged* line = dynamic_shared<Staged>() + column;

  unsigned number = blockIdx.x;
  const auto next = [&](unsigned count) {
    const unsigned index = number % count;
    number /= count;
    return index;
  };
  const Index inner = Index(next(params.tiles_across)) * kWidth + column;
  const int first = next(params.tiles_along) * params.step, taps = params.taps, size = params.size;
  const Source* source = pointers.source + inner;
  Target* target = pointers.target + inner;
  UNROLL for (int axis = 2; axis >= 0; --axis) {
    const Index index = next(params.counts[axis]);
    source += index * params.outer[axis].source;
    target += index * params.outer[axis].target;
  }
  const bool is_active = run < kRuns && inner < params.across;
  const int count = is_active ? min(int(params.step), int(params.length) - first) : 0;
  const int span = is_active ? count + taps - 1 : 0, origin = first - params.padding;

  // All addresses come first, so that no branch stands between the loads.
  int shown[kRun];
  UNROLL for (int k = 0; k < kRun; ++k) {
    shown[k] = origin + run + k * kRuns;
    if (unsigned(shown[k]) >= size) shown[k] = params.border == Border::constant ? -1 : resolve_far(shown[k], size, params.border);
  }
  Pack<Source, 1> loaded[kRun];
  UNROLL for (int k = 0; k < kRun; ++k)
    loaded[k] = load<1>(source + shown[k] * params.along.source, shown[k] >= 0 && run + k * kRuns < span);
  UNROLL for (int k = 0; k < kRun; ++k)
    if (run < kRuns) line[(run + k * kRuns) * kWidth] = shown[k] < 0 ? Staged(values.cval) : Staged(loaded[k][0]);
  __syncthreads();

  const int start = run * kRun;
  double suffixes[kRun], sum = 0;
  UNROLL for (int k = kRun - 1; k >= 0; --k) suffixes[k] = sum += start < span ? line[(start + k) * kWidth] : 0;
  totals[threadIdx.x] = sum;
  __syncthreads();

  Staged results[kRun];
  if (start < count) {
    sum = 0;
    for (int whole = 1; whole < taps / kRun; ++whole) sum += totals[threadIdx.x + whole * kWidth];
    for (int tap = taps / kRun * kRun; tap < taps; ++tap) sum += line[(start + tap) * kWidth];
    UNROLL for (int k = 0; k < kRun; ++k) {
      if (k > 0 && start + k < count) sum += line[(start + taps + k - 1) * kWidth];
      double result = (suffixes[k] + sum) * values.weight;
      if (values.divisor != 1) result /= values.divisor;
      if constexpr (kIsInteger<Target>) result = trunc(as_level<Target, kRoundsToNearest>(result, values));
      results[k] = result;
    }
  }
  __syncthreads();
  UNROLL for (int k = 0; k < kRun; ++k) if (start < count) line[(start + k) * kWidth] = results[k];
  __syncthreads();
  UNROLL for (int k = 0; k < kRun; ++k) {
    const int position = run + k * kRuns;
    if (position < count) store<1>(target + (first + position) * params.along.target, line + position * kWidth);
  }
}
