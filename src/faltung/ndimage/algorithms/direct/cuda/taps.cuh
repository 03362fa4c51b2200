// What a kernel is told ahead of its taps. ../pivots.py explains it. Needs the type Real.
#pragma once

constexpr int kMostSamples = 4;

// The kernel's usual method, its general one, or plain sums of extreme weights, which are doubles.
constexpr Real kUsual = 1, kGeneral = 0, kPlain = -1;

struct Header {
  Real divisor, gain, scale;
  Real method;                 // the one that these taps need
  Real samples[kMostSamples];  // taps of a group's first output, in row-major order
};
