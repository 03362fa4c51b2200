// The middle pass: transforms source and weights along the columns, multiplies them, and transforms
// back, in the source's place. Whole spectra never reach memory.
// Constants: kLength, kLines, kBlocks, kSumsPairs, and kFoldedPlanes (0 unless it is a signal).
#include "tiles.cuh"

using Cols = Transform<kLength, kLines, true>;

struct Pointers {
  Complex* source;
  const Complex* weights;
};

struct Params {
  Index lines, source_cols, weight_cols, target_cols;  // of a pair
  Index pairs, pairs_of_block, blocks_of_line, blocks_of_pair;
};

static_assert(kFoldedPlanes == 0 || radix_of(kLength) == kPoints);

// A folded signal needs the twiddle factors of Cooley and Tukey between its two axes. A thread meets
// its points in order and evenly spaced, so each factor is the last one times a step.
template <int planes>
struct Twiddles {
  Complex next = {};
  int turns = 0;

  explicit Twiddles(int line) {
    if constexpr (planes > 0) {
      turns = frequency<planes>(line);
      sincospi(-2.0 * (turns * Cols::thread()) / (planes * kLength), &next.im, &next.re);
    }
  }

  // A fresh start, whose factors the compiler will not keep in registers for the next one.
  Twiddles again() const {
    Twiddles copy = *this;
    copy.turns = unknown(turns);
    return copy;
  }

  Complex apply(Complex x) {
    if constexpr (planes > 0) {
      x = x * next;
      next = next * kRoots<planes * kPoints>.of[turns];
    }
    return x;
  }
};

extern "C" __global__ void __launch_bounds__(Cols::kThreads, kBlocks)
fourier_multiply(const Pointers pointers, const Params params) {
  const unsigned groups = params.blocks_of_line, blocks = params.blocks_of_pair, number = blockIdx.x / blocks;
  const int channel = number / groups, first = number % groups * params.pairs_of_block;
  const int end = min(first + params.pairs_of_block, params.pairs);
  const int line = blockIdx.x % blocks * kLines + Cols::line();
  const bool exists = line < params.lines;
  const Twiddles<kFoldedPlanes> twiddles(exists ? line : 0);

  const auto forward = [&](const Complex* scratch, Index pair, int cols, Points& x) {
    const Complex* start = scratch + (pair * params.lines + line) * cols;
    auto own = twiddles.again();
    Cols::forward([&](int col) { return own.apply(exists && col < cols ? start[col] : Complex()); }, x);
  };
  const auto backward = [&](Points& x, Index pair) {
    Complex* start = pointers.source + (pair * params.lines + line) * params.source_cols;
    const int cols = exists ? params.target_cols : 0;
    auto own = twiddles.again();
    Cols::backward(x, [&](int col, Complex sum) {
      sum = own.apply(sum);
      if (col < cols) start[col] = sum;
    });
  };

  Points weights, x, sums = {};
  if (!kSumsPairs) forward(pointers.weights, channel, params.weight_cols, weights);
  ROLLED for (Index pair = channel * params.pairs + first; pair < channel * params.pairs + end; ++pair) {
    if (kSumsPairs) {
      __syncthreads();
      forward(pointers.weights, pair, params.weight_cols, weights);
    }
    __syncthreads();
    forward(pointers.source, pair, params.source_cols, x);
    UNROLL for (int k = 0; k < kPoints; ++k) x[k] = conjugate(x[k]) * weights[k];
    if (kSumsPairs) {
      UNROLL for (int k = 0; k < kPoints; ++k) sums[k] = sums[k] + x[k];
    } else {
      backward(x, pair);
    }
  }
  if (kSumsPairs) backward(sums, channel * params.pairs);
}
