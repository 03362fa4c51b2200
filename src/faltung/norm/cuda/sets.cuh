// The small kernels: a team of neighbouring threads merges the partial sums of one set.
#pragma once

#include "partials.cuh"

constexpr int kPartsInFlight = 4;

// The partial sums have the shape (samples, repeats, channels, run). The run ends with the splits.
struct Parts { long long samples, repeats, channels, run, splits, count; };

struct Team {
  unsigned size, number, member;

  Team(unsigned size, unsigned block)
      : size(size), number(block * (kThreads / size) + threadIdx.x / size), member(threadIdx.x % size) {}

  // The total of `part(0)` to `part(count - 1)`, in every member. The whole block must call it.
  template <class Partial, class Part>
  Partial total(unsigned count, Part part) const {
    Partial own = {};
    for (unsigned index = member; index < count; index += kPartsInFlight * size) {
      Partial parts[kPartsInFlight];
      UNROLL for (int i = 0; i < kPartsInFlight; ++i) parts[i] = part(min(index + i * size, count - 1));
      UNROLL for (int i = 1; i < kPartsInFlight; ++i) parts[0].add(index + i * size < count ? parts[i] : Partial{});
      own.add(parts[0]);
    }
    __shared__ Partial totals[kThreads];
    own = team_total(own, member, size, 1);
    if (member == 0) totals[threadIdx.x] = own;
    __syncthreads();
    return totals[threadIdx.x - member];
  }
};

// Neighbouring channels of one of the table's samples.
struct Set {
  const Parts& parts;
  unsigned channels, entry, sample, channel, run;  // `entry` and `channel` are its first
  bool exists;

  Set(const Parts& parts, unsigned number, unsigned channels)
      : parts(parts), channels(channels), entry(number * channels), sample(entry / unsigned(parts.channels)),
        channel(entry % unsigned(parts.channels)), run(channels * parts.run),
        exists((long long)number * channels < parts.samples * parts.channels) {}

  unsigned size() const { return exists ? parts.repeats * run : 0; }
  unsigned channel_of(unsigned part) const { return channel + part % run / unsigned(parts.run); }

  long long place_of(unsigned part) const {
    return ((sample * parts.repeats + part / run) * parts.channels + channel) * parts.run + part % run;
  }

  template <class Partial>
  Partial merged(const Team& team, const Partials& partials) const {
    return team.total<Partial>(size(), [&](unsigned part) -> Partial {
      const float count = partials.counts ? partials.counts[part % unsigned(parts.splits)] : parts.count;
      return {count, {partials.first[place_of(part)]}, {partials.second[place_of(part)]}};
    });
  }
};

// A weight, a bias or a running statistic may be absent, and then has the type void.
template <class Scalar>
float value_or(float absent, const Scalar* vector, unsigned channel) {
  if constexpr (kIsSame<Scalar, void>) return absent;
  else return load<1>(vector + channel)[0];
}

template <class Scalar>
void store_if_present(Scalar* vector, unsigned channel, float value) {
  if constexpr (!kIsSame<Scalar, void>) store<1>(vector + channel, &value);
}

inline float inverse_deviation(float variance, long long eps_bits) {
  return 1 / sqrtf(variance + float(__longlong_as_double(eps_bits)));
}
