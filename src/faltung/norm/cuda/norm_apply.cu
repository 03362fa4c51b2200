// activation((x - mean)·scale + shift + residual).
// The host declares Input, Output, activation, kHasResidual, and what walk.cuh needs.

#include "walk.cuh"

struct Pointers {
  const Input* input;
  Table table;
  const Output* residual;
  Output* output;
};

extern "C" __global__ void __launch_bounds__(kThreads) norm_apply(const Pointers pointers, const Walk walk) {
  Walker<false> walker(walk);
  const Affine affine(walker, pointers.table, walk);
  for (; walker.has(0); walker.advance()) {
    Pack<Input, kPack> x[kLoads];
    Pack<Output, kPack> residual[kLoads];
    walker.read(pointers.input, x);
    if constexpr (kHasResidual) walker.read(pointers.residual, residual);
    UNROLL for (int step = 0; step < kLoads; ++step) {
      float y[kPack];
      UNROLL for (int i = 0; i < kPack; ++i) {
        const float z = affine(x[step][i], i);
        y[i] = activation(kHasResidual ? z + residual[step][i] : z);
      }
      if (walker.has(step)) store<kPack>(pointers.output + walker.at(step), y);
    }
  }
}
