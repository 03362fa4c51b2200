// The first pass: reads pairs of tiles with their borders, and transforms them along the planes.
// Constants: Scalar, kLength, kLines, kBlocks, kFold (0 unless it is a signal), and kBorder, of the planes.
#include "tiles.cuh"

using Planes = Transform<kLength, kLines, false>;

struct Pointers {
  const Scalar* array;
  Complex* scratch;
  Range* ranges;  // null for weights
};

struct Values { double cval; };

extern "C" __global__ void __launch_bounds__(Planes::kThreads, kBlocks)
fourier_read(const Pointers pointers, const __grid_constant__ Pass pass, const Values values) {
  const auto& block = locate<kLines, kLength, (kFold > 0)>(pass);
  const Line first = block.of_tile[0][Planes::line()], second = block.of_tile[1][Planes::line()];
  const Side& planes = pass.array.planes;

  Range range = {};
  const auto read = [&](const Line& line, int plane) {
    const int distance = plane * (kFold ? kFold : 1), position = shown(line.origin + distance, planes.size, kBorder);
    const bool is_within = distance < line.extent, is_read = is_within && line.has_data && position >= 0;
    const double loaded = load<1>(pointers.array + line.offset + unsigned(position) * planes.stride, is_read)[0];
    const double value = is_within && !is_read ? values.cval : loaded;
    range = {max(range.largest, high_word(value)), max(range.negated_least, -high_word(value))};
    return value;
  };
  Points x;
  Planes::forward([&](int plane) { return Complex{read(first, plane), read(second, plane)}; }, x);

  const int plane_stride = pass.scratch.rows * pass.scratch.cols;
  if (const Index start = block.in_scratch[Planes::line()]; start >= 0) {
    UNROLL for (int k = 0; k < kPoints; ++k) pointers.scratch[start + (kPoints * Planes::thread() + k) * plane_stride] = x[k];
  }
  range = {__reduce_max_sync(~0u, range.largest), __reduce_max_sync(~0u, range.negated_least)};
  if (pointers.ranges && threadIdx.x % kWarpSize == 0) {
    atomicMax(&pointers.ranges[block.range].largest, range.largest);
    atomicMax(&pointers.ranges[block.range].negated_least, range.negated_least);
  }
}
