// From Σdz and Σdz·(x - mean): in the first blocks, each set's coefficients for norm_grad_input.cu.
// In the others, each channel's gradients of the weight and the bias.
// The host declares kThreads, Weight, GradWeight and GradBias.

#include "sets.cuh"

struct Pointers {
  Partials partials;
  const Weight* weight;
  const float* variance;
  float *factor, *offset;
  GradWeight* grad_weight;
  GradBias* grad_bias;
};

struct Params {
  Parts parts;
  long long set_blocks, set_team, channel_team, set_channels, set_elements, eps_bits;
};

inline void find_coefficients(const Pointers& pointers, const Params& params) {
  const Team team(params.set_team, blockIdx.x);
  const Set set(params.parts, team.number, params.set_channels);
  const auto total = team.total<Sums<1>>(set.size(), [&](unsigned part) -> Sums<1> {
    const float weight = value_or(1, pointers.weight, set.channel_of(part));
    const long long place = set.place_of(part);
    return {0, {weight * pointers.partials.first[place]}, {weight * pointers.partials.second[place]}};
  });
  if (!set.exists) return;
  const float inverse = inverse_deviation(pointers.variance[set.entry], params.eps_bits);
  for (unsigned i = team.member; i < set.channels; i += team.size) {
    pointers.factor[set.entry + i] = -total.second[0] / params.set_elements * inverse * inverse * inverse;
    pointers.offset[set.entry + i] = -total.first[0] / params.set_elements * inverse;
  }
}

inline void find_parameters_gradients(const Pointers& pointers, const Params& params) {
  const Team team(params.channel_team, blockIdx.x - params.set_blocks);
  const Parts& parts = params.parts;
  const unsigned channel = team.number, run = parts.run;
  const unsigned count = channel < parts.channels ? parts.samples * parts.repeats * run : 0;
  const auto total = team.total<Sums<1>>(count, [&](unsigned part) -> Sums<1> {
    const unsigned line = part / run, sample = line / unsigned(parts.repeats);
    const long long place = (line * parts.channels + channel) * run + part % run;
    const float inverse = inverse_deviation(pointers.variance[sample * parts.channels + channel], params.eps_bits);
    return {0, {pointers.partials.first[place]}, {inverse * pointers.partials.second[place]}};
  });
  if (count == 0 || team.member > 0) return;
  store_if_present(pointers.grad_bias, channel, total.first[0]);
  store_if_present(pointers.grad_weight, channel, total.second[0]);
}

extern "C" __global__ void __launch_bounds__(kThreads)
norm_gradient_coefficients(const Pointers pointers, const Params params) {
  if (blockIdx.x < params.set_blocks) find_coefficients(pointers, params);
  else find_parameters_gradients(pointers, params);
}
