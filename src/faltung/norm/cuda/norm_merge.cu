// The two sums of each entry of the table. The host declares kThreads and kAreMoments.

#include "sets.cuh"

struct Pointers {
  Partials partials;
  float *first, *second;
};

struct Params {
  Parts parts;
  long long team;
};

extern "C" __global__ void __launch_bounds__(kThreads) norm_merge(const Pointers pointers, const Params params) {
  const Team team(params.team, blockIdx.x);
  const Set set(params.parts, team.number, 1);
  const auto total = set.merged<Choice<kAreMoments, Moments<1>, Sums<1>>>(team, pointers.partials);
  if (!set.exists || team.member > 0) return;
  pointers.first[set.entry] = total.first[0];
  pointers.second[set.entry] = total.second[0];
}
