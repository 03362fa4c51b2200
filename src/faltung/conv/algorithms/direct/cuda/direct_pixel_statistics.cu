// Merges the statistics that each slice of the channels has for a pixel.

#include "moments.cuh"

struct Operands { const float *first_parts, *second_parts; float *first, *second; };
struct Params { long long pixels; };

constexpr int kThreads = 256;

extern "C" __global__ void __launch_bounds__(kThreads)
direct_pixel_statistics(const __grid_constant__ Operands operands,
                        const __grid_constant__ Params params) {
  const long long pixel = blockIdx.x * (long long)kThreads + threadIdx.x;
  if (pixel >= params.pixels) return;
  Moments total = {};
  UNROLL for (int channel = 0; channel < kTargetChannels; channel += kOutputs) {
    const long long part = channel / kOutputs * params.pixels + pixel;
    const float count = min(kOutputs, kTargetChannels - channel);
    total.merge({count, operands.first_parts[part], operands.second_parts[part]});
  }
  operands.first[pixel] = total.first;
  operands.second[pixel] = total.second;
}
