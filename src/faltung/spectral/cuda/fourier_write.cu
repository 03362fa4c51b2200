// The last pass: transforms back along the planes, checks each sum, and writes the target.
// Constants: Target, Magnitude, kLength, kLines, kBlocks, kFold (0 unless it is a signal) and kRoundsToNearest.
#include "tiles.cuh"

using Planes = Transform<kLength, kLines, false>;

struct Pointers {
  const Complex* scratch;
  const Range* ranges;
  const Magnitude* magnitudes;  // ‖w‖₁ of each channel
  Target* target;
  unsigned long long* rejections;
};

// `error` and the ranges are explained in planner.py.
struct Values { double scale, error, zero_range, range, divisor, nudge, lowest, highest; };

inline double not_a_number() { return from_high_word(0x7ff80000); }

struct Check {
  double rounder;  // Adding it rounds a sum to a grid that is at least twice as coarse as its error.
  double faint;  // up to which a sum may come from a window of small values alone
  bool rejects_zero;

  Check(Range range, double magnitude, const Values& values) {
    const double largest = from_high_word(range.largest), least = from_high_word(-range.negated_least);
    const double bound = largest * magnitude, error = values.error * bound;
    const double grid = 4 * from_high_word(high_word(error) & 0x7ff00000);
    const bool is_too_coarse = kIsInteger<Target> && grid > 1;
    rounder = is_too_coarse ? not_a_number() : 0x1.8p52 * grid;
    faint = least < values.range * largest ? values.range * bound : -1;
    rejects_zero = least < values.zero_range * largest;
  }

  bool accepts(double sum) const { return sum == 0 ? !rejects_zero : fabs(sum) > faint && is_finite(sum); }
};

extern "C" __global__ void __launch_bounds__(Planes::kThreads, kBlocks)
fourier_write(const Pointers pointers, const __grid_constant__ Pass pass, const Values values) {
  const auto& block = locate<kLines, kLength, (kFold > 0)>(pass);
  const Index start = block.in_scratch[Planes::line()];
  const int plane_stride = pass.scratch.rows * pass.scratch.cols;
  Points x;
  UNROLL for (int k = 0; k < kPoints; ++k)
    x[k] = start >= 0 ? pointers.scratch[start + (kPoints * Planes::thread() + k) * plane_stride] : Complex();
  const Check check(pointers.ranges[block.range], pointers.magnitudes[block.channel], values);

  const Side& planes = pass.array.planes;
  Target* lines[2];
  int extents[2];
  UNROLL for (int half = 0; half < 2; ++half) {
    const Line& line = block.of_tile[half][Planes::line()];
    lines[half] = pointers.target + line.offset + line.origin * planes.stride;
    extents[half] = line.has_data ? min(line.extent, int(planes.size) - line.origin) : 0;
  }

  unsigned rejections = 0;
  const auto write = [&](int half, int plane, double sum) {
    const int distance = plane * (kFold ? kFold : 1);
    if (distance >= extents[half]) return;
    sum = fma(sum, values.scale, check.rounder) - check.rounder;
    if (!check.accepts(sum)) {
      sum = not_a_number();
      ++rejections;
    }
    if constexpr (kIsInteger<Target>) {
      if (values.divisor != 1) sum /= values.divisor;
      sum = as_level<Target, kRoundsToNearest>(sum, values);
    }
    store<1>(lines[half] + distance * planes.stride, &sum);
  };
  Planes::backward(x, [&](int plane, Complex sums) {
    write(0, plane, sums.re);
    write(1, plane, -sums.im);
  });
  if (rejections) atomicAdd(pointers.rejections, (unsigned long long)rejections);
}
