// Many small tensors, each cast and transposed: target[outer][row][column] = source[outer][column][row].
// The host declares Source, Target, kMostTensors, kThreads and kSteps.

struct Pointers {
  const Source* sources[kMostTensors];
  Target* targets[kMostTensors];
};

struct Shape { unsigned end_block, size, rows, columns; };

struct Shapes { Shape of[kMostTensors]; };

extern "C" __global__ void __launch_bounds__(kThreads)
casts(const __grid_constant__ Pointers pointers, const __grid_constant__ Shapes shapes) {
  int tensor = 0;
  for (int step = kMostTensors / 2; step > 0; step /= 2)
    if (shapes.of[tensor + step - 1].end_block <= blockIdx.x) tensor += step;
  const auto [end_block, size, rows, columns] = shapes.of[tensor];
  const unsigned first = (end_block - 1 - blockIdx.x) * kSteps * kThreads + threadIdx.x;

  Pack<Source, 1> x[kSteps];
  UNROLL for (int step = 0; step < kSteps; ++step) {
    const unsigned index = first + step * kThreads;
    unsigned place = index;
    if (rows > 1) {
      const unsigned inner = index % (rows * columns);
      place += inner % columns * rows + inner / columns - inner;
    }
    x[step] = load<1>(pointers.sources[tensor] + place, index < size);
  }
  UNROLL for (int step = 0; step < kSteps; ++step) {
    const float value[] = {x[step][0]};
    if (first + step * kThreads < size) store<1>(pointers.targets[tensor] + first + step * kThreads, value);
  }
}
