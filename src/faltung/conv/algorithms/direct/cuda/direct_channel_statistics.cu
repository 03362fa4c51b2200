// Merges what the warps of direct_fprop.cu gathered, in a fixed order. A warp has one sample and
// channel.

#include "moments.cuh"
#include "walk.cuh"

struct Operands { const Moments* parts; float *first, *second; };
struct Params { Walk walk; long long samples, channels, places; };

constexpr int kThreads = 128;
constexpr int kInFlight = 8;  // loads of each lane

extern "C" __global__ void __launch_bounds__(kThreads)
direct_channel_statistics(const __grid_constant__ Operands operands,
                          const __grid_constant__ Params params) {
  const long long index = blockIdx.x * (long long)(kThreads / kWarpSize) + threadIdx.x / kWarpSize;
  const long long sample = index / params.channels, tiles = params.walk.total / params.samples;
  if (sample >= params.samples) return;
  const Moments* parts = operands.parts + index % params.channels * params.places + 4 * sample;
  const int begin = 4 * share_of(params.walk, sample * tiles);
  const int end = 4 * (share_of(params.walk, (sample + 1) * tiles - 1) + 1);

  Moments total = {};
  for (int first = begin + threadIdx.x % kWarpSize; first < end; first += kInFlight * kWarpSize) {
    Moments some[kInFlight];
    UNROLL for (int i = 0; i < kInFlight; ++i)
      some[i] = load_or_zeros(parts + first + i * kWarpSize, first + i * kWarpSize < end);
    UNROLL for (int i = 0; i < kInFlight; ++i) total.merge(some[i]);
  }
  total.merge_lanes<1, kWarpSize / 2>();
  if (threadIdx.x % kWarpSize == 0) {
    operands.first[index] = total.first;
    operands.second[index] = total.second;
  }
}
