// Σdz and Σdz·(x - mean) of each split of each column, where dz is the gradient before the activation.
// The host declares Input, Output, slope, kHasKept, kKeepsOutput, and what walk.cuh needs.

#include "partials.cuh"
#include "walk.cuh"

// With a residual, `kept` is that or the output, and dz is stored, since it is the residual's gradient.
struct Pointers {
  const Output* grad_output;
  const Input* input;
  Table table;
  const Output* kept;
  Output* grad_residual;
  Partials partials;
};

extern "C" __global__ void __launch_bounds__(kThreads, 2)
norm_gradient_sums(const Pointers pointers, const Walk walk) {
  Walker<true> walker(walk);
  const Affine affine(walker, pointers.table, walk);
  Sums<kWidth> own = {};
  for (; walker.has(0); walker.advance()) {
    Pack<Input, kPack> x[kLoads];
    Pack<Output, kPack> dy[kLoads], kept[kLoads];
    walker.read(pointers.input, x);
    walker.read(pointers.grad_output, dy);
    if constexpr (kHasKept) walker.read(pointers.kept, kept);
    Sums<kWidth> latest = {};  // Sums of sums lose fewer digits.
    UNROLL for (int step = 0; step < kLoads; ++step) {
      if (!walker.has(step)) break;  // Without a branch here, ptxas would put off the later loads.
      float dz[kPack];
      UNROLL for (int i = 0; i < kPack; ++i) {
        float z = affine(x[step][i], i);
        if constexpr (kHasKept) z = kKeepsOutput ? kept[step][i] : z + kept[step][i];
        dz[i] = dy[step][i] * slope(z);
        latest.first[i % kWidth] += dz[i];
        latest.second[i % kWidth] += dz[i] * (x[step][i] - affine.mean[i]);
      }
      if constexpr (kHasKept) store<kPack>(pointers.grad_residual + walker.at(step), dz);
    }
    own.add(latest);
  }
  store_split(own, walker, walk, kIsRowMajor ? walk.slots : 1, pointers.partials);
}
