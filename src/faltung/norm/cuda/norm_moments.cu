// The moments of each split of each column. The host declares Input, and what walk.cuh needs.

#include "partials.cuh"
#include "walk.cuh"

struct Pointers {
  const Input* input;
  Partials partials;
};

// Told how few blocks share a multiprocessor, ptxas keeps the loads together, ahead of their use.
extern "C" __global__ void __launch_bounds__(kThreads, 4)
norm_moments(const Pointers pointers, const Walk walk) {
  Walker<true> walker(walk);
  Moments<kWidth> own = {};
  for (; walker.has(0); walker.advance()) {
    Pack<Input, kPack> x[kLoads];
    walker.read(pointers.input, x);
    // Welford's update for several values at once: their pivot is the mean so far.
    if (own.count == 0) UNROLL for (int i = 0; i < kWidth; ++i) own.first[i] = x[0][i];
    UNROLL for (int step = 0; step < kLoads; ++step) own.count += walker.has(step) ? kPack / kWidth : 0;
    const float share = __fdividef(1, own.count);
    UNROLL for (int column = 0; column < kWidth; ++column) {
      float sum = 0, squares = 0;
      UNROLL for (int step = 0; step < kLoads; ++step) {
        UNROLL for (int i = column; i < kPack; i += kWidth) {
          const float deviation = walker.has(step) ? x[step][i] - own.first[column] : 0;
          sum += deviation;
          squares += deviation * deviation;
        }
      }
      own.first[column] += sum * share;
      own.second[column] += squares - sum * share * sum;
    }
  }
  store_split(own, walker, walk, kIsRowMajor ? walk.slots : 1, pointers.partials);
}
