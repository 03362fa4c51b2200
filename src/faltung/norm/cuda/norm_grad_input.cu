// dz·scale + (x - mean)·factor + offset, where dz is the gradient before the activation. Running
// statistics do not depend on x, so with those only the first term remains.
// The host declares Input, Output, slope, kUsesInputStats, and what walk.cuh needs.

#include "walk.cuh"

struct Pointers {
  const Output* grad_output;
  const Input* input;
  Table table;
  const float *factor, *offset;
  Input* grad_input;
};

extern "C" __global__ void __launch_bounds__(kThreads) norm_grad_input(const Pointers pointers, const Walk walk) {
  Walker<false> walker(walk);
  const Affine affine(walker, pointers.table, walk);
  const Coefficient factor = kUsesInputStats ? walker.look_up(pointers.factor, walk) : Coefficient{};
  const Coefficient offset = kUsesInputStats ? walker.look_up(pointers.offset, walk) : Coefficient{};
  for (; walker.has(0); walker.advance()) {
    Pack<Input, kPack> x[kLoads];
    Pack<Output, kPack> dy[kLoads];
    walker.read(pointers.input, x);
    walker.read(pointers.grad_output, dy);
    UNROLL for (int step = 0; step < kLoads; ++step) {
      float dx[kPack];
      UNROLL for (int i = 0; i < kPack; ++i) {
        const float dz = dy[step][i] * slope(affine(x[step][i], i));
        const float through_statistics = fma(x[step][i] - affine.mean[i], factor[i], offset[i]);
        dx[i] = kUsesInputStats ? fma(dz, affine.scale[i], through_statistics) : dz * affine.scale[i];
      }
      if (walker.has(step)) store<kPack>(pointers.grad_input + walker.at(step), dx);
    }
  }
}
