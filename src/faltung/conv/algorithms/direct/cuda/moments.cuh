// The two statistics of fusion/stages.py, for part of the values. Needs kHasSlope.
#pragma once

#include <scalar.cuh>

// The mean and the sum of squared deviations. After a slope, two plain sums.
struct alignas(16) Moments {
  float count, first, second;

  // Chan's rule.
  void merge(Moments other) {
    const float total = count + other.count;
    if constexpr (kHasSlope) {
      *this = {total, first + other.first, second + other.second};
    } else {
      const float share = other.count > 0 ? other.count / total : 0.f, step = other.first - first;
      *this = {total, first + share * step, second + other.second + share * count * step * step};
    }
  }

  // With the lanes that differ from this one in the bits from `least` up to `most`.
  template <int least, int most>
  void merge_lanes() {
    UNROLL for (int bit = least; bit <= most; bit *= 2) {
      const auto of_other = [&](float value) { return __shfl_xor_sync(~0u, value, bit); };
      merge({of_other(count), of_other(first), of_other(second)});
    }
  }
};

// Sums of values and their squares would cancel where the mean is large, so they are taken about a
// pivot, which is the first value.
struct Sums {
  float pivot, first, second;

  void add(float value, float centred_input) {
    if constexpr (!kHasSlope) centred_input = value -= pivot;
    first += value;
    second += value * centred_input;
  }

  Moments of(float count) const {
    if (kHasSlope) return {count, first, second};
    const float step = count > 0 ? first / count : 0.f;
    return {count, count > 0 ? pivot + step : 0.f, larger(second - step * first, 0.f)};
  }
};
