// The transform of a volume along its rows, in place.
// Constants: kLength, kLines, kBlocks and kIsForward.
#include "tiles.cuh"

using Rows = Transform<kLength, kLines, false>;

struct Pointers { Complex* scratch; };

struct Params {
  Scratch scratch;
  Index planes, blocks_of_pair, pairs_apart;
};

extern "C" __global__ void __launch_bounds__(Rows::kThreads, kBlocks)
fourier_rows(const Pointers pointers, const Params params) {
  const unsigned blocks = params.blocks_of_pair, used_cols = params.scratch.used_cols;
  const unsigned line = blockIdx.x % blocks * kLines + Rows::line();
  const int cols = params.scratch.cols, own = kPoints * Rows::thread();
  const bool exists = line / used_cols < params.planes;
  const int used_rows = exists ? params.scratch.used_rows : 0;
  const Index plane = blockIdx.x / blocks * params.pairs_apart * params.planes + line / used_cols;
  Complex* start = pointers.scratch + plane * kLength * cols + line % used_cols;

  Points x;
  if constexpr (kIsForward) {
    Rows::forward([&](int row) { return row < used_rows ? start[row * cols] : Complex(); }, x);
    UNROLL for (int k = 0; k < kPoints; ++k) if (exists) start[(own + k) * cols] = x[k];
  } else {
    UNROLL for (int k = 0; k < kPoints; ++k) x[k] = exists ? start[(own + k) * cols] : Complex();
    Rows::backward(x, [&](int row, Complex sum) { if (row < used_rows) start[row * cols] = sum; });
  }
}
