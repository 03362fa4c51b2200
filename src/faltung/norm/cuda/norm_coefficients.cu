// The table, from the moments of each set or from running statistics. It updates those of a batch norm.
// The host declares kThreads, kUsesInputStats, Weight, Bias, RunningMean and RunningVar.

#include "sets.cuh"

struct Pointers {
  Partials partials;
  const Weight* weight;
  const Bias* bias;
  RunningMean* running_mean;
  RunningVar* running_var;
  struct { float *mean, *scale, *shift, *variance; } table;
};

struct Params {
  Parts parts;
  long long team, set_channels, momentum_bits, eps_bits;
};

extern "C" __global__ void __launch_bounds__(kThreads) norm_coefficients(const Pointers pointers, const Params params) {
  const Team team(params.team, blockIdx.x);
  const Set set(params.parts, team.number, params.set_channels);
  Moments<1> moments = {};
  if constexpr (kUsesInputStats) moments = set.merged<Moments<1>>(team, pointers.partials);
  if (!set.exists) return;

  for (unsigned i = team.member; i < set.channels; i += team.size) {
    const unsigned channel = set.channel + i, entry = set.entry + i;
    const float running_mean = value_or(0, pointers.running_mean, channel);
    const float running_var = value_or(1, pointers.running_var, channel);
    const float mean = kUsesInputStats ? moments.first[0] : running_mean;
    const float variance = kUsesInputStats ? moments.second[0] / moments.count : running_var;
    pointers.table.mean[entry] = mean;
    pointers.table.scale[entry] = value_or(1, pointers.weight, channel) * inverse_deviation(variance, params.eps_bits);
    pointers.table.shift[entry] = value_or(0, pointers.bias, channel);
    pointers.table.variance[entry] = variance;
    if constexpr (kUsesInputStats) {
      const float momentum = __longlong_as_double(params.momentum_bits);
      const float unbiased = moments.second[0] / (moments.count - 1);
      store_if_present(pointers.running_mean, channel, (1 - momentum) * running_mean + momentum * mean);
      store_if_present(pointers.running_var, channel, (1 - momentum) * running_var + momentum * unbiased);
    }
  }
}
